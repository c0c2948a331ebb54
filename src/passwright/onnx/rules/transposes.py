"""Cancelling Transposes that have other nodes between them, as in a model that was converted from NHWC."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import pad_amounts, reduced_axes
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import BROADCASTING, MOVED_TO_INPUT, REDUCTIONS, UNARY, attribute, optional_input
from passwright.onnx.graph.walk import is_standard, op_name
from passwright.onnx.rewriting.conditions import made_by
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.passes.errors import Unknown
from passwright.planning.scheduling.groups import reachable

_ON_ALL_INPUTS = BROADCASTING | {"Concat", "PRelu"}
_ON_THE_FIRST = UNARY | REDUCTIONS | {"Cast", "Clip", "Identity", "IsInf", "IsNaN", "Pad", "Resize", "Slice", "Split"}


@dataclass(frozen=True)
class CancelTransposes(Pass):
    """Compute a region of nodes with its axes in another order, where that leaves fewer Transposes around it.

    A region holds element-wise ops, Concat, Pad, Resize, Slice, Split, Softmax and reductions that keep their axes.
    """

    def run(self, model: ir.Model) -> bool:
        facts, editor, seen = facts_about(model), None, set[tuple[ir.Node, tuple[int, ...]]]()
        for start in [node for node in model.graph if is_standard(node, "Transpose") and model.ir_version >= 4]:
            perm = tuple(attribute(start, "perm", ()))
            if not perm or start.graph is None:
                continue
            for user in start.outputs[0].consumers():
                if (user, perm) in seen or user.graph is not model.graph or start.outputs[0] not in _data(user, facts):
                    continue
                region = _Region(user, perm, facts)
                seen.update((node, perm) for node in region.nodes)
                if region.gain() > 0 and region.can_turn():
                    editor = editor or Editor(model)
                    editor.facts = editor.op.facts = facts
                    region.turn(editor)
                    for node in region.nodes:  # the values around it keep their shapes
                        facts.forget(node)
                    break
        if editor is not None:
            editor.finish()
        return editor is not None


def _data(node: ir.Node, facts: Facts) -> Sequence[ir.Value | None]:
    """The inputs whose axes follow those of the result. Empty for an op that needs its axes where they are."""
    kind = op_name(node)
    if kind in _ON_ALL_INPUTS:
        return node.inputs
    if kind in REDUCTIONS and not attribute(node, "keepdims", 1):
        return ()
    return node.inputs[:1] if kind in _ON_THE_FIRST or (kind in ("LogSoftmax", "Softmax") and facts.opset >= 13) else ()


class _Region:
    """Connected nodes whose values are all taken to be transposed by `perm` from the order that is wanted."""

    def __init__(self, start: ir.Node, perm: tuple[int, ...], facts: Facts) -> None:
        self._perm, self._inverse, self._facts = perm, tuple(map(int, np.argsort(perm))), facts

        def neighbours(node: ir.Node) -> list[ir.Node]:
            values = [value for value in (*_data(node, facts), *node.outputs) if value and facts.tensor(value) is None]
            near = [maker for value in values if (maker := value.producer()) and _data(maker, facts)]
            near += [user for value in values for user in value.consumers() if value in _data(user, facts)]
            return [other for other in near if other.graph is start.graph]

        self.nodes = dict.fromkeys(reachable([start], neighbours))
        read = (value for node in self.nodes for value in _data(node, facts) if value)
        self._entering = list({value: None for value in read if value.producer() not in self.nodes})

    def gain(self) -> int:
        """How many Transposes fewer there would be."""
        gain = 0
        for value in (value for value in self._entering if self._facts.tensor(value) is None):
            maker, is_private = made_by(value, "Transpose"), not self._leaves(value)
            if maker is None or not (is_private or self._is(maker, self._perm)):
                gain -= 1
            elif is_private and self._is(maker, self._perm):
                gain += 1
        for value in (value for node in self.nodes for value in node.outputs):
            outside = self._leaves(value)
            undoing = [user for user in outside if user and self._is(user, self._inverse)]
            gain += len(undoing)
            merges = len(outside) == 1 and self._is(outside[0], None)
            if len(undoing) < len(outside) and not merges:
                gain -= 1
        return gain

    def can_turn(self) -> bool:
        rank, facts = len(self._perm), self._facts
        try:
            ranks = {len(facts.dims(v)) for node in self.nodes for v in node.outputs}
            for value in self._entering:  # a constant of a lower rank is widened
                ranks.add(max(len(facts.dims(value)), 0 if facts.tensor(value) is None else rank))
            self._arguments = {node: self._turned_arguments(node) for node in self.nodes}
        except Unknown:
            return False
        return ranks == {rank} and facts.opset >= 11

    def turn(self, editor: Editor) -> None:
        """Put Transposes on every edge of the region. The rules then merge them with those that are there."""
        order = [node for node in editor.graph if node in self.nodes]
        leaving = [value for node in order for value in node.outputs if self._leaves(value)]
        turned: dict[ir.Value, ir.Value] = {}
        for node in order:
            for position, value in enumerate(_data(node, self._facts)):
                if value is not None and value in self._entering:
                    turned[value] = turned.get(value) or self._turned_input(value, node, editor)
                    editor.set_input(node, position, turned[value])
            for key, argument in self._arguments[node].items():
                if isinstance(key, int):
                    node.resize_inputs(max(len(node.inputs), key + 1))
                    stored = editor.store(editor.op.constant(argument), f"{node.outputs[0].name}_turned")
                    editor.set_input(node, key, stored)
                else:
                    node.attributes[key] = ir.convenience.convert_attribute(key, argument.tolist())
        for value in (value for node in order for value in node.outputs):
            if value in leaving:
                inside = [(user, position) for user, position in value.uses() if user in self.nodes]
                editor.insert_after(value, "Transpose", perm=self._perm)
                for user, position in inside:
                    editor.set_input(user, position, value)
            else:  # verification matches values by name
                value.name, value.shape = editor.new_name(f"{value.name}_turned"), None

    def _leaves(self, value: ir.Value) -> list[ir.Node | None]:
        """Its readers outside the region. None is the graph's caller."""
        outside: list[ir.Node | None] = [user for user in value.consumers() if user not in self.nodes]
        return [*outside, None] if value.is_graph_output() else outside

    @staticmethod
    def _is(node: ir.Node | None, perm: tuple[int, ...] | None) -> bool:
        """Whether it is a Transpose, and if a permutation is given, by that."""
        if node is None or not is_standard(node, "Transpose"):
            return False
        return perm in (None, tuple(attribute(node, "perm", ())))

    def _turned_input(self, value: ir.Value, reader: ir.Node, editor: Editor) -> ir.Value:
        if (tensor := self._facts.tensor(value)) is None:
            return editor.insert(reader, "Transpose", value, perm=self._inverse)
        if tensor.size == 1:
            return value
        full = (1,) * (len(self._perm) - len(tensor.shape)) + tuple(tensor.shape.numpy())
        inverse = self._inverse  # the weight must not keep the region alive
        shape = [full[at] for at in inverse]
        made = weights.derived(lambda array: array.reshape(full).transpose(inverse), [tensor], tensor.dtype, shape)
        return editor.store(editor.op.constant(made), value.name or "constant")

    def _turned_arguments(self, node: ir.Node) -> dict[int | str, np.ndarray]:
        """The node's axes and amounts for the new order, by the position of an input or the name of an attribute."""
        kind, facts, perm = node.op_type, self._facts, np.array(self._perm, np.int64)

        def place(name: str) -> int | str:
            position, since = MOVED_TO_INPUT[kind][name]
            return position if facts.opset >= since else name

        if kind in ("Concat", "LogSoftmax", "Softmax", "Split"):
            return {"axis": perm[attribute(node, "axis", 0 if kind == "Split" else -1)]}
        if kind in REDUCTIONS:
            return {place("axes"): perm[axes]} if (axes := reduced_axes(node, facts)) else {}
        if kind == "Slice":
            named = facts.argument(node, "axes") or list(range(len(facts.elements(node.inputs[1]))))
            return {place("axes"): perm[named]}
        if kind == "Pad":
            if optional_input(node, 3) is not None:
                return {3: perm[facts.ints(node.inputs[3])]}
            return {place("pads"): np.array(pad_amounts(node, facts), np.int64)[list(self._inverse)].T.ravel()}
        return self._turned_resize(node) if kind == "Resize" else {}

    def _turned_resize(self, node: ir.Node) -> dict[int | str, np.ndarray]:
        """onnxruntime may refuse to interpolate along the first two axes."""
        if "axes" in node.attributes or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            raise Unknown
        given = {at: self._facts.array(value) for at in (2, 3) if (value := optional_input(node, at))}
        turned = {at: array[list(self._inverse)] for at, array in given.items() if array.size}
        before, after = (self._facts.dims(value) for value in (node.inputs[0], node.outputs[0]))
        scaled = given[2] != 1 if 2 in turned else np.array([a != b for a, b in zip(before, after)])
        if attribute(node, "mode", "nearest") != "nearest" and scaled[list(self._inverse)][:2].any():
            raise Unknown
        return dict(turned.items())
