"""Ties: decisions, such as an ArgMax or a comparison, that rounding may rightly turn either way.

An inexact model shows its decisions. If each is right, or nearly a tie in the original, then the model is compared with
what the original makes of those same decisions.
"""

import contextlib
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from passwright.measuring import policy
from passwright.measuring.boxes import suppresses_alike
from passwright.onnx.analysis.flows import following_contents
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import attribute
from passwright.onnx.graph.walk import op_name
from passwright.onnx.rewriting.editor import Editor
from passwright.verification.executable import Executable, Values
from passwright.verification.fills import BEYOND_SCORES

_RANKING = ("ArgMax", "ArgMin", "TopK")
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign")
_SUPPRESSING = "NonMaxSuppression"
_STEPPING = ("Cast", "Ceil", "Floor", "Round")


class Ties(contextlib.ExitStack):
    """Tells ties from wrong decisions. It may keep a model loaded, so use it in a `with` block."""

    def __init__(self, original: OnnxHarness, closeness: float) -> None:
        """Two scores are tied if they differ by less than `closeness` times the spread of all."""
        super().__init__()
        self._original, self._closeness = original, closeness
        facts, varying = original.view.facts, following_contents(original.model.graph)

        def is_real(value: ir.Value | None) -> bool:
            return value in varying and (dtype := facts[value].dtype) is not None and dtype.is_floating_point()

        self._decisions = {
            str(node.outputs[-1].name): node
            for node in original.model.graph
            if op_name(node) in (*_RANKING, *_COMPARING, *_STEPPING, _SUPPRESSING) and any(map(is_real, node.inputs))
            if node.op_type != "Cast" or ir.DataType(attribute(node, "to")).is_integer()
        }
        gives_only_floats = all(map(is_real, original.model.graph.outputs))
        self._last_digits = policy.TIE_IN_LAST_DIGITS if gives_only_floats else 0  # integer results must be right
        self._runs: dict[frozenset[str], Executable] = {}

    def shown_by(self, model: ir.Model) -> ir.Model | None:
        """A copy of an inexact model whose decisions are outputs too. None if it makes none."""
        if not any(value.name in self._decisions for node in model.graph for value in node.outputs):
            return None
        editor = Editor(shown := copy_model(model))
        for value in (value for node in editor.nodes for value in node.outputs):
            if value.name in self._decisions and not value.is_graph_output() and (dtype := editor.facts[value].dtype):
                value.type = ir.TensorType(dtype)
                shown.graph.outputs.append(value)
        return shown

    def expected(self, feed: Values, results: Values) -> Values | None:
        """The original's outputs if it decides as in these `results`. None if one of those decisions is wrong."""
        facts = self._original.view.facts
        decided = {
            name: results[name].astype(facts.dtype(node.outputs[-1]).numpy())
            for name, node in self._decisions.items()
            if name in results
        }
        values = self._deciding_as_told(decided.keys())(feed | {_told(name): each for name, each in decided.items()})
        for name, made in decided.items():
            node, own = self._decisions[name], values[_own(name)]
            operands = {at: values[_operand(name, at)].astype(np.float64) for at in _deciding_inputs(node)}
            if not self._is_tie(node, operands, own, made):
                return None
        return {str(value.name): values[str(value.name)] for value in self._original.model.graph.outputs}

    def _is_tie(self, node: ir.Node, operands: dict[int, np.ndarray], own: np.ndarray, made: np.ndarray) -> bool:
        """Whether the decision that was `made` differs from the original's `own` only at ties."""
        if np.array_equal(own, made):
            return True
        if node.op_type == _SUPPRESSING:
            near, by_centres = self._closeness * _spread(operands[1]), bool(attribute(node, "center_point_box", 0))
            return suppresses_alike(
                operands, made, by_centres=by_centres, near_score=near, near_overlap=self._closeness
            )
        if made.shape != own.shape:
            return False
        differs = own != made
        if node.op_type in _RANKING:
            return self._ranks_alike(node, operands[0], own, made)
        if node.op_type in _COMPARING:
            margins = operands[0] - (operands[1] if len(operands) > 1 else 0)
            near = np.maximum(self._closeness * _spread(margins), self._last_digits * np.abs(operands[0]))
            return bool((np.abs(margins) <= near)[differs].all())
        values = operands[0][differs]
        offsets = values + (0.5 if node.op_type == "Round" else 0)
        distances = np.abs(offsets - np.rint(offsets))
        is_next = np.abs(own[differs].astype(np.float64) - made[differs]) == 1
        # A whole number was not rounded in the original, and so has one right answer.
        return bool((is_next & (distances <= policy.NEAR_A_STEP) & (values != np.rint(values))).all())

    def _ranks_alike(self, node: ir.Node, scores: np.ndarray, own: np.ndarray, made: np.ndarray) -> bool:
        axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
        if own.ndim < scores.ndim:
            own, made = np.expand_dims(own, axis), np.expand_dims(made, axis)
        is_repeated = (np.diff(np.sort(made, axis), axis=axis) == 0).any()
        if is_repeated or made.min() < 0 or made.max() >= scores.shape[axis]:
            return False
        best, chosen = (np.take_along_axis(scores, each, axis) for each in (own, made))
        if not attribute(node, "sorted", 1):
            best, chosen = np.sort(best, axis), np.sort(chosen, axis)
        with np.errstate(invalid="ignore"):
            centred = scores - np.median(scores, axis, keepdims=True)
            near = np.maximum(self._closeness * _spread(centred), self._last_digits * np.abs(best))
            return bool(((best == chosen) | (np.abs(best - chosen) <= near)).all())

    def _deciding_as_told(self, names: Collection[str]) -> Executable:
        """The original with these decisions as inputs. Its own ones, and what they rest on, are further outputs."""
        if (key := frozenset(names)) not in self._runs:
            editor = Editor(model := copy_model(self._original.model))
            for node in [node for node in editor.nodes if node.outputs[-1].name in key]:
                decision, name = node.outputs[-1], str(node.outputs[-1].name)
                told = ir.val(_told(name), editor.facts.dtype(decision))
                model.graph.inputs.append(told)
                for user, position in decision.uses():
                    editor.set_input(user, position, told)
                if decision.is_graph_output():
                    editor.set_output(decision, editor.insert(None, "Identity", told))
                shown = {_operand(name, at): node.inputs[at] for at in _deciding_inputs(node)}
                for output_name, value in {_own(name): decision, **shown}.items():
                    model.graph.outputs.append(copy := editor.insert(None, "Identity", value))
                    copy.name = output_name
            self._runs[key] = self.enter_context(self._original.rewritten(model).load())
        return self._runs[key]


def _spread(values: np.ndarray) -> float:
    """A typical magnitude, which a mask's fills don't move unless they are most."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    ordinary = sizes[sizes <= BEYOND_SCORES * np.quantile(sizes, 0.1)] if sizes.size else sizes
    return float(np.sqrt(np.mean(np.square(ordinary)))) if ordinary.size else 0.0


def _deciding_inputs(node: ir.Node) -> list[int]:
    if node.op_type not in (*_COMPARING, _SUPPRESSING):
        return [0]
    return [position for position, value in enumerate(node.inputs) if value is not None]


def _told(name: str) -> str:
    return f"{name} (told)"


def _own(name: str) -> str:
    return f"{name} (own)"


def _operand(name: str, position: int) -> str:
    return f"{name} (operand {position})"
