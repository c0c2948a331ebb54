"""The built-in names of pipeline text, and the default pipeline."""

from collections.abc import Iterator
from types import ModuleType

from passwright.onnx import annotation, cleanup, preparation
from passwright.onnx.lowering import selection
from passwright.onnx.rules import (
    algebra,
    control,
    folding,
    fusions,
    layout,
    no_ops,
    scaling,
    sequences,
    shapes,
    slicing,
)
from passwright.passes.base import Rule
from passwright.passes.catalog import members
from passwright.passes.pipeline import Pipeline, UntilStable

TOPICS: tuple[ModuleType, ...] = (
    no_ops,
    folding,
    control,
    sequences,
    shapes,
    layout,
    slicing,
    fusions,
    scaling,
    algebra,
)
"""On each node, rules are tried in this order: the cheap and the certain gains first."""


def rules() -> list[Rule]:
    found = (member for topic in TOPICS for _, member in members(topic))
    return [rule for each in found if isinstance(rule := each() if isinstance(each, type) else each, Rule)]


def default() -> Pipeline:
    simplify = UntilStable([cleanup.DeadCode(), cleanup.LiftConstants(), cleanup.ShareWeights(), *rules()])
    return Pipeline([simplify, annotation.InferShapes()], name="default")


def builtins() -> Iterator[tuple[str, object]]:
    yield "default", default()
    for module in (cleanup, annotation, preparation, selection, *TOPICS):
        yield from (
            (name, each) for name, each in members(module) if getattr(each, "__module__", "") == module.__name__
        )
