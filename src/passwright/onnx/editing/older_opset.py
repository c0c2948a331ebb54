"""Converting a model to an older opset, by lowering the ops that it lacks and respelling the others."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

import onnx
from passwright.base.errors import InputError, first_line
from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import pad_amounts, pool_windows
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.editing.storage import least_ir_version
from passwright.onnx.graph.operators import INT64_MAX, MOVED_TO_INPUT, attribute, optional_input, schema
from passwright.onnx.graph.walk import label, nested_graphs
from passwright.onnx.io import writer
from passwright.onnx.lowering.conditions import is_in_opset
from passwright.onnx.lowering.search import OnnxChains, lowering_topics
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.size_builder import SizeBuilder
from passwright.onnx.rules import algebra, constant_folding, no_ops, shapes
from passwright.onnx.rules.cleanup import DeadCode, LiftConstants
from passwright.onnx.rules.control import inline_functions
from passwright.passes.catalog import rules_in
from passwright.passes.errors import Unknown
from passwright.passes.rules import Rule
from passwright.verification.edits import Edit

_OLDEST = 11
"""Before it, many ops take no negative axes or indices, which only running can rule out."""
_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_NEW_CHOICES = {
    ("Pad", "wrap"): 19,
    ("Resize", "half_pixel_symmetric"): 19,
    **{(op_type, choice): 18 for op_type in ("ScatterElements", "ScatterND") for choice in ("max", "min")},
}
"""Values of attributes that are newer than the attribute, and the opsets that brought them."""
_READ_UP_TO = 23
"""Each change of an op's definition up to this opset is allowed for here. A later one may change its meaning."""
_SAME_MEANING = {("Cast", 24), ("QuantizeLinear", 24), ("QuantizeLinear", 25)}
"""Later changes that are known to be of wording, or about new dtypes and attributes, which are checked anyway."""


@dataclass(frozen=True)
class DowngradeOpset(Edit):
    """Convert the model to an older opset, from 11 on. Before 14, a Reshape may refuse an empty tensor."""

    version: int

    def run(self, model: ir.Model) -> bool:
        current = model.opset_imports.get("", self.version)
        if current == self.version:
            return False
        if not _OLDEST <= self.version < current:
            raise InputError(f"an older opset must be from {_OLDEST} to the model's own, {current}, not {self.version}")
        inline_functions(model)
        was_consistent = _inconsistency(model) is None
        simplifiers = [constant_folding.FoldConstants(), shapes.fold_known_size, algebra.cast_to_known_dtype]
        apply_rules(model, [*simplifiers, *rules_in([no_ops]), _older_form(self.version)])
        LiftConstants().run(model)
        editor = Editor(model)
        nodes = [node for graph in nested_graphs(model.graph) for node in graph if not node.domain]
        # All are read under the old opset before any is changed.
        for node, (operands, attributes) in [(node, _respelled(node, editor.op, self.version)) for node in nodes]:
            node.resize_inputs(len(operands))
            for position, value in enumerate(operands):
                is_new = value is not None and value.graph is None
                node.replace_input_with(position, editor.store(value, "absent") if value and is_new else value)
            node.attributes.clear()
            node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})
            node.version = None
        model.opset_imports[""] = self.version
        DeadCode().run(model)
        if was_consistent and (fault := _inconsistency(model)):
            raise InputError(f"the model can't go down to opset {self.version}, where its shapes differ: {fault}")
        model.ir_version = min(model.ir_version, least_ir_version(model)[0])
        return True


def _inconsistency(model: ir.Model) -> str | None:
    """What ONNX's full check of types and shapes objects to."""
    try:
        onnx.shape_inference.infer_shapes(writer.without_weights(model), check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        return first_line(error)
    return None


class _ToOlderOps(OnnxChains):
    """Finds lowerings that make only ops which an older opset has."""

    def __init__(self, op: Builder, version: int) -> None:
        super().__init__()
        self.rules, self.op, self._version = rules_in(lowering_topics()), op, version

    def takes(self, node: ir.Node, lane: int) -> bool:
        return _is_available(node, self.op.facts, self._version)


def _older_form(version: int) -> Rule:
    """A rule whose results are valid in the model's opset, and differ from those of `version` only in spelling."""

    @rule()
    def older_form(node: ir.Node, op: Builder) -> Replacement:
        if node.domain:
            return None
        if _is_available(node, op.facts, version):
            return _FORMS[node.op_type](node, op, version) if node.op_type in _FORMS else None
        trial = _ToOlderOps(op, version).chain(node, lane=0)
        return None if trial is None else trial.values

    return older_form


def _is_available(node: ir.Node, facts: Facts, version: int) -> bool:
    return is_in_opset(node, facts, version) and _novelty(node, facts, version) is None


def _novelty(node: ir.Node, facts: Facts, version: int) -> str | None:
    """Say what the node needs of a newer definition of its op, other than a dtype, an attribute or an input."""

    def crosses(since: int) -> bool:
        return version < since <= facts.opset

    def dims(position: int) -> tuple[sizes.Dim, ...] | None:
        value = optional_input(node, position)
        return None if value is None else facts[value].dims

    kind = node.op_type
    if kind == "GroupNormalization" and crosses(21):
        return "a scale for each group, not each channel"
    if kind == "GridSample" and crosses(20) and 4 not in (len(dims(0) or ()), len(dims(1) or ())):
        return "it for images of rank 4 only"
    if kind in ("DequantizeLinear", "QuantizeLinear") and crosses(13) and dims(1) not in ((), (1,)):
        return "one scale for a whole tensor"
    if kind == "DFT" and crosses(20) and attribute(node, "inverse") and attribute(node, "onesided"):
        return "no inverse of a one-sided transform"
    if kind == "BatchNormalization" and crosses(14) and len(node.outputs) > 1:
        return "other outputs for training"
    for since in range(max(version, _READ_UP_TO) + 1, facts.opset + 1):
        if (kind, since) not in _SAME_MEANING and _definition(kind, since) != _definition(kind, since - 1):
            return f"another definition of it than opset {since}"
    return None


def _definition(op_type: str, opset: int) -> list[str]:
    """The words in which the standard defines an op and its inputs."""
    if (found := schema(op_type, "", opset)) is None:
        return []
    return " ".join([found.doc or "", *(each.description for each in found.inputs)]).split()


def _whole_shape(node: ir.Node, op: Builder, version: int) -> Replacement:
    start, end = attribute(node, "start", 0), attribute(node, "end", INT64_MAX)
    if version >= 15 or (start, end) == (0, INT64_MAX):
        return None
    return op.Slice(op.Shape(node.inputs[0]), starts=[start], ends=[end])


def _explicit_split(node: ir.Node, op: Builder, version: int) -> Replacement:
    if version >= 18 or "num_outputs" not in node.attributes:
        return None
    axis = attribute(node, "axis", 0)
    if sizes.divided(op.dims(node.inputs[0])[axis], len(node.outputs)) is not None:
        return None
    lengths = SizeBuilder(node, op).vector([op.dims(value)[axis] for value in node.outputs])
    return op.copy(node, node.inputs[0], lengths, num_outputs=None)


def _pad_all_axes(node: ir.Node, op: Builder, version: int) -> Replacement:
    if version >= 18 or optional_input(node, 3) is None:
        return None
    before, after = zip(*pad_amounts(node, op.facts, symbolic=True))
    return op.copy(node, node.inputs[0], SizeBuilder(node, op).vector([*before, *after]), node.inputs[2])


def _resize_all_axes(node: ir.Node, op: Builder, version: int) -> Replacement:
    if version >= 18 or not (axes := attribute(node, "axes")) or optional_input(node, 1):
        return None
    if optional_input(node, 3):
        lengths = SizeBuilder(node, op).vector(op.dims(node.outputs[0]))
        return op.copy(node, node.inputs[0], None, None, lengths, axes=None)
    scales = np.ones(len(op.dims(node.inputs[0])), np.float32)
    scales[list(axes)] = op.array(node.inputs[2])
    return op.copy(node, node.inputs[0], None, scales, axes=None)


def _softmax_on_last_axis(node: ir.Node, op: Builder, version: int) -> Replacement:
    """Before opset 13, it takes in all the axes from its own on."""
    if not version < 13 <= op.opset or (axis := attribute(node, "axis", -1)) == -1:
        return None
    perm = list(range(len(op.dims(node.inputs[0]))))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return op.Transpose(op.copy(node, op.Transpose(node.inputs[0], perm=perm), axis=-1), perm=perm)


def _slice_for_split(node: ir.Node, op: Builder, version: int) -> Replacement:
    """Before opset 13, a Split's sizes are fixed."""
    lengths = optional_input(node, 1)
    if version >= 13 or lengths is None or op.is_constant(lengths):
        return _explicit_split(node, op, version)
    ends, axes = op.CumSum(lengths, op.constant(0)), [attribute(node, "axis", 0)]
    bounds = [op.constant([0]), *(op.Gather(ends, op.constant([at])) for at in range(len(node.outputs)))]
    return [op.Slice(node.inputs[0], start, end, axes) for start, end in itertools.pairwise(bounds)]


def _without_dropped_window(node: ir.Node, op: Builder, version: int) -> Replacement:
    """From opset 22, `ceil_mode` drops a last window that starts in the padding. Before it, the shape counts that."""
    if not version < 22 <= op.opset or not attribute(node, "ceil_mode"):
        return None
    windows = pool_windows(node, op.facts)
    if not any(each.drops_last for each in windows):
        return None
    if attribute(node, "count_include_pad") and any(each.overhang for each in windows):
        return None
    pads = [each.before for each in windows] + [each.after + each.overhang for each in windows]
    return op.copy(node, *node.inputs, ceil_mode=0, pads=pads, auto_pad=None)


_FORMS: dict[str, Callable[[ir.Node, Builder, int], Replacement]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _without_dropped_window),
    "Pad": _pad_all_axes,
    "Resize": _resize_all_axes,
    "Shape": _whole_shape,
    "Split": _slice_for_split,
    **dict.fromkeys(_SOFTMAXES, _softmax_on_last_axis),
}


def _respelled(node: ir.Node, op: Builder, version: int) -> tuple[list[ir.Value | None], dict[str, Any]]:
    """The inputs and attributes that say the same in the older opset."""

    def refusal(why: str) -> InputError:
        return InputError(f"the {node.op_type} '{label(node)}' can't go down to opset {version}: {why}")

    now, then = schema(node.op_type, "", op.opset), schema(node.op_type, "", version)
    if now is None or then is None or not _is_available(node, op.facts, version):
        lacking = "no such op" if then is None else _novelty(node, op.facts, version) or "no such op for its dtype"
        raise refusal(f"that has {lacking}, and no lowering applies")
    operands, attributes = list(node.inputs), dict[str, Any](node.attributes)
    if now.since_version == then.since_version:
        return operands, attributes
    for name, (position, since) in MOVED_TO_INPUT.get(node.op_type, {}).items():
        if version < since <= op.opset and optional_input(node, position) is not None:
            try:
                attributes[name], operands[position] = op.facts.argument(node, name) or None, None
            except Unknown:
                raise refusal(f"it computes its {name}, which must be fixed there") from None
    attributes |= dict(_changed_defaults(node, op.opset, version))
    if node.op_type == "DFT" and version < 20 <= op.opset:
        if (axis := optional_input(node, 2)) is not None and not op.is_constant(axis):
            raise refusal("it computes its axis, which must be fixed there")
        attributes["axis"], operands[2:] = -2 if axis is None else op.array(axis).item(), []
    for name, held in node.attributes.items():
        if isinstance(held.value, str) and version < _NEW_CHOICES.get((node.op_type, held.value), 0):
            raise refusal(f"it has no {name} '{held.value}' there")
        if name not in then.attributes and attributes[name] is not None:
            default = now.attributes[name].default_value
            is_default = bool(default.name) and ir.serde.deserialize_attribute(default).value == held.value
            if not is_default and not _changes_nothing(node, name, op):
                raise refusal(f"it has no attribute '{name}' there")
            del attributes[name]
    if node.op_type == "Resize" and version < 13:  # where the region and the scales can be empty, but not absent
        operands[1:3] = [optional_input(node, at) or op.constant(np.zeros(0, np.float32)) for at in (1, 2)]
    while operands and operands[-1] is None:
        operands.pop()
    if not then.min_input <= len(operands) <= then.max_input:
        raise refusal(f"it does not take {len(operands)} inputs there")
    return operands, {name: held for name, held in attributes.items() if held is not None}


def _changed_defaults(node: ir.Node, current: int, version: int) -> Iterator[tuple[str, Any]]:
    if node.op_type in _SOFTMAXES and version < 13 <= current:
        yield "axis", -1
    if node.op_type == "GridSample" and version < 20 <= current:
        mode = attribute(node, "mode", "linear")
        yield "mode", mode if mode == "nearest" else f"bi{mode}"
    if node.op_type == "RoiAlign" and version < 16 <= current:
        if attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
            raise InputError(f"the RoiAlign '{label(node)}' shifts by half a pixel, which opset {version} can't")
        yield "coordinate_transformation_mode", None


def _changes_nothing(node: ir.Node, name: str, op: Builder) -> bool:
    """Whether an attribute that the older op lacks can be left out, although it does not have its default."""
    if name == "allowzero":
        return 0 not in (op.facts[node.inputs[1]].elements or ()) if node.inputs[1] else False
    if name == "noop_with_empty_axes":
        return bool(op.facts.argument(node, "axes"))
    if name == "dilations":
        return set(attribute(node, name)) <= {1}
    if name == "axis" and node.op_type.endswith("uantizeLinear"):
        return op.facts[node.inputs[1]].dims in ((), (1,)) if node.inputs[1] else False
    return name in ("num_outputs", "saturate")
