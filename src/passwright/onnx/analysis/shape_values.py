"""Symbolic values of shape tensors, followed element by element."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import permutation, slice_index
from passwright.onnx.analysis.facts import Facts, static
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import RESHAPES, attribute
from passwright.passes.errors import Unknown


def elements_of(node: ir.Node, dtype: ir.DataType, shape: Sequence[int], facts: Facts) -> tuple[Dim, ...] | None:
    try:
        found = np.asarray(_compute(node, dtype, shape, facts), object).reshape(shape)
    except (Unknown, IndexError, ValueError, ZeroDivisionError):
        return None
    # Python's integers don't wrap around as the runtime's do.
    limit = 2 ** (dtype.bitwidth - 1)
    return tuple(found.flat) if all(-limit <= sizes.estimate(each, 64) < limit for each in found.flat) else None


def _decided(yes: bool, no: bool) -> int:
    if yes == no:
        raise Unknown
    return int(yes)


def _less(a: Dim, b: Dim) -> int:
    return _decided(sizes.at_most(a + 1, b), sizes.at_most(b, a))


def _equal(a: Dim, b: Dim) -> int:
    return _decided(a == b, sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a))


def _div(a: Dim, b: Dim) -> Dim:
    """Divide as ONNX does, toward zero, which is rounding down only where nothing is negative."""
    if sizes.least(a) >= 0 and sizes.least(b) >= 0:
        return sizes.floordiv(a, b)
    top, bottom = static((a, b))
    return abs(top) // abs(bottom) * (1 if (top < 0) == (bottom < 0) else -1)


def _mod(a: Dim, b: Dim) -> Dim:
    if sizes.least(a) < 0 or sizes.least(b) < 0:
        raise Unknown
    return a - sizes.floordiv(a, b) * b


def _abs(a: Dim) -> Dim:
    return -a if _less(a, 0) else a


_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Abs": _abs,
    "Add": operator.add,
    "And": operator.and_,
    "Div": _div,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "Max": lambda *all_: functools.reduce(sizes.maximum, all_),
    "Min": lambda *all_: functools.reduce(sizes.minimum, all_),
    "Mod": _mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}

OPS = frozenset(_ELEMENTWISE) | RESHAPES | {"Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Gather"}
OPS |= {"ReduceProd", "Shape", "Size", "Slice", "Transpose"}
"""Those through which elements are followed."""


def _compute(node: ir.Node, dtype: ir.DataType, shape: Sequence[int], facts: Facts) -> Any:
    def known(value: ir.Value | None) -> np.ndarray:
        return np.array(facts.elements(value), object).reshape(static(facts.dims(value)))

    def partly_known(value: ir.Value | None) -> np.ndarray:
        if value is None or facts[value].elements is not None or dtype == ir.DataType.BOOL:
            return known(value)
        dims = static(facts.dims(value))
        symbols = [facts.unknown(value, ("element", at), signed=True) for at in range(int(np.prod(dims)))]
        return np.array(symbols, object).reshape(dims)

    kind, x = node.op_type, node.inputs[0]
    if kind == "Shape":
        return facts.dims(x)[attribute(node, "start") : attribute(node, "end")]
    if kind == "Size":
        return sizes.product(facts.dims(x))
    if kind in _ELEMENTWISE:
        return np.frompyfunc(_ELEMENTWISE[kind], len(node.inputs), 1)(*map(known, node.inputs))
    if kind in ("Cast", "CastLike") and dtype == ir.DataType.BOOL:
        return [1 - _equal(each, 0) for each in facts.elements(x)]
    if kind in RESHAPES or kind in ("Cast", "CastLike", "Identity"):
        return known(x)
    if kind == "Concat":
        return np.concatenate([partly_known(value) for value in node.inputs], attribute(node, "axis"))
    if kind == "Gather":
        indices = np.array(facts.ints(node.inputs[1]), int).reshape(static(facts.dims(node.inputs[1])))
        return np.take(known(x), indices, attribute(node, "axis", 0))
    if kind == "Expand":
        return np.broadcast_to(known(x), shape)
    if kind == "ConstantOfShape":
        return np.full(shape, int(attribute(node, "value").numpy().item()), object)
    if kind == "ReduceProd" and np.prod(shape) == 1:
        return sizes.product(facts.elements(x))
    if kind == "Slice":
        return known(x)[slice_index(node, facts)]
    if kind == "Transpose":
        return known(x).transpose(permutation(node, facts))
    raise Unknown
