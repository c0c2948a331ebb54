"""Reshaping, for lowerings that must work at any dynamic size."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from passwright.fx.rewriting.builder import Builder
from passwright.passes.errors import Unknown


def reshaped(x: Any, shape: Sequence[Any], op: Builder) -> Node:
    """Raises `Unknown` unless the graph holds all the dynamic sizes of the shape but one."""
    known, node = op.workspace.inference.node_for_size, op.draft.node
    sizes = [size if isinstance(size, int) else known(size, node) or -1 for size in shape]
    if sizes.count(-1) > 1 or 0 in sizes:
        raise Unknown("its shape is empty, or has several dynamic sizes that no node holds")
    return op.reshape(x, sizes)  # type: ignore[no-any-return]
