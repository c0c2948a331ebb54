"""The built-in names of pipeline text, and the default pipeline."""

from collections.abc import Iterator

from passwright.onnx.editing import camera, constant_inputs, dimensions, interface, older_opset, opset, storage
from passwright.onnx.lowering import search
from passwright.onnx.rules import TOPICS, annotation, cleanup, transposes
from passwright.passes.catalog import members, rules_in
from passwright.passes.pipeline import Pipeline, UntilStable


def default() -> Pipeline:
    tidying = [cleanup.DeadCode(), cleanup.LiftConstants(), cleanup.ShareWeights()]
    simplify = UntilStable([*tidying, *rules_in(TOPICS), transposes.CancelTransposes()])
    return Pipeline([simplify, annotation.InferShapes()], name="default")


def builtins() -> Iterator[tuple[str, object]]:
    yield "default", default()
    edits = (interface, camera, constant_inputs, dimensions, opset, older_opset, storage)
    for module in (cleanup, annotation, transposes, *edits, search, *TOPICS):
        yield from members(module)


def lowerings() -> Iterator[tuple[str, object]]:
    for module in search.lowering_topics(approximate=True):
        yield from members(module)
