"""A support table: op types, and the constraints under which a backend takes them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from passwright.passes.matcher import same_value
from passwright.planning.support import Support, Verdict, op_key
from passwright.planning.view import GraphView, Op, Operand

QDQ_CHAINS = (("DequantizeLinear", "*"), ("*", "QuantizeLinear"))
"""These keep a quantised op with its Q and DQ nodes."""


@dataclass(frozen=True)
class Constraints:
    """Limits on a node. Those on dtypes, ranks and shapes spare constant inputs, such as a Reshape's target."""

    dtypes: tuple[str, ...] | None = None
    ranks: tuple[int, ...] | None = None
    max_rank: int | None = None
    static_shapes: bool = False
    opset: tuple[int, int] | None = None
    quantised: bool = False
    constant_inputs: tuple[int, ...] = ()
    attributes: Mapping[str, Sequence[object]] = field(default_factory=dict)
    non_negative: tuple[str, ...] = ()
    """Attributes, or constant inputs that stand for them, which may hold no negative number."""
    equal_batches: bool = False
    """Whether all inputs must agree in all but their last two dimensions."""
    equal_outputs: bool = False
    """Whether all outputs must have the same shape."""

    def broken_by(self, op: Op) -> str | None:
        if self.opset and op.opset is not None and not self.opset[0] <= op.opset <= self.opset[1]:
            return f"opset {op.opset} is outside {self.opset[0]} to {self.opset[1]}"
        if self.quantised and not op.is_quantised():
            return "it is not between DequantizeLinear and QuantizeLinear nodes"
        for name, allowed in self.attributes.items():
            if not any(same_value(op.attribute(name), choice) for choice in allowed):
                return f"{name} is {op.attribute(name)!r}, not {_either(allowed)}"
        for position in self.constant_inputs:
            if position < len(op.inputs) and (operand := op.inputs[position]) and not operand.constant:
                return f"input {position} is not a constant"
        for name in self.non_negative:
            if isinstance(numbers := op.attribute(name), Sequence) and min(numbers, default=0) < 0:
                return f"its {name} are negative"
        if self.equal_batches and not _are_equal(each.shape and each.shape[:-2] for each in op.inputs if each):
            return "its inputs differ in their batch dimensions"
        if self.equal_outputs and not _are_equal(each.shape for each in op.outputs):
            return "its outputs differ in shape"
        if (self.dtypes, self.ranks, self.max_rank, self.static_shapes) == (None, None, None, False):
            return None
        for side, operands in (("input", op.inputs), ("output", op.outputs)):
            for position, operand in enumerate(operands):
                if operand and not operand.constant and (problem := self._refuses(operand, op)):
                    return f"{side} {position} {problem}"
        return None

    def _refuses(self, operand: Operand, op: Op) -> str | None:
        if self.dtypes is not None and operand.dtype not in self.dtypes:
            return f"is {operand.dtype or 'of unknown dtype'}, not {_either(self.dtypes)}"
        if operand.shape is None:
            needs_shape = self.ranks is not None or self.max_rank is not None or self.static_shapes
            return "has an unknown rank" if needs_shape else None
        rank = len(operand.shape)
        if self.ranks is not None and rank not in self.ranks:
            return f"has rank {rank}, not {_either(self.ranks)}"
        if self.max_rank is not None and rank > self.max_rank:
            return f"has rank {rank}, above {self.max_rank}"
        if self.static_shapes and None in operand.shape:
            return "has a dynamic shape"
        return None


class Table(Support):
    def __init__(
        self,
        name: str,
        ops: Sequence[str] | None,
        *,
        excepted: Sequence[str] = (),
        domains: Sequence[str] = (),
        common: Constraints | None = None,
        per_op: Mapping[str, Sequence[Constraints]] | None = None,
        together: Sequence[Sequence[str]] = (),
    ) -> None:
        """`ops` of None takes every standard op; `domains` are taken whole. Of `per_op`, any one must hold."""
        self.name = name
        self._ops = frozenset(map(op_key, ops or ()))
        self._excepted = frozenset(map(op_key, excepted))
        self._domains = frozenset([*(domain.lower() for domain in domains), *([""] if ops is None else [])])
        self._common = [common or Constraints()]
        self._per_op = {op_key(op): constraints for op, constraints in (per_op or {}).items()}
        self._together = together
        self.needs_static_shapes = self._common[0].static_shapes
        self.needs_quantised = any(each.quantised for group in (self._common, *self._per_op.values()) for each in group)
        self._spelled = [*(ops or ()), *excepted, *(per_op or ()), *(op for c in together for op in c if op != "*")]

    def check(self, op: Op) -> Verdict:
        aliases = op.aliases
        if not self._excepted.isdisjoint(aliases):
            return Verdict(False, f"{op.type} is excepted")
        if self._ops.isdisjoint(aliases) and op.domain.lower() not in self._domains:
            return Verdict(False, f"{op.type} is not listed")
        alternatives = next((self._per_op[alias] for alias in aliases if alias in self._per_op), self._common)
        problems = [each.broken_by(op) for each in alternatives]
        if all(problems):
            return Verdict(False, f"{op.type}: {', and '.join(dict.fromkeys(map(str, problems)))}")
        return Verdict(True, f"{op.type} is listed")

    def for_model(self, view: GraphView) -> Support:
        view.check_op_names(self._spelled, self.name)
        return self

    def lists_op(self, op: Op) -> bool:
        return not self._ops.isdisjoint(op.aliases)

    def op_chains(self) -> Sequence[Sequence[str]]:
        return self._together


def _are_equal(shapes: Iterable[tuple[int | None, ...] | None]) -> bool:
    distinct = set(shapes)
    return len(distinct) <= 1 and None not in distinct


def _either(choices: Sequence[object]) -> str:
    return " or ".join(map(str, choices)) or "anything allowed"
