"""A device: what a backend takes, what runs that, and the number formats that it has."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from passwright.backends.base import Backend
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.backends.toolchains.interface import Toolchain
from passwright.base.errors import InputError
from passwright.planning.support import Combination, Negation, Support, Verdict, as_support
from passwright.planning.view import Op

if TYPE_CHECKING:
    from passwright.onnx.precision.formats import Format


class Device(Combination):
    """A support rule together with its runtime and its number formats. Combining it with a rule keeps both.

    Every backend argument becomes one. Make one yourself to choose the `formats` of a table or a rule.
    """

    def __init__(self, support: object, *, formats: Sequence[Format | str] | None = None) -> None:
        super().__init__(rule := as_support(support))
        members = list(_members(rule))
        self._runtimes = [each for each in members if isinstance(each, Backend)]
        if len(self._runtimes) > 1 and len({each.cache_identity() for each in self._runtimes}) > 1:
            raise InputError(f"'{self.name}' combines several runtimes; give them as a list, in order of priority")
        chips = [each.chip for each in (*self._runtimes, *members)]
        self.chip = next((chip for chip in chips if chip.integers is not None), chips[0])
        inherited = [each.stated_formats for each in members if isinstance(each, Device)]
        stated = [
            [formats] if isinstance(formats, str) else formats,
            *inherited,
            *(each.formats for each in self._runtimes),
        ]
        self.stated_formats: Sequence[Format | str] | None = next((each for each in stated if each is not None), None)

    def check(self, op: Op) -> Verdict:
        return self.parts[0].check(op)

    def count_partitions(self, model: Any) -> float | None:
        return self.parts[0].count_partitions(model)

    @property
    def has_runtime(self) -> bool:
        """False for a bare table or rule."""
        return bool(self._runtimes)

    @property
    def runtime(self) -> Backend:
        """What runs its partitions. For a bare table or rule, onnxruntime stands in."""
        return self._runtimes[0] if self._runtimes else OnnxRuntime()

    @property
    def toolchain(self) -> Toolchain | None:
        """The compiler of its runtime, if that takes whole models and places their nodes itself."""
        return self.runtime.toolchain if self.has_runtime else None

    @property
    def can_run(self) -> bool:
        """Whether it has a runtime that runs models on this machine."""
        return self.has_runtime and (self.toolchain is None or self.toolchain.runs_on is not None)

    @property
    def restriction(self) -> Support:
        """Its tables and rules alone, as if its runtime took every node."""
        return _without_runtimes(self.parts[0]).named(self.name)

    @property
    def formats(self) -> list[Format]:
        """The formats that a node may be converted to, if the device refuses it as it is."""
        from passwright.onnx.precision.choosing import default_formats, format_from

        given = default_formats(quantises=self.needs_quantised) if self.stated_formats is None else self.stated_formats
        return [format_from(each).for_chip(self.chip) for each in given]

    @property
    def rounds_to(self) -> Format | None:
        """The format in which its runtime computes, although it is given wider tensors."""
        from passwright.onnx.precision.choosing import format_from

        precision = self.runtime.precision if self.has_runtime else None
        return None if precision is None else format_from(precision)


class _Everything(Support):
    def check(self, op: Op) -> Verdict:
        return Verdict(True, f"{op.type} is accepted")


def _members(rule: Support) -> Iterator[Support]:
    """The rule and all that it is made of. A runtime that is negated runs nothing, so that part is left out."""
    yield rule
    if isinstance(rule, Combination) and not isinstance(rule, Negation):
        for part in rule.parts:
            yield from _members(part)


def _without_runtimes(rule: Support) -> Support:
    if isinstance(rule, Backend):
        return _Everything()
    if not isinstance(rule, Combination) or isinstance(rule, Negation):
        return rule
    bare = copy.copy(rule)
    bare.parts = tuple(map(_without_runtimes, rule.parts))
    return bare
