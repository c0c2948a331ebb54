"""In place of `torch.fx.passes.infra.pass_manager` and `torch.fx.passes.infra.pass_base`."""

import abc
import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import GraphModule
from torch.nn import Module

from passwright.base.errors import first_line
from passwright.compat.constraints import (
    AnyPass,
    ConstrainedPasses,
    Constraint,
    must_precede,
    name_of,
    solve,
    this_before_that_pass_constraint,
)
from passwright.passes.errors import PassError

__all__ = ["PassBase", "PassManager", "PassResult", "pass_result_wrapper", "this_before_that_pass_constraint"]

logger = logging.getLogger(__name__)


class PassResult(NamedTuple):
    graph_module: Module
    modified: bool


class PassBase(abc.ABC):
    """A pass with conditions on what it takes and on what it gives back."""

    def __call__(self, graph_module: GraphModule) -> PassResult | None:
        self.requires(graph_module)
        result = self.call(graph_module)
        self.ensures(getattr(result, "graph_module", graph_module))
        return result

    @abc.abstractmethod
    def call(self, graph_module: GraphModule) -> PassResult | None:
        """Do the work."""

    def requires(self, graph_module: GraphModule) -> None:  # noqa: B027
        """Raise if the module going in won't do."""

    def ensures(self, graph_module: GraphModule) -> None:  # noqa: B027
        """Raise if the module coming out won't do."""


def pass_result_wrapper(fn: AnyPass | None) -> Any:
    """Adapt a pass that returns a module, or nothing. It counts as having made a change."""
    if fn is None:
        return None

    @functools.wraps(fn)
    def wrapped(gm: Module) -> Any:
        result = fn(gm)
        if result is None or isinstance(result, Module):
            return PassResult(gm if result is None else result, True)
        return result if hasattr(result, "graph_module") else None

    wrapped.__name__ = name_of(fn)
    return wrapped


def _topological_sort_passes(passes: list[AnyPass], constraints: list[Constraint]) -> list[AnyPass]:
    """The passes in an order that the constraints allow. torch keeps this name private, but people import it."""
    try:
        return solve(passes, constraints)
    except RuntimeError as error:
        import networkx as nx

        graph = nx.DiGraph(must_precede(passes, constraints))
        cyclic = [at for part in nx.strongly_connected_components(graph) if len(part) > 1 for at in part]
        stuck = sorted(set(cyclic).union(*(nx.descendants(graph, at) for at in cyclic)))
        message = f"Circular dependency detected within the following passes: {[passes[at] for at in stuck]}"
        raise RuntimeError(message) from error  # callers match on these words


class PassManager(ConstrainedPasses):
    """Orders passes by their constraints, and runs them for `steps` rounds or until a round reports no change."""

    steps = 1

    def __init__(
        self,
        passes: list[AnyPass] | None = None,
        constraints: list[Constraint] | None = None,
        steps: int | None = None,
        run_checks_after_each_pass: bool = False,
        suppress_check_failures: bool = False,
    ) -> None:
        super().__init__(passes, constraints)
        self.steps = steps or self.steps
        self.run_checks_after_each_pass = run_checks_after_each_pass
        self.suppress_check_failures = suppress_check_failures

    def validate_constraints(self) -> None:
        """Raise a `RuntimeError` if the present order breaks a constraint."""
        self._validate()

    def solve_constraints(self) -> None:
        """Move the passes no more than the constraints need. Raise a `RuntimeError` if they form a cycle."""
        if self.constraints:
            self.passes = solve(self.passes, self.constraints)
        self._validated = True

    def add_checks(self, check: Callable[[Module], None]) -> None:
        """Run this check too, after those that are already there."""
        if len(inspect.signature(check).parameters) != 1:
            raise TypeError("a check takes one argument, the module")
        earlier = self.check

        def both(module: Module) -> None:
            earlier(module)
            check(module)

        vars(self)["check"] = both

    def check(self, module: Module) -> None:
        """Runs before the first pass and, with `run_checks_after_each_pass`, after each. It fails by raising."""

    def __call__(self, module: Module) -> PassResult:
        if not self._validated:
            self.solve_constraints()
        self._check(module)
        for step in range(self.steps):
            module, modified = self._round(module)
            if not modified:
                return PassResult(module, step > 0)
        return PassResult(module, self.steps > 0)

    def _round(self, module: Module) -> PassResult:
        modified = False
        for at, each in enumerate(self.passes):
            try:
                result = each(module)
                if not hasattr(result, "graph_module"):
                    kind = type(result).__name__
                    raise TypeError(f"its result should be type PassResult, not {kind}; wrap it in pass_result_wrapper")
                module, modified = result.graph_module, modified or bool(result.modified)
                if isinstance(module, GraphModule):
                    module.recompile()
                if self.run_checks_after_each_pass:
                    self._check(module)
            except Exception as error:
                earlier = [name_of(done) for done in self.passes[:at]]
                raise PassError(f"failed: {first_line(error)}", name_of(each), [name_of(self)], earlier) from error
        return PassResult(module, modified)

    def _check(self, module: Module) -> None:
        try:
            self.check(module)
        except Exception as error:
            if not self.suppress_check_failures:
                raise
            logger.warning("a check failed: %s", first_line(error))
