"""The ranges of inputs that an inexact model was made for, as its metadata states them."""

import json
import math
from collections.abc import Mapping

import numpy as np

from passwright.base.errors import InputError
from passwright.base.interval import Interval
from passwright.verification.executable import Values
from passwright.verification.observers import Ranges

InputRanges = Mapping[str, Interval]

METADATA_KEY = "passwright.input_ranges"
"""Where a model of either IR holds the ranges that it was made for."""
LONGEST_DIMENSION = 2**24
"""What an inexact model allows a dynamic dimension to be. Sizes and counts then fit in int32."""


def check_in_range(feed: Values, ranges: InputRanges) -> None:
    """Refuse a feed that an inexact model was not made for."""
    for name, allowed in ranges.items():
        if (array := feed.get(name)) is None or not np.size(array):
            continue
        found = Ranges().measure(np.asarray(array))
        # The ends were given in decimal, and the input is rounded to its dtype.
        if not allowed.widened(1 + 1e-6).covers(found):
            raise InputError(
                f"'{name}' holds values from {found.low:g} to {found.high:g}, but the model was made for "
                f"{allowed.low:g} to {allowed.high:g}; make it again with a wider --range"
            )
        if max(np.shape(array), default=0) > LONGEST_DIMENSION:
            raise InputError(
                f"'{name}' has an axis longer than {LONGEST_DIMENSION:,}, which the model was not made for"
            )


def as_text(ranges: InputRanges) -> str:
    """For a model's metadata: a JSON object of pairs, with null for an open end."""
    return json.dumps({name: [end if math.isfinite(end) else None for end in ends] for name, ends in ranges.items()})


def from_text(text: str) -> dict[str, Interval]:
    try:
        return {
            name: Interval(-math.inf if low is None else float(low), math.inf if high is None else float(high))
            for name, (low, high) in json.loads(text).items()
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the input ranges in the model's metadata are damaged: {text[:80]!r}") from error
