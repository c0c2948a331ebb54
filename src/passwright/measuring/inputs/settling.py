"""Settling what a job's cases are made of: which inputs have a range, and how much an unusual one may err."""

from collections.abc import Mapping, Sequence

import numpy as np

from passwright.base.errors import InputError
from passwright.base.interval import Interval
from passwright.measuring import policy
from passwright.measuring.inputs.cases import Cases, Sequences
from passwright.measuring.inputs.ranges import checked_ranges, input_ranges, require_ranges
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.samples import Samples
from passwright.verification.inputs.stated_ranges import InputRanges
from passwright.verification.tolerance import is_float


def cases_for(
    original: Harness,
    samples: Samples,
    given: Mapping[str, Sequence[float]],
    *,
    rounds: bool,
    is_lenient: bool,
    is_fixed_point: bool,
    needs_ranges: bool,
    sequences: Sequences | None = None,
    made_for: InputRanges | None = None,
) -> Cases:
    """Settle the ranges, and make the cases. With `needs_ranges`, an input whose range is unknown is refused.

    Without `rounds`, only the ranges of integers matter. With `is_lenient`, inputs that no user brings need only not
    break the model, unless the user has stated the ranges. With `is_fixed_point`, the corners of stated ranges are
    cases too, as grids clip. `made_for` are the ranges of a model that is built already.
    """
    fed = {name for sample in samples.ordinary for name in sample.feed} if samples.are_typical else set()
    specs = [spec for spec in original.inputs if spec.default is None or spec.name in fed or spec.name in given]
    stated: dict[str, Interval] = {**original.stated_ranges(), **(made_for or {})}
    stated |= checked_ranges(given, original.inputs)
    if sequences is not None:
        # A cache holds inner values of the model, which have no stated range either.
        specs = [spec for spec in specs if spec.name not in sequences.state.caches or spec.name in stated]
        carried = {each.input.name for each in sequences.state.carried}
        sequences = sequences._replace(follow_steps=carried.intersection(spec.name for spec in specs) - stated.keys())
    ranges = input_ranges(specs, samples.ordinary if samples.are_typical else (), stated)
    if is_fixed_point:
        _require_finite(samples, original.inputs)
    if needs_ranges:
        require_ranges(specs, ranges, has_samples=samples.are_typical)
    if not rounds:
        ranges = {spec.name: ranges[spec.name] for spec in specs if spec.name in ranges and spec.dtype.kind in "iu"}  # type: ignore[union-attr]
    slack = policy.BROKEN_AT if is_lenient and samples.are_typical and not given else 1
    has_corners = is_fixed_point and bool(given)
    steps = sequences if rounds else None
    return Cases(
        original, samples, ranges, slack, has_corners=has_corners, is_calibrated=is_fixed_point, sequences=steps
    )


def _require_finite(samples: Samples, specs: Sequence[InputSpec]) -> None:
    """Refuse samples with numbers that no grid holds. A mask may have them, as they only close a position."""
    reals = [
        spec.name for spec in specs if spec.dtype is not None and is_float(spec.dtype) and not spec.is_additive_mask
    ]
    for number, sample in enumerate(samples.ordinary, 1):
        if name := next((name for name in reals if not np.isfinite(sample.feed.get(name, 0)).all()), None):
            raise InputError(f"'{name}' holds a NaN or an infinity in sample {number}, so it can't be quantised")
