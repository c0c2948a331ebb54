"""A probe: one op or a short chain of them, at one dtype and rank, and the values that it is fed."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

ValueKind = Literal["ordinary", "edge", "non-finite"]

WEIGHT_SHAPES = {"vector": (4,), "matrix": (4, 4), "plane": (3, 4), "kernel": (4, 4, 3, 3), "halved": (4, 2, 3, 3)}
"""The constants that an op may read, besides the inputs `x` and `y` and the boolean input `mask`."""

_SHAPES = ((), (4,), (3, 4), (2, 3, 4), (1, 4, 3, 4), (1, 2, 4, 3, 4))
_OTHER_DTYPES = ("float16", "float64", "int8", "uint8", "int32", "int64", "bool")
_RANK_OF_IMAGES = 4
_FORMS_FOR_SETTINGS = (("float32", _RANK_OF_IMAGES), ("float32", 2), ("int32", _RANK_OF_IMAGES))
"""Most ops take images of floats. Gemm takes only matrices, and one kind of Mod only integers."""
_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 1e-4, 30.0, -30.0, 200.0, -200.0)
_SQUARING = ("conv2d", "conv_transpose2d", "pow", "reducel2")
_STEPPED = ("argmax", "ceil", "equal", "eq", "floor", "greater", "gt", "less", "lt", "mod", "round", "sign")
"""In a chain, these would make a large difference of a rounding error."""


class Probe(NamedTuple):
    ops: tuple[str, ...]
    """Each takes the result of the one before as its `x`."""
    dtype: str = "float32"
    rank: int = _RANK_OF_IMAGES
    setting: str = ""
    """For a single op, the attributes that differ from its usual ones, such as "axis=1"."""

    @property
    def shape(self) -> tuple[int, ...]:
        return _SHAPES[self.rank]

    def weight(self, name: str) -> np.ndarray:
        positive = np.random.default_rng(0).uniform(0.5, 2, WEIGHT_SHAPES[name])
        return np.ceil(positive).astype(self.dtype) if np.dtype(self.dtype).kind != "f" else positive.astype(self.dtype)

    def operands(self, kind: ValueKind, rng: np.random.Generator, largest: int) -> dict[str, np.ndarray]:
        """`x`, `y` and `mask`. Integers stay within `largest`, and neither overflow nor divide by zero."""
        dtype, count = np.dtype(self.dtype), math.prod(self.shape)
        x, y = 2 * rng.normal(size=(2, count))
        if dtype.kind == "b":
            x, y = x > 0, y > 0
        elif dtype.kind in "iu":
            room = min(np.iinfo(dtype).max, largest) // 8
            large = max(9, math.isqrt(room) if self.ops[0].lower() in _SQUARING else room) if kind == "edge" else 9
            x = (large - rng.integers(0, 4, count)) * (np.sign(x).astype(int) if dtype.kind == "i" else 1)
            y = rng.integers(1, 4, count)
        elif kind == "edge":
            x, y = (rng.permutation(np.resize(_EDGES, max(count, len(_EDGES))))[:count] for _ in range(2))
        elif kind == "non-finite":
            x[:3] = [math.nan, math.inf, -math.inf][:count]
        x, y = (each.astype(dtype).reshape(self.shape) for each in (x, y))
        return {"x": x, "y": y, "mask": np.asarray(rng.random(self.shape) < 0.5)}

    def __str__(self) -> str:
        setting = f" with {self.setting}" if self.setting else ""
        return f"{' then '.join(self.ops)}{setting} of {self.dtype} at rank {self.rank}"


def variants_of(op: str) -> list[Probe]:
    """Each rank in float32, and each other dtype at one rank."""
    return [*(Probe((op,), rank=rank) for rank in range(len(_SHAPES))), *(Probe((op,), each) for each in _OTHER_DTYPES)]


def settings_of(op: str, settings: Iterable[str], is_valid: Callable[[Probe], bool]) -> Iterator[Probe]:
    """Yield a probe for each setting of an op's attributes, at the first rank and dtype that it suits."""
    for setting in settings:
        forms = (Probe((op,), dtype, rank, setting) for dtype, rank in _FORMS_FOR_SETTINGS)
        yield from itertools.islice(filter(is_valid, forms), 1)


def chains_of(ops: Sequence[str], rng: random.Random) -> Iterator[Probe]:
    """Draw short chains of ops. Compilers fuse neighbours, so ops that are right alone may fail together."""
    smooth = [op for op in ops if op.lower() not in _STEPPED]
    while smooth:
        yield Probe(tuple(rng.choices(smooth, k=rng.randint(2, 4))))
