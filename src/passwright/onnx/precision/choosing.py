"""The formats by name, and the choice of those in which a backend takes a node that it refuses as it is."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from passwright.base.entry_points import installed, load_installed
from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.precision.floats import BFloat16, Float16
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.int32 import Int32
from passwright.onnx.precision.integers.formats import Integers
from passwright.planning.support import Combination, Support, Verdict
from passwright.planning.view import Op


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
    bound = [(backend.for_model(view), formats) for backend, formats in offers]
    forced = [everywhere] if everywhere else []
    wanted: dict[Format, list[ir.Node]] = {}
    for op in view.ops:
        assert isinstance(op, OnnxOp)
        is_taken = any(all(map(backend.check, (op, *op.nested_ops()))) for backend, _ in bound)
        if forced or not is_taken:
            found = (_formats_for(op, backend, formats, *forced) for backend, formats in bound)
            # A node that a backend takes in floats alone is not worth the grids that would cut it off.
            otherwise = [
                each
                for each in forced
                if also_off_devices and each.changes(op) and not (is_taken and each.is_fixed_point)
            ]
            for each in next(filter(None, found), otherwise):
                wanted.setdefault(each, []).append(op.node)
    return wanted


def _formats_for(op: OnnxOp, backend: Support, formats: Sequence[Format], *forced: Format) -> Sequence[Format]:
    """The fewest of the formats in which the backend takes the node, with the `forced` ones. Empty if none will do.

    A node can have one format for its floats, and one for its integers. The backend must be bound to the model.
    """
    for count in range(0 if forced else 1, 3 - len(forced)):
        for added in itertools.combinations(formats, count):
            chosen = [*forced, *added]
            if len({each.wide for each in chosen}) == len(chosen) and (
                changing := [f for f in chosen if f.changes(op)]
            ):
                if all(backend.check(_in_formats(each, changing)) for each in (op, *op.nested_ops())):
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
        self._formats = formats

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, OnnxOp)
        verdict = self.parts[0].check(op)
        if verdict or not _formats_for(op, self.parts[0], self._formats):
            return verdict
        return Verdict(True, f"{op.type} is taken in narrower dtypes")
