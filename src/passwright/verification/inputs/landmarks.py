"""Landmarks: the values of an input at which it meets a threshold, which a random draw would miss."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

_V = TypeVar("_V", bound=Hashable)

LARGEST_BOUND = 1e30
"""A bound beyond this stands for none."""
_WIDEST_SEARCH = 2000


class Line(NamedTuple):
    """`scale * x + shift`: what a node does to an input, or to its largest or its typical element."""

    scale: float = 1.0
    shift: float = 0.0


def line_with_constant(operation: str, position: int, number: float) -> Line | None:
    """For "add", "sub", "mul" or "div" of a number and of the input at this position."""
    if operation == "div":
        return Line(1 / number) if number and not position else None
    if operation == "sub":
        return Line(-1, number) if position else Line(1, -number)
    return Line(number) if operation == "mul" else Line(1, number)


def landmarks(
    start: _V,
    bounds_on: Callable[[_V], Iterable[float]],
    lines_from: Callable[[_V], Iterable[tuple[_V, Line]]],
    *,
    is_integer: bool,
) -> tuple[float, ...]:
    """Follow an input through the values that are lines of it, and solve for each bound that one is held against."""
    found, lines, pending = set[float](), {start: Line()}, [start]
    while pending and len(lines) < _WIDEST_SEARCH:
        scale, shift = lines[value := pending.pop()]
        found.update((bound - shift) / scale for bound in bounds_on(value))
        for result, step in lines_from(value):
            if result not in lines and step.scale * scale:
                lines[result] = Line(step.scale * scale, step.scale * shift + step.shift)
                pending.append(result)
    if not is_integer:
        return tuple(sorted(each for each in found if abs(each) < LARGEST_BOUND))
    near = (each for each in found if abs(each) < 2**62)
    return tuple(sorted({round(each) + side for each in near for side in ((0,) if each.is_integer() else (-1, 1))}))
