"""Layers whose weights are the sum of two float16 numbers, which together have twice the digits."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.signatures import narrow_array
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass

_GAIN = 2.0**10
"""The low part is stored this many times as large, or it would fade to zero."""


def can_be_split(node: ir.Node, facts: Facts) -> bool:
    """Whether the node multiplies a computed float32 value by a constant weight, and perhaps adds a constant."""
    if not is_standard(node, "Conv", "ConvTranspose", "Gemm", "MatMul") or facts.tensor(node.inputs[0]) is not None:
        return False
    tensors = [facts.tensor(value) for value in node.inputs[1:] if value is not None]
    return all(each is not None and each.dtype == ir.DataType.FLOAT for each in tensors)


@dataclass(frozen=True)
class SplitWeights(Pass):
    """Compute each layer of these names twice, with its weights as float16 holds them and with the rest, and add."""

    nodes: Collection[str] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        op, layers = editor.op, [node for node in editor.nodes if node.name in self.nodes]
        for node in (node for node in layers if can_be_split(node, editor.facts)):
            x, *constants = inputs(node)
            high, low = ([each and editor.derived(each, part) for each in constants] for part in (_high, _low))
            coarse, fine = (op.like(node, x, *each) for each in (high, low))
            editor.replace(node.outputs[0], op.Add(coarse, op.Mul(fine, 1 / _GAIN)))
        editor.finish()
        return bool(layers)


def _high(array: np.ndarray) -> np.ndarray:
    return narrow_array(ir.DataType.FLOAT16, array).astype(np.float32)


def _low(array: np.ndarray) -> np.ndarray:
    return np.asarray((array - _high(array)) * np.float32(_GAIN))
