"""Residual streams, in which a few huge channels would cost all others their precision at each addition."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.walk import is_standard, use_count
from passwright.onnx.precision.integers.evening.absorbing import absorbers, multiply
from passwright.onnx.precision.integers.observers import Channels, ChannelSizes
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.planning.scheduling.groups import DisjointSets
from passwright.verification.observers import Statistics, Watch

_FEWEST_ADDS = 4
_OUTLIER = 4
"""A channel is an outlier from this many times the median peak on."""
_LIMITS = (3, 8, 24, 64)
_WORTH_IT = 0.5
"""The factors must leave no more than this share of the squared error."""


def watch_streams(facts: Facts) -> Watch:
    return {Channels(-1): names_of(add.outputs[0] for adds in _streams(facts) for add in adds)}


@dataclass(frozen=True)
class TameStreams(Pass):
    """Keep the outliers of a residual stream divided by a factor, and multiply by that only where the stream is read.

    Each reader then sees one coarse rounding, and not the sum of all before it.
    """

    statistics: Statistics = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor, seen, changed = Editor(model), self.statistics.get(Channels(-1), {}), False
        for adds in list(_streams(editor.facts)):
            if not all(add.outputs[0].name in seen for add in adds):
                continue
            if (factors := _factors([seen[str(add.outputs[0].name)] for add in adds])) is not None:
                _divide(adds, factors, editor)
                changed = True
        editor.finish()
        return changed


def _factors(totals: list[ChannelSizes]) -> np.ndarray | None:
    """A large factor makes its own channel coarse while that is still small, so the best limit on them is sought."""
    peaks = np.max([each.peaks for each in totals], axis=0)
    if not all(np.median(each.squares) > 0 for each in totals):
        return None

    def squared_error(factors: np.ndarray) -> float:
        steps = [float((each.peaks / factors).max()) ** 2 / np.median(each.squares) for each in totals]
        return float(sum(steps) * np.square(factors).mean())

    choices = [np.clip(peaks / (_OUTLIER * np.median(peaks)), 1, limit).astype(np.float32) for limit in _LIMITS]
    best: np.ndarray = min(choices, key=squared_error)
    return best if squared_error(best) < _WORTH_IT * squared_error(np.ones(1)) else None


def _divide(adds: list[ir.Node], factors: np.ndarray, editor: Editor) -> None:
    members = set(adds)
    for add in adds:
        for position, value in enumerate(inputs(add)):
            if value.producer() in members:
                continue
            if earlier := absorbers(value, -1, editor) if use_count(value) == 1 else None:
                for operand, axis in earlier:
                    multiply(operand, 1 / factors, axis, editor)
            else:
                editor.set_input(add, position, editor.insert(add, "Mul", value, 1 / factors))
    for add in adds:
        total = add.outputs[0]
        inner = [use for use in total.uses() if use.node in members]
        if use_count(total) > len(inner):
            editor.insert_after(total, "Mul", factors)
            for reader, position in inner:
                editor.set_input(reader, position, total)


def _streams(facts: Facts) -> Iterator[list[ir.Node]]:
    """Each group of Adds that read one another, and that add computed values of one shape with a fixed last axis."""

    def is_member(node: ir.Node) -> bool:
        dtype, dims, _ = facts[node.outputs[0]]
        if not (is_standard(node, "Add") and dtype == ir.DataType.FLOAT and dims and isinstance(dims[-1], int)):
            return False
        return all(facts.tensor(value) is None and facts[value].dims == dims for value in inputs(node))

    numbers, sets = {node: at for at, node in enumerate(filter(is_member, facts.model.graph))}, DisjointSets()
    for node, number in numbers.items():
        sets.join([number, *(numbers[maker] for maker in node.predecessors() if maker in numbers)])
    groups: dict[int, list[ir.Node]] = {}
    for node, number in numbers.items():
        groups.setdefault(sets.find(number), []).append(node)
    return (adds for adds in groups.values() if len(adds) >= _FEWEST_ADDS)
