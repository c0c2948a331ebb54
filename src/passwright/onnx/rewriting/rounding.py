"""Where a rewrite may round differently, because nothing after it can turn one rounding step into a large error."""

from typing import Any

import onnx_ir as ir

from passwright.onnx.graph.operators import REDUCTIONS, RESHAPES, UNARY
from passwright.onnx.graph.walk import all_graphs, label, op_name, subgraphs
from passwright.onnx.rewriting.builder import Builder
from passwright.onnx.rewriting.conditions import WIDE_FLOATS
from passwright.passes.errors import Unknown

_CONTINUOUS = (UNARY - {"Ceil", "Floor", "Round", "Sign", "ThresholdedRelu"}) | REDUCTIONS | RESHAPES | frozenset(
    """Add AveragePool BatchNormalization Clip Col2Im Concat ConcatFromSequence CumSum DFT DepthToSpace Det Div Einsum
    Expm1 GeGLU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample Identity LRN Log1p LpNormalization
    LpPool Max MaxPool Mean MeanVarianceNormalization Min Mul Optional OptionalGetElement PRelu Pow RotaryEmbedding STFT
    SequenceAt SequenceConstruct SequenceInsert SpaceToDepth Sub Sum SwiGLU Transpose Where com.microsoft:BiasGelu
    com.microsoft:FastGelu com.microsoft:Gelu com.microsoft:QuickGelu com.microsoft:RotaryEmbedding""".split()  # noqa: SIM905
)  # fmt: skip
"""A small change of any float input is a small change of the output."""

_CONTINUOUS_IN_DATA = frozenset(
    """CenterCropPad Compress Dropout Expand Gather GatherElements GatherND Pad Resize ReverseSequence RoiAlign
    ScatterElements ScatterND Slice Split SplitToSequence TensorScatter Tile Trilu Upsample""".split()  # noqa: SIM905
)
"""The same, but for a Resize's scales and the like, which decide a shape."""

_ENDS = frozenset(
    """Attention Conv ConvTranspose EyeLike GRU Gemm GroupNormalization InstanceNormalization LSTM LayerNormalization
    LogSoftmax MatMul RMSNormalization RNN RandomNormalLike RandomUniformLike Shape Size Softmax
    IsInf IsNaN SimplifiedLayerNormalization
    com.microsoft:Attention com.microsoft:GroupQueryAttention com.microsoft:MatMulNBits com.microsoft:MultiHeadAttention
    com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization""".split()  # noqa: SIM905
)
"""These read only a shape or whether a number is finite, or sum many elements, after which none is on a step."""


def require_smooth_users(node: ir.Node, op: Builder) -> None:
    """Give up a rewrite that rounds differently, unless every op after it is known to be continuous.

    A model that quantises activations has steps everywhere, so it gets bit-exact rewrites only.
    """
    memo = op.memo(require_smooth_users)
    if not memo:
        nodes = [each for graph in all_graphs(op.facts.model) for each in graph]
        memo["quantises"] = any(_quantises_activations(each, op) for each in nodes)
        memo["owners"] = {body: each for each in nodes for body in subgraphs(each)}
    if memo["quantises"]:
        raise Unknown("it would round differently, in a model that quantises activations")
    if (step := _step_after(node, op, memo)) is not None:
        raise Unknown(f"it would round differently, which the {op_name(step)} '{label(step)}' after it could show")


def _quantises_activations(node: ir.Node, op: Builder) -> bool:
    is_quantiser = node.op_type == "QuantizeLinear" or node.op_type.startswith("DynamicQuantize")
    return is_quantiser and not op.is_constant(node.inputs[0])


def _step_after(node: ir.Node, op: Builder, memo: dict[Any, Any]) -> ir.Node | None:
    """A node that may jump when this one's result moves. What is found stays true, as rewrites keep the meaning."""
    origins: dict[ir.Value, ir.Value | None] = dict.fromkeys(node.outputs)
    pending = list(origins)
    while pending:
        value: ir.Value | None = pending.pop()
        assert value is not None
        step, onward = (memo[value], []) if value in memo else _users(value, op, memo["owners"])
        if step is not None:
            while value is not None:
                memo[value], value = step, origins[value]
            return step
        pending += [each for each in onward if each not in origins]
        origins.update({each: value for each in onward if each not in origins})
    memo.update(dict.fromkeys(origins))
    return None


def _users(value: ir.Value, op: Builder, owners: dict[ir.Graph, ir.Node]) -> tuple[ir.Node | None, list[ir.Value]]:
    """The first user that is not continuous in the value, and else the values that move with it."""
    onward: list[ir.Value] = []
    users = [(user, position) for user, position in value.uses() if user.graph is not None]
    if value.is_graph_output() and value.graph is not op.facts.model.graph:
        if value.graph not in owners:  # a function's callers are not known
            return value.producer(), []
        users.append((owners[value.graph], 0))
    for user, position in users:
        kind = op_name(user)
        if kind in ("If", "Loop", "Scan"):
            onward += [*user.outputs, *(each for body in subgraphs(user) for each in body.inputs)]
        elif kind in ("ArgMax", "ArgMin", "TopK") and op.facts[value].dtype in WIDE_FLOATS:
            if kind == "TopK":  # its values move; near ties, which move an index, are common only among narrow floats
                onward.append(user.outputs[0])
        elif kind in ("Cast", "CastLike"):
            if position > 0:  # only its dtype is read
                continue
            dtype = op.facts[user.outputs[0]].dtype
            if not (dtype and dtype.is_floating_point() and dtype.bitwidth > 8):
                return user, []
            onward += user.outputs
        elif kind in ("Resize", "Upsample") and position > 0:
            return user, []
        elif kind in _CONTINUOUS or kind in _CONTINUOUS_IN_DATA:
            onward += user.outputs
        elif kind not in _ENDS:
            return user, []
    return None, [each for each in onward if (dtype := op.facts[each].dtype) is None or dtype.is_floating_point()]
