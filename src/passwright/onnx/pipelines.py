"""The built-in names of pipeline text, and the default pipeline."""

from collections.abc import Iterator

from passwright.onnx import annotation, cleanup, preparation
from passwright.onnx.lowering import selection
from passwright.onnx.rules import TOPICS, rules_in
from passwright.passes.catalog import members
from passwright.passes.pipeline import Pipeline, UntilStable


def default() -> Pipeline:
    simplify = UntilStable([cleanup.DeadCode(), cleanup.LiftConstants(), cleanup.ShareWeights(), *rules_in(TOPICS)])
    return Pipeline([simplify, annotation.InferShapes()], name="default")


def builtins() -> Iterator[tuple[str, object]]:
    yield "default", default()
    for module in (cleanup, annotation, preparation, selection, *TOPICS):
        yield from members(module)
