"""Guards: further outputs of a piece that tell, on each call, whether it met values that its runtime gets wrong."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.flows import Condition, conditions_of_use
from passwright.onnx.graph.operators import COMPARISONS, RESHAPES, attribute
from passwright.onnx.graph.walk import is_standard, op_name
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rules.control import inline_functions
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled

_FLOAT = ir.DataType.FLOAT
_PICK_AN_EXTREME = ("ArgMax", "ArgMin", "GlobalMaxPool", "Hardmax", "MaxPool", "ReduceMax", "ReduceMin", "Sign", "TopK")
_MAKE_NANS = ("Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Mod", "Pow", "Sqrt")
_KEEP_NANS = (*RESHAPES, "Add", "Concat", "Div", "Identity", "Mul", "ReduceMean", "ReduceSum", "Sub", "Transpose")
_ADD_UP = ("CumSum", "Einsum", "Gemm", "MatMul", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_GROW_INTEGERS = ("Add", "Mul", "Pow", "Sub", "Sum", *_ADD_UP)
_COPY_INTEGERS = (
    *RESHAPES,
    *("Concat", "Expand", "Gather", "GatherElements", "GatherND", "Identity", "Slice", "Split", "Tile", "Transpose"),
    *("ConstantOfShape", "DequantizeLinear", "Shape", "Size"),
)
"""Ops that compute no integer from another. Every other op is guarded on a runtime with `exact_integers`."""
_NEVER_GROW = (*RESHAPES, "Abs", "Cast", "Concat", "Expand", "Max", "Min", "Neg", "Range", "Transpose", "Where")
"""Their results need no guard where their operands have one."""
_EXACT_IN_ONNXRUNTIME = (
    *_COPY_INTEGERS,
    *COMPARISONS,
    *("Abs", "Add", "Cast", "CumSum", "Div", "Mul", "Neg", "Range", "Sub", "Where"),
    *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("ArgMax", "ArgMin", "Clip", "Max", "Min", "Mod", "ReduceMax", "ReduceMin", "Sign", "TopK"),
)
"""Ops that it computes in their own integers, as eager PyTorch does. Others may go through float64, and saturate."""
_EXACT_IN_FLOAT64 = 2**52
"""One bit short of what it holds, as a guard's own sums are rounded."""


class Guards:
    """Adds an output to the model for each kind of value that must be noticed, if the model can meet that kind.

    An element that a Where discards is not noticed: models often compute both branches, one of them out of its domain.
    """

    def __init__(self, model: ir.Model, *, is_exported: bool, loses_nans: bool, exact_integers: int | None) -> None:
        """Guard what a backend says of itself and, if the model `is_exported`, where ONNX runtimes part from eager."""
        self._causes: list[str] = []
        if not (is_exported or loses_nans or exact_integers):
            return
        inline_functions(model)
        editor = self._editor = Editor(model)
        self._conditions = conditions_of_use(model.graph)
        if is_exported or loses_nans:
            nans = [node.inputs[0] for node in editor.nodes if is_standard(node, *_PICK_AN_EXTREME)]
            if loses_nans:
                nans += _sources_of_nans(editor)
            watched = self._last_to_hold([value for value in nans if value and _is_float(value, editor.facts)])
            self._add_output(
                {each: self._as_float(each) for each in watched}, "it met a NaN, which the runtime may lose"
            )
        if exact_integers is not None:
            self._guard_integers(exact_integers, _COPY_INTEGERS)
        elif is_exported:
            self._guard_integers(_EXACT_IN_FLOAT64, _EXACT_IN_ONNXRUNTIME)

    def around(self, compiled: Compiled) -> Compiled:
        """The piece without the further outputs. It raises where one of them is NaN."""
        if not (causes := self._causes):
            return compiled

        def call(feed: Values) -> Sequence[Any]:
            results = compiled(feed)
            for cause, guard in zip(causes, results[-len(causes) :]):
                if math.isnan(guard):
                    raise ArithmeticError(cause)
            return results[: -len(causes)]

        return call

    def _last_to_hold(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Leave out the values whose NaNs are sure to reach another. Each guard takes time, and may break a fusion."""
        watched = {value for value in values if not self._conditions.get(value)}
        seen_later = set[ir.Value | None]()
        for node in reversed(self._editor.nodes):
            if is_standard(node, *_KEEP_NANS) and (node.outputs[0] in watched or node.outputs[0] in seen_later):
                seen_later.update(node.inputs)
        return [value for value in dict.fromkeys(values) if value not in seen_later]

    def _guard_integers(self, limit: int, exact_ops: Collection[str]) -> None:
        """Notice an integer beyond the limit, or beyond its dtype, that any op but the exact ones reads or makes."""
        facts = self._editor.facts
        floats: dict[ir.Value, ir.Value] = {}
        bounded = set[ir.Value]()

        def is_bounded(value: ir.Value) -> bool:
            if (elements := facts[value].elements) is not None:
                return all(abs(each) < limit for each in elements if isinstance(each, int))
            return value in floats or value in bounded or facts[value].dtype == ir.DataType.BOOL

        for node in self._editor.nodes:
            result, operands = node.outputs[0], [value for value in node.inputs if value is not None]
            is_meant_to_round = is_standard(node, "Cast") and _is_float(result, facts)
            is_exact = op_name(node) in exact_ops and not attribute(node, "fmod")  # C's fmod is one of floats
            if not is_exact and facts[result].elements is None and not is_meant_to_round:
                for value in _integers_to_hold(node, facts):
                    if facts.dtype(value).max >= limit and not is_bounded(value):
                        floats[value] = self._as_float(value)
                if _is_computed_integer(result, facts) and (unwrapped := self._unwrapped(node)):
                    floats[result] = unwrapped
            if is_standard(node, *_NEVER_GROW) and all(map(is_bounded, operands)):
                bounded.update(node.outputs)
        beyond = {}
        for value, number in floats.items():
            dtype = facts.dtype(value)
            beyond[value] = self._unless_between(
                number, Interval(max(-limit, dtype.min - 1), min(limit, dtype.max + 1))
            )
        self._add_output(beyond, f"it met an integer beyond {limit:,} or its dtype, which the runtime may get wrong")

    def _unwrapped(self, node: ir.Node) -> ir.Value | None:
        """Compute a node's integers in floats, where nothing wraps around. None if they can't outgrow its operands."""
        insert, facts = self._editor.insert, self._editor.facts
        if is_standard(node, "Cast") and (source := node.inputs[0]):
            is_narrowed = _is_computed_integer(source, facts) and facts.dtype(node.outputs[0]).bitwidth < 32
            return self._as_float(source) if is_narrowed or _is_float(source, facts) else None
        if is_standard(node, "Mod") or attribute(node, "reduction", "none") != "none":
            return self._as_float(node.outputs[0])
        if not is_standard(node, "BitShift", *_GROW_INTEGERS):
            return None
        count = 1 if node.op_type.startswith(("CumSum", "Reduce")) else len(node.inputs)
        operands = [self._as_float(value) for value in node.inputs[:count] if value]
        if node.op_type == "BitShift":
            sign = 1 if attribute(node, "direction") == "LEFT" else -1
            power = insert(None, "Exp", insert(None, "Mul", operands[1], sign * math.log(2)))
            return insert(None, "Mul", operands[0], power)
        if node.op_type in _ADD_UP:  # terms that cancel are large on the way
            operands = [insert(None, "Abs", each) for each in operands]
        return insert(None, node.op_type, *operands, *node.inputs[count:], **node.attributes)

    def _as_float(self, value: ir.Value) -> ir.Value:
        is_float = self._editor.facts[value].dtype == _FLOAT
        return value if is_float else self._editor.insert(None, "Cast", value, to=_FLOAT)

    def _unless_between(self, value: ir.Value, ends: Interval) -> ir.Value:
        """Make a tensor that is 0 where the value is strictly between the ends, and NaN elsewhere."""
        insert = self._editor.insert
        centred = insert(None, "Sub", value, float(ends.middle)) if ends.middle else value
        is_within = insert(None, "Less", insert(None, "Abs", centred), float(ends.high - ends.middle))
        return insert(None, "Where", is_within, self._editor.op.constant(0.0), math.nan)

    def _where_used(self, signal: ir.Value, conditions: Collection[Condition]) -> ir.Value:
        """Set the signal to 0 wherever one of the conditions fails."""
        for mask, holds in conditions:
            branches = (signal, 0.0) if holds else (0.0, signal)
            signal = self._editor.insert(None, "Where", mask, *branches)
        return signal

    def _add_output(self, signals: Mapping[ir.Value, ir.Value], cause: str) -> None:
        """Add an output that is NaN if any value's signal is, at an element of that value which is used."""
        if signals:
            used = [self._where_used(signal, self._conditions.get(value, ())) for value, signal in signals.items()]
            sums = [self._editor.insert(None, "ReduceSum", value, keepdims=0) for value in used]
            total = self._editor.insert(None, "Sum", *sums)
            total.type, total.shape = ir.TensorType(_FLOAT), ir.Shape([])
            self._editor.graph.outputs.append(total)
            self._causes.append(cause)


def is_data_integer(value: ir.Value, facts: Facts) -> bool:
    """Whether it is an integer of 32 bits or more, and not one that follows from sizes."""
    dtype, _, elements = facts[value]
    return dtype is not None and dtype.is_integer() and dtype.bitwidth >= 32 and elements is None


def _integers_to_hold(node: ir.Node, facts: Facts) -> Iterator[ir.Value]:
    """Find the operands that must be exact. A constant need not be, if it is only a bound, a fill or a divisor."""
    for position, value in enumerate(node.inputs):
        if value is not None and (dtype := facts[value].dtype) is not None and dtype.is_integer():
            is_term = is_standard(node, *_GROW_INTEGERS) or (position == 0 and is_standard(node, "Div", "Mod"))
            if is_term or _is_computed_integer(value, facts):
                yield value


def _is_computed_integer(value: ir.Value, facts: Facts) -> bool:
    """Whether it is an integer of any width that is neither a constant nor a size."""
    dtype, _, elements = facts[value]
    return dtype is not None and dtype.is_integer() and elements is None and facts.tensor(value) is None


def _is_float(value: ir.Value, facts: Facts) -> bool:
    return (dtype := facts[value].dtype) is not None and dtype.is_floating_point()


def _sources_of_nans(editor: Editor) -> Iterator[ir.Value]:
    yield from editor.graph.inputs
    for node in editor.nodes:
        if is_standard(node, "Sqrt") and (squared := _squared_under(node, editor.facts)):
            yield squared  # a guard on the root itself would keep the runtime from fusing the norm
        elif is_standard(node, *_MAKE_NANS):
            second = editor.facts.tensor(node.inputs[-1]) if len(node.inputs) == 2 else None
            if second is None:
                is_safe = False
            elif node.op_type == "Pow":
                is_safe = not (second.numpy() % 1).any()
            else:
                is_safe = bool(second.numpy().all())
            if not is_safe:
                yield node.outputs[0]


def _squared_under(root: ir.Node, facts: Facts) -> ir.Value | None:
    """Find the x of a norm's Sqrt(mean(x²) + epsilon), which is NaN only where x is."""
    node = root
    while node.inputs[0] and (maker := node.inputs[0].producer()):
        node = maker
        second = facts.tensor(node.inputs[1]) if len(node.inputs) == 2 else None
        if is_standard(node, "Pow") and second is not None and (second.numpy() == 2).all():
            return node.inputs[0]
        if is_standard(node, "Mul") and node.inputs[0] is node.inputs[1]:
            return node.inputs[0]
        adds_epsilon = is_standard(node, "Add") and second is not None and (second.numpy() >= 0).all()
        if not (adds_epsilon or is_standard(node, "ReduceMean", "ReduceSum")):
            break
    return None
