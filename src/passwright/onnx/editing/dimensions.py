"""Edits of the sizes that a model's inputs have."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.constraints import equalities
from passwright.onnx.analysis.facts import NON_EMPTY
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.editing.interface import named
from passwright.onnx.editing.unpinning import unpin
from passwright.onnx.graph.walk import all_graphs, defined, label
from passwright.onnx.rules.annotation import annotate, input_dimension_names
from passwright.passes.base import Pass
from passwright.verification.edits import Comparison, Edit, EditTrial
from passwright.verification.executable import Values

_MOST_TRIED, _MOST_STACKED = 16, 4
_NO_ANSWER = (
    "the model runs at the new size, but the original has no answer there, and a Reshape, a Resize or a pooling window "
    "may have meant the old one; compare it with the source model"
)


class _Resizing(Edit):
    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        """At the old sizes if the model still takes them, and at others: a larger batch against its rows."""
        old = {spec.name: spec.dims or () for spec in trial.before.inputs}
        changes = {
            (spec.name, axis): new
            for spec in trial.after.inputs
            for axis, (was, new) in enumerate(zip(old[spec.name], spec.dims or ()))
            if isinstance(was, int) and was != new
        }
        if not changes or not (feeds := [feed for feed, _ in trial.samples(_MOST_TRIED)]):
            return
        fixed = {(spec.name, axis): dim for spec in trial.after.inputs for axis, dim in enumerate(spec.dims or ())}
        fixed = {place: dim for place, dim in fixed.items() if isinstance(dim, int) and place not in changes}
        if (start := _resized(feeds[0], fixed, 1)) and all(isinstance(new, str) for new in changes.values()):
            yield Comparison(trial.run_before(start), trial.run_after(start))
        if any(axis for _, axis in changes):
            trial.run_after(_resized(start, changes, 2))
            yield Comparison(None, {}, _NO_ANSWER)
            return
        batches = _batches(start, feeds, [name for name, _ in changes])
        stacked = start | {name: np.concatenate([each[name] for each in batches]) for name, _ in changes}
        actual, parts = trial.run_after(_resized(stacked, changes, 1)), list(map(trial.run_before, batches))
        expected = {name: _joined([part[name] for part in parts], actual[name]) for name in actual}
        yield Comparison(expected, actual, "the rows of a batch affect each other, as they did not in the original")


@dataclass(frozen=True)
class FixShapes(_Resizing):
    """Give inputs fixed shapes. A named dimension is fixed wherever it appears, and a fixed one may change its size."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        return _set_shapes(model, self.shapes)


@dataclass(frozen=True)
class DynamicShapes(_Resizing):
    """Give inputs shapes in which a name stands for any size, and repair the nodes that rely on the old sizes."""

    shapes: dict[str, tuple[int | str, ...]] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        return _set_shapes(model, self.shapes)


@dataclass(frozen=True)
class FixDimensions(Pass):
    """Give named dimensions fixed sizes, wherever they appear."""

    changes_interface = True
    sizes: dict[str, int] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        known = [str(dim) for value in model.graph.inputs for dim in value.shape or () if not isinstance(dim, int)]
        for name, size in self.sizes.items():
            if name not in known:
                hint = suggestion(name, known) or f"; the named ones are: {', '.join(dict.fromkeys(known)) or 'none'}"
                raise InputError(f"no input has a dimension '{name}'{hint}")
            if not isinstance(size, int) or size < 0:
                raise InputError(f"the size of '{name}' must be a whole number, not {size!r}")
        _substitute(model, {ir.SymbolicDim(name): size for name, size in self.sizes.items()})
        return bool(self.sizes)


@dataclass(frozen=True)
class AssumeNonEmpty(Pass):
    """Let later rules make ops that refuse an empty batch or sequence. A cache may still be empty."""

    changes_interface = True

    def run(self, model: ir.Model) -> bool:
        model.meta[NON_EMPTY] = True
        return False


def _set_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | str]]) -> bool:
    values = named(shapes, model.graph.inputs, "input")
    before = [value.shape for value in model.graph.inputs]
    for value, shape in zip(values, shapes.values()):
        is_negative = any(not isinstance(dim, str) and dim < 0 for dim in shape)
        if is_negative or (value.shape is not None and len(value.shape) != len(shape)):
            raise InputError(f"the shape {list(shape)} does not fit '{value.name}', which is {value.shape}")
    # A fixed size that changes is first made dynamic, so that inference shows where it goes.
    freed = {
        (value, axis): new if isinstance(new, str) else f"{new}, formerly {old}"
        for value, shape in zip(values, shapes.values())
        for axis, (old, new) in enumerate(zip(value.shape or (), shape))
        if isinstance(old, int) and 0 <= old != new
    }
    if freed:
        unpin(model, freed)
    known, replaced = set(input_dimension_names(model, facts_about(model)).values()), dict[object, int | str | None]()
    for value, shape in zip(values, shapes.values()):
        for dim, new in zip(value.shape or (), shape):
            if not isinstance(dim, int) and dim.value in known and replaced.setdefault(dim, new) != new:
                replaced[dim] = None  # exporters give unrelated dimensions one name
        value.shape = ir.Shape(shape)
    _substitute(model, replaced, but=values)
    return before != [value.shape for value in model.graph.inputs]


def _substitute(model: ir.Model, sizes: Mapping[object, int | str | None], but: Sequence[ir.Value] = ()) -> None:
    for graph in all_graphs(model):
        for value in defined(graph):
            if value.shape is not None and value not in but and any(dim in sizes for dim in value.shape):
                value.shape = ir.Shape([sizes.get(dim, dim) for dim in value.shape])
    facts = facts_about(model)
    for node, left, right, _ in equalities(facts):
        if isinstance(left, int) and isinstance(right, int):
            where = f"the {node.op_type} '{label(node)}'"
            raise InputError(f"the shapes don't fit together: {where} gets sizes {left} and {right}")
    for value in model.graph.outputs:
        annotate(value, facts[value], input_dimension_names(model, facts))


def _resized(feed: Values, sizes: Mapping[tuple[str, int], int | str], times: int) -> Values:
    """Cut or repeated to the given sizes, and repeated so many `times` along an axis that takes any size."""
    feed = dict(feed)
    for (name, axis), size in sizes.items():
        if name in feed:
            length = size if isinstance(size, int) else times * feed[name].shape[axis]
            feed[name] = np.take(feed[name], range(length), axis, mode="wrap")
    return feed


def _batches(first: Values, feeds: Sequence[Values], names: Sequence[str]) -> list[Values]:
    """Feeds that differ from the first only in the contents of these inputs. The last ones have padded masks."""
    alike = [feed for feed in feeds[1:] if all(np.shape(feed.get(name, ())) == first[name].shape for name in names)]
    rolled = {name: np.roll(first[name], 1) for name in names}
    others = itertools.islice([*alike[::-1], rolled], _MOST_STACKED - 1)
    return [first, *(first | {name: feed[name] for name in names} for feed in others)]


def _joined(parts: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    """The results for several batches as one, along the axis where `like` has another size."""
    axes = [axis for axis, (a, b) in enumerate(zip(np.shape(parts[0]), np.shape(like))) if a != b]
    if not axes:
        return parts[-1]
    return np.take(np.concatenate(parts, axes[0]), range(like.shape[axes[0]]), axes[0], mode="wrap")
