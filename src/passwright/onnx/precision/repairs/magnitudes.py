"""Magnitudes, as of a complex spectrum, whose squares would overflow or fade to zero in a narrow float."""

import functools
import math

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.conditions import inputs, made_by, squared
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass

_LEAST_NORMAL = 2.0**-14
"""That of float16. Any positive divisor gives the same result."""


class RepairMagnitudes(Pass):
    """Write Sqrt(a² + b²) as s * Sqrt((a/s)² + (b/s)²), where s is the larger of |a| and |b|."""

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        op, facts = editor.op, editor.facts
        for node in editor.nodes:
            if not is_standard(node, "Sqrt") or facts[node.outputs[0]].dtype != ir.DataType.FLOAT:
                continue
            total, epsilon = _without_epsilon(inputs(node)[0], facts)
            pair = [squared(each, facts) for each in add.inputs] if (add := made_by(total, "Add")) else [None]
            if None in pair:
                continue
            size = op.Max(op.Max(*map(op.Abs, pair)), max(math.sqrt(epsilon), _LEAST_NORMAL))
            ratios = [op.Div(each, size) for each in (*pair, *([math.sqrt(epsilon)] if epsilon else ()))]
            squares = functools.reduce(op.Add, [op.Mul(each, each) for each in ratios])
            editor.replace(node.outputs[0], op.Mul(size, op.Sqrt(squares)))
            changed = True
        editor.finish()
        return changed


def _without_epsilon(value: ir.Value, facts: Facts) -> tuple[ir.Value, float]:
    add = made_by(value, "Add")
    if add is None or (tensor := facts.tensor(add.inputs[1])) is None or tensor.size != 1:
        return value, 0
    total, epsilon = inputs(add)[0], float(facts.array(add.inputs[1]).item())
    return (total, epsilon) if epsilon > 0 and facts[total].dims == facts[value].dims else (value, 0)
