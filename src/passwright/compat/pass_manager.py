"""In place of `torch.fx.passes.pass_manager`: passes over any object. It needs no torch."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, Self

from passwright.base.wording import as_names
from passwright.compat.constraints import (
    AnyPass,
    ConstrainedPasses,
    Constraint,
    name_of,
    this_before_that_pass_constraint,
)

__all__ = [
    "PassManager",
    "inplace_wrapper",
    "log_hook",
    "loop_pass",
    "these_before_those_pass_constraint",
    "this_before_that_pass_constraint",
]

logger = logging.getLogger(__name__)


def inplace_wrapper(fn: AnyPass) -> AnyPass:
    """Make a pass return the object that it was given, whatever `fn` returns."""

    @functools.wraps(fn)
    def in_place(gm: Any, *args: Any, **kwargs: Any) -> Any:
        fn(gm, *args, **kwargs)
        return gm

    return in_place


def log_hook(fn: AnyPass, level: int = logging.INFO) -> AnyPass:
    """Log what a pass returns."""

    @functools.wraps(fn)
    def logged(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        logger.log(level, "%s returned %s", name_of(fn), result)
        return result

    return logged


def loop_pass(base_pass: AnyPass, n_iter: int | None = None, predicate: Callable[[Any], bool] | None = None) -> AnyPass:
    """Repeat a pass `n_iter` times, or for as long as `predicate` holds of its result."""
    if (n_iter is None) == (predicate is None):
        raise AssertionError("give either n_iter or predicate")

    @functools.wraps(base_pass)
    def looped(source: Any) -> Any:
        if n_iter is not None and n_iter < 1:
            raise RuntimeError(f"n_iter must be 1 or more, not {n_iter}")
        rounds = 0
        while predicate(source) if predicate else rounds != n_iter:
            source, rounds = base_pass(source), rounds + 1
        return source

    return looped


def these_before_those_pass_constraint(these: AnyPass, those: AnyPass) -> Constraint:
    """`these` must run before `those`, also inside the wrappers of this module."""
    bare = this_before_that_pass_constraint(these, those)
    return lambda a, b: bare(inspect.unwrap(a), inspect.unwrap(b))


class PassManager(ConstrainedPasses):
    """Runs passes in the order given, each on the result of the last, once the order meets the constraints."""

    @classmethod
    def build_from_passlist(cls, passes: list[AnyPass]) -> Self:
        return cls(passes)

    def remove_pass(self, _passes: list[str] | None) -> None:
        """Remove the passes of these names."""
        names = as_names(_passes or ())
        self.passes = [each for each in self.passes if name_of(each) not in names]
        self._validated = False

    def replace_pass(self, _target: AnyPass, _replacement: AnyPass) -> None:
        """Replace each pass that has the name of `_target`."""
        self.passes = [_replacement if name_of(each) == name_of(_target) else each for each in self.passes]
        self._validated = False

    def validate(self) -> None:
        """Raise a `RuntimeError` if the order breaks a constraint."""
        self._validate()

    def __call__(self, source: Any) -> Any:
        self.validate()
        return functools.reduce(lambda result, each: each(result), self.passes, source)
