"""Edits, which change a model's interface or form on purpose, and how each is compared with the model before it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from passwright.base.errors import InputError, first_line
from passwright.passes.base import Pass
from passwright.verification.executable import Executable, Values
from passwright.verification.harness import Harness
from passwright.verification.inputs.feeds import GENERATED, Feeds
from passwright.verification.verdict import MismatchError, Verification

if TYPE_CHECKING:
    from passwright.verification.inputs.samples import Sample
    from passwright.verification.tolerance import Tolerance
    from passwright.verification.verifier import Verifier


class Comparison(NamedTuple):
    """Results of the model before an edit and after it, under the same names."""

    expected: Values | None
    """None where the model before can't give it, which leaves the `doubt`."""
    actual: Values
    doubt: str | None = None
    """What a difference would mean, where that need not be a fault of the edit."""


class Edit(Pass):
    changes_interface = True

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        """By default, both models get the same inputs."""
        for feed, expected in trial.samples():
            yield Comparison(expected, trial.run_after(feed))


class EditTrial(contextlib.ExitStack):
    """The models before and after an edit. Neither is loaded until it is needed."""

    def __init__(
        self,
        before: Harness,
        after: Any,
        feeds: Feeds,
        shapes: Mapping[str, Sequence[int]] | None,
        tolerance: Tolerance | None,
        timeout: float | None,
    ) -> None:
        """`after` is the edited model. The other arguments are those of a `Verifier`."""
        super().__init__()
        before.timeout = timeout
        self.before, self.after = before, before.rewritten(after)
        self._feeds, self._shapes, self._tolerance, self._timeout = feeds, shapes, tolerance, timeout
        self._runs: dict[Harness, Executable] = {}

    @functools.cached_property
    def verifier(self) -> Verifier:
        """The user's inputs are for the edited model. Where they don't fit the model before, others are generated."""
        with contextlib.suppress(InputError):
            if (fed := self._verifier_of(self.before, self._feeds, self._shapes)).samples:
                return fed
        return self._verifier_of(self.before, GENERATED, None)

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        from passwright.verification.verifier import tolerance_for

        return tolerance_for(self.before, self._tolerance)

    def samples(self, most: int | None = None) -> Iterator[Sample]:
        """Inputs that the model took before the edit, none of them empty, with the outputs that it gave."""
        return itertools.islice((sample for sample in self.verifier.samples if not sample.has_empty_input), most)

    def samples_after(self) -> Iterator[Sample]:
        """Inputs that the edited model takes, with the outputs that it gives."""
        verifier = self._verifier_of(type(self.before)(self.after.model), self._feeds, self._shapes)
        if not verifier.samples:
            raise InputError(f"the edit can't be made, as the model then fails: {verifier.baseline.doubt}")
        return iter(verifier.samples.ordinary)

    def run_before(self, feed: Values) -> Values:
        """The outputs before the edit, for a feed that is none of the samples."""
        return self._loaded(self.before)(feed)

    def run_after(self, feed: Values) -> Values:
        try:
            return self._loaded(self.after)(feed)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the edit can't be made, as the model then fails: {first_line(error)}") from error

    def _verifier_of(self, harness: Harness, feeds: Feeds, shapes: Mapping[str, Sequence[int]] | None) -> Verifier:
        from passwright.verification.verifier import Verifier

        return Verifier(harness, feeds, shapes, self._tolerance, self._timeout)

    def _loaded(self, harness: Harness) -> Executable:
        if harness not in self._runs:
            self._runs[harness] = self.enter_context(harness.load())
        return self._runs[harness]


def check_edit(edit: Edit, trial: EditTrial) -> str | None:
    """Raise a `MismatchError` if the edit changes the results. Otherwise return what leaves it in doubt, or None."""
    from passwright.verification.tolerance import differences

    with trial:
        is_compared = False
        for expected, actual, doubt in edit.comparisons(trial):
            if expected is None:
                return doubt
            found, is_compared = list(differences(expected, actual, trial.tolerance)), True
            if not found or (trial.verifier.samples and trial.verifier.within_noise(found, 0)):
                continue
            if doubt:
                return f"{doubt}: the output {found[0]}"
            raise MismatchError(Verification("different", f"after {edit.name}, the output {found[0]}"), [], [])
        if not is_compared and "verifier" in vars(trial) and not any(trial.samples(1)):
            return f"{edit.name} could not be compared with the original: {trial.verifier.baseline.doubt}"
    return None
