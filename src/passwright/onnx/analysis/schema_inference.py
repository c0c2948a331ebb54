"""The inference that comes with an op's schema, trusted as far as it agrees with onnxruntime's kernels."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

import onnx
from passwright.onnx.analysis.facts import MAX_ELEMENTS, Fact, Facts
from passwright.onnx.analysis.sizes import Size
from passwright.onnx.graph.operators import attribute, schema
from passwright.onnx.graph.walk import is_standard, lone_proto, subgraphs
from passwright.onnx.io.reference_session import session_from

_INFERRED_BY_RUNTIME = frozenset(
    """Attention BiasGelu DequantizeLinear DynamicQuantizeMatMul EmbedLayerNormalization FastGelu FusedConv FusedGemm
    FusedMatMul GatherBlockQuantized Gelu MatMulIntegerToFloat MatMulNBits QGemm QLinearAdd QLinearAveragePool
    QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QuantizeLinear
    QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization""".split()  # noqa: SIM905
)
"""The ops of the domain com.microsoft for which onnxruntime's inference is known to be right."""


def infer_by_onnx(node: ir.Node, facts: Facts) -> list[Fact]:
    found = schema(node.op_type, node.domain, facts.opsets.get(node.domain, 1))
    inferred: list[Fact | None] = [None] * len(node.outputs)
    if not subgraphs(node) and not any(each.is_ref() for each in node.attributes.data.values()):
        with contextlib.suppress(Exception):  # they raise many kinds, for untyped inputs above all
            if found:
                inferred = _ask_onnx(found, node, facts)
            elif node.domain == "com.microsoft" and node.op_type in _INFERRED_BY_RUNTIME:
                inferred = _ask_onnxruntime(node, facts)
    return [fact or _annotated(node, value, facts) for fact, value in zip(inferred, node.outputs)]


def _annotated(node: ir.Node, value: ir.Value, facts: Facts) -> Fact:
    """Take a value's dtype and rank from its annotation. Its dimensions may be stale, so they stay open."""
    if not isinstance(value.type, ir.TensorType) or facts.opsets is not facts.model.opset_imports:
        return Fact()
    dims: Any = None if value.shape is None or not node.domain else (None,) * len(value.shape)
    return Fact(value.dtype, dims)


class _LoneNode(NamedTuple):
    """A node with all that is known of its inputs, by their names."""

    proto: onnx.NodeProto
    types: dict[str, onnx.TypeProto]
    data: dict[str, onnx.TensorProto]
    imports: list[onnx.OperatorSetIdProto]
    symbols: Mapping[Any, Size]
    """The dynamic dimensions, by the names that they have in `types`."""


def _lone(node: ir.Node, facts: Facts) -> _LoneNode:
    proto, types, data, symbols = lone_proto(node), {}, {}, {}
    for name, value in zip(proto.input, node.inputs):
        if value is not None:
            dims = facts[value].dims
            symbols.update({dim.text: dim for dim in dims or () if isinstance(dim, Size)})
            shape = None if dims is None else [dim if isinstance(dim, int) else dim.text for dim in dims]
            types[name] = onnx.helper.make_tensor_type_proto(facts.dtype(value), shape)
            if (tensor := facts.tensor(value)) is not None and tensor.size <= MAX_ELEMENTS:
                data[name] = ir.serde.serialize_tensor(tensor)
    return _LoneNode(proto, types, data, [onnx.helper.make_opsetid(*each) for each in facts.opsets.items()], symbols)


def _ask_onnxruntime(node: ir.Node, facts: Facts) -> list[Fact | None]:
    proto, types, _, imports, symbols = _lone(node, facts)
    inputs = [onnx.helper.make_value_info(name, kind) for name, kind in types.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    graph = onnx.GraphProto(name="lone", node=[proto], input=inputs, output=outputs)
    declared = _outputs_of(onnx.ModelProto(ir_version=8, graph=graph, opset_import=imports).SerializeToString())

    def as_fact(kind: str, shape: list[Any]) -> Fact:
        dims: Any = tuple(dim if isinstance(dim, int) else symbols.get(dim) for dim in shape)
        # It shows an unknown rank as it shows a scalar.
        return Fact(ir.DataType[re.sub(r"tensor\((\w+)\)", r"\1", kind).upper()], dims or None)

    return [as_fact(*declared[name]) if name else None for name in proto.output]


@functools.lru_cache(1024)
def _outputs_of(model: bytes) -> dict[str, tuple[str, list[Any]]]:
    return {each.name: (each.type, each.shape) for each in session_from(model, threads=1).get_outputs()}


def _ask_onnx(found: onnx.defs.OpSchema, node: ir.Node, facts: Facts) -> list[Fact | None]:
    proto, types, data, imports, symbols = _lone(node, facts)
    results = onnx.shape_inference.infer_node_outputs(found, proto, types, data, opset_imports=imports)

    def as_fact(result: onnx.TypeProto | None) -> Fact | None:
        if result is None or not result.tensor_type.elem_type:
            return None
        kind = result.tensor_type
        dims: Any = tuple(d.dim_value if d.HasField("dim_value") else symbols.get(d.dim_param) for d in kind.shape.dim)
        sure = _reliable_axes(node, len(dims), is_dynamic=bool(symbols))
        dims = (*dims[:sure], *[None] * len(dims[sure:]))
        has_rank = kind.HasField("shape") and not is_standard(node, "Squeeze")  # they differ on empty axes
        return Fact(ir.DataType(kind.elem_type), dims if has_rank else None)

    return [as_fact(results.get(name)) for name in proto.output]


def _reliable_axes(node: ir.Node, rank: int, *, is_dynamic: bool) -> int:
    """How many leading dimensions of ONNX's answer are what onnxruntime computes."""
    if is_standard(node, "AveragePool", "LpPool", "MaxPool", "Conv", "ConvTranspose"):
        # They differ on a last window that starts in the padding, and on dilating or growing under automatic padding.
        dilated = max(attribute(node, "dilations", ()), default=1) > 1 and "auto_pad" in node.attributes
        grown = node.op_type == "ConvTranspose" and attribute(node, "auto_pad", "").startswith("SAME")
        return 2 if dilated or grown or attribute(node, "ceil_mode", 0) else rank
    if is_standard(node, "Einsum"):
        return 0
    # Its inference for Attention computes with a dynamic dimension as if it were 0.
    return 0 if is_dynamic and node.op_type.endswith("Attention") else rank
