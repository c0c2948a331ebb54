"""Which nodes of a PyTorch program can be handed to a backend, and which a backend that takes ONNX accepts."""

import importlib.util
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from passwright.backends import cache
from passwright.backends.torch_export import as_onnx, simplified, translates
from passwright.base.child_process import Failure
from passwright.base.errors import missing_extra
from passwright.fx.analysis.view import FxOp, FxView
from passwright.fx.graph.nodes import argument, candidates_for, names_of, value_of
from passwright.fx.graph.subgraph import bind_inputs, is_body
from passwright.fx.graph.torch_internals import pytree
from passwright.onnx.analysis.view import OnnxView
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

_DTYPES = frozenset(getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 half float double".split())  # noqa: SIM905
_FLAWS = {
    "loses small arguments": ("expm1", "log1p", "special_expm1", "special_log1p", "special_xlog1py", "xlog1py"),
    "loses the tails": ("erfc", "log_sigmoid", "log_sigmoid_forward", "special_erfc", "special_erfcx"),
    "overflows": ("logaddexp", "logaddexp2", "logsumexp"),
    "is wrong at zeros or NaNs": ("atan2", "heaviside", "signbit", "xlogy"),
}
"""Ops that torch's exporter spells by a formula which is right only for ordinary values."""
_ROUNDED_QUOTIENTS = ("floor_divide", "remainder")


class EffectFree(Support):
    """The nodes that can run outside eager PyTorch, with nothing that the program could notice."""

    def __init__(self, view: GraphView) -> None:
        self._effects = cast(FxView, view).effects

    def check(self, op: Op) -> Verdict:
        effects = self._effects
        if (behaviour := effects.behaviours.get(op.node)) is not None:
            if not behaviour._replace(checks=False).pure:
                return Verdict(False, "it has an effect that only eager PyTorch can have")
            if behaviour.views and effects.has_writes and effects.memory(op.node).written():
                return Verdict(False, "it is a view of memory that is written to")
        return Verdict(True, "it has no effects")


class Exportable(EffectFree):
    """The nodes that may have a form in ONNX which gives what eager PyTorch does."""

    def __init__(self, view: GraphView) -> None:
        if importlib.util.find_spec("onnxscript") is None:
            raise missing_extra("running a PyTorch program on a runtime", "torch")
        super().__init__(view)

    def check(self, op: Op) -> Verdict:
        if not (verdict := super().check(op)):
            return verdict
        reason = self._objection(op.node)
        return Verdict(reason is None, reason or f"{op.type} has a form in ONNX")

    def _objection(self, node: Node) -> str | None:
        for value in pytree.tree_leaves([value_of(each) for each in (node, *node.all_input_nodes)]):
            if isinstance(value, torch.Tensor):
                if value.device.type != "cpu" or value.layout != torch.strided:
                    return "only dense tensors on the CPU are handed over"
                if value.dtype not in _DTYPES:
                    return f"{value.dtype} is not handed over"
            if isinstance(value, torch.SymFloat | torch.SymBool):
                return "symbolic floats and bools are not handed over"
            if isinstance(value, torch.Tensor | torch.SymInt) and free_unbacked_symbols(value):
                return "it has a size that depends on data"
        if flaw := _flaw_in_export(node):
            return f"its ONNX form {flaw}"
        if not any(map(translates, (node.target, *candidates_for(node)))):
            return "PyTorch can't export it to ONNX"
        return None


class AskedThroughOnnx(Support):
    """Exports one node of each kind, and takes it if the backend takes all the ONNX nodes that it becomes.

    `answers` holds a reason or None for each kind of node, and outlives this object.
    """

    def __init__(self, backend: Any, answers: dict[str, str | None]) -> None:
        self._backend, self._answers = backend, answers

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, FxOp)
        if (kind := _kind(op)) not in self._answers:
            key = cache.key("answer", self._backend.cache_identity(), torch.__version__, kind)
            if self._backend.version is None:
                self._answers[kind] = self._refusal(op)
            elif (stored := cache.load(key)) is not None:
                self._answers[kind] = stored["refusal"]
            else:
                self._answers[kind] = self._refusal(op)
                cache.store(key, {"refusal": self._answers[kind]})
        reason = self._answers[kind]
        return Verdict(reason is None, reason or f"{self._backend.name} takes {op.type}")

    def _refusal(self, op: FxOp) -> str | None:
        node = op.node
        if "val" not in node.meta and value_of(node) is None:
            return f"it has no recorded shapes, so {self._backend.name} can't be asked; use torch.export"
        if not op.outputs:
            return None  # a size or an assertion, which goes with the nodes around it
        fed = [each for each in node.all_input_nodes if op.program.state_behind(each) is None]
        try:
            model = simplified(as_onnx(_alone(op), fed))
        except Failure as failure:
            return failure.detail
        refused = make_plan(OnnxView(model), Target([self._backend])).fallback
        return f"it becomes a {refused[0].op} in ONNX: {refused[0].reason}" if refused else None


def _flaw_in_export(node: Node) -> str | None:
    names, result = names_of(node)[1], value_of(node)
    is_quotient = not set(_ROUNDED_QUOTIENTS).isdisjoint(names) or ("div" in names and argument(node, "rounding_mode"))
    if is_quotient and isinstance(result, torch.Tensor) and result.is_floating_point():
        return "rounds the quotient first"
    return next((flaw for flaw, ops in _FLAWS.items() if not set(ops).isdisjoint(names)), None)


def _kind(op: FxOp) -> str:
    """Equal for nodes that a runtime is expected to treat alike."""
    operands = [each and (each.dtype, each.constant, [dim is None for dim in each.shape or ()]) for each in op.inputs]
    settings = pytree.tree_map_only(int, lambda number: min(number, 2), (op.node.args, op.node.kwargs))
    return cache.digest(op.type, operands, map_arg(settings, lambda _: "node"), [each.type for each in op.nested_ops()])


def _alone(op: FxOp) -> GraphModule:
    """A module of just this node, which holds the weights that it reads."""
    graph, read = Graph(), op.node.all_input_nodes
    copies = {each: graph.placeholder(each.name) for each in read if not is_body(each)}
    inputs = list(copies)
    copies |= {each: graph.node_copy(each) for each in read if is_body(each)}
    graph.output(graph.node_copy(op.node, copies.__getitem__))
    module = GraphModule(cast(Any, op.node.graph.owning_module), graph)
    bind_inputs(module, [op.program.state_behind(each) for each in inputs])
    return module
