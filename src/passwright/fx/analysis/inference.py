"""Keeping `meta["val"]` true, by running changed nodes on fake tensors."""

import contextlib
import heapq
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from passwright.base.errors import logger_silenced
from passwright.fx.analysis.effects import Effects
from passwright.fx.graph.nodes import CALLS, VALUE_KEYS, attribute_of, layout, op_of, value_of
from passwright.fx.graph.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    enable_python_dispatcher,
    is_erased,
    pytree,
    raising_on_new_guards,
    resolve_overload,
    schema_of,
    tensor_metadata,
)

_STRIDES_FOLLOWED = 200
"""A change of strides that reaches more nodes than this is turned down, to keep rewriting linear."""

_FAKE_MODES = threading.RLock()
"""Copies of a model share its fake mode and shape environment, which are not for two threads at once."""


class Inference:
    """Works out fake results in one graph. It does nothing in a graph that records none."""

    def __init__(self, graph: Graph) -> None:
        recorded = ((key, node.meta.get(key)) for node in graph.nodes for key in VALUE_KEYS)
        fakes = ((key, value.fake_mode) for key, value in recorded if isinstance(value, FakeTensor))
        found: tuple[str, FakeTensorMode | None] = next(fakes, ("val", None))
        self.key, self.mode = found
        self.traces: dict[Hashable, Graph | None] = {}
        """Decompositions that were traced in this mode, by call and argument layout."""
        self._results: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def faking(self, *, general: bool = False) -> Iterator[None]:
        """Run torch on fakes. Code that must be `general` raises if it branches on a dynamic size.

        The shape environment is shared with the caller's model, so nothing in here may add to it.
        """
        assert self.mode is not None
        with _FAKE_MODES, contextlib.ExitStack() as stack:
            if shapes := self.mode.shape_env:
                stack.enter_context(raising_on_new_guards(shapes) if general else shapes.suppress_guards())
                stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
            stack.callback(setattr, self.mode, "allow_non_fake_inputs", self.mode.allow_non_fake_inputs)
            self.mode.allow_non_fake_inputs = True
            for logger in ("_subclasses.fake_tensor", "fx.experimental.recording", "fx.experimental.symbolic_shapes"):
                stack.enter_context(logger_silenced(f"torch.{logger}"))
            with self.mode, enable_python_dispatcher(), torch.no_grad():
                yield

    def arguments(self, node: Node, assumed: Mapping[Node, Any] | None = None) -> tuple[Any, Any] | None:
        """The call's arguments as fakes, if all are known."""
        known = assumed or {}
        fakes = {each: known[each] if each in known else self._fake(each) for each in node.all_input_nodes}
        if self.mode is None or any(value is None for value in fakes.values()):
            return None
        return map_arg(node.args, fakes.__getitem__), map_arg(node.kwargs, fakes.__getitem__)

    def overload_for(self, node: Node) -> Any:
        """The overload that a call of a packet picks; the packet itself where the arguments are unknown."""
        packet: Any = node.target
        if (arguments := self.arguments(node)) is None:
            return packet
        return resolve_overload(packet, *arguments)

    def infer(self, node: Node) -> bool:
        """Record the node's result, and return whether it changed. A call that fails keeps what it had."""
        if node.op == "get_attr":
            value = self._fake(node)
            return isinstance(value, torch.Tensor) and self.record(node, value)
        if (arguments := self.arguments(node)) is None:
            return False
        try:
            value = self._run(node, arguments)
        except Exception:
            return False
        return self.record(node, value)

    def tolerates(self, old: Node, new: Node, effects: Effects) -> bool:
        """Whether later nodes can take `new` for `old`. False if only strides differ and a `view` would fail."""
        before, after = value_of(old), value_of(new)
        if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)):
            return True
        if layout(before) == layout(after) or layout(before, strides=False) != layout(after, strides=False):
            return True  # another shape or dtype is for the verifier to judge
        assumed, waiting = {old: after}, set(old.users)
        while waiting and len(assumed) < _STRIDES_FOLLOWED:
            waiting.remove(node := min(waiting))
            if node.op == "output" and effects.program.prefix:  # branches and rounds must agree in their strides
                return False
            if node.op not in CALLS or (arguments := self.arguments(node, assumed)) is None:
                continue
            if "stride" in str(node.target) or (node in effects.position and not self._can_run(node, effects)):
                return False
            try:
                assumed[node] = self._run(node, arguments)
            except Exception:
                return False
            if layout(assumed[node]) != layout(value_of(node)):
                waiting.update(node.users)
        return not waiting

    def record(self, node: Node, value: Any) -> bool:
        if self.key in node.meta and layout(node.meta[self.key]) == layout(value):
            return False
        node.meta[self.key] = value
        if node.meta.pop("tensor_meta", None) is not None and isinstance(value, torch.Tensor):
            node.meta["tensor_meta"] = tensor_metadata(value, include_contiguity=False)
        return True

    def propagate(self, effects: Effects, stale: Collection[Node]) -> None:
        """Infer these nodes again, and each later one that a change reaches."""
        if self.mode is None:
            return
        queued = set(stale)
        waiting = sorted(queued)
        while waiting:
            node = heapq.heappop(waiting)
            if not is_erased(node) and self._can_run(node, effects) and self.infer(node):
                for user in node.users.keys() - queued:
                    heapq.heappush(waiting, user)
                queued.update(node.users)

    def _run(self, node: Node, arguments: tuple[Any, Any]) -> Any:
        """Run a call on fakes, and remember the result: with symbolic sizes it takes milliseconds."""
        args, kwargs = arguments
        if not (overload := op_of(node)) or schema_of(overload).is_mutable:
            with self.faking():  # an in-place op may reshape its argument, which is another node's record
                return run_call(node, *pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))
        offsets = [each.storage_offset() for each in args[:1] if getattr(each, "layout", None) == torch.strided]
        key = node.target, tuple(kwargs), layout([args, list(kwargs.values()), offsets])
        if key in self._results:
            return self._results[key]
        with self.faking():
            result = run_call(node, args, kwargs)
        if not has_free_unbacked_symbols(result):
            self._results[key] = result
        return result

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
