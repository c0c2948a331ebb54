"""Preparing a quantised model for a backend that takes each op together with its Q and DQ nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import static
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import both_ways, made_by
from passwright.onnx.rewriting.patterns import rule
from passwright.passes.errors import Unknown
from passwright.passes.rules import Rule
from passwright.planning.scheduling.schedule import FALLBACK

_FLOAT = ir.DataType.FLOAT
_IN_RUNTIMES_DOMAIN = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid", "Softmax")
_ON_LEVELS = (
    "QLinearConv",
    "QLinearMatMul",
    "com.microsoft:QGemm",
    *(f"com.microsoft:QLinear{kind}" for kind in _IN_RUNTIMES_DOMAIN),
)


@rule()
def copy_dequantize(node: ir.Node, op: Builder) -> Replacement:
    """Each reader of a DequantizeLinear gets a copy of its own, so that a refused reader holds back no other."""

    def own(value: ir.Value | None) -> ir.Value | None:
        maker = made_by(value, "DequantizeLinear")
        is_shared = value and maker and use_count(value) > node.inputs.count(value)
        return op.copy(maker, *maker.inputs) if maker and is_shared else value

    operands = tuple(map(own, node.inputs))
    return op.copy(node, *operands) if operands != node.inputs else None


def _is_refused(node: ir.Node, op: Builder) -> bool:
    return op.target is not None and op.target.lane_for([OnnxOp(node, op.facts)]) == FALLBACK


def _dequantised(op: Builder, levels: Any, scale: Any, zero: Any, *, axis: int = 0) -> Any:
    """`axis` is the one along which the scale may vary."""
    return op.DequantizeLinear(levels, scale, zero, axis=axis if op.dims(scale) not in ((), (1,)) else None)


def _float_bias(op: Builder, bias: ir.Value | None, *scales: Any) -> Any:
    if bias is None:
        return None
    scale = np.asarray(np.multiply(*map(op.array, scales)), np.float32)
    return _dequantised(op, bias, op.constant(scale), op.constant(np.zeros(scale.shape, np.int32)))


def _own_attributes(node: ir.Node) -> dict[str, Any]:
    if attribute(node, "channels_last", 0):
        raise Unknown("its channels are last")
    return {name: each for name, each in node.attributes.items() if name not in ("channels_last", "opset")}


@rule(*_ON_LEVELS)
def integer_op_between_q_and_dq(node: ir.Node, op: Builder) -> Replacement:
    """A refused op on quantised integers, such as QLinearConv, is its float op between DQ and Q nodes.

    It may round a tie the other way.
    """
    if not _is_refused(node, op):
        return None
    kind, given = node.op_type.removeprefix("QLinear").removeprefix("Q"), [*node.inputs, None, None, None]
    x, result = given[:3], given[3:5]
    if kind == "Concat":
        result = given[:2]
        operands = [_dequantised(op, *given[at : at + 3]) for at in range(2, len(node.inputs), 3)]
    elif kind == "Conv":
        result = given[6:8]
        operands = [_dequantised(op, *x), _dequantised(op, *given[3:6]), _float_bias(op, given[8], x[1], given[4])]
    elif kind == "Gemm":
        result, axis = given[7:9], 0 if attribute(node, "transB", 0) else 1
        if attribute(node, "alpha", 1.0) != 1:
            return None
        weight = _dequantised(op, *given[3:6], axis=axis)
        operands = [_dequantised(op, *x), weight, _float_bias(op, given[6], x[1], given[4])]
    elif kind in ("Add", "MatMul", "Mul"):
        result = given[6:8]
        operands = [_dequantised(op, *x), _dequantised(op, *given[3:6], axis=len(op.dims(given[3])) - 1)]
    elif kind == "Softmax" and (attribute(node, "opset") < 13) != (op.opset < 13):
        return None
    else:
        operands = [_dequantised(op, *x)]
    computed = op.build(kind, *operands, **_own_attributes(node))
    if result[0] is None:
        return computed
    return op.QuantizeLinear(computed, result[0], result[1] or np.zeros((), op.dtype(node.outputs[0]).numpy()))


def _float_weight(op: Builder, levels: Any, scale: np.ndarray, zero: ir.Value | None, axis: int) -> Any:
    """The weight that quantised levels stand for. Its scale and zero point may vary along `axis`."""
    tensor, shape = op.facts.tensor(levels), static(op.dims(levels))
    if tensor is None or scale.size not in (1, shape[axis]):
        raise Unknown("its weight is no constant with a scale for each channel")
    spread = [-1 if at == axis % len(shape) else 1 for at in range(len(shape))]
    offset, step = (np.zeros(1) if zero is None else op.array(zero)).reshape(spread), scale.reshape(spread)
    return op.constant(weights.derived(lambda q: (q.astype(np.float32) - offset) * step, [tensor], _FLOAT, shape))


@rule("Mul")
def dynamic_quantisation_in_floats(node: ir.Node, op: Builder) -> Replacement:
    """A refused MatMulInteger or ConvInteger on dynamically quantised values is the float op on the values."""
    for scaled, scale in both_ways(node):
        integer = (cast := made_by(scaled, "Cast")) and made_by(cast.inputs[0], "ConvInteger", "MatMulInteger")
        quantiser = integer and made_by(integer.inputs[0], "DynamicQuantizeLinear")
        if not (integer and quantiser and (product := made_by(scale, "Mul")) and _is_refused(integer, op)):
            continue
        steps = [other for own, other in both_ways(product) if own is quantiser.outputs[1]]
        if not steps or optional_input(integer, 2) is not quantiser.outputs[2]:
            continue
        step, is_conv = op.array(steps[0]), integer.op_type == "ConvInteger"
        # The scale of a channel must meet that channel's axis of the result.
        behind = len(op.dims(integer.inputs[1])) - 2 if is_conv else 0
        if step.size > 1 and step.shape[-behind - 1 :] != (step.size, *[1] * behind):
            continue
        weight = _float_weight(op, integer.inputs[1], step, optional_input(integer, 3), 0 if is_conv else -1)
        return op.build("Conv" if is_conv else "MatMul", quantiser.inputs[0], weight, **_own_attributes(integer))
    return None


@rule("com.microsoft:DynamicQuantizeMatMul", "com.microsoft:MatMulIntegerToFloat")
def fused_dynamic_quantisation_in_floats(node: ir.Node, op: Builder) -> Replacement:
    """The same for the two ops into which onnxruntime fuses those."""
    given = [*node.inputs, None, None, None]
    x, levels, scale, zero, bias = given[:5]
    if node.op_type == "MatMulIntegerToFloat":
        quantiser = made_by(x, "DynamicQuantizeLinear")
        if quantiser is None or (given[2], given[4]) != tuple(quantiser.outputs[1:]):
            return None
        x, scale, zero, bias = quantiser.inputs[0], given[3], given[5], given[6]
    if not _is_refused(node, op):
        return None
    product = op.MatMul(x, _float_weight(op, levels, op.array(scale), zero, -1))
    return product if bias is None else op.Add(product, bias)


def for_refused_integer_ops() -> list[Rule]:
    """These are not exact, so they are made only where the error is measured."""
    return [integer_op_between_q_and_dq, dynamic_quantisation_in_floats, fused_dynamic_quantisation_in_floats]
