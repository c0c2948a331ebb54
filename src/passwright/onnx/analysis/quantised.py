"""Telling integers that stand for real numbers from those that count or index."""

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import selected_inputs


def zero_point_of(value: ir.Value, facts: Facts) -> float | None:
    """The integer that stands for 0, if a quantiser or a quantised op makes the value. Else None."""
    while (maker := value.producer()) is not None and (sources := selected_inputs(maker)):
        value = maker.inputs[sources[0]] or value
    if (
        maker is None
        or value.index()
        or not maker.op_type.startswith(("DynamicQuantizeL", "QGemm", "QLinear", "QuantizeL"))
    ):
        return None
    dtype = facts[value].dtype
    stored = (facts.tensor(each) for each in reversed(maker.inputs))
    zero = next((each for each in stored if each is not None and each.dtype == dtype), None)
    return 0.0 if zero is None else float(zero.numpy().astype(float).mean())
