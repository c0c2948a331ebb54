"""Int32, for the int64 nodes whose values can be shown to fit."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from passwright.base.interval import EMPTY, Interval
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.formats import Format, Limits
from passwright.onnx.precision.signatures import narrow_signature
from passwright.verification.observers import Ranges, Statistics

_RANGE = Interval(-(2**31), 2**31 - 1)
_ASSUMED_LIMITS = (_RANGE.high, 2**24, 2**15, 2**10)


class Int32(Format):
    name, wide, narrow = "int32", ir.DataType.INT64, ir.DataType.INT32
    is_exact = True

    def limits(self, model: ir.Model, nodes: Collection[ir.Node], statistics: Statistics) -> Limits:
        """Of the limits on the inputs that the samples keep, assume the loosest under which the most nodes fit."""
        facts = facts_about(model)
        inputs = [value for value in model.graph.inputs if facts[value].dtype == self.wide]
        seen = max((statistics[Ranges()].get(str(value.name), EMPTY).peak for value in inputs), default=0)
        best = Limits(self._unfit(nodes, facts, Bounds(facts)))
        for limit in _ASSUMED_LIMITS:
            if not best.unfit or limit < seen:
                break
            unfit = self._unfit(nodes, facts, Bounds(facts, dict.fromkeys(inputs, Interval(-limit, limit)), limit))
            if len(unfit) < len(best.unfit):
                subjects = [f"'{value.name}'" for value in inputs]
                if facts.origins:
                    subjects.append("each dynamic dimension")
                best = Limits(unfit, [f"int32 is right as long as {' and '.join(subjects)} stay within ±{limit:,.0f}"])
        return best

    def _unfit(self, nodes: Collection[ir.Node], facts: Facts, bounds: Bounds) -> set[ir.Node]:
        def fits(value: ir.Value | None) -> bool:
            return _RANGE.low <= bounds[value].low <= bounds[value].high <= _RANGE.high

        return {node for node in nodes if not all(map(fits, self._narrowed(node, facts)))}

    def _narrowed(self, node: ir.Node, facts: Facts) -> Iterator[ir.Value | None]:
        """A Slice's constant bounds are left out: it clamps them to the axis anyway."""
        inputs, outputs = narrow_signature(node, facts, self.narrower)
        data = selected_inputs(node)
        for position in inputs:
            if not (is_standard(node, "Slice") and position not in data and facts.tensor(node.inputs[position])):
                yield node.inputs[position]
        yield from (node.outputs[position] for position in outputs)
