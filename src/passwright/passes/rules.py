"""Rules: local rewrites, which an IR's driver applies until none fires."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.passes.base import Pass
from passwright.passes.context import Context
from passwright.passes.dialect import Dialect
from passwright.passes.matcher import GraphAccess, Match, Matcher
from passwright.passes.patterns import is_pattern, parse_pattern
from passwright.passes.why_not import failed_condition


class Rule(Pass):
    """A local rewrite. Subclass it as a frozen dataclass for a rule with options; otherwise use `rule`."""

    ir: str
    """The IR that it is written for: "onnx" or "fx"."""
    roots: tuple[Any, ...] = ()
    """The ops that it is called on; none means every op."""
    is_lowering = False
    """Whether a plug-in offers it to the `lower` pass."""
    needs_elements = False
    """Whether it makes an op whose kernels refuse empty tensors. Where it fires, no empty input is verified."""
    spreads_nans = False
    """Whether a NaN or an infinity may reach other results than before, as between kernels. Fuzzing skips those."""
    is_fusion = False
    """Whether it makes one kernel of several ops. A built-in fusion that fails verification is just left out."""

    def apply(self, node: Any, op: Any) -> Any:
        """Return what replaces the node's outputs, or None to leave the node alone."""
        raise NotImplementedError

    def why_not(self, node: Any, op: Any) -> str:
        """The reason that `apply` leaves this node alone."""
        return failed_condition(self.apply, node, op)


class FunctionRule(Rule):
    def __init__(self, function: Callable[..., Any], ir: str, roots: tuple[Any, ...]) -> None:
        self.function, self.ir, self.roots = function, ir, roots
        self.__doc__, self.__module__ = function.__doc__, function.__module__

    @property
    def name(self) -> str:
        return self.function.__name__

    def apply(self, node: Any, op: Any) -> Any:
        return self.function(node, op)

    def why_not(self, node: Any, op: Any) -> str:
        return failed_condition(self.function, node, op)


class PatternRule(FunctionRule):
    """Calls its function on each match in turn, until one gives a replacement."""

    def __init__(self, function: Callable[..., Any], ir: str, text: str, access: Callable[[Any], GraphAccess]) -> None:
        self._outputs, self._access = parse_pattern(text), access
        super().__init__(function, ir, tuple(dict.fromkeys(t for each in self._outputs for t in each.root_types())))
        self._wanted = list(inspect.signature(function).parameters)[2:]
        names = [part.value for each in self._outputs for part in each.walk() if part.kind in ("name", "binding")]
        for name in self._wanted:
            if name not in names:
                hint = suggestion(name, names)
                raise InputError(f"'{self.name}' takes '{name}', which its pattern does not name{hint}")

    def apply(self, node: Any, op: Any) -> Any:
        count = len(self._outputs)
        for match in Matcher(self._access(op)).matches(self._outputs, node):
            if (returned := self.function(node, op, **self._arguments(match))) is None:
                continue
            if count == 1:
                return {match.outputs[0]: returned} if self._outputs[0].output is not None else returned
            if not isinstance(returned, Sequence) or len(returned) != count:
                raise TypeError(f"it must return a value for each of the {count} results of its pattern")
            return dict(zip(match.outputs, returned))
        return None

    def why_not(self, node: Any, op: Any) -> str:
        matcher = Matcher(self._access(op))
        match = next(matcher.matches(self._outputs, node), None)
        return matcher.failure if match is None else failed_condition(self.function, node, op, **self._arguments(match))

    def _arguments(self, match: Match) -> dict[str, Any]:
        return {name: match.names[name][1] if name in match.names else None for name in self._wanted}


def make_rule(
    ir: str, ops: tuple[Any, ...], access: Callable[[Any], GraphAccess]
) -> Callable[[Callable[..., Any]], Rule]:
    """The decorator for a rule on these ops, or on one pattern."""
    if not any(map(is_pattern, ops)):
        return lambda function: FunctionRule(function, ir, ops)
    if len(ops) > 1:
        raise InputError("a rule takes one pattern; write alternatives with |")
    return lambda function: PatternRule(function, ir, ops[0], access)


class RewritingDialect(Dialect, ABC):
    """An IR that has rules."""

    @abstractmethod
    def rewrite(self, model: Any, rules: Sequence[Rule], context: Context) -> bool:
        """Apply the rules in place until none fires, each rewrite through `context.rewrite`."""


class RuleSet(Pass):
    """Rules that stand next to each other in a pipeline, applied together until none fires."""

    is_atomic = False

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)

    @property
    def name(self) -> str:
        return self.rules[0].name if len(self.rules) == 1 else "rules"

    def requires(self, model: Any) -> bool:
        return all(rule.requires(model) is not False for rule in self.rules)

    def ensures(self, model: Any) -> bool:
        return all(rule.ensures(model) is not False for rule in self.rules)

    def run_with(self, model: Any, context: Context) -> bool:
        for rule in self.rules:
            if rule.ir != context.dialect.name:
                raise InputError(f"'{rule.name}' is a rule for {rule.ir} models, not for {context.dialect.name}")
        assert isinstance(context.dialect, RewritingDialect)
        return context.dialect.rewrite(model, self.rules, context)
