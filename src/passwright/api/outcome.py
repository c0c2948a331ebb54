"""The one verdict on a job. The terminal, the JSON, the page, the notebook and the exit status all show this."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from passwright.api.accuracy_words import (
    bound_in_words,
    error_in_words,
    measurement_in_words,
    place_in_words,
    promise_in_words,
    toward_proof,
    way_within_budget,
)
from passwright.api.conditions import Conditions
from passwright.base.display import Displayable
from passwright.base.wording import byte_size, counted, listed, printable
from passwright.measuring.accuracy import Accuracy, BudgetError
from passwright.planning import explain
from passwright.planning.explain import HELPS_TO_KEEP_OFF
from passwright.planning.plan import Plan
from passwright.planning.planner import CoverageError
from passwright.verification.diagnosis import ErrorSource
from passwright.verification.verdict import (
    Culprit,
    InconclusiveError,
    MismatchError,
    Shortfall,
    ShortfallError,
    Verification,
    finite,
)

Kind = Literal[
    "equal",
    "within_budget",
    "placed",
    "unproven",
    "partly_placed",
    "unverified",
    "inconclusive",
    "different",
    "over_budget",
    "not_placed",
    "not_quantised",
    "short_lived",
    "overflowing",
    "not_compiled",
    "out_of_time",
]
Miss = MismatchError | InconclusiveError | CoverageError | ShortfallError
MISSES = (MismatchError, InconclusiveError, CoverageError, ShortfallError)

_PASSING = ("equal", "within_budget", "placed")
_LISTED = 6
_CONVERSIONS = ("Cast", "DequantizeLinear", "QuantizeLinear")


@dataclass(frozen=True, kw_only=True, repr=False)
class Outcome(Displayable):
    """Whether a result can be shipped and, if not, what to do. `str` gives all of it in words."""

    is_accepted: bool = True
    """False if the job missed, and so gave no model."""
    is_checked: bool = True
    """False for a plan alone, which changes no model."""
    conditions: Conditions = field(default_factory=Conditions)
    """The `devices`, the `inputs` and the number of `given_samples`."""
    verification: Verification | None = None
    culprits: Sequence[Culprit] = ()
    """The steps that changed the results. If the result is accepted, they were left out."""
    accuracy: Accuracy | None = None
    causes: Sequence[ErrorSource] = ()
    """The `op`, the `nodes` and the `error` of what causes most of an error that is over the budget."""
    remedies: Sequence[str] = ()
    """What the part of the job that missed, or left nodes to the CPU, suggests."""
    plan: Plan | None = None
    notes: Sequence[str] = ()
    shortfall: Shortfall | None = None
    """The `kind`, the `text` and the `next_step` of what else keeps it from being a pass."""
    advice: str | None = None
    """The next step, if nothing is amiss."""
    size: int | None = None
    size_as_given: int | None = None
    """The bytes of the files that were written, and of those that were read."""

    def missed(self, error: Miss) -> Self:
        """The outcome of a job that had come this far, and then raised the error."""
        changes: dict[str, Any] = {"is_accepted": False, "shortfall": None}
        if isinstance(error, ShortfallError):
            changes["shortfall"] = error.shortfall
        elif isinstance(error, CoverageError):
            changes["plan"] = error.plan
        else:
            changes["verification"] = error.verification
        if isinstance(error, BudgetError):
            changes |= {"accuracy": error.accuracy, "causes": error.causes, "remedies": error.remedies, "culprits": ()}
        elif isinstance(error, InconclusiveError):
            changes["remedies"] = error.remedies
        elif isinstance(error, MismatchError):
            changes |= {"accuracy": None, "culprits": error.culprits, "notes": [*self.notes, *error.notes]}
        return dataclasses.replace(self, **changes)

    @property
    def kind(self) -> Kind:
        """The gravest that applies. [The reference](../reference.md#the-verdict) lists them."""
        if self.shortfall is not None and not self.is_accepted:
            return self.shortfall.kind
        if self.accuracy is not None and not self.accuracy.is_within_budget:
            return "over_budget"
        if self.verification is not None and self.verification.outcome == "different":
            return "different"
        if self.plan is not None and not self.is_accepted:
            return "not_placed"
        if self.verification is not None and self.verification.outcome == "inconclusive":
            return "inconclusive"
        if self.is_checked and self.verification is None and self.accuracy is None:
            return "unverified"
        if self.plan is not None and not _is_as_wanted(self.plan):
            return "partly_placed"
        if self.shortfall is not None:
            return self.shortfall.kind
        if self.accuracy is not None:
            return "within_budget" if self.accuracy.next_error <= self.accuracy.max_error else "unproven"
        return "equal" if self.is_checked else "placed"

    @property
    def level(self) -> Literal["pass", "warning", "fail"]:
        """With a warning, there is a result, but read the `next_step` before you ship it."""
        if not self.is_accepted:
            return "fail"
        return "pass" if self.kind in _PASSING else "warning"

    @property
    def exit_status(self) -> int:
        """That of the command."""
        if self.is_accepted:
            return 0
        return 3 if self.kind == "inconclusive" else 1

    @property
    def verdict(self) -> str:
        """One sentence."""
        kind, accuracy, plan = self.kind, self.accuracy, self.plan
        if self.shortfall is not None and kind == self.shortfall.kind:
            return f"{kind.replace('_', ' ').capitalize()}: {self.shortfall.text}"
        if accuracy is not None and kind in ("over_budget", "within_budget"):
            return f"{'Over' if kind == 'over_budget' else 'Within'} budget: {error_in_words(accuracy)}"
        if accuracy is not None and kind == "unproven":
            return f"Not proven: {error_in_words(accuracy)}, but the next input may err by {accuracy.next_error:.2g}"
        if plan is not None and kind in ("not_placed", "partly_placed"):
            title = "Partly placed" if kind == "partly_placed" and plan.partitions else "Not placed"
            count, total = len(plan.fallback), counted(len(plan.placement.slots), "node")
            return f"{title}: {count:,} of {total} {'is' if count == 1 else 'are'} left to the CPU"
        if kind == "different" and self.culprits:
            steps = dict.fromkeys(f"'{culprit.step}'" for culprit in self.culprits)
            return f"Different: the results were changed by {' and '.join(steps)}"
        if kind in ("different", "inconclusive"):
            assert self.verification is not None
            return f"{kind.capitalize()}: {self.verification.reason}"
        if kind == "unverified":
            return "Not verified: the results were not compared"
        return "Placed: the plan needs no other op" if kind == "placed" else "Equal: the results are unchanged"

    @property
    def facts(self) -> list[tuple[str, str]]:
        """What the verdict rests on and holds for, each with a label."""
        return [*self._where(), *self._results(), *self._inputs()]

    @property
    def next_step(self) -> str | None:
        """What to do about a warning or a failure, or about a result that only a simulator has seen."""
        steps = [self._remedy()]
        if (
            self.is_accepted
            and self.accuracy is not None
            and any(each.is_simulated for each in self.conditions.devices)
        ):
            steps.insert(
                0, "check it on the board with `passwright pack`, as the simulator does not run the compiled file"
            )
        return "; and ".join(filter(None, steps)) or None

    def _remedy(self) -> str | None:
        kind = self.kind
        if self.shortfall is not None and kind == self.shortfall.kind:
            return self.shortfall.next_step
        if kind == "over_budget":
            return "; or ".join(self.remedies) or "a larger --max-error accepts the error"
        if kind == "unproven" and self.accuracy is not None:
            return toward_proof(self.accuracy)
        if kind == "different" and self.culprits:
            return "correct the step, or leave it out with --on-mismatch skip"
        if kind == "inconclusive" and self.is_accepted:
            return "compare the result with the original yourself before you ship it; --strict refuses such a result"
        if kind == "inconclusive":
            return "; or ".join(self.remedies) or "make the original run on the reference, as with other --inputs"
        if kind == "unverified":
            return "run it again with verification before you ship it"
        if kind == "partly_placed" and self.accuracy is not None and self.accuracy.kept:
            return "a larger --max-error or a narrower --range may free the nodes that stay in float32"
        if self.plan is not None and kind in ("not_placed", "partly_placed"):
            return "; or ".join([*self.remedies, _toward_whole(self.plan, self.conditions)])
        if self.plan is not None and self.plan.placement.much_fewer is not None:
            return explain.toward_fewer(self.plan.placement)
        return self.advice

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints under `verdict`."""
        causes = [{"op": each.op, "nodes": each.nodes, "error": finite(each.error)} for each in self.causes]
        said = {"kind": self.kind, "level": self.level, "text": self.verdict, "next_step": self.next_step}
        return said | self.conditions.as_json() | {"causes": causes}

    def __str__(self) -> str:
        rows = [*self.facts, *([("next", self.next_step)] if self.next_step else [])]
        width = max((len(label) for label, _ in rows), default=0)
        lines = [f"{self.level.upper()}  {self.verdict}", *(f"  {label:{width}}  {text}" for label, text in rows)]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"<Outcome: {printable(self.verdict)}>"

    def _where(self) -> Iterator[tuple[str, str]]:
        for device in self.conditions.devices:
            yield "device", str(device)
        if (plan := self.plan) is None:
            return
        if _only_converts(plan):
            yield "runs", f"{explain.headline(plan.placement)}; the CPU only converts inputs and outputs"
            return
        yield "runs", explain.headline(plan.placement)
        causes = [
            each.reason for each in plan.fallback if each.op not in _CONVERSIONS and each.reason != HELPS_TO_KEEP_OFF
        ]
        # The next step is about the ops that cut the most, so the cause is too.
        cutting = {op for gain in plan.ranking()[:1] for op in gain.ops}
        worst = [each.reason for each in plan.fallback if each.op in cutting and each.reason in causes]
        for reason, _ in Counter(worst or causes or [each.reason for each in plan.fallback]).most_common(1):
            count = sum(each.reason == reason for each in plan.fallback)
            share = "" if count == len(plan.fallback) else f" ({count:,} of the {len(plan.fallback):,} on the CPU)"
            yield "cause", reason + share
        if len(plan.placement.segments) > 1:
            yield "work", explain.shares_of_work(plan.placement)
            if transfer := explain.largest_transfer(plan.placement):
                yield "transfers", transfer

    def _results(self) -> Iterator[tuple[str, str]]:
        kind, accuracy, verification = self.kind, self.accuracy, self.verification
        if accuracy is not None and kind not in ("over_budget", "within_budget", "unproven"):
            yield "budget", error_in_words(accuracy)
        if accuracy is not None:
            yield "measured", measurement_in_words(accuracy, self.conditions)
        if accuracy is not None and accuracy.next_error and self.is_accepted:
            yield "next input", bound_in_words(accuracy)
        if accuracy is not None and accuracy.task is not None:
            yield accuracy.task.name, str(accuracy.task)
        if accuracy is not None and accuracy.cases_run:
            yield (
                "cases",
                ", ".join(
                    f"{count:,} {place_in_words(source, self.conditions)}"
                    for source, count in accuracy.cases_run.items()
                ),
            )
        if accuracy is not None and accuracy.cost is not None:
            before = accuracy.cost_as_given and accuracy.cost_as_given.seconds
            yield "cost", str(accuracy.cost) + (f"; as given, {before * 1e6:,.0f} microseconds" if before else "")
        if accuracy is not None and self.size is not None:
            original = f"; as given, {byte_size(self.size_as_given)}" if self.size_as_given else ""
            yield "size", byte_size(self.size) + original
        if accuracy is not None and (way := way_within_budget(accuracy)):
            yield "the budget", way
        if self.causes:
            yield "worst node", str(self.causes[0])
        if verification is not None and verification:
            yield "rewrites" if accuracy else "results", f"equal {verification.reason}"
        if verification is not None and verification.first_value and not self.culprits:
            yield "first at", f"'{verification.first_value}', made by '{verification.first_node}'"
        if verification is not None and verification.untested:
            yield "untested", listed(verification.untested, 3)
        for culprit in self.culprits[:_LISTED]:
            yield "left out" if kind != "different" else "culprit", str(culprit)
        if accuracy is not None and accuracy.kept:
            yield "float32", f"{counted(len(accuracy.kept), 'node')}: {listed(accuracy.kept, 3)}"

    def _inputs(self) -> Iterator[tuple[str, str]]:
        if self.conditions.inputs:
            yield "inputs", listed(list(map(str, self.conditions.inputs)), _LISTED)
        if self.accuracy is not None:
            yield from promise_in_words(
                self.accuracy, self.conditions, "holds for" if self.is_accepted else "tried for"
            )
        if samples := self.conditions.samples_in_words:
            yield "run on", samples


def outcome_of(error: Miss) -> Outcome:
    """An error from outside the phases of a job knows no more than its own part."""
    return error.outcome or Outcome().missed(error)


def _only_converts(plan: Plan) -> bool:
    """Whether a model that is one partition has its inputs and outputs converted on the fallback."""
    left = [plan.placement.view.ops[node] for node in plan.placement.objections]
    return len(plan.partitions) == 1 and bool(left) and all(op.converts_at_edge() for op in left)


def _is_as_wanted(plan: Plan) -> bool:
    """Nodes that are on the fallback by the user's wish, or for speed, are no cause for a warning."""
    return _only_converts(plan) or not any(objection.missing for objection in plan.placement.objections.values())


def _toward_whole(plan: Plan, conditions: Conditions) -> str:
    if remedies := explain.remedies(plan.placement):
        return remedies[0]
    if plan.placement.much_fewer is not None:
        return explain.toward_fewer(plan.placement)
    is_quantised = any(op.type == "DequantizeLinear" for op in plan.placement.view.ops)
    if not is_quantised and any(device.needs_integers for device in conditions.devices):
        return "quantise it: compile does so with --inputs, unless --precision is float32"
    gains = plan.ranking()
    if gains and not any(device.has_runtime for device in conditions.devices):  # a table can be added to
        return explain.advice(gains[0], len(plan.partitions))
    if gains:
        cutting, fewer = " and ".join(gains[0].ops), counted(gains[0].partitions, "partition")
        return f"write the model without {cutting}, which leaves {fewer}; --report shows where those nodes are"
    ops = list(dict.fromkeys(each.op for each in plan.fallback))
    return f"accept that the CPU runs {listed(ops, 4)}, or write that part with ops that the device takes"
