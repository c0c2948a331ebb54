"""Diagnosing a model on a device, as it is there before any repair."""

import dataclasses
import math

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.wording import counted
from passwright.fitting.fitter import Fitter
from passwright.fitting.search import Search
from passwright.measuring.accuracy import Accuracy
from passwright.measuring.attribution import Share
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.walk import label
from passwright.onnx.precision.floats import Float16
from passwright.onnx.precision.overflows import overflows_in
from passwright.onnx.recipe import Recipe
from passwright.verification.diagnosis import ErrorRanking, ErrorSource
from passwright.verification.observers import Peaks

_NEGLIGIBLE = 1e-6
"""About what float32 itself errs by."""


def diagnosis(fitter: Fitter, ranked: int) -> tuple[ErrorRanking, Accuracy]:
    """Measure the model in the formats that its devices need, and rank the `ranked` nodes that err the most."""
    testbed, plain = fitter.testbed, fitter.scaled(fitter.rewritten(Recipe()))
    candidate = fitter.measured(fitter.converted(plain, within_limits=False))
    accuracy = testbed.accuracy(candidate.measured)
    if (on_samples := candidate.measured.errors[0]).error > testbed.budget.limit or accuracy.is_within_budget:
        candidate = dataclasses.replace(candidate, measured=candidate.measured._replace(errors=[on_samples]))
    try:
        with fitter.attribution(candidate) as attribution:
            ops = attribution.by_op_type()
            nodes = [each for each in attribution.by_node(ranked) if len(each.nodes) == 1]
            in_context = attribution.wrong_in_context(candidate.error, _NEGLIGIBLE) if testbed.is_real else []
    except Failure as failure:
        raise InputError(f"{testbed.name} can't run the model: {failure.detail}") from failure
    if in_context:  # its own error is small, but it is where the whole error begins
        others = [each for each in nodes if each.nodes[0] is not in_context[0]]
        nodes = [Share(candidate.error, in_context[:1]), *others]
    notes = []
    if accuracy.on_generated_inputs:
        notes.append("it was measured on generated inputs; pass real ones with --inputs")
    if refusals := candidate.measured.refusals:
        notes.append(f"{testbed.name} leaves {counted(len(refusals), 'node')} to the CPU")
    overflows = []
    if halves := [each for each in fitter.formats if isinstance(each, Float16)]:
        model = plain.prepared.model
        overflows = list(overflows_in(OnnxView(model), fitter.observed(model, halves)[Peaks()]))
    worst = [each.named() for each in nodes[:ranked]]
    # The errors of several nodes may cancel on this case, and a type is no safer than its worst node.
    least = {each.op: each.error for each in reversed(worst)}
    by_op = [each._replace(error=max(each.error, least.get(each.op, 0))) for each in map(Share.named, ops)]
    by_op.sort(key=lambda each: -each.error)
    return ErrorRanking(
        testbed.name, accuracy.error, worst, by_op, overflows, [*map(label, in_context)], notes
    ), accuracy


def diagnosis_of_layers(fitter: Fitter, ranked: int) -> tuple[ErrorRanking, Accuracy]:
    """Quantise the model as a search first would, and rank its layers by their error."""
    candidate = (search := Search(fitter, math.inf)).opening
    accuracy = search.with_layers(fitter.testbed.accuracy(candidate.measured), candidate)
    layers = sorted(accuracy.layers, key=lambda each: -each.error)
    nodes = [ErrorSource(each.op, (each.node,), each.error) for each in layers[:ranked]]
    by_op = ([each for each in layers if each.op == op] for op in dict.fromkeys(each.op for each in layers))
    ops = [ErrorSource(own[0].op, tuple(e.node for e in own), math.hypot(*(e.error for e in own))) for own in by_op]
    ops.sort(key=lambda each: -each.error)
    return ErrorRanking(
        fitter.testbed.name, accuracy.error, nodes, ops, [], [], [], layers, accuracy.attempts
    ), accuracy
