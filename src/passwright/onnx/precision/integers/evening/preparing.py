"""Exact rewrites that give embeddings and norms grids which suit them."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import permutation
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.integers.evening.absorbing import NORMS
from passwright.onnx.precision.integers.layers import layers_of
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass


class TransposeWeights(Pass):
    """Store a weight that is read through a Transpose as it is read, however large it is, so that it makes a layer.

    A language model's last layer often reads the embedding so, and would else keep all of it in float32.
    """

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        for node in [node for node in editor.nodes if is_standard(node, "Transpose")]:
            weight, result = editor.facts.tensor(node.inputs[0]), node.outputs[0]
            products = [
                user for user, position in result.uses() if is_standard(user, "Gemm", "MatMul") and position == 1
            ]
            if weight is None or not products or permutation(node, editor.facts) != [1, 0]:
                continue
            turned = weights.derived(np.transpose, [weight], weight.dtype, weight.shape.numpy()[::-1])
            stored = editor.store(editor.op.constant(turned), f"{result.name}_stored")
            for product in products:
                editor.set_input(product, 1, stored)
            changed = True
        editor.finish()
        return changed


class ScaleRows(Pass):
    """Divide each row of an embedding by its peak, and multiply by that again once it is looked up."""

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        tables = [layer for layer in layers_of(editor.facts) if layer.is_table]
        for layer in tables:
            table, array = inputs(layer.nodes[0])[0], layer.weight.numpy()
            peaks = np.maximum(array.max(1, keepdims=True), -array.min(1, keepdims=True))
            # The peaks are quantised too, so a tiny one is raised.
            peaks = np.maximum(peaks, peaks.max() / 2**6 or 1)
            even = editor.derived(table, lambda rows, peaks=peaks: rows / peaks)  # type: ignore[misc]
            stored = editor.store(editor.op.constant(peaks), f"{table.name}_peaks")
            for node in layer.nodes:
                editor.set_input(node, 0, even)
                editor.insert_after(node.outputs[0], "Mul", editor.insert(node, "Gather", stored, node.inputs[1]))
        editor.finish()
        return bool(tables)


class SplitNormScales(Pass):
    """Give a norm a scale of ones, and multiply and add after it. A scale inside it might get only 8 bits."""

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        norms = [node for node in editor.nodes if is_standard(node, *NORMS) and editor.facts.tensor(node.inputs[1])]
        for node in norms:
            scale, bias = inputs(node)[1], optional_input(node, 2)
            scaled = editor.insert_after(node.outputs[0], "Mul", scale)
            if bias is not None:
                editor.insert_after(scaled, "Add", bias)
            editor.set_input(node, 1, editor.derived(scale, np.ones_like))
            node.resize_inputs(2)
        return bool(norms)


def is_uncentred_mean_square(node: ir.Node) -> bool:
    """Whether the node is the mean inside an RMS norm that is written out."""
    square = made_by(node.inputs[0], "Mul", "Pow") if is_standard(node, "ReduceMean") else None
    if square is None or (square.op_type == "Mul" and square.inputs[0] is not square.inputs[1]):
        return False
    return made_by(square.inputs[0], "Sub") is None
