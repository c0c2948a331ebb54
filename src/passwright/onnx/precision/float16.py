"""The range of float16."""

import numpy as np

LARGEST = 65504.0


def finite_peak(array: np.ndarray) -> float:
    """The greatest magnitude among its finite numbers."""
    peak = max(-float(array.min(initial=0)), float(array.max(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
