"""The narrow floating-point formats: the repairs that each needs, and the nodes that can't compute in it."""

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.arguments import reduced_axes
from passwright.onnx.analysis.facts import MAX_ELEMENTS, Facts
from passwright.onnx.analysis.flows import following_contents
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import COMPARISONS, attribute
from passwright.onnx.graph.quantisation import has_grids
from passwright.onnx.graph.walk import inner_nodes, is_standard, reads, subgraphs
from passwright.onnx.precision.bodies import inside
from passwright.onnx.precision.formats import Format, Limits
from passwright.onnx.precision.mask_shifts import ShiftMasks, SplitFedMasks, UnfoldMasks
from passwright.onnx.precision.repairs.angles import TabulateAngles
from passwright.onnx.precision.repairs.epsilons import RepairEpsilons
from passwright.onnx.precision.repairs.fills import RepairMasks
from passwright.onnx.precision.repairs.magnitudes import RepairMagnitudes
from passwright.onnx.precision.scaling import FAINT, HEADROOM, OVERFLOWS, Rescale
from passwright.onnx.precision.signatures import narrow_signature
from passwright.passes.base import Pass
from passwright.passes.errors import Unknown
from passwright.verification.observers import Peaks, Ranges, Statistics, Watch, finite_peak

_TAKE_BOUNDS = ("Clip", "Max", "Min", *COMPARISONS)
"""For these, a constant beyond a format's range does what its largest number does."""
_STEPS = ("Ceil", "Floor", "Round")
_END_GROWTH = ("Cos", "Div", "LayerNormalization", "Log", "Sigmoid", "Sin", "Softmax", "Sqrt", "Tanh")


class RoundingFormat(Format):
    """A format that rounds. It keeps sizes and indices out of its reach."""

    def rounded_inputs(self, node: ir.Node, facts: Facts) -> Collection[int]:
        """The positions of those that would be in the format."""
        return narrow_signature(node, facts, self.narrower).inputs

    def suits(self, model: ir.Model) -> bool:
        """Q and DQ nodes must stay next to the op between them, and they bound its values already."""
        return not has_grids(model)

    def scalings(self, statistics: Statistics) -> Sequence[Pass]:
        return [TabulateAngles(statistics[Ranges()])]

    def limits(self, model: ir.Model, nodes: Collection[ir.Node], statistics: Statistics) -> Limits:
        facts = facts_about(model)
        unfit = self._unfit(model.graph, facts) | _growing_with_sizes(facts)
        return Limits(unfit | {node for node in model.graph if not self._holds_bodies(node, facts, statistics)})

    def _holds_bodies(self, node: ir.Node, facts: Facts, statistics: Statistics) -> bool:
        """Whether all that an If, a Loop or a Scan computes can be in the format.

        Nothing is scaled in there, and nothing is known of a branch that no case takes.
        """
        if not subgraphs(node):
            return True
        if any(self._unfit(body, facts) for each in (node, *inner_nodes(node)) for body in subgraphs(each)):
            return False
        if Peaks() not in statistics:
            return True
        peaks = (statistics[Peaks()].get(name, Interval()).high for name in inside(node))
        return all(FAINT <= peak <= self.largest / HEADROOM for peak in peaks)

    def _unfit(self, graph: ir.Graph, facts: Facts) -> set[ir.Node]:
        """The nodes with a value out of range, and the small ones that compute a size, an index or a position."""
        unfit: set[ir.Node] = set()
        exact: set[ir.Value] = set()
        for node in reversed(graph):
            narrowed = self.rounded_inputs(node, facts)
            is_exact = not exact.isdisjoint(node.outputs) and all(_is_small(value, facts) for value in node.outputs)
            overflows = any(value.meta.get(OVERFLOWS) for value in (*reads(node), *node.outputs))
            if is_exact or overflows or _has_large_constant(node, facts, narrowed, self.largest):
                unfit.add(node)
            to = attribute(node, "to") if is_standard(node, "Cast") else None
            is_step = is_standard(node, *_STEPS) or (to is not None and ir.DataType(to).is_integer())
            for position, value in enumerate(node.inputs):
                if value and facts[value].dtype == self.wide and (is_exact or is_step or position not in narrowed):
                    exact.add(value)
                    if is_step and _is_small(value, facts):
                        unfit.add(node)
        return unfit


class Float16(RoundingFormat):
    name, narrow = "float16", ir.DataType.FLOAT16
    approximations = ("erf_by_quintic",)

    def repairs(self) -> Sequence[Pass]:
        return [UnfoldMasks(), SplitFedMasks(), ShiftMasks(), RepairMasks(), RepairMagnitudes()]

    def watch(self, model: ir.Model) -> Watch:
        values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
        return {Peaks(): [*names_of(values), *(name for node in model.graph for name in inside(node))]}

    def scalings(self, statistics: Statistics) -> Sequence[Pass]:
        return [*super().scalings(statistics), Rescale(statistics[Peaks()], statistics[Ranges()])]

    def adjustments(self, wide: Collection[str]) -> Sequence[Pass]:
        return [RepairEpsilons(wide)]


class BFloat16(RoundingFormat):
    """It has the range of float32, so nothing needs scaling."""

    name, narrow = "bfloat16", ir.DataType.BFLOAT16
    approximations = ("erf_by_quintic", "erf_by_tanh")


def _growing_with_sizes(facts: Facts) -> set[ir.Node]:
    """The nodes whose floats a dynamic dimension can make as large as it likes, whatever the samples' sizes were.

    They compute positions from sizes, or add along such a dimension. That ends at a bounded function or a division.
    """
    graph = facts.model.graph
    if all(isinstance(dim, int) for value in graph.inputs for dim in facts[value].dims or ()):
        return set()
    found, growing, data = set[ir.Node](), set[ir.Value | None](), following_contents(graph)
    for node in graph:
        if facts[node.outputs[0]].dtype != ir.DataType.FLOAT:
            continue
        is_position = node.outputs[0] not in data and _makes_floats_of_sizes(node, facts)
        if is_position or _adds_along_a_dynamic_axis(node, facts) or not growing.isdisjoint(node.inputs):
            found.add(node)
            if not is_standard(node, *_END_GROWTH):
                growing.update(node.outputs)
    return found


def _makes_floats_of_sizes(node: ir.Node, facts: Facts) -> bool:
    if is_standard(node, "Cast") and (source := node.inputs[0]) is not None:
        return facts[source].dtype in (ir.DataType.INT32, ir.DataType.INT64) and facts.tensor(source) is None
    return is_standard(node, "Range")


def _adds_along_a_dynamic_axis(node: ir.Node, facts: Facts) -> bool:
    try:
        if is_standard(node, "CumSum"):
            axes = facts.ints(node.inputs[1])
        else:
            axes = reduced_axes(node, facts) if is_standard(node, "ReduceL1", "ReduceSum", "ReduceSumSquare") else []
        return any(not isinstance(facts.dims(node.inputs[0])[axis], int) for axis in axes)
    except Unknown:
        return False


def _is_small(value: ir.Value, facts: Facts) -> bool:
    dims = facts[value].dims
    return dims is not None and math.prod(d if isinstance(d, int) else math.inf for d in dims) <= MAX_ELEMENTS


def _has_large_constant(node: ir.Node, facts: Facts, positions: Collection[int], largest: float) -> bool:
    if math.isinf(largest) or is_standard(node, *_TAKE_BOUNDS):
        return False
    tensors = (facts.tensor(node.inputs[at]) for at in positions)
    return any(tensor is not None and finite_peak(tensor.numpy()) > largest for tensor in tensors)
