"""Keeping `meta["val"]` true, by running changed nodes on fake tensors."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree as pytree

from passwright.fx.effects import Effects
from passwright.fx.nodes import CALLS, VALUE_KEYS, attribute_of, layout, value_of


class Inference:
    """Works out fake results in one graph. It does nothing in a graph that records none."""

    def __init__(self, graph: Graph) -> None:
        recorded = ((key, node.meta.get(key)) for node in graph.nodes for key in VALUE_KEYS)
        fakes = ((key, value.fake_mode) for key, value in recorded if isinstance(value, FakeTensor))
        found: tuple[str, FakeTensorMode | None] = next(fakes, ("val", None))
        self.key, self.mode = found

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """The shape environment is shared with the caller's model, so nothing in here may add to it."""
        assert self.mode is not None
        with contextlib.ExitStack() as stack:
            if shapes := self.mode.shape_env:
                stack.enter_context(shapes.suppress_guards())
                stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
            stack.callback(setattr, self.mode, "allow_non_fake_inputs", self.mode.allow_non_fake_inputs)
            self.mode.allow_non_fake_inputs = True
            stack.enter_context(silenced("torch._subclasses.fake_tensor"))
            with self.mode, enable_python_dispatcher(), torch.no_grad():
                yield

    def arguments(self, node: Node) -> tuple[Any, Any] | None:
        """The call's arguments as fakes, if all are known."""
        if self.mode is None or any(self._fake(each) is None for each in node.all_input_nodes):
            return None
        return map_arg(node.args, self._fake), map_arg(node.kwargs, self._fake)

    def infer(self, node: Node) -> bool:
        """Record the node's result, and return whether it changed. A call that fails keeps what it had."""
        if node.op == "get_attr":
            value = self._fake(node)
            return isinstance(value, torch.Tensor) and self.record(node, value)
        if (arguments := self.arguments(node)) is None:
            return False
        try:
            with self.faking():
                # An in-place op may reshape its argument, which is another node's record.
                value = run_call(node, *pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))
        except Exception:
            return False
        return self.record(node, value)

    def record(self, node: Node, value: Any) -> bool:
        if self.key in node.meta and layout(node.meta[self.key]) == layout(value):
            return False
        node.meta[self.key] = value
        if node.meta.pop("tensor_meta", None) is not None and isinstance(value, torch.Tensor):
            node.meta["tensor_meta"] = _extract_tensor_metadata(value, include_contiguity=False)
        return True

    def propagate(self, effects: Effects, stale: Collection[Node]) -> None:
        """Infer these nodes again, and each later one that a change reaches."""
        if self.mode is None:
            return
        waiting = set(stale)
        for node in effects.program.graph.nodes:
            if node in waiting and self._can_run(node, effects) and self.infer(node):
                waiting.update(node.users)

    def _can_run(self, node: Node, effects: Effects) -> bool:
        if node.op not in CALLS:
            return node.op == "get_attr"
        # Run again, a data-dependent op would make up new symbols for the sizes that later nodes refer to.
        made_up = self.key in node.meta and node.meta.get("unbacked_bindings")
        return not made_up and not effects.behaviours[node].barrier and effects.in_plain_mode(node)

    def _fake(self, node: Node) -> Any:
        value = value_of(node)
        if node.op == "get_attr":
            held = attribute_of(node)
            value = value if isinstance(held, torch.Tensor) and layout(held) == layout(value) else held
        if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor):
            return self.mode and self.mode.from_tensor(value, static_shapes=True)
        return value


def run_call(node: Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function: Any = attribute_of(node) if node.op == "call_module" else node.target
    return function(*args, **kwargs)


@contextlib.contextmanager
def silenced(name: str) -> Iterator[None]:
    """torch logs a traceback for some errors before it raises them."""
    logger = logging.getLogger(name)
    previous, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = previous
