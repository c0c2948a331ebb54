"""Guards: further outputs of a piece that tell, on each call, whether it met values that its runtime gets wrong."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rules.control import inline_functions
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled

_FLOAT = ir.DataType.FLOAT
_PICK_AN_EXTREME = ("ArgMax", "ArgMin", "GlobalMaxPool", "Hardmax", "MaxPool", "ReduceMax", "ReduceMin", "Sign", "TopK")
_MAKE_NANS = ("Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Mod", "Pow", "Sqrt")
GROW_INTEGERS = (
    *("Add", "CumSum", "Einsum", "Gemm", "MatMul", "Mul", "Pow", "Sub", "Sum"),
    *("ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
_READ_INTEGERS = ("BitShift", "Div", "Mod", "ReduceMax", "ReduceMean", "ReduceMin", *GROW_INTEGERS)


class Guards:
    """Adds an output to the model for each kind of value that must be noticed, if the model can meet that kind."""

    def __init__(self, model: ir.Model, *, in_extremes: bool, anywhere: bool, exact_integers: int | None) -> None:
        """Notice NaNs `in_extremes` such as a maximum, or `anywhere`, and integers beyond `exact_integers`."""
        self._causes: list[str] = []
        if not (in_extremes or anywhere or exact_integers):
            return
        inline_functions(model)
        editor = self._editor = Editor(model)
        extremes = [node.inputs[0] for node in editor.nodes if is_standard(node, *_PICK_AN_EXTREME)]
        nans = extremes if in_extremes or anywhere else []
        if anywhere:
            nans += _sources_of_nans(editor)
        floats = (value for value in dict.fromkeys(nans) if value and _is_float(value, editor.facts))
        self._add_output(list(map(self._as_float, floats)), "it met a NaN, which the runtime may lose")
        if exact_integers is not None:
            beyond = [self._unless_within(each, exact_integers) for each in dict.fromkeys(self._integers())]
            self._add_output(beyond, f"it met an integer beyond {exact_integers:,}, which the runtime may get wrong")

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

    def _integers(self) -> Iterator[ir.Value]:
        """As floats: the integers that arithmetic reads, and what it would make of them if nothing wrapped around."""
        editor, facts = self._editor, self._editor.facts
        for node in editor.nodes:
            result = node.outputs[0]
            if not is_data_integer(result, facts):
                continue
            if is_standard(node, "Cast") and node.inputs[0] and _is_float(node.inputs[0], facts):
                yield self._as_float(node.inputs[0])
            elif is_standard(node, *_READ_INTEGERS):
                count = 1 if node.op_type.startswith(("CumSum", "Reduce")) else len(node.inputs)
                operands = [self._as_float(value) for value in node.inputs[:count] if value]
                yield from operands
                if node.op_type in GROW_INTEGERS:
                    yield editor.insert(None, node.op_type, *operands, *node.inputs[count:], **node.attributes)
                elif node.op_type == "BitShift":
                    power = editor.insert(None, "Exp", editor.insert(None, "Mul", operands[1], math.log(2)))
                    yield editor.insert(None, "Mul", operands[0], power)

    def _as_float(self, value: ir.Value) -> ir.Value:
        is_float = self._editor.facts[value].dtype == _FLOAT
        return value if is_float else self._editor.insert(None, "Cast", value, to=_FLOAT)

    def _unless_within(self, value: ir.Value, limit: int) -> ir.Value:
        insert = self._editor.insert
        is_within = insert(None, "Less", insert(None, "Abs", value), float(limit))
        return insert(None, "Where", is_within, self._editor.op.constant(0.0), math.nan)

    def _add_output(self, values: Sequence[ir.Value], cause: str) -> None:
        """Their sum, which is NaN if any of their elements is."""
        if values:
            sums = [self._editor.insert(None, "ReduceSum", value, keepdims=0) for value in values]
            total = self._editor.insert(None, "Sum", *sums)
            total.type, total.shape = ir.TensorType(_FLOAT), ir.Shape([])
            self._editor.graph.outputs.append(total)
            self._causes.append(cause)


def is_data_integer(value: ir.Value, facts: Facts) -> bool:
    """Whether it is an integer of 32 bits or more, and not one that follows from sizes."""
    dtype, _, elements = facts[value]
    return dtype is not None and dtype.is_integer() and dtype.bitwidth >= 32 and elements is None


def _is_float(value: ir.Value, facts: Facts) -> bool:
    return (dtype := facts[value].dtype) is not None and dtype.is_floating_point()


def _sources_of_nans(editor: Editor) -> Iterator[ir.Value]:
    yield from editor.graph.inputs
    for node in editor.nodes:
        if is_standard(node, *_MAKE_NANS):
            second = editor.facts.tensor(node.inputs[-1]) if len(node.inputs) == 2 else None
            is_safe = second is not None and (node.op_type != "Pow" or not (second.numpy() % 1).any())
            if not is_safe:
                yield node.outputs[0]
