"""What is settled about a model before it is optimised for quantising."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

import onnx
from passwright.base.errors import InputError
from passwright.onnx.graph.walk import all_graphs, is_standard, label
from passwright.onnx.rewriting.conditions import made_by
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.samples import Samples
from passwright.verification.tolerance import is_float

HIDING_FUSIONS = ("fuse_attention", "fuse_rotary_embedding")
"""The rules whose fused ops would hide the masks and the values that need grids of their own."""

_WITH_INT16, _WITH_RMS_NORM = 21, 23
_QUANTISED = ("DequantizeLinear", "Integer", "MatMulNBits", "QGemm", "QLinear", "Quantize")


def quantised_node(model: ir.Model) -> str | None:
    """The name of a node that shows the model to be quantised."""
    nodes = (node for graph in all_graphs(model) for node in graph)
    return next((label(node) for node in nodes if any(part in node.op_type for part in _QUANTISED)), None)


def opset_for(model: ir.Model, asked: int | None) -> int | None:
    """The opset to raise the model to, if any. No grid holds the squares inside a norm, so each must be one op."""
    present = model.opset_imports.get("", _WITH_INT16)
    if asked is not None and asked < _WITH_INT16:
        raise InputError(f"quantising needs opset {_WITH_INT16} or later, not {asked}")
    has_rms_norm = any(_is_uncentred_mean_square(node) for node in model.graph)
    wanted = _WITH_RMS_NORM if has_rms_norm and onnx.defs.has("RMSNormalization") else _WITH_INT16
    is_left_alone = asked is not None or any(is_standard(node, "QuantizeLinear") for node in model.graph)
    return None if is_left_alone or present >= wanted else wanted


def check_samples(samples: Samples, specs: Sequence[InputSpec]) -> None:
    """Refuse samples with numbers that no grid holds. A mask may have them, as they only close a position."""
    masks = {spec.name for spec in specs if spec.is_additive_mask}
    for number, sample in enumerate(samples.ordinary if samples.are_given else (), 1):
        for name, array in sample.feed.items():
            is_real = isinstance(array, np.ndarray) and is_float(array.dtype)
            if is_real and name not in masks and not np.isfinite(array).all():
                raise InputError(f"'{name}' holds a NaN or an infinity in sample {number}, so it can't be quantised")


def _is_uncentred_mean_square(node: ir.Node) -> bool:
    square = made_by(node.inputs[0], "Mul", "Pow") if is_standard(node, "ReduceMean") else None
    if square is None or (square.op_type == "Mul" and square.inputs[0] is not square.inputs[1]):
        return False
    return made_by(square.inputs[0], "Sub") is None
