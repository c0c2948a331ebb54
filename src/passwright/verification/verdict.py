"""What verification concludes, and the errors that carry it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from passwright.base.display import Displayable
from passwright.base.errors import PasswrightError
from passwright.base.wording import listed


@dataclass(frozen=True)
class Verification(Displayable):
    """The verdict on two models. It is true only if they were shown to be equal, or within a budget."""

    outcome: Literal["equal", "within_budget", "different", "inconclusive"]
    reason: str
    sensitive: bool = False
    """The outputs differ, but so do the original's under rounding, and the models agree value by value."""
    largest_difference: float | None = None
    """The largest absolute difference in any output."""
    first_value: str | None = None
    """The first value that differs, where the models share its name."""
    first_node: str | None = None
    """The node that makes that value."""
    feed_number: int = field(default=0, repr=False, compare=False)
    """Which set of inputs shows the difference."""
    untested: tuple[str, ...] = ()
    """What no input exercised: bounds that were never crossed, branches never taken, rewrites not checked alone."""

    def __bool__(self) -> bool:
        return self.outcome in ("equal", "within_budget")

    def __str__(self) -> str:
        where = f"; they first part at '{self.first_value}', made by '{self.first_node}'" if self.first_value else ""
        gaps = f"; never exercised: {listed(self.untested, 3)}" if self.untested else ""
        return f"{self.outcome}: {self.reason}{where}{gaps}"

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = {name: value for name, value in vars(self).items() if name != "feed_number"}
        return fields | {"largest_difference": finite(self.largest_difference)}


@dataclass(frozen=True)
class Culprit:
    """A step before which the model was right, and after which it was not."""

    step: str
    """The name of the rule or the pass."""
    node: str | None
    """The node that the rule rewrote or, for a whole pass, the first node whose result differs."""
    source: str | None
    """The module that the node came from, where that was recorded."""
    value: str | None
    """The first value that differs."""
    path: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        where = f" at node '{self.node}'" if self.node else ""
        source = f" from {self.source}" if self.source else ""
        return f"'{self.step}'{where}{source}: {self.reason}"


class MismatchError(PasswrightError):
    """The passes changed the model's results. `culprits` holds the steps that did it."""

    def __init__(self, verification: Verification, culprits: Sequence[Culprit], notes: Sequence[str] = ()) -> None:
        self.verification, self.culprits, self.notes = verification, list(culprits), list(notes)
        blamed = "; and by ".join(map(str, culprits))
        said = f"the results were changed by {blamed}" if culprits else f"the results changed: {verification.reason}"
        super().__init__("; ".join([said, *notes]))


class InconclusiveError(PasswrightError):
    """Verification was inconclusive, and `strict` was asked for; or an edit could not be checked."""

    def __init__(self, verification: Verification, remedies: Sequence[str] = ()) -> None:
        self.verification, self.remedies = verification, remedies
        super().__init__("; ".join([f"nothing was written, as verification was {verification}", *remedies]))


class Shortfall(NamedTuple):
    """A way in which a job fell short of what was asked, other than by its results or its placement."""

    kind: Literal["not_quantised", "short_lived", "overflowing", "not_compiled", "out_of_time"]
    text: str
    next_step: str


class ShortfallError(PasswrightError):
    """The job gave no model, though its input was good: its time ran out, or the vendor's compiler kept failing."""

    def __init__(self, shortfall: Shortfall) -> None:
        self.shortfall = shortfall
        super().__init__(f"{shortfall.text}; {shortfall.next_step}")


def finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None


def refuse_unless_acceptable(verification: Verification, *, strict: bool = False) -> None:
    if verification.outcome == "different":
        raise MismatchError(verification, [])
    if strict and not verification:
        raise InconclusiveError(verification)
