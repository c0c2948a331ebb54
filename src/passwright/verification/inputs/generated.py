"""Inputs made up for a model: guesses, from the likeliest on, for the model itself to accept or refuse."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from passwright.base.errors import InputError
from passwright.base.wording import byte_size, suggestion
from passwright.verification.executable import Values
from passwright.verification.harness import InputSpec
from passwright.verification.tolerance import is_float

MAX_BYTES = 2**30
"""How large one generated feed may be."""
_MOST_GUESSED_BYTES = 2**27
"""Once the first sizes are refused, larger ones are tried up to about this."""
_MOST_FLIPPED = 4

# Each round wants one feed. Between them, the rounds try every dynamic dimension at two sizes, a batch
# of 1 and of more, and values that are all positive as well as values with zeros and both signs.
# A size is (start, step): dimensions differ where they can, so that a mix-up of two shows.
_ROUNDS: tuple[dict[str, Any], ...] = (
    {"batches": (1, 2), "sizes": ((5, 2), (8, 0), (32, 0), (224, 0), (1024, 0), (1, 0)), "wide": (False, True)},
    {
        "batches": (2, 1),
        "sizes": ((12, 3), (12, 0), (64, 0), (256, 0), (2048, 0), (2, 0), (1, 0)),
        "wide": (True, False),
    },
)
_DISTINCT_SIZES = 4
_MOST_ELEMENTS = 2**16
"""With several dynamic dimensions in one input, the first guesses shrink until it has about this many."""


class CannotGenerate(Exception):
    """No guess can be made. The message says what the user should pass."""


class Generator:
    def __init__(
        self,
        specs: Sequence[InputSpec],
        shapes: Mapping[str, Sequence[int]],
        allowed: Callable[[dict[str, int], Collection[str]], Iterable[dict[str, int]]],
    ) -> None:
        self._specs, self._shapes, self._allowed = specs, shapes, allowed
        self._required = [spec for spec in specs if spec.default is None]
        self._fixed = _fixed_sizes(specs, shapes)
        dynamic = [(axis, dim) for s in self._required for axis, dim in enumerate(s.dims or ()) if isinstance(dim, str)]
        self.symbols = list(dict.fromkeys(dim for _, dim in dynamic))
        self.batch = {dim for axis, dim in dynamic if axis == 0} - {dim for axis, dim in dynamic if axis}
        self._rng = np.random.default_rng(0)

    def rounds(self) -> Iterator[Iterator[Values]]:
        """For each feed that is wanted, the guesses at it."""
        for spec in self._required:
            if spec.dtype is None:
                raise CannotGenerate(f"the input '{spec.name}' is no tensor of known dtype; pass --inputs")
            if spec.dims is None and spec.name not in self._shapes:
                raise CannotGenerate(f"the input '{spec.name}' has no declared shape; pass --shape or --inputs")
        for choices in _ROUNDS:
            yield self._guesses(**choices)

    def overriding(self, feed: Values) -> Iterator[Values]:
        """Guesses at the same feed with other values for the inputs that have defaults."""
        defaults = {spec.name: spec.default() for spec in self._specs if spec.default}
        floats = {name: self._shifted(value) for name, value in defaults.items() if is_float(value.dtype)}
        whole = {name: np.asarray(v ^ v.dtype.type(1)) for name, v in defaults.items() if v.dtype.kind in "iub"}
        if whole:
            yield feed | floats | whole
        if floats:
            yield feed | floats

    def flipping(self, feed: Values) -> Iterator[Values]:
        """Yield feeds with one of the first few flags flipped, since the rounds set all flags alike."""
        flags = [spec.name for spec in self._required if _is_flag(spec)]
        if len(flags) > 1:
            for name in flags[:_MOST_FLIPPED]:
                yield feed | {name: np.asarray(feed[name] == 0, feed[name].dtype)}

    def dimensions(self, feed: Values) -> dict[str, int]:
        """The sizes in a feed of the dynamic dimensions that were left to choose."""
        pairs = (pair for spec in self._required for pair in zip(spec.dims or (), np.shape(feed[spec.name])))
        return {dim: size for dim, size in pairs if isinstance(dim, str) and dim not in self._fixed}

    def at_sizes(self, wanted: dict[str, int]) -> Iterator[Values]:
        """Guesses at a feed whose dimensions have these sizes, as far as they don't follow from others."""
        return self._drawn(self._distinct([wanted]), [False])

    def emptied(self, sizes: dict[str, int]) -> Iterator[Values]:
        """For each dimension that does not follow from others, a feed in which it is 0. The batch comes last."""
        for dim in sorted(sizes, key=lambda dim: dim in self.batch):
            chosen = next(self._distinct([sizes | {dim: 0}]), sizes)
            if chosen[dim] == 0 != sizes[dim]:
                yield from self._drawn([chosen], [False])

    def _guesses(
        self, batches: Sequence[int], sizes: Sequence[tuple[int, int]], wide: Sequence[bool]
    ) -> Iterator[Values]:
        def wanted(start: int, step: int, batch: int) -> dict[str, int]:
            others = itertools.cycle(start + step * at for at in range(_DISTINCT_SIZES))
            chosen = {dim: batch if dim in self.batch else next(others) for dim in self.symbols}
            while step and max(chosen.values(), default=0) > 2 and self._most_dynamic(chosen) > _MOST_ELEMENTS:
                chosen = {dim: max(min(size, 2), size * 2 // 3) for dim, size in chosen.items()}
            return chosen

        return self._drawn(self._distinct(wanted(*size, batch) for size in sizes for batch in batches), wide)

    def _most_dynamic(self, sizes: Mapping[str, int]) -> int:
        return max((math.prod(sizes.get(str(dim), 1) for dim in spec.dims or ()) for spec in self._required), default=0)

    def _distinct(self, wishes: Iterable[dict[str, int]]) -> Iterator[dict[str, int]]:
        tried: list[dict[str, int]] = []
        for wanted in wishes:
            for chosen in self._allowed(wanted | self._fixed, self._fixed):
                if (chosen := chosen | self._fixed) not in tried:
                    tried.append(chosen)
                    yield chosen

    def _drawn(self, choices: Iterable[dict[str, int]], wide: Sequence[bool]) -> Iterator[Values]:
        limit = MAX_BYTES
        for number, chosen in enumerate(choices):
            shapes = [self._shape(spec, chosen) for spec in self._required]
            nbytes = sum(math.prod(shape) * s.dtype.itemsize for s, shape in zip(self._required, shapes) if s.dtype)
            if nbytes > limit:
                if number:
                    return
                size = byte_size(nbytes)
                raise CannotGenerate(f"generated inputs would take {size}, over the limit of 1 GiB; pass --inputs")
            if not number:
                limit = min(MAX_BYTES, max(_MOST_GUESSED_BYTES, 4 * nbytes))
            length = max((shape[1] for shape in shapes if len(shape) > 1), default=1)
            for style in wide:
                yield {s.name: self._draw(s, shape, style, length) for s, shape in zip(self._required, shapes)}

    def _shape(self, spec: InputSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
        if spec.name in self._shapes:
            return tuple(self._shapes[spec.name])
        return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in spec.dims or ())

    def _draw(self, spec: InputSpec, shape: tuple[int, ...], wide: bool, length: int) -> np.ndarray:
        assert spec.dtype is not None
        rng, name = self._rng, spec.name.lower()
        values: np.ndarray
        if spec.dtype.kind == "O":
            values = rng.choice(np.array(["a", "b", "model", "Text"], object), shape)
        elif _is_flag(spec):
            values = np.full(shape, wide)  # a flag takes each branch once
        elif is_mask(spec):
            values = np.asarray(rng.random(shape) < (0.7 if wide else 2))
            values[(..., slice(1)) if shape else ()] = True
        elif is_float(spec.dtype):
            values = np.asarray(rng.standard_normal(shape, np.float32) if wide else rng.uniform(0.25, 1, shape))
            if wide:
                values.flat[2::7] = 0  # exact zeros show a lost epsilon
                values.flat[5::11] *= 8  # and outliers a lost bound
        elif spec.bound is not None:
            values = rng.integers(0, max(spec.bound, 1) if wide else min(max(spec.bound, 1), 50), shape)
        elif len(shape) <= 1 and "len" in name:
            values = np.full(shape, length)
            if wide and values.size > 1:
                values[1:] = rng.integers((length + 1) // 2, length + 1, values.size - 1)
        else:
            signs = rng.choice([-1, 1], shape) if wide and spec.dtype.kind == "i" else 1
            values = rng.integers(1, 9 if wide else 2, shape) * signs
        values = np.asarray(values).astype(spec.dtype)
        if wide and spec.landmarks and spec.dtype.kind in "iu":
            limits = np.iinfo(spec.dtype)
            low, high = (limits.min, limits.max + 1) if spec.bound is None else (0, spec.bound)
            for at, landmark in enumerate([each for each in spec.landmarks if low <= each < high][:4]):
                values.flat[(at + 2) % max(values.size, 1) :: 7] = landmark
        return values

    def _shifted(self, default: np.ndarray) -> np.ndarray:
        """Move a default a little: so little that a variance stays positive."""
        factor = self._rng.uniform(1.1, 1.5, default.shape)
        return np.where(default == 0, factor - 1, default * factor).astype(default.dtype)


def _is_flag(spec: InputSpec) -> bool:
    return spec.dims is not None and set(spec.dims) <= {1} and (spec.is_mask or spec.dtype == np.bool_)


def _fixed_sizes(specs: Sequence[InputSpec], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    by_name = {spec.name: spec for spec in specs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            hint = suggestion(name, by_name)
            raise InputError(f"a shape is given for '{name}', which is no input of the model{hint}")
        dims = by_name[name].dims
        if dims is None:
            continue
        if len(dims) != len(shape) or any(isinstance(dim, int) and dim != size for dim, size in zip(dims, shape)):
            raise InputError(f"the shape {list(shape)} does not fit '{name}', which is [{', '.join(map(str, dims))}]")
        sizes |= {dim: size for dim, size in zip(dims, shape) if isinstance(dim, str)}
    return sizes


def is_mask(spec: InputSpec) -> bool:
    return spec.is_mask or spec.dtype == np.bool_ or "mask" in spec.name.lower()
