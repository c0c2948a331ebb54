"""Pools and Resize, one axis at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import pool_windows
from passwright.onnx.analysis.evaluation import evaluate_on_runtime
from passwright.onnx.analysis.facts import axes_in, static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs
from passwright.passes.errors import Unknown

_PERIOD = 64
"""How far apart the elements that make one result may lie, along one axis."""
_MOST_TAPS, _LONGEST = 32, 2**17


class _Taps(NamedTuple):
    """What an op does along one axis: result j is made of the elements `indices[:, j]`, by `weights[:, j]`."""

    indices: np.ndarray
    weights: np.ndarray


def _taps(length: int, apply: Callable[[np.ndarray], np.ndarray]) -> _Taps:
    """Find the taps by trying the op, so that they follow the runtime in each of its many options.

    `apply` runs the op along the rows of a matrix. Row r holds a 1 at every position that is r modulo the period, which
    shows the weights. With the number of each period in the place of its 1, it shows the positions.
    """
    if not 0 < length <= _LONGEST:
        raise Unknown("its axis is empty or too long")
    periods, offsets = np.divmod(np.arange(length), _PERIOD)
    combs = (offsets == np.arange(min(length, _PERIOD))[:, None]).astype(np.float32)
    found, numbered = apply(combs), apply((combs * periods).astype(np.float32))
    counts = np.count_nonzero(found, axis=0)
    if not (np.isfinite(found).all() and counts.size and counts.min() > 0 and counts.max() <= _MOST_TAPS):
        raise Unknown("a result is made of no element, or of too many")
    # A result with fewer taps repeats its last one and shares out the weight, since 0 times infinity would be NaN.
    places = np.minimum(np.arange(counts.max())[:, None], counts - 1)
    rows = np.take_along_axis(np.argsort(found == 0, axis=0, kind="stable"), places, axis=0)
    shares = np.where(places == counts - 1, counts.max() - counts + 1, 1)
    weight, number = (np.take_along_axis(each, rows, axis=0) for each in (found, numbered))
    return _Taps(np.rint(number / weight).astype(np.int64) * _PERIOD + rows, weight / shares)


def _picked(x: ir.Value, axis: int, taps: _Taps, op: Builder) -> list[ir.Value]:
    return [op.Gather(x, indices, axis=axis) for indices in taps.indices]


def _blended(x: ir.Value, axis: int, taps: _Taps, op: Builder) -> Any:
    picked = _picked(x, axis, taps, op)
    if len(picked) == 1 and (taps.weights == 1).all():
        return picked[0]
    if op.dtype(x) not in FLOAT32:
        raise Unknown(f"it is not for {op.dtype(x).name.lower()}")
    shape = [-1] + [1] * (len(op.dims(x)) - axis - 1)
    factors = [weights.astype(np.float32).reshape(shape) for weights in taps.weights]
    return functools.reduce(op.Add, map(op.Mul, picked, factors))


def _result_of(op: Builder, op_type: str, *operands: Any, **attributes: Any) -> np.ndarray:
    op.build(op_type, *operands, **attributes)
    return evaluate_on_runtime(op.built.pop(), op.facts)[0].numpy()


def _along(node: ir.Node, axis: int, op: Builder) -> dict[str, Any]:
    """A pool's attributes for one spatial axis, as those of a pool down the columns of an image."""
    window = pool_windows(node, op.facts)[axis]
    if window.dilation > 1 and attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Unknown("runtimes differ on dilations under automatic padding")
    return {
        "kernel_shape": [window.kernel, 1],
        "strides": [window.stride, 1],
        "pads": [window.before, 0, window.after, 0],
        "dilations": [window.dilation, 1] if window.dilation > 1 else None,
        "ceil_mode": 1 if window.rounds_up else None,
        "count_include_pad": attribute(node, "count_include_pad"),
    }


@lowering_rule("AveragePool", "MaxPool", rounds=True, spreads_nans=True)
def pool_by_axes(node: ir.Node, op: Builder) -> Replacement:
    """A pool of three or more dimensions is a two-dimensional one for each axis in turn, with the other axes merged."""
    (x,) = operands(node, op)
    dims = list(op.dims(x))
    if len(dims) < 5 or len(node.outputs) > 1:
        return None
    for axis, window in enumerate(pool_windows(node, op.facts), 2):
        image = [dims[0], sizes.product(dims[1:axis]), dims[axis], sizes.product(dims[axis + 1 :])]
        x = op.build(node.op_type, reshape_to(x, image, node, op), **_along(node, axis - 2, op))
        dims[axis] = window.results
    return reshape_to(x, dims, node, op)


@lowering_rule("AveragePool", "MaxPool", rounds=True, spreads_nans=True)
def pool_as_gathers(node: ir.Node, op: Builder) -> Replacement:
    """Along each axis, a pool is a weighted sum or a maximum of Gathers, one for each place in its window."""
    (x,), windows = operands(node, op), pool_windows(node, op.facts)
    if len(node.outputs) > 1 or op.opset < 8 or any(window.reach > _PERIOD for window in windows):
        return None

    def pooled(axis: int, rows: np.ndarray) -> np.ndarray:
        return _result_of(op, node.op_type, rows[None, :, :, None], **_along(node, axis, op))[0, :, :, 0]

    for axis, window in enumerate(windows):
        taps = _taps(window.size, functools.partial(pooled, axis))
        if node.op_type == "MaxPool":
            x = functools.reduce(op.Max, _picked(x, axis + 2, taps, op))
        else:
            x = _blended(x, axis + 2, taps, op)
    return x


@lowering_rule("Resize", "Upsample", rounds=True, spreads_nans=True)
def resize_as_gathers(node: ir.Node, op: Builder) -> Replacement:
    """Along each axis, a Resize is a weighted sum of Gathers. By the nearest element, it is one Gather."""
    x, wanted = inputs(node)[0], op.dims(node.outputs[0])
    axes = axes_in(attribute(node, "axes") or range(len(wanted)), len(wanted))
    has_sizes = (given := optional_input(node, 3)) is not None and op.dims(given) != (0,)
    scales = [] if has_sizes else attribute(node, "scales") or op.array(node.inputs[1 if op.opset < 11 else 2])
    if attribute(node, "coordinate_transformation_mode", "").startswith("tf_") or op.opset < 9:
        return None
    options = {name: each for name, each in node.attributes.items() if name != "axes"}

    def resized(at: int, rows: np.ndarray) -> np.ndarray:
        if has_sizes:
            return _result_of(op, "Resize", rows, None, None, [len(rows), wanted[axes[at]]], **options)
        region = [] if op.opset < 11 else [np.zeros(0, np.float32)]
        return _result_of(op, node.op_type, rows, *region, np.array([1, scales[at]], np.float32), **options)

    for at, axis in enumerate(axes):
        if op.dims(x)[axis] != wanted[axis] or not (has_sizes or scales[at] == 1):
            length, _ = static([op.dims(x)[axis], wanted[axis]])
            x = _blended(x, axis, _taps(length, functools.partial(resized, at)), op)
    return x
