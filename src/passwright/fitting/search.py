"""The search for a variant within the error budget: first other forms of the nodes that err, then float32 for them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.fitting.attribution import Share, with_those_before
from passwright.fitting.variants import Choices, Prepared, Variant, Workshop
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.graph.walk import is_quantised, label, op_name
from passwright.onnx.lowering import ranks
from passwright.onnx.lowering.search import lowering_topics
from passwright.passes.catalog import rules_in
from passwright.passes.rules import Rule

_AIM = 0.65
"""The share of the budget that the samples may use, as other inputs may do worse."""
_GAIN = 0.85
"""Another form is worth its further nodes only if it leaves less than this share of the error."""
_MOST_FORMS, _MOST_ROUNDS, _MOST_PRUNED = 10, 8, 12
_WORTH_A_FORM = 0.4
_NAMED = 8


class Search:
    def __init__(self, workshop: Workshop, max_error: float, lowerings: Sequence[Rule] = ()) -> None:
        """`lowerings` are those of plug-ins."""
        self._workshop, self._device, self._max_error = workshop, workshop.device, max_error
        topics = [topic for topic in lowering_topics(approximate=True) if topic is not ranks]
        self._forms = [*lowerings, *rules_in(topics)]
        self._aim, self._forms_left = max_error * _AIM, _MOST_FORMS
        self._tried: set[tuple[str, str]] = set()
        self.allowed = max_error
        """The budget or, for a quantised model, the error that the device makes on the original if that is more."""
        self.causes: list[str] = []
        """The nodes that cause the most error in the variant that was last looked into."""

    def best(self) -> Variant:
        """It may still be over the budget."""
        workshop = self._workshop
        best = workshop.measured(workshop.narrowed(Choices(), workshop.prepare(Choices())))
        if self._device.whole is not None and not workshop.is_half and is_quantised(workshop.model):
            best = self._no_worse_than_the_original(best)
            if best.failure is None:
                return best
        if best.failure is not None:
            raise InputError(f"{self._device.name} can't run the model: {best.failure}")
        try:
            while self._device.is_real and best.error > self._aim and (better := self._in_another_form(best)):
                best = better
            # On a device, a node in float32 costs a partition, which a mere margin is not worth.
            limit = self._max_error if self._device.backends else self._aim
            return self._with_wide_nodes(best, limit) if best.error > limit else best
        except Failure as failure:
            self.causes = [f"nodes that can't be told, as the model fails with its values shown ({failure.detail})"]
            return best

    def _no_worse_than_the_original(self, ours: Variant) -> Variant:
        """Integer kernels round in their own ways, which no form changes. So what the device makes alone is allowed."""
        model = copy_model(self._workshop.original.model)
        alone = self._workshop.measured(Variant(Choices(), Prepared(model, []), model, [], [], []))
        if alone.failure is not None:
            return ours
        self.allowed = max(self.allowed, alone.error)
        is_as_good = ours.error <= self.allowed and len(ours.refusals or ()) <= len(alone.refusals or ())
        kept_as_given = f"the model was left as it is, since {self._device.name} does worse on its optimised form"
        return ours if is_as_good else dataclasses.replace(alone, notes=[kept_as_given])

    def _in_another_form(self, variant: Variant) -> Variant | None:
        for op_type in self._suspect_op_types(variant) if self._forms_left else ():
            forms = [rule.name for rule in self._forms if op_type in rule.roots]
            count = sum(op_name(node) == op_type for node in variant.prepared.model.graph)
            for form in (form for form in forms if (op_type, form) not in self._tried and self._forms_left):
                self._tried.add((op_type, form))
                report_progress(f"the error is {variant.error:.2g}; trying '{form}' on each {op_type}")
                choices = Choices({**variant.choices.avoided, op_type: forms[: forms.index(form)]})
                prepared = self._workshop.prepare(choices)
                used = {step.name for step in prepared.trace}
                if form in used and sum(op_name(node) == op_type for node in prepared.model.graph) < count:
                    self._forms_left -= 1
                    other = self._workshop.measured(self._workshop.narrowed(choices, prepared))
                    if other.error < _GAIN * variant.error and len(other.refusals or ()) <= len(variant.refusals or ()):
                        return other
        return None

    def _suspect_op_types(self, variant: Variant) -> Iterator[str]:
        with self._workshop.attribution(variant) as attribution:
            if nodes := attribution.wrong_in_context(variant.error, self._aim):
                self.causes = [f"'{label(nodes[0])}' ({op_name(nodes[0])}), which errs only after the nodes before it"]
            else:
                shares = attribution.by_op_type()
                least = _WORTH_A_FORM * min([variant.error, *(share.error for share in shares[:1])])
                for node in (share.nodes[0] for share in shares if share.error >= least):
                    # An op that only moves elements has nothing to round, so it was compiled wrongly.
                    nodes += with_those_before(node) if selected_inputs(node) else [node]
        yield from dict.fromkeys(map(op_name, nodes))

    def _with_wide_nodes(self, first: Variant, limit: float) -> Variant:
        """Keep more and more of the worst nodes in float32, until the budget holds."""
        variant, added = first, list[str]()
        most = max(_NAMED, len(first.prepared.model.graph) // 4) if self._device.backends else math.inf
        for round_number in range(_MOST_ROUNDS if self._workshop.is_half else 0):
            with self._workshop.attribution(variant) as attribution:
                shares = [each for each in attribution.by_node(_NAMED << round_number // 2) if each.error]
            if variant is first and shares and (not self.causes or shares[0].error > first.error / 4):
                self.causes = [_described(share) for share in shares[:_NAMED]]
            new = [name for name in _to_keep(shares, variant.error, self._aim) if name not in variant.choices.kept]
            if not new or len(added := added + new) > most:
                break
            report_progress(f"the error is {variant.error:.2g}; trying {len(added)} nodes in float32")
            if (variant := self._keeping(added, first)).failure is not None:
                break
            if variant.error <= limit:
                return self._pruned(variant, added, max(variant.error, self._aim))
        return variant if variant.error <= self._max_error < first.error else first

    def _keeping(self, names: Sequence[str], like: Variant) -> Variant:
        choices = dataclasses.replace(like.choices, kept=_with_moves_between(set(names), like.prepared.model))
        return self._workshop.measured(self._workshop.narrowed(choices, like.prepared))

    def _pruned(self, variant: Variant, kept: list[str], limit: float) -> Variant:
        """Try to do without each, where that takes no compilation."""
        for name in reversed(list(kept)) if not self._device.is_real and 1 < len(kept) <= _MOST_PRUNED else ():
            if (other := self._keeping([each for each in kept if each != name], variant)).error <= limit:
                variant = other
                kept.remove(name)
        return variant


def _described(share: Share) -> str:
    first = share.nodes[0]
    others = f" and {len(share.nodes) - 1} more" if len(share.nodes) > 1 else ""
    return f"'{label(first)}'{others} ({op_name(first)}, {share.error:.2g})"


def _to_keep(shares: Sequence[Share], error: float, aim: float) -> list[str]:
    """The fewest of the worst without which the rest should meet the aim. Independent errors add up as squares."""
    if shares and math.isinf(shares[0].error):
        chosen = [share for share in shares if math.isinf(share.error)]
    else:
        squares = [share.error**2 for share in shares]
        allowed = min(aim**2, sum(squares) * (aim / error) ** 2) if math.isfinite(error) else aim**2
        chosen = [share for at, share in enumerate(shares) if not at or sum(squares[at:]) > allowed]
    return [str(node.outputs[0].name) for share in chosen for node in share.nodes]


def _with_moves_between(names: set[str], model: ir.Model) -> frozenset[str]:
    """A Reshape or the like between two float32 nodes would round the value all the same."""
    after, before = set[ir.Node](), set[ir.Node]()
    for reached, order, neighbours in (
        (after, model.graph, ir.Node.predecessors),
        (before, reversed(model.graph), ir.Node.successors),
    ):
        for node in order:
            if node.outputs[0].name in names or (selected_inputs(node) and not reached.isdisjoint(neighbours(node))):
                reached.add(node)
    return frozenset(str(node.outputs[0].name) for node in after & before)
