"""The built-in rules, a file a topic. Each docstring states an identity, and is its entry in the manual."""

from passwright.onnx.rules import (
    algebra,
    attention,
    constant_folding,
    control,
    fusions,
    layout,
    no_ops,
    scaling,
    sequences,
    shapes,
    slicing,
)

TOPICS = (no_ops, constant_folding, control, sequences, shapes, layout, slicing, fusions, attention, scaling, algebra)
"""On each node, rules are tried in this order: the cheap and certain gains first."""
