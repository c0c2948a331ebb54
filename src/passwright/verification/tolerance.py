"""The tolerance: when two results count as the same."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from passwright.base.errors import InputError
from passwright.verification.executable import Values

DEFAULT_RTOL = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 1e-2,
    "bfloat16": 5e-2,
}


@dataclass(frozen=True)
class Tolerance:
    """Floats agree where `|a - b| <= atol + rtol * |a|`. Everything else must be equal.

    By default `rtol` follows the dtype, and `atol` is `rtol` times the mean magnitude of the expected tensor.
    """

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        if any(limit is not None and not limit >= 0 for limit in (self.rtol, self.atol)):
            raise InputError("a tolerance can't be negative or NaN")


class Difference(NamedTuple):
    """How one value differs."""

    name: str
    what: str
    size: float
    """The largest absolute error; infinite where shapes, dtypes, NaNs or infinities differ."""

    def __str__(self) -> str:
        return f"'{self.name}' {self.what}"


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or "float" in dtype.name


def differences(expected: Values, actual: Values, tolerance: Tolerance) -> Iterator[Difference]:
    """For each name that both hold, in the order of `actual`."""
    for name, got in actual.items():
        if name in expected and (found := _difference(expected[name], got, tolerance)):
            yield Difference(name, *found)


def largest_error(expected: Values, actual: Values) -> float:
    return max((found.size for found in differences(expected, actual, Tolerance(0, 0))), default=0.0)


def all_nan(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(all_nan, value))
    return isinstance(value, np.ndarray) and is_float(value.dtype) and value.size > 0 and bool(np.isnan(value).all())


def all_empty(runs: Iterable[Values]) -> bool:
    return all(isinstance(value, np.ndarray) and not value.size for values in runs for value in values.values())


def nudged(array: Any, steps: int, rng: np.random.Generator) -> Any:
    """The array as if it had been rounded differently, by up to `steps` units in the last place.

    Values with few bits, such as 0, 0.5 or 2, were not rounded, and stay as they are.
    """
    if not isinstance(array, np.ndarray) or not is_float(array.dtype) or array.dtype.kind == "c" or array.itemsize < 2:
        return array
    wide: Any = array.astype(np.float64 if array.itemsize == 8 else np.float32)
    step = float(np.spacing(np.ones((), array.dtype))) * (steps if array.itemsize > 2 else 1)
    with np.errstate(all="ignore"):
        moved = wide * (1 + step * (2 * rng.random(array.shape, wide.dtype) - 1))
        return np.where((wide * 16 == np.rint(wide * 16)) | np.isinf(moved), wide, moved).astype(array.dtype)


def _difference(want: Any, got: Any, tolerance: Tolerance) -> tuple[str, float] | None:
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = np.array(list(want.values()), np.float32), np.array([got[key] for key in want], np.float32)
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return f"has {len(got)} items, not {len(want)}", math.inf
        return next(filter(None, (_difference(a, b, tolerance) for a, b in zip(want, got))), None)
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return None if type(want) is type(got) and want == got else ("is another kind of value", math.inf)
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}", math.inf
    if np.array_equal(want, got):
        return None
    if is_float(want.dtype):
        return _float_difference(want, got, tolerance)
    size = float(np.abs(want.astype(float) - got.astype(float)).max()) if want.dtype.kind in "iub" else math.inf
    return f"differs in {np.count_nonzero(want != got):,} of {want.size:,} places", max(size, 1.0)


def _float_difference(want: np.ndarray, got: np.ndarray, tolerance: Tolerance) -> tuple[str, float] | None:
    rtol = DEFAULT_RTOL.get(want.dtype.name, 0.25) if tolerance.rtol is None else tolerance.rtol
    wide = want.dtype if want.itemsize >= 4 else np.float32
    want, got = want.astype(wide, copy=False).ravel(), got.astype(wide, copy=False).ravel()
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        wrong = ~finite & (want != got) & ~(np.isnan(want) & np.isnan(got))
        if wrong.any():
            return f"has {got[wrong][0]:.6g} where {want[wrong][0]:.6g} was expected", math.inf
        want, got = want[finite], got[finite]
    magnitude = np.abs(want)
    atol = rtol * _scale(magnitude) if tolerance.atol is None else tolerance.atol
    with np.errstate(over="ignore"):
        error = np.abs(want - got)
        wrong = error > atol + rtol * magnitude
    if not wrong.any():
        return None
    size = float(error[wrong].max())
    return f"differs in {np.count_nonzero(wrong):,} of {finite.size:,} places, by up to {size:.3g}", size


def _scale(magnitude: np.ndarray) -> float:
    """The mean magnitude, without the huge fill values of masks, which would excuse any error."""
    ordinary = magnitude[magnitude > 0]
    if not ordinary.size:
        return 0.0
    lowest = np.quantile(ordinary[:: 1 + ordinary.size // 1000], 0.1)
    filled = ordinary / 1e4 >= max(1, lowest)
    return float(ordinary[~filled].mean(dtype=np.float64)) if not filled.all() else float(lowest)
