"""The formats by name, and the choice of those in which a backend takes a node that it refuses as it is."""

import copy
import functools
import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, Self

import onnx_ir as ir

from passwright.base.entry_points import installed, load_installed
from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.walk import subgraphs
from passwright.onnx.precision.floats import BFloat16, Float16
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.int32 import Int32
from passwright.onnx.precision.integers.formats import Integers
from passwright.planning.support import Combination, Support, Verdict
from passwright.planning.view import GraphView, Op


@functools.cache
def known_formats() -> Mapping[str, Format]:
    """The built-in formats, and then those of installed packages. A backend gets the first that it takes."""
    added = (load_installed(point, "format")() for point in installed("formats").values())
    integers = [
        Integers(8, 16, adapts=True),
        Integers(4, 16, adapts=True),
        Integers(8, 16),
        Integers(8, 8),
        Integers(4, 16),
    ]
    return {each.name: each for each in (Int32(), Float16(), BFloat16(), *integers, *added)}


def default_formats(*, quantises: bool) -> list[Format]:
    """The formats of a backend that states none. Nothing is quantised for it unless it asks for that."""
    others = [each for each in known_formats().values() if not each.is_fixed_point]
    return [*others, known_formats()["int8"]] if quantises else others


def format_from(given: Format | str) -> Format:
    if isinstance(given, Format):
        return given
    if given not in (known := known_formats()):
        hint = suggestion(str(given), known) or f"; the formats are {', '.join(known)}"
        raise InputError(f"unknown number format {given!r}{hint}")
    return known[given]


def wanted_formats(
    view: OnnxView,
    offers: Sequence[tuple[Support, Sequence[Format]]],
    everywhere: Format | None = None,
    *,
    also_off_devices: bool = True,
) -> dict[Format, list[ir.Node]]:
    """The nodes to convert to each format, so that one of the backends takes them. Each backend comes with its formats.

    Every node gets the format that is wanted `everywhere`, whether or not a backend needs that. Without
    `also_off_devices`, only those do that a backend then takes.
    """
    forced = [everywhere] if everywhere else []
    choosers = [_Chooser(backend, formats, forced).for_model(view) for backend, formats in offers]
    wanted: dict[Format, list[ir.Node]] = {}
    for op in view.ops:
        assert isinstance(op, OnnxOp)
        is_taken = any(all(map(each.backend.check, (op, *op.nested_ops()))) for each in choosers)
        if forced or not is_taken:
            found = (each.formats_for(op) for each in choosers)
            # A node that a backend takes in floats alone is not worth the grids that would cut it off.
            otherwise = [
                each
                for each in forced
                if also_off_devices and each.changes(op) and not (is_taken and each.is_fixed_point)
            ]
            for each in next(filter(None, found), otherwise):
                wanted.setdefault(each, []).append(op.node)
    return wanted


class _Chooser:
    """Finds the formats in which a backend takes a node."""

    _answers: ClassVar = weakref.WeakKeyDictionary[Support, dict[Hashable, dict[Hashable, Sequence[Format]]]]()
    """By backend, by the formats on offer, and by signature. A search asks about the same nodes again and again."""

    def __init__(self, backend: Support, formats: Sequence[Format], forced: Sequence[Format] = ()) -> None:
        self.backend, self.formats, self._forced = backend, formats, forced
        self._by_signature = self._answers.setdefault(backend, {}).setdefault((tuple(formats), tuple(forced)), {})

    def for_model(self, view: GraphView) -> Self:
        bound = copy.copy(self)
        bound.backend = self.backend.for_model(view)
        return bound

    def formats_for(self, op: OnnxOp) -> Sequence[Format]:
        """The fewest that will do, with the forced ones. Empty if none will."""
        if subgraphs(op.node) or not self.backend.goes_by_signature():
            return self._tried(op)
        if (signature := (op.opset, op.signature())) not in self._by_signature:
            self._by_signature[signature] = self._tried(op)
        return self._by_signature[signature]

    def _tried(self, op: OnnxOp) -> Sequence[Format]:
        """A node can have one format for its floats, and one for its integers."""
        for count in range(0 if self._forced else 1, 3 - len(self._forced)):
            for added in itertools.combinations(self.formats, count):
                chosen = [*self._forced, *added]
                if len({each.wide for each in chosen}) < len(chosen):
                    continue
                changing = [each for each in chosen if each.changes(op)]
                if changing and all(self.backend.check(_in_formats(each, changing)) for each in (op, *op.nested_ops())):
                    return changing
        return ()


def _in_formats(op: Op, formats: Sequence[Format]) -> Op:
    assert isinstance(op, OnnxOp)
    for each in sorted(formats, key=lambda each: not each.is_exact):
        op = each.twin(op) or op
    return op


class OnceNarrowed(Combination):
    """A backend as it will answer once nodes are in its formats. Exact lowerings come first, and aim at this."""

    def __init__(self, backend: Support, formats: Sequence[Format]) -> None:
        super().__init__(backend)
        self.chooser = _Chooser(backend, formats)

    def for_model(self, view: GraphView) -> Support:
        bound = copy.copy(self)
        bound.chooser = self.chooser.for_model(view)
        bound.parts = (bound.chooser.backend,)
        return bound

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, OnnxOp)
        verdict = self.parts[0].check(op)
        if verdict or not self.chooser.formats_for(op):
            return verdict
        return Verdict(True, f"{op.type} is taken in narrower dtypes")
