"""Diagnosing a model on a device, as it is there before any repair."""

import math

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.wording import counted
from passwright.fitting.fitter import Fitter
from passwright.fitting.search import Search, plain_recipe
from passwright.measuring.attribution import Share
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.walk import label
from passwright.onnx.precision.floats import Float16
from passwright.onnx.precision.overflows import overflows_in
from passwright.onnx.recipe import Recipe
from passwright.verification.diagnosis import ErrorRanking, ErrorSource
from passwright.verification.observers import Peaks

_NEGLIGIBLE = 1e-6


def diagnosis(fitter: Fitter, ranked: int) -> ErrorRanking:
    """Convert the model with no repairs and no scaling, and rank its nodes by their error on the testbed."""
    testbed = fitter.testbed
    plain = fitter.scaled(fitter.rewritten(Recipe()))
    candidate = fitter.measured(fitter.converted(plain, within_limits=False))
    try:
        if candidate.measured.failure is not None:
            raise Failure("refused", candidate.measured.failure)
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
    if not testbed.cases.are_given:
        notes.append("it was measured on generated inputs; pass real ones with --inputs")
    if refusals := candidate.measured.refusals:
        notes.append(f"{testbed.name} leaves {counted(len(refusals), 'node')} to the CPU")
    overflows = []
    if halves := [each for each in fitter.formats if isinstance(each, Float16)]:
        model = plain.prepared.model
        overflows = list(overflows_in(OnnxView(model), fitter.observed(model, halves)[Peaks()]))
    return ErrorRanking(
        testbed.name,
        candidate.error,
        [each.named() for each in nodes[:ranked]],
        [each.named() for each in ops],
        overflows,
        list(map(label, in_context)),
        notes,
    )


def diagnosis_of_layers(fitter: Fitter) -> ErrorRanking:
    """Quantise the model as a job with the default budget first would, and rank its layers by their error."""
    search = Search(fitter, plain_recipe(fitter, approximate=False), math.inf)
    if (candidate := search.first()).measured.failure is not None:
        raise InputError(f"{fitter.testbed.name} can't run the model: {candidate.measured.failure}")
    layers = sorted(search.layers_of(candidate), key=lambda each: -each.error)
    nodes = [ErrorSource(each.op, (each.node,), each.error) for each in layers]
    by_op = ([each for each in layers if each.op == op] for op in dict.fromkeys(each.op for each in layers))
    ops = [ErrorSource(own[0].op, tuple(e.node for e in own), math.hypot(*(e.error for e in own))) for own in by_op]
    ops.sort(key=lambda each: -each.error)
    return ErrorRanking(fitter.testbed.name, candidate.error, nodes, ops, [], [], [], layers, search.attempts)
