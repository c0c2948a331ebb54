"""The `lower` pass: of the refused nodes that could be rewritten, rewrite those that a smaller plan needs."""

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from passwright.errors import InputError
from passwright.onnx import driver
from passwright.onnx.annotation import InferShapes
from passwright.onnx.cleanup import DeadCode, LiftConstants
from passwright.onnx.rules import TOPICS, rules_in
from passwright.onnx.view import OnnxView
from passwright.passes.base import Outcome, Pass
from passwright.passes.context import Context
from passwright.pausing import garbage_collection_paused
from passwright.planning.assign import assign

_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Lower(Pass):
    """Rewrite refused nodes into ops that the backend takes, wherever that makes for fewer partitions."""

    _atomic = False
    approximate: bool = False

    def _execute(self, model: ir.Model, context: Context) -> Outcome:
        if context.target is None:
            raise InputError("it rewrites toward a backend; name one with --backend")
        changed = False
        # A round can bare further gains: what it drops may have been all that tied another node down.
        for _ in range(_MOST_ROUNDS):
            with garbage_collection_paused():
                if context.stopped or not self._round(model, context):
                    break
            changed = True
            driver.rewrite(model, rules_in(TOPICS), context)
            for tidy in (DeadCode(), LiftConstants(), InferShapes()):
                tidy.run(model)
        return Outcome(model, changed)

    def _round(self, model: ir.Model, context: Context) -> bool:
        from passwright.onnx.lowering.search import Offer, Search

        view = OnnxView(model)
        target = context.target.bind(view)
        assignment = assign(view, target)
        current = len(assignment.scheduled(assignment.lanes)[1].partitions)
        if current <= 1:
            return False
        rewriter = driver.Driver(model.graph, view.facts, context)
        search = Search(rewriter.op, target, context, approximate=self.approximate)
        numbers = {op.node: number for number, op in enumerate(view.ops)}
        units = assignment.units
        edges = [list(before) for before in units.predecessors]
        offers: dict[int, Offer] = {}
        for number, objection in assignment.objections.items():
            if objection.missing and (offer := search.offer(view.ops[number].node)):
                # The replacement may read values that the node did not.
                sources = {units.of[numbers[node]] for node in offer.sources if node in numbers} - {units.of[number]}
                if all(source < units.of[number] for source in sources):
                    edges[units.of[number]] += sources
                    offers[number] = offer

        hopeful = dataclasses.replace(assignment, units=units._replace(predecessors=edges))
        chosen = hopeful.worth_lowering({number: offer.lane for number, offer in offers.items()})
        lanes = list(assignment.lanes)
        for number in chosen:
            lanes[units.of[number]] = offers[number].lane
        if len(hopeful.scheduled(lanes)[1].partitions) >= current:
            return False
        return sum(rewriter.attempt(offers[number].rule, view.ops[number].node) for number in sorted(chosen)) > 0
