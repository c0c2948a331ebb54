"""The built-in rules, a file a topic. Each docstring states an identity, and is its entry in the manual."""

from collections.abc import Iterable
from types import ModuleType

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

TOPICS = (no_ops, folding, control, sequences, shapes, layout, slicing, fusions, scaling, algebra)
"""On each node, rules are tried in this order: the cheap and certain gains first."""


def rules_in(topics: Iterable[ModuleType]) -> list[Rule]:
    found = (member for topic in topics for _, member in members(topic))
    return [rule for each in found if isinstance(rule := each() if isinstance(each, type) else each, Rule)]
