"""ONNX's own inference for one node, trusted as far as it agrees with onnxruntime."""

from typing import Any

import onnx_ir as ir

import onnx
from passwright.onnx.analysis.facts import MAX_ELEMENTS, Fact, Facts
from passwright.onnx.analysis.sizes import Size
from passwright.onnx.graph.operators import attribute, schema
from passwright.onnx.graph.walk import is_standard, lone_proto, subgraphs


def infer_by_onnx(node: ir.Node, facts: Facts) -> list[Fact]:
    found = schema(node.op_type, node.domain, facts.opsets.get(node.domain, 1))
    inferred: list[Fact | None] = [None] * len(node.outputs)
    if found and not subgraphs(node) and not any(each.is_ref() for each in node.attributes.data.values()):
        try:
            inferred = _ask_onnx(found, node, facts)
        except Exception:  # it raises many kinds, for untyped inputs above all
            inferred = [None] * len(node.outputs)
    return [fact or _annotated(node, value, facts) for fact, value in zip(inferred, node.outputs)]


def _annotated(node: ir.Node, value: ir.Value, facts: Facts) -> Fact:
    """For an op that nothing can infer. Dimensions go stale when a model is made dynamic; dtypes and ranks don't."""
    if not isinstance(value.type, ir.TensorType) or facts.opsets is not facts.model.opset_imports:
        return Fact()
    dims: Any = None if value.shape is None or not node.domain else (None,) * len(value.shape)
    return Fact(value.dtype, dims)


def _ask_onnx(found: onnx.defs.OpSchema, node: ir.Node, facts: Facts) -> list[Fact | None]:
    proto, types, data, symbols = lone_proto(node), {}, {}, {}
    for name, value in zip(proto.input, node.inputs):
        if value is not None:
            dims = facts[value].dims
            symbols.update({dim.text: dim for dim in dims or () if isinstance(dim, Size)})
            shape = None if dims is None else [dim if isinstance(dim, int) else dim.text for dim in dims]
            types[name] = onnx.helper.make_tensor_type_proto(facts.dtype(value), shape)
            if (tensor := facts.tensor(value)) is not None and tensor.size <= MAX_ELEMENTS:
                data[name] = ir.serde.serialize_tensor(tensor)
    imports = [onnx.helper.make_opsetid(*entry) for entry in facts.opsets.items()]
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
