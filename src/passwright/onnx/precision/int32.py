"""Int32, for the int64 nodes whose values can be shown to fit."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.formats import Format, Limits
from passwright.onnx.precision.signatures import narrow_signature
from passwright.verification.inputs.stated_ranges import LONGEST_DIMENSION
from passwright.verification.observers import Ranges, Statistics

_RANGE = Interval(-(2**31), 2**31 - 1)


class Int32(Format):
    name, wide, narrow = "int32", ir.DataType.INT64, ir.DataType.INT32
    is_exact = True

    def limits(self, model: ir.Model, nodes: Collection[ir.Node], statistics: Statistics) -> Limits:
        """The nodes with a value that might not fit, for inputs within their ranges. The size of a tensor does fit."""
        facts = facts_about(model)
        bounds = Bounds(facts, statistics[Ranges()], LONGEST_DIMENSION)

        def fits(value: ir.Value | None) -> bool:
            elements = facts[value].elements if value else None
            is_size = elements is not None and all(not isinstance(n, int) or abs(n) <= _RANGE.high for n in elements)
            return is_size or _RANGE.covers(bounds[value])

        return Limits({node for node in nodes if not all(map(fits, self._narrowed(node, facts)))})

    def _narrowed(self, node: ir.Node, facts: Facts) -> Iterator[ir.Value | None]:
        """A Slice's constant bounds are left out: it clamps them to the axis anyway."""
        inputs, outputs = narrow_signature(node, facts, self.narrower)
        data = selected_inputs(node)
        for position in inputs:
            if not (is_standard(node, "Slice") and position not in data and facts.tensor(node.inputs[position])):
                yield node.inputs[position]
        yield from (node.outputs[position] for position in outputs)
