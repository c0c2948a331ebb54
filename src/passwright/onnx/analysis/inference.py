"""The dtypes and dimensions of each operator's outputs.

The ops that shape arithmetic runs through are worked out here, symbolically. ONNX's own inference does the rest.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import (
    axis_of,
    pad_amounts,
    permutation,
    pool_windows,
    reduced_axes,
    slices,
    static_slice,
)
from passwright.onnx.analysis.facts import MAX_ELEMENTS, NON_EMPTY, TRACKED, Fact, Facts, axes_in
from passwright.onnx.analysis.schema_inference import infer_by_onnx
from passwright.onnx.analysis.shape_values import elements_of
from passwright.onnx.analysis.sizes import Dim, Size
from passwright.onnx.graph.operators import BROADCASTING, COMPARISONS, REDUCTIONS, UNARY, attribute, optional_input
from passwright.onnx.graph.walk import op_name, subgraphs
from passwright.passes.errors import Unknown

Dims = Sequence[Dim | None]
"""None stands for a dimension that only running tells."""

_DIMS: dict[str, Callable[[ir.Node, Facts], Dims]] = {}
_FAR = 2**62
"""A Slice bound beyond this means "to the end"."""


def facts_about(model: ir.Model, opsets: Mapping[str, int] | None = None) -> Facts:
    """The dtypes, shapes and constants of a model or, given a function's `opsets`, of that function's body."""
    return Facts(model, opsets, _infer)


def _infer(node: ir.Node, facts: Facts) -> Sequence[Fact]:
    try:
        if op_name(node) in _ATTENTIONS:
            return _attention(node, facts)
        if op_name(node) in _LIKE_THE_FIRST:
            return [Fact(facts.dtype(node.inputs[0]), facts.dims(node.inputs[0]))]
        if node.domain or facts.opset < 7:  # before opset 7, broadcasting followed other rules
            return infer_by_onnx(node, facts)
        if node.op_type in ("If", "Loop", "Scan"):
            return _control_flow(node, facts)
        if node.op_type == "Split":
            return _split(node, facts)
        if node.op_type in _DIMS and len(node.outputs) == 1:
            fact = Fact(_dtype(node, facts), tuple(_DIMS[node.op_type](node, facts)))  # type: ignore[arg-type]
            return [_with_elements(node, fact, facts)]
    except (Unknown, ArithmeticError, IndexError, TypeError, ValueError):
        pass  # not known, or not valid: a branch that is never taken may well be
    return infer_by_onnx(node, facts)


def _attention(node: ir.Node, facts: Facts) -> Sequence[Fact]:
    """The result, and the key and the value with their past before them."""
    dtype, (query, key, value) = facts.dtype(node.inputs[0]), map(facts.dims, node.inputs[:3])
    heads = attribute(node, "q_num_heads") or attribute(node, "num_heads")
    if len(query) != len(value) or (node.op_type == "MultiHeadAttention" and optional_input(node, 8)):
        raise Unknown  # packed operands, or a cache that is written in place
    width = value[3] if len(query) == 4 else sizes.floordiv(value[2] * heads, attribute(node, "kv_num_heads", heads))
    results = [Fact(dtype, (*query[:-1], width))]
    if not node.domain and (pasts := [optional_input(node, at) for at in (4, 5)])[0]:
        results += [Fact(dtype, (*dims[:2], dims[2] + key[-2], dims[3])) for dims in map(facts.dims, pasts)]
    return results


_ATTENTIONS = ("Attention", "com.microsoft:GroupQueryAttention", "com.microsoft:MultiHeadAttention")
_LIKE_THE_FIRST = (
    *("RotaryEmbedding", "SimplifiedLayerNormalization"),
    *("com.microsoft:MoE", "com.microsoft:QMoE", "com.microsoft:RotaryEmbedding"),
)


def _dtype(node: ir.Node, facts: Facts) -> ir.DataType | None:
    if node.op_type in COMPARISONS or node.op_type in ("IsInf", "IsNaN"):
        return ir.DataType.BOOL
    if node.op_type in ("Shape", "Size"):
        return ir.DataType.INT64
    if node.op_type == "Cast":
        return ir.DataType(attribute(node, "to"))
    if node.op_type == "ConstantOfShape":
        return ir.DataType.FLOAT if (fill := attribute(node, "value")) is None else ir.DataType(fill.dtype)
    return facts.dtype(node.inputs[1 if node.op_type in ("CastLike", "Where") else 0])


def _with_elements(node: ir.Node, fact: Fact, facts: Facts) -> Fact:
    shape = [dim for dim in fact.dims or () if isinstance(dim, int)]
    if fact.dtype in TRACKED and len(shape) == len(fact.dims or ()) and math.prod(shape) <= MAX_ELEMENTS:
        return fact._replace(elements=elements_of(node, fact.dtype, shape, facts))
    return fact


def _dims_of(*op_types: str) -> Callable[[Callable[[ir.Node, Facts], Dims]], Callable[[ir.Node, Facts], Dims]]:
    def register(function: Callable[[ir.Node, Facts], Dims]) -> Callable[[ir.Node, Facts], Dims]:
        _DIMS.update(dict.fromkeys(op_types, function))
        return function

    return register


def broadcast_dims(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple([functools.reduce(sizes.broadcast, column) for column in columns][::-1])


def slice_bounds(start: Dim, end: Dim, dim: Dim) -> tuple[Dim, Dim]:
    """Where a Slice with a positive step begins and ends, within `dim`."""

    def clamped(index: Dim) -> Dim:
        if isinstance(index, int) and abs(index) >= _FAR:
            return dim if index > 0 else 0
        if index == dim or index == 0:
            return index
        if sizes.least(index) >= 0:
            return sizes.minimum(index, dim)
        if sizes.at_most(index, -1):
            return sizes.maximum(dim + index, 0)
        raise Unknown

    return clamped(start), clamped(end)


@_dims_of(
    *UNARY, "Cast", "CastLike", "Clip", "CumSum", "Hardmax", "Identity", "InstanceNormalization", "IsInf", "IsNaN"
)
@_dims_of("BatchNormalization", "LayerNormalization", "LogSoftmax", "PRelu", "ScatterElements", "ScatterND", "Softmax")
def _same(node: ir.Node, facts: Facts) -> Dims:
    return facts.dims(node.inputs[0])


@_dims_of(*BROADCASTING)
def _broadcast(node: ir.Node, facts: Facts) -> Dims:
    return broadcast_dims(*map(facts.dims, node.inputs))


@_dims_of("Shape")
def _shape(node: ir.Node, facts: Facts) -> Dims:
    return [len(facts.dims(node.inputs[0])[attribute(node, "start") : attribute(node, "end")])]


@_dims_of("Size")
def _size(node: ir.Node, facts: Facts) -> Dims:
    return []


@_dims_of("Reshape")
def _reshape(node: ir.Node, facts: Facts) -> Dims:
    x, shape = node.inputs
    assert x is not None and shape is not None
    if facts[shape].elements is None:
        return _open_dims(shape, facts)
    given, dims = facts[x].dims, []
    for axis, entry in enumerate(facts.elements(shape)):
        if entry == 0 and not attribute(node, "allowzero", 0):
            dims.append(given[axis] if given else None)
        elif isinstance(entry, int) or (_is_plain_size(entry, facts) and not _may_copy(node, axis, facts)):
            dims.append(entry)
        else:
            dims.append(entry if attribute(node, "allowzero", 0) and sizes.least(entry) >= 0 else None)
    if -1 in dims:
        others = [dim for dim in dims if dim is not None and dim != -1]
        known = given is not None and len(others) == len(dims) - 1
        dims[dims.index(-1)] = sizes.floordiv(sizes.product(given or ()), sizes.product(others)) if known else None
    return dims


def _is_plain_size(entry: Size, facts: Facts) -> bool:
    """Whether it is positive unless a tensor is empty. Otherwise a Reshape may read it as "copy" or "infer"."""
    return entry in facts.origins or all(
        factor > 0 and all(sizes.of_atom(atom) in facts.origins for atom in monomial)
        for monomial, factor in entry.terms.items()
    )


def _may_copy(reshape: ir.Node, axis: int, facts: Facts) -> bool:
    """Whether a computed entry of the target may be 0, and the Reshape then succeeds with another size there."""
    x, shape = reshape.inputs
    assert x is not None
    given, entries = facts[x].dims, facts.elements(shape)
    entry = entries[axis]
    if attribute(reshape, "allowzero", 0) or sizes.least(entry) > 0 or facts.model.meta.get(NON_EMPTY):
        return False
    if given is None:
        return True
    if axis >= len(given) or _is_zero_with(given[axis], entry):
        return False
    # An empty tensor can't be given a shape of positive sizes, unless a -1 becomes the 0.
    return -1 in entries or not _is_zero_with(sizes.product(given), entry)


def _is_zero_with(dim: Dim, other: Dim) -> bool:
    """Whether it is certain to be 0 whenever the other is."""
    if isinstance(dim, int) or isinstance(other, int):
        return dim == 0
    if len(other.terms) > 1:
        return sizes.divided(dim, other) is not None
    (atoms,) = other.terms
    return all(set(atoms) <= set(monomial) for monomial in dim.terms)


def _open_dims(shape: ir.Value | None, facts: Facts) -> Dims:
    (rank,) = facts.dims(shape)
    if not isinstance(rank, int) or rank > 64:
        raise Unknown
    return [None] * rank


@_dims_of("Flatten")
def _flatten(node: ir.Node, facts: Facts) -> Dims:
    dims, axis = facts.dims(node.inputs[0]), attribute(node, "axis", 1)
    return [sizes.product(dims[:axis]), sizes.product(dims[axis:])]


@_dims_of("Unsqueeze")
def _unsqueeze(node: ir.Node, facts: Facts) -> Dims:
    dims, axes = list(facts.dims(node.inputs[0])), facts.argument(node, "axes")
    for axis in sorted(axes_in(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return dims


@_dims_of("Squeeze")
def _squeeze(node: ir.Node, facts: Facts) -> Dims:
    dims, axes = facts.dims(node.inputs[0]), facts.argument(node, "axes")
    if axes:
        return [dim for axis, dim in enumerate(dims) if axis not in axes_in(axes, len(dims))]
    if axes == [] or any(isinstance(dim, Size) for dim in dims):
        raise Unknown
    return [dim for dim in dims if dim != 1]


@_dims_of("Transpose")
def _transpose(node: ir.Node, facts: Facts) -> Dims:
    return [facts.dims(node.inputs[0])[axis] for axis in permutation(node, facts)]


@_dims_of("Concat")
def _concat(node: ir.Node, facts: Facts) -> Dims:
    shapes = [facts.dims(value) for value in node.inputs]
    (axis,) = axes_in([attribute(node, "axis")], len(shapes[0]))
    # onnxruntime lets an empty part differ on the other axes.
    solid = [shape for shape in shapes if 0 not in shape] or shapes
    dims = [next((dim for dim in column if isinstance(dim, int)), column[0]) for column in zip(*solid, strict=True)]
    dims[axis] = sum(shape[axis] for shape in shapes)
    return dims


def _split(node: ir.Node, facts: Facts) -> list[Fact]:
    dims, axis, count = facts.dims(node.inputs[0]), axis_of(node, facts), len(node.outputs)
    parts = facts.argument(node, "split", symbolic=facts.tensor(optional_input(node, 1)) is None)
    if not parts:
        each = sizes.floordiv(dims[axis] + count - 1, count)
        parts = [each] * (count - 1) + [each if facts.opset < 18 else dims[axis] - each * (count - 1)]
    return [Fact(facts.dtype(node.inputs[0]), (*dims[:axis], part, *dims[axis + 1 :])) for part in parts]


@_dims_of("Slice")
def _slice(node: ir.Node, facts: Facts) -> Dims:
    def length(dim: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
        try:
            if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int):
                return len(static_slice(start, end, step, dim))
            if step < 0:
                return dim if (start, step) == (-1, -1) and sizes.at_most(end, -_FAR) else None
            first, last = slice_bounds(start, end, dim)
        except Unknown:
            return None
        span = last if first == 0 else sizes.maximum(last - first, 0)
        return sizes.floordiv(span + step - 1, step)

    dims = facts.dims(node.inputs[0])
    try:
        cuts = slices(node, facts)
    except Unknown:
        axes = axes_in(facts.argument(node, "axes") or range(len(dims)), len(dims))
        return [None if axis in axes else dim for axis, dim in enumerate(dims)]
    return [length(dim, *cuts[axis]) if axis in cuts else dim for axis, dim in enumerate(dims)]


@_dims_of("Gather")
def _gather(node: ir.Node, facts: Facts) -> Dims:
    dims, axis = facts.dims(node.inputs[0]), axis_of(node, facts)
    return [*dims[:axis], *facts.dims(node.inputs[1]), *dims[axis + 1 :]]


@_dims_of("GatherElements")
def _gather_elements(node: ir.Node, facts: Facts) -> Dims:
    return facts.dims(node.inputs[1])


@_dims_of("ConstantOfShape")
def _constant_of_shape(node: ir.Node, facts: Facts) -> Dims:
    shape = node.inputs[0]
    return _open_dims(shape, facts) if shape and facts[shape].elements is None else facts.elements(shape)


@_dims_of("Expand")
def _expand(node: ir.Node, facts: Facts) -> Dims:
    x, shape = node.inputs
    if shape and facts[shape].elements is None:
        unknown = [facts.unknown(shape, ("element", at), signed=True) for at in range(len(_open_dims(shape, facts)))]
        return broadcast_dims(facts.dims(x), unknown)
    return broadcast_dims(facts.dims(x), facts.elements(shape))


@_dims_of("Tile")
def _tile(node: ir.Node, facts: Facts) -> Dims:
    return [dim * times for dim, times in zip(facts.dims(node.inputs[0]), facts.elements(node.inputs[1]), strict=True)]


@_dims_of("Range")
def _range(node: ir.Node, facts: Facts) -> Dims:
    (start,), (limit,) = map(facts.elements, node.inputs[:2])
    (step,) = facts.ints(node.inputs[2])
    span = limit - start if step > 0 else start - limit
    return [sizes.maximum(sizes.floordiv(span + abs(step) - 1, abs(step)), 0)]


@_dims_of("Pad")
def _pad(node: ir.Node, facts: Facts) -> Dims:
    amounts = pad_amounts(node, facts, symbolic=True)
    return [dim + before + after for dim, (before, after) in zip(facts.dims(node.inputs[0]), amounts)]


@_dims_of(*REDUCTIONS)
def _reduce(node: ir.Node, facts: Facts) -> Dims:
    dims, axes, keep = facts.dims(node.inputs[0]), reduced_axes(node, facts), attribute(node, "keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(dims) if keep or axis not in axes]


@_dims_of("MatMul")
def _matmul(node: ir.Node, facts: Facts) -> Dims:
    a, b = map(facts.dims, node.inputs)
    batch_and_rows = [*broadcast_dims(a[:-2], b[:-2]), *a[-2:-1]]
    return [*batch_and_rows, b[-1]] if len(b) > 1 else batch_and_rows


@_dims_of("Gemm")
def _gemm(node: ir.Node, facts: Facts) -> Dims:
    a, b = map(facts.dims, node.inputs[:2])
    rows = (*a[:-2], *a[-1:]) if attribute(node, "transA", 0) and len(a) > 1 else a[:-1]
    return [*rows, b[0 if attribute(node, "transB", 0) else 1]]


@_dims_of("Conv", "ConvTranspose")
def _convolution(node: ir.Node, facts: Facts) -> Dims:
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") or "output_shape" in node.attributes:
        raise Unknown
    (batch, _, *space), (outer, inner, *kernel) = map(facts.dims, node.inputs[:2])
    rank = len(space)
    pads, strides = attribute(node, "pads", [0] * 2 * rank), attribute(node, "strides", [1] * rank)
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, attribute(node, "dilations", [1] * rank))]
    shrink = [reach[axis] - pads[axis] - pads[rank + axis] for axis in range(rank)]
    if node.op_type == "Conv":
        shrunk = [sizes.floordiv(dim - less, step) + 1 for dim, less, step in zip(space, shrink, strides)]
        return [batch, outer, *shrunk]
    extra = attribute(node, "output_padding", [0] * rank)
    grown = [(dim - 1) * step + more + pad for dim, step, more, pad in zip(space, strides, shrink, extra)]
    return [batch, inner * attribute(node, "group", 1), *grown]


@_dims_of("AveragePool", "LpPool", "MaxPool")
def _pool(node: ir.Node, facts: Facts) -> Dims:
    """Only where it rounds up. ONNX's inference counts a last window there that runtimes leave out."""
    if not attribute(node, "ceil_mode", 0) or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Unknown
    return [*facts.dims(node.inputs[0])[:2], *(window.results for window in pool_windows(node, facts))]


@_dims_of("Resize", "Upsample")
def _resize(node: ir.Node, facts: Facts) -> Dims:
    def scaled(dim: Dim, scale: float) -> Dim | None:
        if scale.is_integer():
            return dim * int(scale)
        # onnxruntime multiplies in float32 and ONNX's inference does not, so 10 * 0.7 is 7 or 6.
        if isinstance(dim, int) and int(dim * scale) == int(np.float32(dim * scale)):
            return int(dim * scale)
        return None

    dims = facts.dims(node.inputs[0])
    axes = axes_in(attribute(node, "axes") or range(len(dims)), len(dims))
    lengths: Dims = [None] * len(axes)
    if (wanted := optional_input(node, 3)) is not None and facts.dims(wanted) != (0,):
        if attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
            lengths = facts.elements(wanted)
    elif attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        scales = attribute(node, "scales") or facts.array(node.inputs[1 if facts.opset < 11 else 2])
        lengths = [scaled(dims[axis], float(scale)) for axis, scale in zip(axes, scales, strict=True)]
    return [lengths[axes.index(axis)] if axis in axes else dim for axis, dim in enumerate(dims)]


@_dims_of("Einsum")
def _einsum(node: ir.Node, facts: Facts) -> Dims:
    """A label that broadcasts is left open: ONNX's inference gives it the first size that it meets."""
    terms, result = attribute(node, "equation", "").replace(" ", "").split("->")
    if "." in terms:
        raise Unknown
    met = {pair for term, value in zip(terms.split(","), node.inputs) for pair in zip(term, facts.dims(value))}
    found = [[dim for label, dim in met if label == wanted] for wanted in result]
    return [dims[0] if len(dims) == 1 else None for dims in found]


def _control_flow(node: ir.Node, facts: Facts) -> list[Fact]:
    bodies = [[facts[value] for value in body.outputs] for body in subgraphs(node)]
    if node.op_type != "If":
        results = bodies[0][1:] if node.op_type == "Loop" else bodies[0]  # a Loop's body gives its condition first
        return [Fact(fact.dtype) for fact in results]
    merged = []
    for a, b in zip(*bodies):
        same_rank = a.dims is not None and b.dims is not None and len(a.dims) == len(b.dims)
        dims: Any = tuple(x if x == y else None for x, y in zip(a.dims or (), b.dims or ())) if same_rank else None
        merged.append(Fact(a.dtype or b.dtype, dims))
    return merged
