"""The range of each input: the values on which an inexact model is made, measured and allowed to run."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from passwright.base.errors import InputError
from passwright.base.interval import EMPTY, Interval
from passwright.base.wording import listed, suggestion
from passwright.measuring import policy
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.generated import is_mask
from passwright.verification.inputs.samples import Sample
from passwright.verification.inputs.stated_ranges import InputRanges
from passwright.verification.observers import Ranges
from passwright.verification.tolerance import is_float

UNIT = Interval(0, 1)


class _Seen:
    """What the samples show of one input."""

    def __init__(self) -> None:
        self.interval, self.count, self.is_binary = EMPTY, 0, True

    def add(self, array: np.ndarray) -> None:
        finite = array[np.isfinite(array)]
        self.interval, self.count = self.interval.hull(Ranges().measure(finite)), self.count + finite.size
        self.is_binary &= bool(np.isin(finite, (0, 1)).all())


def checked_ranges(given: Mapping[str, Sequence[float]], specs: Sequence[InputSpec]) -> dict[str, Interval]:
    """Check that each of the user's ranges is a pair of finite numbers, for a numeric input."""
    numeric, ranges = [spec.name for spec in specs if is_numeric(spec)], {}
    for name, pair in given.items():
        if name not in numeric:
            raise InputError(f"a range is given for '{name}', which is no numeric input{suggestion(name, numeric)}")
        ends = np.ravel(pair)
        if ends.dtype.kind not in "iuf" or ends.size != 2 or not np.isfinite(ends).all() or ends[0] > ends[1]:
            raise InputError(f"the range of '{name}' must be two finite numbers, the lower first, not {pair!r}")
        ranges[name] = Interval(*ends.tolist())
    return ranges


def input_ranges(specs: Sequence[InputSpec], samples: Iterable[Sample], given: InputRanges) -> dict[str, Interval]:
    """For each input, the `given` range, else the graph's, else that of the samples with headroom, else none."""
    specs = [spec for spec in specs if is_numeric(spec)]
    seen = {spec.name: _Seen() for spec in specs}
    for sample in samples:
        for spec in specs:
            if (array := typical_value(spec, sample)) is not None:
                seen[spec.name].add(array.astype(np.float64))
    found = {spec.name: given.get(spec.name) or _range_of(spec, seen[spec.name]) for spec in specs}
    return {name: interval for name, interval in found.items() if interval is not None}


def require_ranges(specs: Sequence[InputSpec], ranges: InputRanges, *, has_samples: bool) -> None:
    """Refuse a model with an input whose values are not known."""
    names = [spec.name for spec in specs if is_numeric(spec) and spec.name not in ranges and 0 not in (spec.dims or ())]
    if names:
        why = "the samples hold no number but 0 for" if has_samples else "nothing says which values to expect in"
        raise InputError(
            f"an inexact model is right only on a range of inputs, and {why} {listed([repr(n) for n in names], 4)}; "
            f"pass real samples with --inputs, or state the range with --range {names[0]}=LOW,HIGH"
        )


def typical_value(spec: InputSpec, sample: Sample) -> np.ndarray | None:
    """The input's array in a sample. A state that starts as zeros or empty is shown by the output that continues it."""
    array = sample.feed.get(spec.name, spec.default() if spec.default else None)
    if array is None or array.any() or not is_float(array.dtype) or spec.is_additive_mask:
        return array
    alike = [each for each in sample.expected.values() if _may_continue(each, array)]
    return max(alike, key=lambda each: np.abs(each).max(), default=array)


def is_numeric(spec: InputSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind != "c" and (spec.dtype.kind in "iu" or is_float(spec.dtype))


def _may_continue(output: object, state: np.ndarray) -> bool:
    if not isinstance(output, np.ndarray) or (output.dtype, output.ndim) != (state.dtype, state.ndim):
        return False
    return bool(output.size) and all(size in (0, other) for size, other in zip(state.shape, output.shape))


def _range_of(spec: InputSpec, seen: _Seen) -> Interval | None:
    assert spec.dtype is not None
    if spec.limits is not None:
        return spec.limits.hull(seen.interval)
    if spec.is_additive_mask:
        return Interval(-math.inf, _rounded_up(policy.RANGE_HEADROOM * max(seen.interval.high, 0)))
    is_real, (low, high) = is_float(spec.dtype), seen.interval
    looks_like_a_mask = seen.count > 1 and (high == 1 or not is_real)
    if seen.is_binary and (is_mask(spec) or looks_like_a_mask):
        return UNIT
    if spec.dtype.itemsize == 1 and not is_real:
        return Interval(int(np.iinfo(spec.dtype).min), int(np.iinfo(spec.dtype).max))
    if not seen.count or (is_real and not seen.interval.peak):
        return None
    if not is_real:
        most = min(
            max(policy.LEAST_COUNT, int(policy.COUNT_HEADROOM * seen.interval.peak)), int(np.iinfo(spec.dtype).max)
        )
        return Interval(-most if low < 0 else 0, most)
    headroom = policy.RANGE_HEADROOM if seen.count >= policy.FEW_NUMBERS else policy.RANGE_HEADROOM_OF_FEW
    centre, reach = (low + high) / 2, headroom * (high - low) / 2
    if 0 < reach < abs(centre):  # values around a level, such as a pressure
        return Interval(centre - reach, centre + reach)
    top = _rounded_up(headroom * seen.interval.peak)
    has_one_sign = seen.count >= policy.FEW_NUMBERS or low == high
    return Interval(0 if low >= 0 and has_one_sign else -top, 0 if high <= 0 and has_one_sign else top)


def _rounded_up(number: float) -> float:
    """Round up to two digits, as people will read it."""
    if not number:
        return 0.0
    digits = 1 - math.floor(math.log10(number))
    return round(math.ceil(number * 10.0**digits) / 10.0**digits, digits)
