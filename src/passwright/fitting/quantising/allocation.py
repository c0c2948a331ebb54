"""Giving bits where they buy the most.

The errors of the layers add up as squares. So from the cheapest choices on, the best next step is the one that takes
away the most squared error for its cost. Those steps make one path, and the search only has to find how far to go.
"""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from passwright.base.gc import full_collections_deferred
from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.quantising.costs import LayerCosts, costs_of_layers
from passwright.fitting.quantising.switchboard import CHOICE, switchboard
from passwright.measuring.inputs.case import Case
from passwright.measuring.testbed import Testbed
from passwright.onnx.precision.choices import IN_FLOATS, Choices
from passwright.onnx.precision.integers.formats import Integers
from passwright.verification.diagnosis import LayerFormat

_RANKED_ON = 3
"""Each case takes a run of the model for each layer and format, and ranking those needs no more."""
_MOST_GROUPS = 128
"""Beyond so many layers, neighbours are measured together and share their error, which keeps the time linear."""
WORST_ERROR = 1e3
"""Stands for an infinite error."""


class Choice(NamedTuple):
    format: Integers | None
    cost: float
    square: float
    """The squared error of the outputs, if only this layer erred."""


_Upgrade = tuple[str, Choice, Choice]
"""A layer's name, with its choices before and after a step."""


class Allocation:
    def __init__(self, fitter: Fitter, prepared: Candidate, general: Integers) -> None:
        """`general` is the calibrated format of the `prepared` candidate."""
        self.general = general
        costs = costs_of_layers(fitter, prepared, general)
        squares = _squared_errors(fitter, prepared, general, costs)
        self._choices = {
            name: [Choice(each, cost, squares.get((name, each), 0.0)) for each, cost in own.items()]
            for name, own in costs.items()
        }
        hulls = {name: list(_hull(choices)) for name, choices in self._choices.items()}
        self._first = {name: hull[0] for name, hull in hulls.items()}
        self._path = _merged(hulls)
        if general.kernels and general.weight_bits == 4:
            self._first, self._path = _by_way_of_int8(self._choices)
        changes = (high.square - low.square for _, low, high in self._path)
        totals = itertools.accumulate(changes, initial=sum(each.square for each in self._first.values()))
        self.squares = [max(total, 0.0) for total in totals]
        """For each number of steps along the path, the sum of the layers' squared errors."""
        added = (high.cost - low.cost for _, low, high in self._path)
        self.costs = list(itertools.accumulate(added, initial=sum(each.cost for each in self._first.values())))
        """And the sum of their costs."""

    def layers_at(self, step: int) -> dict[str, str]:
        """The name of each layer's format, after so many steps."""
        chosen = self._first | {name: high for name, _, high in self._path[:step]}
        return {name: each.format.name if each.format else IN_FLOATS for name, each in chosen.items()}

    def step_at(self, cost: float) -> int:
        return bisect.bisect_left(self.costs, cost)

    def described(self, choices: Choices) -> list[LayerFormat]:
        rows, rungs = [], self.general.named_rungs()
        for name, format_name in choices.layers.items():
            layer, chosen = self.general.layers[name], rungs[format_name]
            square = next((each.square for each in self._choices[name] if each.format == chosen), 0.0)
            if chosen is not None and choices.activation_bits:
                chosen = chosen.with_bits(chosen.weight_bits, choices.activation_bits, chosen.block)
            size = layer.weight.nbytes if chosen is None else chosen.size_of(layer)
            if chosen is None and self.general.is_beside_floats:
                format_name, size = "float16", size // 2
            rows.append(
                LayerFormat(
                    name,
                    layer.op_type,
                    chosen.name if chosen else format_name,
                    int(size),
                    square**0.5,
                    layer.weight.size,
                )
            )
        return rows


def _merged(hulls: Mapping[str, list[Choice]]) -> list[_Upgrade]:
    """Order the steps along the layers' hulls by how much they buy."""
    upgrades = (
        [
            ((low.square - high.square) / (high.cost - low.cost), name, low, high)
            for low, high in itertools.pairwise(hull)
        ]
        for name, hull in hulls.items()
    )
    return [each[1:] for each in heapq.merge(*upgrades, key=lambda each: -each[0])]


def _by_way_of_int8(choices: Mapping[str, list[Choice]]) -> tuple[dict[str, Choice], list[_Upgrade]]:
    """Make a start and a path that leaves all kernels of 4 bits behind, and only then takes the steps of `int8`.

    So each point is one that `int8` has too, or is both faster and smaller than the first of those.
    """
    below, above = dict[str, list[Choice]](), dict[str, list[Choice]]()
    for name, own in choices.items():
        above[name] = list(_hull([each for each in own if each.format is None or each.format.weight_bits > 4]))
        start = above[name][0]
        below[name] = list(_hull([start, *(each for each in own if each.cost < start.cost)]))
        if below[name][-1] is not start:
            below[name].append(start)
    return {name: hull[0] for name, hull in below.items()}, [*_merged(below), *_merged(above)]


def _hull(choices: list[Choice]) -> Iterator[Choice]:
    """Yield the cheapest choice, and then each one that buys the most from the one before it."""
    current = min(choices, key=lambda each: (each.cost, each.square))
    yield current
    while better := [each for each in choices if each.square < current.square and each.cost > current.cost]:
        gains = [(current.square - each.square) / (each.cost - current.cost) for each in better]
        current = better[gains.index(max(gains))]
        yield current


def _hardest(testbed: Testbed, plain: Candidate) -> list[Case]:
    """The few cases on which the model errs the most while no layer has more bits. Those decide how many it needs."""
    with testbed.trial(plain.result.model) as trial:
        errors = sorted(map(trial.error, testbed.cases.for_ranking()), key=lambda each: -each.error)
    return [each.case for each in errors[:_RANKED_ON]]


@full_collections_deferred()
def _squared_errors(
    fitter: Fitter, prepared: Candidate, general: Integers, costs: Mapping[str, LayerCosts]
) -> dict[tuple[str, Integers | None], float]:
    """Measure the error of each layer in each format, on a few cases. Weights of 16 bits have none."""
    together: dict[tuple[int, Integers], list[tuple[str, Integers]]] = {}
    for place, (name, formats) in enumerate(costs.items()):
        for each in (each for each in formats if each and each.weight_bits < 16):
            together.setdefault((place * _MOST_GROUPS // len(costs), each), []).append((name, each))
    testbed, groups = fitter.testbed.quick, list(together.values())
    cases = _hardest(testbed, fitter.converted(prepared))
    assert general.calibration is not None
    squares: dict[tuple[str, Integers | None], float] = defaultdict(float)
    model = switchboard(prepared.prepared.model, groups, general.calibration)
    with testbed.load_on_cpu(model, optimises=bool(general.kernels)) as (run, _):
        for count, case in enumerate(cases):
            clean = case._replace(expected=run(case.feed | {CHOICE: np.array(-1)}))
            for number, group in enumerate(groups):
                report_progress("measuring each layer's error", count * len(groups) + number, len(cases) * len(groups))
                error = testbed.judge.distance(clean, run(case.feed | {CHOICE: np.array(number)}))
                for choice in group:
                    squares[choice] += min(error, WORST_ERROR) ** 2 / len(cases) / len(group)
    return squares
