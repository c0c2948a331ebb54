"""The error of an inexact model, and what it holds for, in the words of the verdict."""

import math
from collections.abc import Iterator

from passwright.base.wording import counted, listed
from passwright.measuring.accuracy import Accuracy

_LISTED = 6
"""More inputs than this would not fit a line."""


def error_in_words(accuracy: Accuracy) -> str:
    error, budget = accuracy.error, accuracy.max_error
    if error <= budget and not accuracy.is_within_budget:
        return f"the model overflows or clips for {accuracy.worst_edge}"
    if math.isinf(error):
        return "an output has NaNs, infinities, wrong integers or another shape"
    unit = "" if accuracy.metric == "l2" else f" ({accuracy.metric})"
    digits = 2 if float(f"{error:.2g}") != budget else 4
    return f"the error is {error:.{digits}g}{unit}, and {budget:.3g} is allowed"


def measurement_in_words(accuracy: Accuracy) -> str:
    if accuracy.error <= accuracy.max_error and not accuracy.is_within_budget:
        return f"on {accuracy.measured_on}; the error is {accuracy.edge_error:.2g} there, and {accuracy.error:.2g} else"
    is_one_case = accuracy.worst_case and not accuracy.choice_count
    return f"on {accuracy.measured_on}" + (f", at worst for {accuracy.worst_case}" if is_one_case else "")


def bound_in_words(accuracy: Accuracy) -> str:
    if accuracy.choice_count:
        choices = counted(accuracy.choice_count, "top choice")
        return f"at most {accuracy.next_error:.1%} change, by {choices} on the {accuracy.source}"
    return f"unlikely to err by more than {accuracy.next_error:.2g}"


def promise_in_words(accuracy: Accuracy, label: str) -> Iterator[tuple[str, str]]:
    ranges = listed([f"{name} from {low:g} to {high:g}" for name, (low, high) in accuracy.ranges.items()], _LISTED)
    if ranges and accuracy.holds_whole_ranges:
        yield label, ranges
        return
    if not accuracy.max_error:
        yield label, "the samples alone"
    else:
        yield (
            label,
            "inputs like the samples" + (f", also {', '.join(accuracy.variations)}" if accuracy.variations else ""),
        )
    if ranges:
        yield "ranges", f"{ranges}; beyond ordinary inputs, these are checked only for overflow and clipping"


def toward_proof(accuracy: Accuracy) -> str:
    accepting = "a looser --metric" if accuracy.metric != "l2" else f"--max-error {accuracy.next_error * 1.05:.2g}"
    if accuracy.samples_needed is None:
        return f"the errors are too near the budget for any number of samples to vouch for it; {accepting} passes"
    return f"pass about {accuracy.samples_needed:,} samples or more with --inputs; or {accepting} passes"
