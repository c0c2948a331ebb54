"""Fourier transforms, and their windows."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.facts import axes_in, static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.passes.errors import Unknown

_LONGEST = 4096
_WINDOWS = {"BlackmanWindow": (0.5, 0.08), "HammingWindow": (21 / 46, 0), "HannWindow": (0.5, 0)}
"""The b and c of a - b cos(2t) + c cos(4t), for t from 0 to pi. The three add up to 1."""


def _waves(length: int, bins: int, sign: int = -1) -> np.ndarray:
    """The matrix of a Fourier transform, with a row for each sample."""
    if not 0 < length <= _LONGEST:
        raise Unknown("its matrix would be empty or too large")
    turns = np.outer(np.arange(length), np.arange(bins)) % length / length
    return np.asarray(np.exp(sign * 2j * np.pi * turns))


def _in_pairs(numbers: np.ndarray) -> np.ndarray:
    """Complex numbers as a real and an imaginary part, side by side along the last axis."""
    return np.stack([numbers.real, numbers.imag], -1).reshape(*numbers.shape[:-1], -1).astype(np.float32)


@lowering_rule("STFT", rounds=True, spreads_nans=True)
def stft_as_conv(node: ir.Node, op: Builder) -> Replacement:
    """The STFT of a real signal is a strided Conv, whose filters are the windowed waves."""
    signal, step, *_ = operands(node, op, FLOAT32)
    (batch, samples, *parts), window = op.dims(signal), optional_input(node, 2)
    if parts not in ([], [1]):
        return None
    shape = np.ones(op.facts.ints(optional_input(node, 3))) if window is None else op.array(window)
    bins = len(shape) // 2 + 1 if attribute(node, "onesided", 1) else len(shape)
    filters = _in_pairs(_waves(len(shape), bins) * shape[:, None]).T[:, None]
    spectra = op.Conv(reshape_to(signal, [batch, 1, samples], node, op), filters, strides=op.facts.ints(step))
    return reshape_to(op.Transpose(spectra, perm=[0, 2, 1]), [batch, op.dims(spectra)[2], bins, 2], node, op)


@lowering_rule("DFT", rounds=True, spreads_nans=True)
def dft_as_matmul(node: ir.Node, op: Builder) -> Replacement:
    """A DFT along a fixed axis is a MatMul with a constant matrix."""
    x = operands(node, op, FLOAT32)[0]
    dims, is_inverse, is_halved = op.dims(x), attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    named, default = optional_input(node, 2), attribute(node, "axis", 1 if op.opset < 20 else -2)
    (axis,) = axes_in(op.facts.ints(named) if named else [default], len(dims))
    present, parts = static([dims[axis], dims[-1]])
    (length,) = op.facts.ints(given) if (given := optional_input(node, 1)) else [present]
    if is_inverse and is_halved:
        return None
    bins = length // 2 + 1 if is_halved else length
    waves = _waves(length, bins, 1) / length if is_inverse else _waves(length, bins)
    waves = np.pad(waves, [(0, max(present - length, 0)), (0, 0)])[:present]
    matrix = _in_pairs(np.stack([waves, 1j * waves][:parts], 1).reshape(present * parts, bins))
    order = [*(each for each in range(len(dims) - 1) if each != axis), axis, len(dims) - 1]
    others = [dims[each] for each in order[:-2]]
    rows = reshape_to(op.Transpose(x, perm=order), [sizes.product(others), present * parts], node, op)
    spectra = reshape_to(op.MatMul(rows, matrix), [*others, bins, 2], node, op)
    return op.Transpose(spectra, perm=list(map(order.index, range(len(dims)))))


@lowering_rule(*_WINDOWS, rounds=True)
def window_as_sines(node: ir.Node, op: Builder) -> Replacement:
    """a - b cos(2t) + c cos(4t) = (a - b + c) + 2b sin²(t) - 2c sin²(2t), whose terms don't cancel at the ends."""
    dtype, wanted = ir.DataType.FLOAT, op.dtype(node.outputs[0])
    if wanted not in (dtype, ir.DataType.FLOAT16) or op.dims(node.inputs[0]):
        return None
    b, c = np.array(_WINDOWS[node.op_type], np.float32).tolist()
    a = float(np.float32(1 - b - c))  # rounded as in onnxruntime, since that is all there is at a Blackman's ends
    size = op.Cast(node.inputs[0], to=dtype)
    period = size if attribute(node, "periodic", 1) else op.Sub(size, 1.0)
    places = op.Range(op.constant(0.0, dtype), size, op.constant(1.0, dtype))
    angles = op.Div(op.Mul(op.Min(places, op.Sub(period, places)), np.pi), period)  # from the nearer end
    sines = op.Sin(angles)
    window = op.Add(op.Mul(op.Mul(sines, sines), 2 * b), a - b + c)
    if c:
        doubled = op.Sin(op.Add(angles, angles))
        window = op.Sub(window, op.Mul(op.Mul(doubled, doubled), 2 * c))
    return window if wanted == dtype else op.Cast(window, to=wanted)
