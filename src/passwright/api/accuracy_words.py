"""The error of an inexact model, and what it holds for, in the words of the verdict."""

import math
from collections.abc import Iterator

from passwright.api.conditions import Conditions
from passwright.base.wording import byte_size, counted, listed
from passwright.measuring.accuracy import Accuracy, Source

_LISTED = 6
"""More inputs than this would not fit a line."""
_MOSTLY_EXPLAINED = 0.25


def error_in_words(accuracy: Accuracy) -> str:
    error, budget = accuracy.error, accuracy.max_error
    if error <= budget and not accuracy.is_within_budget:
        return f"the model overflows or clips for {accuracy.worst_edge}"
    if math.isinf(error):
        return "an output has NaNs, infinities, wrong integers or another shape"
    unit = "" if accuracy.metric == "l2" else f" ({accuracy.metric})"
    digits = 2 if float(f"{error:.2g}") != budget else 4
    return f"the error is {error:.{digits}g}{unit}, and {budget:.3g} is allowed"


def place_in_words(source: Source, conditions: Conditions) -> str:
    """Where some cases ran."""
    if source == "stand-in":
        return "on this CPU, as a stand-in for the device" if conditions.devices else "on this CPU"
    is_simulated = any(each.is_simulated for each in conditions.devices)
    return "on the simulator" if source == "emulator" and is_simulated else f"on the {source}"


def measurement_in_words(accuracy: Accuracy, conditions: Conditions) -> str:
    place = place_in_words(accuracy.source, conditions)
    if accuracy.source == "device" or (accuracy.source == "emulator" and not conditions.devices):
        place = f"on {accuracy.measured_on}"
    if accuracy.error <= accuracy.max_error and not accuracy.is_within_budget:
        return f"{place}; the error is {accuracy.edge_error:.2g} there, and {accuracy.error:.2g} for ordinary inputs"
    is_one_case = accuracy.worst_case and not accuracy.choice_count
    return place + (f", at worst for {accuracy.worst_case}" if is_one_case else "")


def way_within_budget(accuracy: Accuracy) -> str | None:
    """Estimate what would meet the budget, from the errors of a quantised model's layers, which add up as squares."""
    layers = sorted(accuracy.layers, key=lambda each: -each.error)
    if not layers or accuracy.metric != "l2" or not accuracy.max_error < accuracy.error < math.inf:
        return None
    total = sum(each.error**2 for each in layers)
    left, size = accuracy.error**2, sum(each.bytes for each in layers)
    # They were measured on other cases, so they are scaled up to the whole error, unless they explain little of it.
    share = left / total if total > _MOSTLY_EXPLAINED * left else 1
    for count, layer in enumerate(layers, 1):
        left, size = left - share * layer.error**2, size + max(2 * layer.weights - layer.bytes, 0)
        if left <= accuracy.max_error**2:
            return f"would take about {byte_size(size)} of weights, with 16 bits in {counted(count, 'more layer')}"
    in_floats = byte_size(sum(2 * each.weights for each in layers))
    return (
        f"takes more than wider weights, as the values between layers err too; in float16 the weights are {in_floats}"
    )


def bound_in_words(accuracy: Accuracy) -> str:
    if accuracy.choice_count:
        choices = counted(accuracy.choice_count, "top choice")
        return f"at most {accuracy.next_error:.1%} change, by {choices} on the {accuracy.source}"
    return f"unlikely to err by more than {accuracy.next_error:.2g}"


def promise_in_words(accuracy: Accuracy, conditions: Conditions, label: str) -> Iterator[tuple[str, str]]:
    integers = {each.name for each in conditions.inputs if each.dtype in ("int32", "int64")}

    def in_words(name: str, low: float, high: float) -> str:
        is_index = name in integers and low == -high - 1  # ONNX lets one count from the end, which no tokenizer does
        return f"{name} from {0 if is_index else low:g} to {high:g}"

    ranges = listed([in_words(name, *ends) for name, ends in accuracy.ranges.items()], _LISTED)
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
        yield "ranges", f"{ranges}; unusual inputs in these were checked only for overflow and clipping"


def toward_proof(accuracy: Accuracy) -> str:
    accepting = "a looser --metric" if accuracy.metric != "l2" else f"--max-error {accuracy.next_error * 1.05:.2g}"
    if accuracy.samples_needed is None:
        return f"the errors are too near the budget for any number of samples to vouch for it; {accepting} passes"
    return f"pass about {accuracy.samples_needed:,} samples or more with --inputs; or {accepting} passes"
