"""What a user is told of an inexact model's error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from passwright.backends.toolchains.interface import Cost
from passwright.base.interval import Interval
from passwright.base.wording import counted, listed
from passwright.measuring.metrics import Scores, TaskScore
from passwright.verification.diagnosis import Attempt, ErrorSource, LayerFormat
from passwright.verification.verdict import MismatchError, Verification, finite

Source = Literal["device", "emulator", "stand-in"]
"""Where a case ran. The stand-in is onnxruntime on this CPU, rounding as the device would."""


@dataclass(frozen=True)
class Accuracy:
    """How far a model with inexact changes is from the original."""

    error: float
    """The L2 distance of an output from the original's, relative to that one's norm. It is the worst on any case."""
    max_error: float
    """The budget."""
    measured_on: str
    """The backend that ran the worst case, or "the reference" if the stand-in did."""
    on_generated_inputs: bool
    """Whether it was measured without samples of the user's, on inputs that were drawn from the `ranges`."""
    kept: tuple[str, ...] = ()
    """The nodes that stay in float32, since a narrower format would overflow or cost too much there."""
    ranges: Mapping[str, Interval] = field(default_factory=dict)
    """The lowest and the highest value of each input for which it holds. They are in the model's metadata too."""
    worst_case: str = ""
    """The sample or the edge case that shows the error."""
    edge_error: float | None = None
    """The worst error on inputs that no user brings, such as noise across a range, if those have a slack."""
    max_edge_error: float | None = None
    """Above this, such an input counts as overflowed or clipped."""
    worst_edge: str = ""
    metric: str = "l2"
    """What the errors and the budget are in, if not the L2 distance."""
    scores: Mapping[str, Scores] = field(default_factory=dict)
    """For a quantised model, the `cosine`, the `snr` and the `top1` agreement of each output, on held-out samples."""
    layers: Sequence[LayerFormat] = ()
    """For a quantised model, the `node`, `op`, `format`, `bytes` and `error` of each layer."""
    attempts: Sequence[Attempt] = ()
    """For a quantised model, the `bytes` and the `error` of all that the search tried."""
    source: Source = "stand-in"
    """Where the `error` was measured: on the "device", on an "emulator" or on the "stand-in"."""
    cases_run: Mapping[Source, int] = field(default_factory=dict)
    """How many cases ran on each of those."""
    cost: Cost | None = None
    """The `seconds`, the `memory` and the `size` of the model, with their `source`, if its compiler gives any."""
    next_error: float = 0
    """The error that the next ordinary input is unlikely to exceed. If it is above the budget, the verdict warns."""
    samples_needed: int | None = None
    """If it is, about how many samples would bring it within, where any number would."""
    choice_count: int = 0
    """For `top1`, how many top choices `next_error` rests on."""
    variations: tuple[str, ...] = ()
    """The ways in which the samples were varied and still held to the budget, such as "quieter"."""
    holds_whole_ranges: bool = False
    """Whether values across the whole `ranges` were held to the budget too."""
    scored_on: str = ""
    """The cases and the source of the `scores`."""
    cost_as_given: Cost | None = None
    """The `cost` of the model as it was given, if the chip takes all of that."""
    task: TaskScore | None = None
    """From `verify` with labels: the score of the `original` and of the `other` model, each with its interval."""

    @property
    def is_within_budget(self) -> bool:
        """Whether no ordinary input misses it, and no other overflows or is clipped."""
        return self.error <= self.max_error and (self.edge_error or 0) <= (self.max_edge_error or 0)

    def __str__(self) -> str:
        kept = f"; {counted(len(self.kept), 'node')} kept in float32: {listed(self.kept, 5)}" if self.kept else ""
        case = f" for {self.worst_case}" if self.worst_case else ""
        unit = "" if self.metric == "l2" else f" ({self.metric})"
        text = (
            f"an error of {self.error:.2g}{unit} on {self.measured_on}{case}, where the budget is {self.max_error:.3g}"
        )
        if self.error <= self.max_error and not self.is_within_budget:
            text += f", but it overflows or clips for {self.worst_edge}"
        return text + kept

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        ranges = {name: list(map(finite, ends)) for name, ends in self.ranges.items()}
        return vars(self) | {
            "error": finite(self.error),
            "edge_error": finite(self.edge_error),
            "next_error": finite(self.next_error),
            "ranges": ranges,
            "cost": self.cost and vars(self.cost),
            "cost_as_given": self.cost_as_given and vars(self.cost_as_given),
            "scores": {name: each._asdict() | {"snr": finite(each.snr)} for name, each in self.scores.items()},
            "task": self.task and _task_as_json(self.task),
            "layers": [each._asdict() | {"error": finite(each.error)} for each in self.layers],
            "attempts": [each._asdict() | {"error": finite(each.error)} for each in self.attempts],
        }


def _task_as_json(task: TaskScore) -> dict[str, Any]:
    estimates = {"original": task.original, "other": task.other}
    return task._asdict() | {key: dict(zip(each._fields, map(finite, each))) for key, each in estimates.items()}


class BudgetError(MismatchError):
    """The best model that was found errs too much. It has that one's `accuracy`, and the `causes`, worst first."""

    def __init__(self, accuracy: Accuracy, causes: Sequence[ErrorSource], remedies: Sequence[str]) -> None:
        self.accuracy, self.causes, self.remedies = accuracy, causes, remedies
        super().__init__(Verification("different", f"the best model is over the budget, with {accuracy}"), [])

    def __str__(self) -> str:
        causes = [f"most of it comes from {listed(list(map(str, self.causes)), 8)}"] if self.causes else []
        return "; ".join([self.verification.reason, *causes, *self.remedies])
