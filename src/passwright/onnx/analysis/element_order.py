"""Following each element through a chain of reshapes and transposes, to find the shortest chain that does the same.

Each axis is a list of factors. A reshape regroups the factors, splitting them as needed; a transpose reorders
whole axes. Any chain that can be followed so is one transpose, with at most a reshape on either side.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.sizes import Dim
from passwright.passes.errors import Unknown


class Factor(NamedTuple):
    place: tuple[int, ...]
    """Its axis in the source, then its way down the splits. These sort as the source stores its elements."""
    size: Dim


class Route(NamedTuple):
    """Reshape to `grouped`, and transpose by `perm`."""

    grouped: list[Dim]
    perm: list[int]


class ElementOrder:
    """Where the elements of a tensor are, after the reshapes and transposes applied so far."""

    def __init__(self, source: Sequence[Dim]) -> None:
        if 0 in source:
            raise Unknown
        self._rank = len(source)
        self._axes = [[] if size == 1 else [Factor((axis,), size)] for axis, size in enumerate(source)]

    def transpose(self, perm: Sequence[int]) -> None:
        self._axes = [self._axes[axis] for axis in perm]

    def reshape(self, dims: Sequence[Dim]) -> None:
        pending = self._factors()[::-1]
        self._axes = []
        for dim in dims:
            self._axes.append([])
            while dim != 1:
                if not pending:
                    raise Unknown
                factor = pending.pop()
                if (rest := sizes.divided(dim, factor.size)) is None:
                    if (left := sizes.divided(factor.size, dim)) is None:
                        raise Unknown
                    pending.append(Factor((*factor.place, 1), left))
                    factor, rest = Factor((*factor.place, 0), dim), 1
                self._axes[-1].append(factor)
                dim = rest
        if pending:
            raise Unknown

    def keeps_order(self) -> bool:
        return self._factors() == sorted(self._factors())

    def routes(self) -> list[Route]:
        """Ways to this order: by moving the source's own axes, the result's own, or the runs that stay together."""
        factors = self._factors()
        number = {factor: at for at, factor in enumerate(sorted(factors))}
        runs = [[f for _, f in run] for _, run in itertools.groupby(enumerate(factors), lambda p: number[p[1]] - p[0])]
        source_axes = [[f for f in number if f.place[0] == axis] for axis in range(self._rank)]
        routes = []
        if (perm := _order_of(source_axes, factors)) is not None:
            routes.append(Route(_sizes(source_axes), perm))
        for groups in (self._axes, runs):
            if (inverse := _order_of(groups, list(number))) is not None:
                order = [inverse.index(at) for at in range(len(groups))]
                routes.append(Route(_sizes([groups[at] for at in inverse]), order))
        return routes

    def _factors(self) -> list[Factor]:
        return [factor for axis in self._axes for factor in axis]


def _sizes(groups: Sequence[Sequence[Factor]]) -> list[Dim]:
    return [sizes.product([factor.size for factor in group]) for group in groups]


def _order_of(groups: Sequence[Sequence[Factor]], wanted: list[Factor]) -> list[int] | None:
    """The order in which the groups spell `wanted`, if one does. Empty groups, axes of 1, keep their place."""
    moved = iter(sorted((at for at, group in enumerate(groups) if group), key=lambda at: wanted.index(groups[at][0])))
    order = [next(moved) if group else at for at, group in enumerate(groups)]
    return order if [factor for at in order for factor in groups[at]] == wanted else None
