"""Support rules: does a backend take this node, and why, or why not?"""

from __future__ import annotations

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.planning.chips import Chip
from passwright.planning.speed import Speed
from passwright.planning.view import GraphView, Op


class Verdict(NamedTuple):
    """An answer with its reason. The reason is a fact about the node, so it reads the same when negated."""

    supported: bool
    reason: str

    def __bool__(self) -> bool:
        return self.supported


class Support:
    """A rule that answers for each node. Combine rules with `&`, `|` and `~`."""

    name = "backend"
    """The name of the backend in a plan."""
    speed = Speed()
    """What it and its crossings cost, for a plan that minimises latency."""
    chip = Chip(name="")
    """The number formats and limits of the device, as far as they are stated."""
    answers_in_bulk = False
    """Whether many questions at once cost little more than one. It is then told of them through `queue`."""
    needs_static_shapes = False
    """Whether it refuses every node with a dynamic shape. `compile` then fixes the inputs' shapes as in the samples."""
    needs_quantised = False
    """Whether it takes some nodes only between DequantizeLinear and QuantizeLinear nodes. `compile` then quantises."""

    def check(self, op: Op) -> Verdict:
        """Whether the backend takes the node, and why or why not."""
        raise NotImplementedError

    def named(self, name: str) -> Self:
        """The same rule, for a backend of this name."""
        if not re.fullmatch(r"[\w.+-]+", name):
            raise InputError(f"a backend's name may hold letters, digits and . _ + -, unlike {name!r}")
        other = copy.copy(self)
        other.name = name
        return other

    def __and__(self, other: object) -> Support:
        return _All(self, as_support(other))

    def __or__(self, other: object) -> Support:
        return _Any(self, as_support(other))

    def __rand__(self, other: object) -> Support:
        return _All(as_support(other), self)

    def __ror__(self, other: object) -> Support:
        return _Any(as_support(other), self)

    def __invert__(self) -> Support:
        return Negation(self)

    def for_model(self, view: GraphView) -> Support:
        """The rule for one model. Rules that must see the whole model first override this."""
        return self

    def queue(self, op: Op) -> None:
        """Note that `check` may be asked about this node, so that it is settled with the next one that is."""

    def count_partitions(self, model: Any) -> float | None:
        """How many partitions the backend's own partitioner makes, if it has one. Infinite if that fails."""
        return None

    def fails_on(self, op: Op) -> bool:
        """Whether its compiler gives up on a model with this node in a body, so that it must be lowered regardless."""
        return False

    def goes_by_signature(self) -> bool:
        """Whether it answers alike for nodes that differ only in their names and weights, so one answer serves all."""
        return False

    def lists_op(self, op: Op) -> bool:
        """Whether the rule names this op's type, and so vouches for a function of that name."""
        return False

    def op_chains(self) -> Sequence[Sequence[str]]:
        """Runs of op types that must stay in one partition."""
        return ()


class Combination(Support):
    """Rules joined by `&`, `|` or `~`."""

    def __init__(self, *parts: Support) -> None:
        self.parts = parts
        self.name = next((part.name for part in parts if part.name != Support.name), Support.name)
        self.speed = next((part.speed for part in parts if part.speed != Support.speed), Support.speed)
        self.chip = next((part.chip for part in parts if part.chip.name), Support.chip)
        self.answers_in_bulk = any(part.answers_in_bulk for part in parts)
        self.needs_quantised = not isinstance(self, Negation) and any(part.needs_quantised for part in parts)
        self.needs_static_shapes = self._needs_static_shapes()

    def for_model(self, view: GraphView) -> Support:
        bound = copy.copy(self)
        bound.parts = tuple(part.for_model(view) for part in self.parts)
        return bound

    def goes_by_signature(self) -> bool:
        return all(part.goes_by_signature() for part in self.parts)

    def fails_on(self, op: Op) -> bool:
        return any(part.fails_on(op) for part in self.parts)

    def queue(self, op: Op) -> None:
        for part in self.parts:
            part.queue(op)

    def lists_op(self, op: Op) -> bool:
        return any(part.lists_op(op) for part in self.parts)

    def op_chains(self) -> Sequence[Sequence[str]]:
        return [chain for part in self.parts for chain in part.op_chains()]

    def _needs_static_shapes(self) -> bool:
        return any(part.needs_static_shapes for part in self.parts)


class _All(Combination):
    def check(self, op: Op) -> Verdict:
        if not (left := self.parts[0].check(op)):
            return left
        right = self.parts[1].check(op)
        return Verdict(True, f"{left.reason} and {right.reason}") if right else right


class _Any(Combination):
    def check(self, op: Op) -> Verdict:
        if left := self.parts[0].check(op):
            return left
        right = self.parts[1].check(op)
        return right or Verdict(False, " and ".join(dict.fromkeys((left.reason, right.reason))))

    def _needs_static_shapes(self) -> bool:
        return all(part.needs_static_shapes for part in self.parts)


class Negation(Combination):
    def check(self, op: Op) -> Verdict:
        verdict = self.parts[0].check(op)
        return Verdict(not verdict.supported, f"excluded because {verdict.reason}" if verdict else verdict.reason)

    def lists_op(self, op: Op) -> bool:
        return False

    def _needs_static_shapes(self) -> bool:
        return False


class _Test(Support):
    def __init__(self, test: Callable[[Op], Verdict]) -> None:
        self._test = test

    def check(self, op: Op) -> Verdict:
        return self._test(op)


class _Ops(Support):
    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = frozenset(keys)

    def lists_op(self, op: Op) -> bool:
        return not self._keys.isdisjoint(op.aliases)

    def check(self, op: Op) -> Verdict:
        listed = self.lists_op(op)
        return Verdict(listed, f"{op.type} is listed" if listed else f"{op.type} is not listed")


def ops(*types: object) -> Support:
    """Nodes of these op types, in any letter case: names, or torch's functions, overloads and module classes."""
    return _Ops(map(op_key, types))


def dtypes(*names: object) -> Support:
    """Nodes with an input or an output of one of these dtypes. `~dtypes("int64")` keeps int64 away."""
    wanted = dict.fromkeys(map(dtype_name, names))

    def test(op: Op) -> Verdict:
        for side, operands in (("input", op.inputs), ("output", op.outputs)):
            for position, operand in enumerate(operands):
                if operand and operand.dtype in wanted:
                    return Verdict(True, f"{side} {position} is {operand.dtype}")
        return Verdict(False, f"no input or output is {' or '.join(wanted)}")

    return _Test(test)


def names(*patterns: str) -> Support:
    """Nodes whose name matches one of these shell-style patterns."""
    return _matching("name", patterns, lambda op: [op.name])


def modules(*patterns: str) -> Support:
    """Nodes that came from a module whose dotted path matches one of these patterns, or from inside one."""

    def enclosing(op: Op) -> list[str]:
        parts = op.source.split(".") if op.source else []
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]

    return _matching("module", patterns, enclosing)


def predicate(test: Callable[[Any], bool | Verdict], reason: str | None = None) -> Support:
    """Nodes for which `test` holds. It gets the IR's own node; `reason` explains a refusal."""
    label = getattr(test, "__name__", "the predicate")

    def answer(op: Op) -> Verdict:
        result = test(op.node)
        if isinstance(result, Verdict):
            return result
        return Verdict(True, f"{label} holds") if result else Verdict(False, reason or f"{label} does not hold")

    return _Test(answer)


def as_support(candidate: object) -> Support:
    if isinstance(candidate, Support):
        return candidate
    if hasattr(candidate, "is_node_supported"):
        label = type(candidate).__name__
        yes, no = Verdict(True, f"{label} accepts it"), Verdict(False, f"{label} refuses it")
        return _Test(lambda op: yes if op.ask_torch(candidate) else no)
    if callable(candidate):
        return predicate(candidate)
    raise InputError(f"{candidate!r} is not a support rule")


def _matching(what: str, patterns: Sequence[str], texts: Callable[[Op], list[str]]) -> Support:
    # Real names hold brackets and stars, so a pattern also matches itself.
    expression = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
    literal, shown = frozenset(patterns), " or ".join(patterns[:5]) + " ..." * (len(patterns) > 5)
    yes, no = Verdict(True, f"its {what} matches {shown}"), Verdict(False, f"its {what} does not match {shown}")
    return _Test(lambda op: yes if any(text in literal or expression.match(text) for text in texts(op)) else no)


def op_key(op_type: object) -> str:
    """The one spelling under which `Op.aliases` holds an op."""
    if not isinstance(op_type, str):
        is_torch_op = type(op_type).__name__.endswith(("OpOverload", "OpOverloadPacket"))
        is_edge_op = type(op_type).__name__.startswith("Edge")  # ExecuTorch's are printed with their schemas
        op_type = str(op_type) if is_torch_op and not is_edge_op else getattr(op_type, "__name__", str(op_type))
    key = str(op_type).strip().lower().replace("aten::", "aten.").replace("::", ":")
    return re.sub(r"^(ai\.onnx[:.](?=\w+$)|torch\.ops\.)", "", key)


_DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "str": "string"}
_DTYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "string"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"),
]


def dtype_name(dtype: object) -> str:
    """NumPy's name for a dtype, given as text or as NumPy's, torch's or ONNX's own object."""
    spelled = str(getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype))
    name = spelled.strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _DTYPES:
        raise InputError(f"unknown dtype '{spelled}'{suggestion(name, _DTYPES)}")
    return name
