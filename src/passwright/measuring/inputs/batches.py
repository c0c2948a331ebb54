"""Batches, in which each row is a sample of its own."""

from collections.abc import Iterator, Sequence

import numpy as np

from passwright.base.child_process import Failure
from passwright.verification.executable import Executable
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.samples import Sample
from passwright.verification.tolerance import Tolerance, differences

_ALIKE = Tolerance(1e-3)
"""A kernel may sum a row in another order when it stands elsewhere in the batch."""


def row_count(sample: Sample) -> int:
    """The length of the first axis that all inputs and outputs have, beside others. 1 if they have none."""
    arrays = [each for each in sample.feed.values() if np.size(each) > 1] + list(sample.expected.values())
    if not all(isinstance(each, np.ndarray) and each.ndim > 1 for each in arrays):
        return 1
    lengths = {len(each) for each in arrays}
    return max(lengths.pop(), 1) if len(lengths) == 1 else 1


def is_batch(sample: Sample, original: Executable) -> bool:
    """Whether the first axis holds several rows, and the outputs' rows move when those of the inputs do."""
    if row_count(sample) == 1:
        return False
    moved = Sample(*({name: np.roll(x, 1, 0) if np.size(x) > 1 else x for name, x in side.items()} for side in sample))
    try:
        return not any(differences(moved.expected, original(moved.feed), _ALIKE))
    except (Failure, IndexError, RuntimeError):
        return False


def has_dynamic_batch(specs: Sequence[InputSpec]) -> bool:
    return all(
        isinstance(spec.dims[0], str) for spec in specs if spec.default is None and spec.dims and len(spec.dims) > 1
    )


def parts_of(sample: Sample, count: int) -> Iterator[dict[str, np.ndarray]]:
    """Split a batch's feed into so many smaller ones, or into single rows if it has fewer."""
    rows = row_count(sample)
    for chosen in np.array_split(np.arange(rows), min(count, rows)):
        yield {name: x[chosen] if np.size(x) > 1 else x for name, x in sample.feed.items()}
