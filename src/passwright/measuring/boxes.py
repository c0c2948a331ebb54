"""Ties in a NonMaxSuppression: boxes whose scores, or whose overlaps and the threshold, rounding can't tell apart."""

from collections.abc import Mapping

import numpy as np


def suppresses_alike(
    operands: Mapping[int, np.ndarray], picked: np.ndarray, *, by_centres: bool, near_score: float, near_overlap: float
) -> bool:
    """Whether the op could have `picked` these rows, had its scores and overlaps been a little different.

    `operands` are its inputs by position.
    """
    boxes, scores = operands[0], operands[1]
    most, overlap, least = (
        float(np.ravel(operands.get(at, absent))[0]) for at, absent in ((2, 0), (3, 0), (4, -np.inf))
    )
    if picked.ndim != 2 or (picked < 0).any() or (picked >= scores.shape).any():
        return False
    for batch, kind in np.ndindex(*scores.shape[:2]):
        chosen, own = picked[(picked[:, 0] == batch) & (picked[:, 1] == kind), 2], scores[batch, kind]
        overlaps = _overlaps(boxes[batch, chosen], boxes[batch], by_centres=by_centres)
        is_in_order = (own[chosen] <= np.minimum.accumulate(own[chosen]) + near_score).all()
        are_apart = (np.triu(overlaps[:, chosen], 1) <= overlap + near_overlap).all()
        may_be_picked = len(set(chosen)) == len(chosen) <= most and (own[chosen] > least - near_score).all()
        is_suppressed = ((overlaps > overlap - near_overlap) & (own[chosen, None] >= own - near_score)).any(0)
        is_too_low = own <= (own[chosen].min(initial=np.inf) if len(chosen) == most else least) + near_score
        is_explained = is_suppressed | is_too_low | np.isin(np.arange(len(own)), chosen)
        if not (is_in_order and are_apart and may_be_picked and is_explained.all()):
            return False
    return True


def _overlaps(some: np.ndarray, others: np.ndarray, *, by_centres: bool) -> np.ndarray:
    """The intersection over the union, for each of some boxes with each of the others."""

    def corners(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a, b = boxes[..., :2], boxes[..., 2:]
        return (a - b / 2, a + b / 2) if by_centres else (np.minimum(a, b), np.maximum(a, b))

    (low, high), (other_low, other_high) = corners(some[:, None]), corners(others[None])
    shared = np.maximum(np.minimum(high, other_high) - np.maximum(low, other_low), 0).prod(-1)
    union = (high - low).prod(-1) + (other_high - other_low).prod(-1) - shared
    return np.asarray(shared / np.where(union > 0, union, 1))
