"""ExecuTorch's edge dialect, whose ops wrap the core ATen ops, and copy where those give views."""

from typing import Any

import torch
from torch.fx import Graph

from passwright.fx.graph.torch_internals import OpOverload, registered_op
from passwright.passes.errors import Unknown

_SPELLED_AS = {"aten.reshape.default": torch.ops.aten.view.default}


def is_edge(graph: Graph) -> bool:
    return any(registered_op(node.target) is not node.target for node in graph.nodes)


def as_edge_op(target: Any) -> Any:
    """The edge op that gives the same values as an ATen op. Raises `Unknown` if the dialect has none."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return target
    from executorch.exir.dialects._ops import ops

    target = _SPELLED_AS.get(str(target), target)
    if torch.Tag.core not in target.tags:
        raise Unknown(f"the edge dialect has no {target}")
    name, _, overload = target.__name__.partition(".")
    return getattr(getattr(ops.edge.aten, f"{name}_copy" if target.is_view else name), overload)
