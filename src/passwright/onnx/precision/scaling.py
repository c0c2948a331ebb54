"""Bringing values into float16's range by scaling them with powers of two, which is exact.

A value with the exponent e is stored as its true value times 2⁻ᵉ. Sums and moves keep an exponent, products add
them, constants take any for free, and a normalisation or a Log absorbs its input's. Elsewhere a Mul changes it.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.inputs import with_copies
from passwright.onnx.graph.operators import COMPARISONS, attribute, selected_inputs
from passwright.onnx.graph.walk import inner_nodes, is_standard, op_name, reads, use_count
from passwright.onnx.precision.masks import Masks
from passwright.onnx.precision.repairs.fills import FILL
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.planning.scheduling.groups import DisjointSets
from passwright.verification.observers import finite_peak

LARGEST = 65504.0
OVERFLOWS = "passwright.overflows"
"""The key, in `Value.meta`, that marks a value which no scale could bring into range."""

HEADROOM = 4
"""How many times larger than on any case a value may get on other inputs, unless less is proved."""
_LEAST_HEADROOM = 2
"""A value that can't be scaled counts as overflowing without this much."""
FAINT, _SMALLEST_NORMAL = 2.0**-7, 2.0**-14
"""A value whose peak is below the first has many elements below the second, where float16 loses digits."""
_LARGEST_STEP = 14
_LOUD = 2
"""A value is at the top of the range within so many powers of two."""
_FAINT_RUN = 16
"""How much further the values of a faint run may fade."""

_LINEAR_IN_ALL = ("Add", "Mean", "Sub", "Sum")
_LINEAR_IN_FIRST = frozenset(
    """Abs AveragePool CumSum GlobalAveragePool LeakyRelu Neg PRelu ReduceL1 ReduceMean ReduceSum Relu Resize""".split()  # noqa: SIM905
)
_PRODUCTS = ("Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul")
_POWERS = {"ReduceL2": 1.0, "ReduceSumSquare": 2.0, "Reciprocal": -1.0, "Sqrt": 0.5}
_NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
_BLIND_TO_SCALE = ("ArgMax", "ArgMin", "IsInf", "IsNaN", "Shape", "Sign", "Size")
_SATURATING = ("Erf", "HardSigmoid", "Sigmoid", "Tanh")
"""These give the right result for an input that overflowed."""


class Peak(NamedTuple):
    """The greatest magnitude in a value."""

    seen: float
    expected: float
    faintest: float = math.inf
    """On the run where it is least."""


class Window(NamedTuple):
    """The exponents at which values neither overflow nor fade."""

    least: float = -math.inf
    most: float = math.inf

    def nearest(self, exponent: int) -> int:
        return int(max(self.least, min(exponent, self.most)))

    def holds(self, exponent: float) -> bool:
        return self.least <= exponent <= self.most

    @property
    def best(self) -> int:
        """0 if that will do. Else one that keeps a little more room on the side that 0 lacks."""
        if self.least > 0:
            return self.nearest(int(self.least) + 2)
        return int(max(self.most - 7, min(self.least + 4, self.most))) if self.most < 0 else 0


def _window(peaks: Sequence[Peak], largest: float = LARGEST, faint: float = FAINT) -> Window:
    """For values that share an exponent. If they are too far apart for any, they stay as they are."""
    greatest, smallest = max(peak.expected for peak in peaks), min((p.seen for p in peaks if p.seen), default=0)
    if not smallest:
        return Window()
    if greatest / smallest > LARGEST / _SMALLEST_NORMAL:
        return Window(0, 0)
    least = math.ceil(math.log2(greatest / largest))
    smallest = min(smallest, *(peak.faintest * _FAINT_RUN for peak in peaks))
    return Window(least, max(least, math.floor(math.log2(smallest / faint))))


@dataclass(frozen=True)
class Rescale(Pass):
    """Scale the values that would leave float16's range. The fields hold what is known, by name."""

    peaks: Mapping[str, Interval] = field(repr=False)
    input_ranges: Mapping[str, Interval] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        return _Scaler(Editor(model), self.peaks, self.input_ranges).run()


class _Scaler:
    def __init__(self, editor: Editor, peaks: Mapping[str, Interval], input_ranges: Mapping[str, Interval]) -> None:
        self._editor, self._facts, self._changed = editor, editor.facts, False
        bounds, masked = Bounds(self._facts, input_ranges), Masks(self._facts, -FILL / 4).values
        # A mask that is fed may hold any fill, which its repair sorts out.
        unbounded = {name for name, stated in input_ranges.items() if stated.low == -math.inf}
        fed_masks = {copy for value in editor.graph.inputs if value.name in unbounded for copy in with_copies(value)}
        self._peaks: dict[ir.Value, Peak] = {}
        for value in (*editor.graph.inputs, *(value for node in editor.nodes for value in node.outputs)):
            if self._facts[value].dtype == ir.DataType.FLOAT and value.name in peaks and value not in fed_masks:
                faintest, seen = peaks[value.name or ""]
                most = min(bounds[value].peak, max(LARGEST, seen) if value in masked else math.inf)
                self._peaks[value] = Peak(seen, max(min(seen * HEADROOM, most), seen), faintest)
        self._exponents: dict[ir.Value, int] = {}
        self._versions: dict[ir.Value, dict[int, ir.Value]] = {}
        self._windows = self._shared_windows()

    def run(self) -> bool:
        for node in self._editor.nodes:
            for value, exponent in zip(node.outputs, self._scaled(node)):
                self._exponents[value] = exponent
        for value in dict.fromkeys(self._editor.graph.outputs):
            if self._exponents.get(value):
                self._editor.set_output(value, self._at(value, 0, None))
        self._editor.finish()
        for value in filter(self._overflows, self._peaks):
            value.meta[OVERFLOWS] = True
        return self._changed

    def _overflows(self, value: ir.Value) -> bool:
        seen, expected, _ = self._peaks[value]
        is_harmless = not value.is_graph_output() and all(is_standard(user, *_SATURATING) for user in value.consumers())
        return (
            min(seen * _LEAST_HEADROOM, expected) * 2.0 ** -self._exponents.get(value, 0) > LARGEST and not is_harmless
        )

    def _shared_windows(self) -> dict[ir.Value, Window]:
        """Values that sums and moves join, such as a residual stream, get one window, so that few Muls are needed."""
        numbers, sets = {value: number for number, value in enumerate(self._peaks)}, DisjointSets()
        for node in self._editor.nodes:
            if positions := _linear_inputs(node):
                sets.join(numbers[v] for v in (*node.outputs, *(node.inputs[at] for at in positions)) if v in numbers)
        members: dict[int, list[Peak]] = {}
        for value, peak in self._peaks.items():
            members.setdefault(sets.find(numbers[value]), []).append(peak)
        windows = {root: _window(peaks) for root, peaks in members.items()}
        for root in {sets.find(numbers[value]) for value in self._squares_under_logs() if value in numbers}:
            if -math.inf < (least := windows[root].least) < -_LOUD:
                windows[root] = Window(least, least + _LOUD)
        return {value: windows[sets.find(number)] for value, number in numbers.items()}

    def _squares_under_logs(self) -> set[ir.Value]:
        """The squares, and sums of them, whose Log is taken, as in a spectrogram.

        Their faintest elements count as much as their loudest, so they are best kept at the top of the range.
        """
        squares, logged = set[ir.Value | None](), set[ir.Value | None]()
        for node in self._editor.nodes:
            if self._power(node) == 2 or any(node.inputs[at] in squares for at in self._kept_inputs(node)):
                squares.update(node.outputs)
        for node in reversed(self._editor.nodes):
            if is_standard(node, "Log"):
                logged.add(node.inputs[0])
            elif not logged.isdisjoint(node.outputs):
                logged.update(
                    node.inputs[:1] if self._power(node) else [node.inputs[at] for at in self._kept_inputs(node)]
                )
        return {value for value in squares & logged if value is not None}

    def _kept_inputs(self, node: ir.Node) -> Sequence[int]:
        """The inputs whose small elements make small elements of the result. A filter bank is a MatMul."""
        is_filter = is_standard(node, "MatMul", "Mul") and any(map(self._facts.tensor, node.inputs))
        return (0, 1) if is_filter else _linear_inputs(node)

    def _scaled(self, node: ir.Node) -> list[int]:
        """Give the node its inputs at suitable exponents, and return those of its outputs."""
        kind, result, wanted, exponent = op_name(node), node.outputs[0], dict[int, int](), 0
        if kind in _BLIND_TO_SCALE:
            return []
        if kind == "Log" and (absorbed := self._exponent(node.inputs[0])):
            self._editor.insert_after(result, "Add", absorbed * math.log(2))
            return []
        if kind in _NORMS and not any(value.uses() for value in node.outputs[1:]):
            if absorbed := self._exponent(node.inputs[0]):
                wanted = {0: absorbed}
                node.attributes["epsilon"] = ir.AttrFloat32(
                    "epsilon", attribute(node, "epsilon", 1e-5) * 4.0**-absorbed
                )
        elif kind in COMPARISONS:
            wanted = dict.fromkeys((0, 1), max(map(self._exponent, node.inputs)))
        elif result not in self._peaks:
            pass
        elif positions := _linear_inputs(node):
            present = {
                self._exponent(node.inputs[at]) for at in positions if self._facts.tensor(node.inputs[at]) is None
            }
            window = self._windows[result]
            if kind == "Gather" and not present and use_count(table := inputs(node)[0]) > 1:
                present, window = {0}, self._own_window(table)  # or a tied table would be stored twice
            exponent = present.pop() if len(present) == 1 and window.holds(min(present)) else window.best
            wanted = dict.fromkeys(positions, exponent)
        elif (power := self._power(node)) is not None:
            base = self._base_exponent(node, power)
            wanted, exponent = dict.fromkeys((0, 1) if kind == "Mul" else (0,), base), round(base * power)
        elif kind in _PRODUCTS:
            a, b = self._factor_exponents(node)
            exponent = a - b if kind == "Div" else a + b
            wanted = {0: a, 1: b, 2: exponent}
        for position, value in enumerate(node.inputs):
            if value is not None:
                self._editor.set_input(node, position, self._at(value, wanted.get(position, 0), node))
        captured = {value for value in reads(node) if self._exponent(value)} if node.attributes.data else ()
        for inner in inner_nodes(node):
            for position, value in enumerate(inner.inputs):
                if value is not None and value in captured:
                    self._editor.set_input(inner, position, self._at(value, 0, node))
        return [exponent * (value in self._peaks) for value in node.outputs]

    def _exponent(self, value: ir.Value | None) -> int:
        return 0 if value is None else self._exponents.get(value, 0)

    def _power(self, node: ir.Node) -> float | None:
        """The power to which the node raises the scale of its first input, if it has no other that varies."""
        if is_standard(node, "Mul"):
            return 2.0 if node.inputs[0] is node.inputs[1] else None
        if is_standard(node, "Pow") and (tensor := self._facts.tensor(node.inputs[1])) and tensor.size == 1:
            power = float(tensor.numpy().item())
            return power if power and (2 * power).is_integer() else None
        return _POWERS.get(op_name(node))

    def _base_exponent(self, node: ir.Node, power: float) -> int:
        present, result = self._exponent(node.inputs[0]), node.outputs[0]
        window = self._windows[result]
        if is_standard(node, "ReduceL2"):  # some kernels keep the sum of squares in float16
            window = _window([self._peaks[result]], math.sqrt(LARGEST), math.sqrt(FAINT))
        if window.holds(present * power):
            return present + (not (present * power).is_integer())
        return (math.ceil if power > 0 else math.floor)(window.best / power)

    def _factor_exponents(self, node: ir.Node) -> tuple[int, int]:
        """Constants take up what they can of the way to the result's best exponent, and then others what they must."""
        factors, window = [value for value in node.inputs[:2] if value], self._windows[node.outputs[0]]
        signs, own = (1, -1 if is_standard(node, "Div") else 1), list(map(self._own_window, factors))
        is_constant = [self._facts.tensor(value) is not None for value in factors]
        exponents = [self._exponent(value) for value in factors]

        def total() -> int:
            return exponents[0] + signs[1] * exponents[1]

        if 0 != total() != window.best:  # a norm's input was scaled for its squares, and can be read so again
            reusable = (e for e in self._versions.get(factors[0], ()) if e + signs[1] * exponents[1] == window.best)
            exponents[0] = next(reusable, exponents[0])
        for at in sorted((0, 1), key=lambda at: (not is_constant[at], -own[at].most + exponents[at])):
            if is_constant[at] or not window.holds(total()):
                exponents[at] = own[at].nearest(exponents[at] + signs[at] * (window.best - total()))
        return exponents[0], exponents[1]

    def _own_window(self, value: ir.Value) -> Window:
        if (tensor := self._facts.tensor(value)) is None:
            return _window([self._peaks[value]]) if value in self._peaks else Window(0, 0)
        peak = finite_peak(tensor.numpy())
        return _window([Peak(peak, peak)], faint=_SMALLEST_NORMAL * (1 if tensor.size == 1 else 4))

    def _at(self, value: ir.Value, exponent: int, reader: ir.Node | None) -> ir.Value:
        """The value with this exponent."""
        present = self._exponent(value)
        if exponent == present or self._facts[value].dtype != ir.DataType.FLOAT:
            return value
        versions, self._changed = self._versions.setdefault(value, {}), True
        if exponent not in versions and self._facts.tensor(value) is not None:
            versions[exponent] = self._editor.derived(value, functools.partial(_times_power_of_two, -exponent))
        elif exponent not in versions:
            made = value
            while present != exponent:  # a larger factor would itself be outside float16's range
                step = max(-_LARGEST_STEP, min(exponent - present, _LARGEST_STEP))
                made, present = self._editor.insert(reader, "Mul", made, 2.0**-step), present + step
                self._exponents[made] = present
                self._peaks |= {made: self._peaks[value]} if value in self._peaks else {}
            versions[exponent] = made
        return versions[exponent]


def _times_power_of_two(exponent: int, array: np.ndarray) -> np.ndarray:
    return np.asarray(np.ldexp(array, exponent))


def _linear_inputs(node: ir.Node) -> Sequence[int]:
    """The inputs that scale the node's result when they are scaled together."""
    if is_standard(node, "Clip") and node.attributes.data:
        return ()
    if is_standard(node, *_LINEAR_IN_ALL):
        return range(len(node.inputs))
    return (
        (0,)
        if op_name(node) in _LINEAR_IN_FIRST and not attribute(node, "extrapolation_value")
        else selected_inputs(node)
    )
