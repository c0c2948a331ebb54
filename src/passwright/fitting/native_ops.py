"""Choosing among a backend's own fusions, by timing each kind on that backend."""

import contextlib
from collections.abc import Sequence

import onnx_ir as ir

from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.lowering.search import simplify_again
from passwright.onnx.rewriting.driver import apply_rules
from passwright.passes.base import Pass
from passwright.passes.context import Context
from passwright.passes.pipeline import Pipeline
from passwright.passes.rules import Rule
from passwright.passes.runner import PassRunner
from passwright.verification.executable import Values

_SECONDS = 2
"""Enough for a steady ratio of two models' times."""
_WINS_BELOW = 0.997
"""A smaller gain may be noise, and is not worth an op that only this runtime has."""


class NativeOps(Pass):
    """Apply a backend's fusions, and simplify what they leave."""

    is_atomic = False

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules

    def run_with(self, model: ir.Model, context: Context) -> bool:
        if changed := apply_rules(model, self._rules, context):
            simplify_again(model, context)
        return changed


def faster_fusions(
    model: ir.Model, backend: Backend, feed: Values, runner: PassRunner, exact_passes: Pipeline
) -> tuple[list[str], list[str]]:
    """Time each kind of the backend's fusions on a copy of the model, on top of the kinds that were kept before it.

    Returns the kinds that make it faster, and a note on each kind that applies.
    """
    kept, chosen, notes = list[str](), list[Rule](), list[str]()
    with contextlib.ExitStack() as files:
        best = None
        for kind, rules in backend.native_fusions().items():
            result = runner.run([NativeOps([*chosen, *rules])], copy_model(model), after=exact_passes)
            if {step.name for step in result.trace if step.changed}.isdisjoint(rule.name for rule in rules):
                continue
            report_progress(f"timing the fusion of {kind}")
            best = best or files.enter_context(on_disk(model, threads=1))
            piece = files.enter_context(on_disk(result.model, threads=1))
            try:
                ratio = backend.call_in_child(trials.time_ratio, (best, piece), feed, _SECONDS)
            except Failure as failure:
                notes.append(f"left out the fusion of {kind}, on which {backend.name} fails: {failure.detail}")
                continue
            if wins := ratio < _WINS_BELOW:
                kept, chosen, best = [*kept, kind], [*chosen, *rules], piece
            notes.append(f"{'kept' if wins else 'left out'} the fusion of {kind}, which takes {ratio:.3f} of the time")
    return kept, notes
