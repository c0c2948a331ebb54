"""Telling which nodes a runtime will treat alike, so that it is asked about one of them only."""

import onnx_ir as ir

from passwright.backends import cache
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph import weights
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.graph.operators import BROADCASTING, REDUCTIONS, RESHAPES, UNARY
from passwright.onnx.graph.walk import is_standard, subgraphs
from passwright.onnx.lowering.ranks import has_high_rank
from passwright.onnx.rewriting.conditions import inputs

_FEW_NUMBERS = 10
_WORD_SIZED = (ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64)
_PLAIN = (UNARY | BROADCASTING | REDUCTIONS | RESHAPES) | frozenset(
    """ArgMax ArgMin BatchNormalization Clip Concat Conv DequantizeLinear Expand Gather GatherElements GatherND Gemm
    GlobalAveragePool Identity InstanceNormalization LayerNormalization LogSoftmax MatMul PRelu QuantizeLinear
    RMSNormalization ScatterND Shape Slice Softmax Split Tile TopK Transpose""".split()  # noqa: SIM905
)
"""Compilers are known to get these right at any size, or else the op needs real inputs to be tried on."""


def is_plain(op: OnnxOp) -> bool:
    """Whether a compiler that takes the node can be trusted to compute it."""
    if op.type == "Cast":
        return op.facts[op.node.inputs[0]].dtype in _WORD_SIZED
    return op.type in _PLAIN


def kind_of(op: OnnxOp, *, is_fussy: bool) -> str:
    """Equal for nodes that a runtime is expected to treat alike.

    A compiler that `is_fussy` decides by the exact sizes, except on plain ops of a low rank.
    """
    if is_fussy and (has_high_rank(op.node, op.facts) or not is_plain(op)):
        return signature_of(op)

    def operand(value: ir.Value) -> object:
        dtype, dims, _ = op.facts[value]
        tensor = op.facts.tensor(value)
        steers = tensor is not None and tensor.dtype == ir.DataType.INT64 and tensor.size <= _FEW_NUMBERS
        signs = sorted({int(each) < 0 for each in op.facts.array(value).flat}) if steers else tensor is not None
        return dtype, None if dims is None else [isinstance(dim, int) for dim in dims], signs

    return _digest(op, [value and operand(value) for value in op.node.inputs])


def signature_of(op: OnnxOp) -> str:
    """Equal, in any model, for nodes that differ only in their names and their weights."""

    def operand(value: ir.Value) -> object:
        dtype, dims, _ = op.facts[value]
        tensor = op.facts.tensor(value)
        contents = weights.content(tensor) if tensor is not None and tensor.size <= _FEW_NUMBERS else tensor is not None
        return dtype, None if dims is None else [dim if isinstance(dim, int) else None for dim in dims], contents

    return _digest(op, [value and operand(value) for value in op.node.inputs])


def _digest(op: OnnxOp, operands: list[object]) -> str:
    node = op.node
    attributes = {name: key for name, key in attribute_key(node) if isinstance(key, str)}  # type: ignore[attr-defined]
    bodies = [inner.op_type for body in subgraphs(node) for inner in body.all_nodes()]
    grids = [_grid_kind(each, op) for each in unit_of(op) if each is not node]
    return cache.digest(
        op.type, op.opset, attributes, bodies, operands, [each.name != "" for each in node.outputs], grids
    )


def unit_of(op: OnnxOp) -> list[ir.Node]:
    """The node and, if it is quantised, its DQ and Q nodes, with which it is taken or refused. In running order."""
    if is_standard(op.node, "DequantizeLinear", "QuantizeLinear") or not op.is_quantised():
        return [op.node]
    before = (maker for maker in op.node.predecessors() if is_standard(maker, "DequantizeLinear"))
    return [*before, op.node, *(user for user in op.node.successors() if is_standard(user, "QuantizeLinear"))]


def _grid_kind(node: ir.Node, op: OnnxOp) -> object:
    integers = node.outputs[0] if node.op_type == "QuantizeLinear" else inputs(node)[0]
    scale_dims = op.facts[inputs(node)[1]].dims
    return op.facts[integers].dtype, op.facts.tensor(integers) is not None, scale_dims and len(scale_dims)
