"""Exact forms of whole kinds of block, of which a compiler may find one quicker. The search asks it about each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.evaluation import move_of
from passwright.onnx.analysis.facts import is_static, static
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RESHAPES, attribute, optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.integers.layers import Layer, layers_of
from passwright.onnx.rewriting.conditions import inputs, made_by, only_reader, private_to
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rules.layout import merge_reshapes, merge_transposes
from passwright.passes.base import Pass
from passwright.passes.context import Context

_MOST_HEADS = 64
"""A product for each of more would make the graph too large to compile in good time."""
_LONGEST_SHUFFLE, _MOST_FOLLOWED = 4, 2**22


def softmax_unflattened(editor: Editor) -> None:
    """A Softmax along the last axis needs no Flatten before it, as converting an old opset leaves."""
    for node in _fixed(editor, "Softmax"):
        floor, back = private_to(inputs(node)[0], "Max"), only_reader(node.outputs[0])
        flat = private_to(inputs(floor or node)[0], *RESHAPES)
        if flat is None or back is None or not is_standard(back, *RESHAPES) or editor.facts.opset < 13:
            continue
        x, rows = inputs(flat)[0], editor.facts.dims(node.outputs[0])
        is_last = attribute(node, "axis", -1) in (-1, len(rows) - 1) and editor.facts.dims(x)[-1:] == rows[-1:]
        if (
            is_last
            and editor.facts.dims(back.outputs[0]) == editor.facts.dims(x)
            and (not floor or _floor(floor, editor))
        ):
            floored = editor.op.Max(x, floor.inputs[1]) if floor else x
            editor.replace(back.outputs[0], editor.op.Softmax(floored, axis=-1))


def floors_as_clips(editor: Editor) -> None:
    """Max(x, c), for a number c, is a Clip, which a compiler may fold into the op before."""
    for node in _fixed(editor, "Max"):
        if _floor(node, editor):
            editor.replace(
                node.outputs[0], editor.op.Clip(node.inputs[0], min=editor.facts.array(node.inputs[1]).item())
            )


def layers_as_gemm(editor: Editor) -> None:
    """A MatMul by a weight, with the Add of its bias, is one Gemm of the rows."""
    for layer in layers_of(editor.facts):
        if layer.op_type == "MatMul" and layer.bias is not None:
            _rewrite(layer, editor, [-1], lambda x, node, bias: editor.op.Gemm(x, node.inputs[1], bias))


def layers_as_conv(editor: Editor) -> None:
    """A product with a weight, and its bias, is a 1x1 Conv over an image that has one pixel for each row."""
    op = editor.op
    for layer in (layer for layer in layers_of(editor.facts) if layer.is_matrix):
        shape = (layer.shape[layer.output_axis], layer.width, 1, 1)
        turn = np.transpose if layer.output_axis else np.asarray
        turned = weights.derived(
            lambda w, turn=turn: turn(w)[..., None, None], [layer.weight], ir.DataType.FLOAT, shape
        )
        kernel = op.constant(turned)

        def convolved(x: ir.Value, node: ir.Node, bias: ir.Value | None, kernel: ir.Value = kernel) -> ir.Value:
            result: ir.Value = op.Transpose(
                op.Conv(op.Transpose(x, perm=[0, 3, 1, 2]), kernel, bias), perm=[0, 2, 3, 1]
            )
            return result

        _rewrite(layer, editor, [1, 1, -1], convolved)


def products_by_head(editor: Editor) -> None:
    """A MatMul of two activations with an axis of heads is one MatMul for each head, and a Concat."""
    op = editor.op
    for node in _fixed(editor, "MatMul"):
        left, right = (static(editor.facts.dims(value)) for value in node.inputs)
        if len(left) == len(right) == 4 and 1 < left[1] == right[1] <= _MOST_HEADS and editor.facts.opset >= 13:
            heads = ([op.Slice(x, [head], [head + 1], [1]) for x in node.inputs] for head in range(left[1]))
            editor.replace(node.outputs[0], op.Concat(*(op.MatMul(*pair) for pair in heads), axis=1))


def shuffles_as_picks(editor: Editor) -> None:
    """Moves that together only choose places along one axis, as in a channel shuffle, are one Slice or Gather."""
    for node in _fixed(editor, "Gather") + _fixed(editor, "Reshape") + _fixed(editor, "Slice"):
        chain, wanted = [node], static(editor.facts.dims(node.outputs[0]))
        while len(chain) < _LONGEST_SHUFFLE and (maker := made_by(chain[0].inputs[0], "Transpose", *RESHAPES)):
            chain.insert(0, maker)
            is_shuffle = is_static(maker, editor.facts) and any(each.op_type == "Transpose" for each in chain)
            if is_shuffle and (pick := _as_one_pick(chain, wanted, editor)) is not None:
                editor.replace(node.outputs[0], pick)
                break


def _as_one_pick(chain: list[ir.Node], wanted: list[int], editor: Editor) -> ir.Value | None:
    source, moves = inputs(chain[0])[0], [move_of(each, editor.facts) for each in chain]
    shape = static(editor.facts.dims(source))
    if None in moves or len(shape) != len(wanted) or not 0 < math.prod(wanted) <= math.prod(shape) <= _MOST_FOLLOWED:
        return None
    places = moved = np.arange(math.prod(shape)).reshape(shape)
    for move in filter(None, moves):
        (moved,) = move(moved)
    for axis in range(len(shape)):
        line = moved[tuple(slice(None) if each == axis else 0 for each in range(len(shape)))]
        chosen = np.unravel_index(line, shape)[axis]
        if np.array_equal(places.take(chosen, axis), moved):
            steps = set(np.diff(chosen).tolist())
            if len(steps) == 1 and (step := steps.pop()) > 0 and editor.facts.opset >= 10:
                return cast(ir.Value, editor.op.Slice(source, [int(chosen[0])], [int(chosen[-1]) + 1], [axis], [step]))
            return cast(ir.Value, editor.op.Gather(source, chosen.astype(np.int64), axis=axis))
    return None


FORMS: Mapping[str, Callable[[Editor], None]] = {
    form.__name__: form
    for form in (
        softmax_unflattened,
        floors_as_clips,
        layers_as_gemm,
        layers_as_conv,
        products_by_head,
        shuffles_as_picks,
    )
}
"""In the order in which they are tried and made."""


@dataclass(frozen=True)
class QuickerForm(Pass):
    """Write every block that can have it in the form of this name. A layer's node keeps its name."""

    is_atomic = False
    form: str

    def run_with(self, model: ir.Model, context: Context) -> bool:
        if self.form not in FORMS:
            raise InputError(f"the recipe names the form '{self.form}', which is unknown{suggestion(self.form, FORMS)}")
        FORMS[self.form](editor := Editor(model))
        editor.finish()
        if changed := any(node.graph is None for node in editor.nodes):
            apply_rules(model, [merge_reshapes, merge_transposes], context)
        return changed


def _fixed(editor: Editor, op_type: str) -> list[ir.Node]:
    return [node for node in editor.nodes if is_standard(node, op_type) and is_static(node, editor.facts)]


def _floor(node: ir.Node, editor: Editor) -> bool:
    """Whether a Max has one finite float as its other operand."""
    bound = editor.facts.tensor(node.inputs[1]) if len(node.inputs) == 2 else None
    is_number = bound is not None and bound.dtype == ir.DataType.FLOAT and len(bound.shape) == 0
    return is_number and math.isfinite(editor.facts.array(node.inputs[1]).item())


def _rewrite(
    layer: Layer, editor: Editor, rows: list[int], product: Callable[[ir.Value, ir.Node, ir.Value | None], ir.Value]
) -> None:
    """Replace each of a layer's nodes, and its bias, by a `product` on its input with these leading dimensions."""
    place = layer.bias
    for node in layer.nodes:
        if not is_static(node, editor.facts) or (place is None and optional_input(node, 2) is not None):
            continue
        result = (node if place is None else place.node).outputs[0]
        x = editor.op.Reshape(node.inputs[0], [*rows, layer.width])
        made = editor.op.Reshape(product(x, node, place and place.value), static(editor.facts.dims(result)))
        (named,) = (each for each in editor.op.built if each.op_type in ("Conv", "Gemm"))
        editor.replace(result, made)
        named.name, node.name = node.name, named.name
