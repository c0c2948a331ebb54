"""Epsilons and floors, which are too small for float16."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard, op_name
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass

_LEAST, _LEAST_NORMAL = 2.0**-24, 2.0**-14
_SMALLEST_EPSILON = {"Add": _LEAST, "Clip": _LEAST_NORMAL, "Max": _LEAST_NORMAL}
"""The least float16 for a sum, where a larger one would shift the result, and the least normal one for a floor."""


@dataclass(frozen=True)
class RepairEpsilons(Pass):
    """Keep float16 from losing the tiny positive constants that guard against a zero, in all but the `wide` nodes.

    Each is raised. A Log would show that, so where its argument was zero it gets the true logarithm of the constant.
    """

    wide: Collection[str] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        for node in [node for node in editor.nodes if node.name not in self.wide]:
            guard = _unfolded(node, editor) or node
            if op_name(guard) in _SMALLEST_EPSILON:
                changed |= _repair(guard, editor) or guard is not node
        editor.finish()
        return changed


def _tiny(value: ir.Value | None, editor: Editor) -> float | None:
    """The number that a constant is made of, if that is positive and below float16's normal ones."""
    tensor = editor.facts.tensor(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or not 0 < tensor.size <= 2**16:
        return None
    array = tensor.numpy()
    return float(array.max()) if 0 < array.min() == array.max() < _LEAST_NORMAL else None


def _unfolded(node: ir.Node, editor: Editor) -> ir.Node | None:
    """If an epsilon was folded into the node's bias, make it an Add of its own again, and return that."""
    if not is_standard(node, "Conv", "Gemm") or attribute(node, "beta", 1) != 1:
        return None
    if (bias := optional_input(node, 2)) is None or (epsilon := _tiny(bias, editor)) is None:
        return None
    editor.set_input(node, 2, editor.derived(bias, np.zeros_like))
    return editor.insert_after(node.outputs[0], "Add", epsilon).producer()


def _repair(guard: ir.Node, editor: Editor) -> bool:
    least = _SMALLEST_EPSILON[guard.op_type]
    constants = {at: tiny for at, value in enumerate(guard.inputs[:2]) if (tiny := _tiny(value, editor))}
    position, epsilon = next(iter(constants.items()), (1, attribute(guard, "min", 0)))
    if not 0 < epsilon < _LEAST_NORMAL or (constants and len(guard.inputs) < 2):
        return False
    logs = [user for user in guard.outputs[0].consumers() if is_standard(user, "Log") and user.graph is editor.graph]
    for log in logs:
        is_positive = editor.insert(log, "Greater", guard.inputs[1 - position], 0.0)
        editor.insert_choice_after(log.outputs[0], is_positive, math.log(epsilon))
    if logs:
        least = _LEAST
    if epsilon < least and constants:
        constant = guard.inputs[position]
        assert constant is not None
        editor.set_input(guard, position, editor.derived(constant, functools.partial(np.maximum, np.float32(least))))
    elif epsilon < least:
        guard.attributes["min"] = ir.AttrFloat32("min", least)
    return bool(logs) or epsilon < least
