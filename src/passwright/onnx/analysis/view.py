"""An ONNX model as the planner sees it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir
from onnx_ir import Model, Value

import onnx
from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.facts import ANONYMOUS, Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.sizes import Size, estimate, symbols
from passwright.onnx.graph import weights
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.graph.operators import MOVED_TO_INPUT, schema
from passwright.onnx.graph.quantisation import converts_at_edge
from passwright.onnx.graph.walk import all_graphs, inner_nodes, is_standard, label, op_name, reads, source_module
from passwright.passes.errors import Unknown
from passwright.planning.support import op_key
from passwright.planning.view import NOMINAL_SIZE, OUTSIDE, Flow, GraphView, Op, Operand

PARTITION_DOMAIN = "passwright."
"""Followed by the backend's name, this is the domain of a fused partition."""
_FEW_NUMBERS = 8


class OnnxOp(Op):
    __slots__ = ("facts", "name", "node", "type")

    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self.node, self.facts = node, facts
        self.name, self.type = label(node), op_name(node)

    @property
    def aliases(self) -> tuple[str, ...]:
        return _aliases(self.node.domain, self.node.op_type)

    @property
    def inputs(self) -> Sequence[Operand | None]:
        return [None if value is None else self._operand(value) for value in self.node.inputs]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [self._operand(value) for value in self.node.outputs if value.name != ""]

    @property
    def source(self) -> str | None:
        return source_module(self.node)

    @property
    def domain(self) -> str:
        return str(self.node.domain)

    @property
    def opset(self) -> int | None:
        return self.facts.opsets.get(self.node.domain)

    def attribute(self, name: str) -> object:
        if (given := self.node.attributes.get(name)) is not None:
            return given.value
        if name in MOVED_TO_INPUT.get(self.type, ()):
            with contextlib.suppress(Unknown):
                if (argument := self.facts.argument(self.node, name)) is not None:
                    return argument
        found = schema(self.node.op_type, self.node.domain, self.opset or 1)
        if found is None or name not in found.attributes:
            return None
        if (default := found.attributes[name].default_value).name:
            return ir.serde.deserialize_attribute(default).value
        # The standard gives these defaults in prose only, as they depend on the rank.
        shape = self._operand(self.node.inputs[0]).shape if self.node.inputs else None
        if shape is not None and name in ("strides", "dilations", "pads"):
            return (0,) * 2 * (len(shape) - 2) if name == "pads" else (1,) * (len(shape) - 2)
        if name == "kernel_shape" and len(self.node.inputs) > 1:
            return (self._operand(self.node.inputs[1]).shape or ())[2:]
        return None

    def _operand(self, value: ir.Value) -> Operand:
        dtype, dims, _ = self.facts[value]
        shape = None if dims is None else tuple(dim if isinstance(dim, int) else None for dim in dims)
        return Operand(_dtype_name(dtype), shape, self.facts.tensor(value) is not None)

    def dynamic_dimensions(self) -> Sequence[str]:
        values = filter(None, (*self.node.inputs, *self.node.outputs))
        mentioned = {atom for value in values for dim in self.facts[value].dims or () for atom in symbols(dim)}
        return [
            f"{_declared_name(value, axis)} of {value.name}"
            for dim, (value, axis) in self.facts.origins.items()
            if isinstance(dim, Size) and value.is_graph_input() and dim.atom in mentioned
        ]

    def signature(self) -> tuple[object, ...]:
        """Equal for nodes without bodies that differ only in their names and their weights."""
        tensors = [self.facts.tensor(value) for value in self.node.inputs]
        constants = tuple(each and (weights.content(each) if each.size <= _FEW_NUMBERS else True) for each in tensors)
        operands = tuple(value and self.facts[value] for value in self.node.inputs)
        return op_name(self.node), attribute_key(self.node), operands, constants, len(self.node.outputs)

    def converts_at_edge(self) -> bool:
        return converts_at_edge(self.node)

    def is_quantised(self) -> bool:
        def floats(values: Iterable[Value | None]) -> list[Value]:
            return [v for v in values if v and (dtype := self.facts[v].dtype) and dtype.is_floating_point()]

        if self.node.op_type in ("DequantizeLinear", "QuantizeLinear"):
            return True
        settings = self.node.op_type in ("Clip", "Pad", "Resize")  # their bounds, fills and scales stay floats
        makers = [value.producer() for value in floats(self.node.inputs[: 1 if settings else None])]
        results = floats(self.node.outputs)
        return (
            all(maker and maker.op_type == "DequantizeLinear" for maker in makers)
            and not any(value.is_graph_output() for value in results)
            and all(user.op_type == "QuantizeLinear" for value in results for user in value.consumers())
        )

    def nested_ops(self) -> Iterable[Op]:
        if not self.node.attributes.data:
            return ()
        inner = [OnnxOp(node, self.facts) for node in inner_nodes(self.node) if not is_standard(node, "Constant")]
        return [*inner, *(called for op in inner for called in op.called_ops())]

    def called_ops(self) -> Iterable[Op]:
        return list(self._called()) if self.facts.model.functions else ()

    def _called(self) -> Iterator[Op]:
        model, pending, seen = self.facts.model, [self.node], set()
        while pending:
            function = model.functions.get(pending.pop().op_identifier())
            if function is not None and function.identifier() not in seen:
                seen.add(function.identifier())
                facts = facts_about(model, function.opset_imports)
                for node in function.all_nodes():
                    pending.append(node)
                    if not is_standard(node, "Constant") and node.op_identifier() not in model.functions:
                        yield OnnxOp(node, facts)

    def barred(self) -> str | None:
        return "it is a partition already" if self.node.domain.startswith(PARTITION_DOMAIN) else None


def _declared_name(value: Value, axis: int) -> str:
    name = "" if value.shape is None else str(value.shape[axis])
    return name if name.isidentifier() and name not in ANONYMOUS else f"axis {axis}"


@functools.cache
def _aliases(domain: str, op_type: str) -> tuple[str, ...]:
    """A bare name stands for an op of another domain only where no standard op has that name."""
    if not domain:
        return (op_type.lower(),)
    qualified = f"{domain}:{op_type}".lower(), f"{domain}.{op_type}".lower()
    return qualified if onnx.defs.has(op_type) else (*qualified, op_type.lower())


@functools.cache
def _dtype_name(dtype: ir.DataType | None) -> str | None:
    return None if not dtype else "string" if dtype == ir.DataType.STRING else str(dtype.numpy().name)


@functools.cache
def _standard_ops() -> dict[str, str]:
    return {each.name.lower(): each.name for each in onnx.defs.get_all_schemas()}


class OnnxView(GraphView):
    ir = "onnx"

    def __init__(self, model: Model) -> None:
        self.model, self.facts = model, facts_about(model)

    @functools.cached_property
    def ops(self) -> list[Op]:  # type: ignore[override]
        return [OnnxOp(node, self.facts) for node in self.model.graph if not is_standard(node, "Constant")]

    @functools.cached_property
    def predecessors(self) -> list[list[int]]:  # type: ignore[override]
        makers = {value: number for number, op in enumerate(self.ops) for value in op.node.outputs}
        return [list({makers[value]: None for value in reads(op.node) if value in makers}) for op in self.ops]

    def flows(self) -> list[Flow]:
        return self._flows

    @functools.cached_property
    def _flows(self) -> list[Flow]:
        graph = self.model.graph
        flows = {value: Flow(value, OUTSIDE, []) for value in graph.inputs if not value.is_initializer()}
        for number, op in enumerate(self.ops):
            for value in dict.fromkeys(reads(op.node)):
                if value in flows:
                    flows[value].consumers.append(number)
            flows.update({value: Flow(value, number, []) for value in op.node.outputs})
        for value in graph.outputs:
            if value in flows:
                flows[value].consumers.append(OUTSIDE)
        return [flow for flow in flows.values() if flow.consumers]

    def nbytes(self, value: Value) -> int:
        dtype = self.facts[value].dtype
        width = dtype.itemsize if dtype and dtype != ir.DataType.STRING else 4
        return math.ceil(math.prod(self._nominal(value)) * width)

    def work(self, index: int) -> int:
        node = self.ops[index].node
        elements = sum(math.prod(self._nominal(value)) for value in node.outputs)
        if is_standard(node, "ConvTranspose"):
            return math.prod([*self._nominal(node.inputs[0]), *self._nominal(node.inputs[1])[1:]])
        if is_standard(node, "Conv", "ConvInteger"):
            return elements * math.prod(self._nominal(node.inputs[1])[1:])
        if is_standard(node, "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"):
            return elements * math.prod(self._nominal(node.inputs[0])[-1:])
        return elements

    def check_op_names(self, names: Iterable[str], table: str) -> None:
        known = _standard_ops()
        unknown = [name for name in names if ":" not in op_key(name) and op_key(name) not in known]
        if unknown:
            nodes = (node for graph in all_graphs(self.model) for node in graph)
            present = {alias for node in nodes for alias in _aliases(node.domain, node.op_type)}
            for name in unknown:
                if op_key(name) not in present:
                    hint = suggestion(name, known.values()) or "; write an op of another domain as domain:Op"
                    raise InputError(f"'{table}' lists '{name}', which is no ONNX operator{hint}")

    def _nominal(self, value: Value) -> list[int]:
        dims = self.facts[value].dims
        return [NOMINAL_SIZE] if dims is None else [max(0, estimate(dim, NOMINAL_SIZE)) for dim in dims]
