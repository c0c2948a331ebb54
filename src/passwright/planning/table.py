"""A support table: op types, and the constraints under which a backend takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from passwright.base.wording import listed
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
            names = op.dynamic_dimensions()
            return f"has a dynamic shape: set {listed(names, 4)} with --fix-shape" if names else "has a dynamic shape"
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
        per_op: Mapping[str, Constraints] | None = None,
        together: Sequence[Sequence[str]] = (),
    ) -> None:
        """`ops` of None takes every standard op; `domains` are taken whole."""
        self.name = name
        self._ops = frozenset(map(op_key, ops or ()))
        self._excepted = frozenset(map(op_key, excepted))
        self._domains = frozenset([*(domain.lower() for domain in domains), *([""] if ops is None else [])])
        self._common = common
        self._per_op = {op_key(op): constraints for op, constraints in (per_op or {}).items()}
        self._together = together
        self._spelled = [*(ops or ()), *excepted, *(per_op or ()), *(op for c in together for op in c if op != "*")]

    def check(self, op: Op) -> Verdict:
        aliases = op.aliases
        if not self._excepted.isdisjoint(aliases):
            return Verdict(False, f"{op.type} is excepted")
        if self._ops.isdisjoint(aliases) and op.domain.lower() not in self._domains:
            return Verdict(False, f"{op.type} is not listed")
        constraints = next((self._per_op[alias] for alias in aliases if alias in self._per_op), self._common)
        if constraints and (problem := constraints.broken_by(op)):
            return Verdict(False, f"{op.type}: {problem}")
        return Verdict(True, f"{op.type} is listed")

    def for_model(self, view: GraphView) -> Support:
        view.check_op_names(self._spelled, self.name)
        return self

    def lists_op(self, op: Op) -> bool:
        return not self._ops.isdisjoint(op.aliases)

    def op_chains(self) -> Sequence[Sequence[str]]:
        return self._together


def _either(choices: Sequence[object]) -> str:
    return " or ".join(map(str, choices)) or "anything allowed"
