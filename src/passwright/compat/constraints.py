"""torch's ordering constraints: `constraint(a, b)` says whether `a` may run before `b`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from passwright.passes.errors import OrderError
from passwright.passes.ordering import stable_order

AnyPass = Callable[..., Any]
Constraint = Callable[[AnyPass, AnyPass], bool]


def name_of(pass_: object) -> str:
    return getattr(pass_, "__name__", type(pass_).__name__)


def this_before_that_pass_constraint(this: AnyPass, that: AnyPass) -> Constraint:
    """`this` must run before `that`."""
    return lambda a, b: (a, b) != (that, this)


class ConstrainedPasses:
    """What torch's two pass managers share: passes, and constraints that are checked again after each edit."""

    _validated = False

    def __init__(self, passes: list[AnyPass] | None = None, constraints: list[Constraint] | None = None) -> None:
        self.passes, self.constraints = passes or [], constraints or []

    def add_pass(self, _pass: AnyPass) -> None:
        self.passes.append(_pass)
        self._validated = False

    def add_constraint(self, constraint: Constraint) -> None:
        self.constraints.append(constraint)
        self._validated = False

    def _validate(self) -> None:
        if self._validated:
            return
        for (first, a), (then, b) in itertools.combinations(enumerate(self.passes), 2):
            if not all(allows(a, b) for allows in self.constraints):
                order = f"'{name_of(b)}' (at {then}) must run before '{name_of(a)}' (at {first})"
                raise RuntimeError(f"pass schedule constraint violated: {order}")
        self._validated = True


def must_precede(passes: Sequence[AnyPass], constraints: Sequence[Constraint]) -> list[tuple[int, int]]:
    """List the pairs (earlier, later) that the constraints demand: by position, as a pass may appear twice."""
    pairs = itertools.permutations(enumerate(passes), 2)
    return [(other, at) for (at, a), (other, b) in pairs if a != b and not all(allows(a, b) for allows in constraints)]


def solve(passes: Sequence[AnyPass], constraints: Sequence[Constraint]) -> list[AnyPass]:
    try:
        return [passes[at] for at in stable_order(list(map(name_of, passes)), must_precede(passes, constraints))]
    except OrderError as error:
        raise RuntimeError(str(error)) from None
