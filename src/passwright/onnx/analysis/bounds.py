"""Interval arithmetic: the least and the greatest number that each value can hold, whatever the model is fed."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.analysis.arguments import reduced_axes
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import attribute, optional_input, selected_inputs
from passwright.onnx.graph.walk import op_name
from passwright.passes.errors import Unknown

_LARGEST_SCANNED = 2**20
_LARGEST_LOG = 700


_ZERO, _UNIT, _SIGNED_UNIT = Interval(0, 0), Interval(0, 1), Interval(-1, 1)
_FIXED = dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), _SIGNED_UNIT)
_FIXED |= dict.fromkeys(("HardSigmoid", "Hardmax", "Sigmoid", "Softmax"), _UNIT)


def _hull(parts: Iterable[Interval]) -> Interval:
    return functools.reduce(Interval.hull, parts)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Interval(min(corners), max(corners))


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "Abs": lambda a: Interval(0, a.peak),
    "Add": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "Exp": lambda a: Interval(0, math.exp(a.high) if a.high < _LARGEST_LOG else math.inf),
    "Gelu": lambda a: Interval(-0.171, max(a.high, 0)),
    "HardSwish": lambda a: Interval(-0.375, max(a.high, 0)),
    "Log": lambda a: Interval(*map(math.log, a)) if a.low > 0 else Interval(),
    "Max": lambda *each: Interval(*map(max, zip(*each))),
    "Min": lambda *each: Interval(*map(min, zip(*each))),
    "Mod": lambda a, b: Interval(-b.peak, b.peak),
    "Mul": _product,
    "Neg": lambda a: Interval(-a.high, -a.low),
    "Range": lambda start, limit, _: _hull([start, limit]),
    "Relu": lambda a: Interval(max(a.low, 0), max(a.high, 0)),
    "Sqrt": lambda a: Interval(0, math.sqrt(max(a.high, 0))),
    "Sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
}


class Bounds:
    """`bounds[value]`, for the values of the main graph. Of what it can't follow, it knows only the dtype's range."""

    def __init__(self, facts: Facts, ranges: Mapping[str, Interval] | None = None, longest: float = math.inf) -> None:
        """The inputs are taken to be within their `ranges`, by name, and no dynamic dimension to be above `longest`."""
        self._facts, self._longest = facts, longest
        fed = {value.name: value for value in facts.model.graph.inputs}
        self._known = {fed[name]: interval for name, interval in (ranges or {}).items() if name in fed}
        for node in facts.model.graph:
            for position, value in enumerate(node.outputs):
                with contextlib.suppress(Unknown):
                    found, widest = self._computed(node, position), self._of_dtype(value)
                    if widest.low <= found.low <= found.high <= widest.high:  # or it may wrap around
                        self._known[value] = found

    def __getitem__(self, value: ir.Value | None) -> Interval:
        if value is None:
            return Interval()
        if value not in self._known:
            self._known[value], tensor = self._of_dtype(value), self._facts.tensor(value)
            if tensor is not None and 0 < tensor.size <= _LARGEST_SCANNED and tensor.dtype.numpy().kind in "iuf":
                array = tensor.numpy()
                if not np.isnan(array).any():
                    self._known[value] = Interval(array.min().item(), array.max().item())
        return self._known[value]

    def _of_dtype(self, value: ir.Value) -> Interval:
        dtype = self._facts[value].dtype
        if dtype == ir.DataType.BOOL:
            return _UNIT
        return Interval(int(dtype.min), int(dtype.max)) if dtype and dtype.is_integer() else Interval()

    def _count(self, dims: Sequence[Dim]) -> float:
        return math.prod(dim if isinstance(dim, int) else self._longest for dim in dims)

    def _computed(self, node: ir.Node, position: int) -> Interval:
        kind, facts, x = op_name(node), self._facts, optional_input(node, 0)
        if kind in _FIXED:
            return _FIXED[kind]
        if (kind == "Mul" and x is node.inputs[1]) or (kind == "Pow" and self[node.inputs[1]] == (2, 2)):
            return Interval(0, self[x].peak * self[x].peak)
        if kind in ("Conv", "Gemm", "MatMul") and not {"alpha", "beta"} & node.attributes.keys():
            if all(self[each].low >= 0 for each in node.inputs if each is not None):
                return Interval(0, math.inf)
        if kind in _ARITHMETIC:
            return _ARITHMETIC[kind](*map(self.__getitem__, node.inputs))
        if kind in ("ArgMax", "ArgMin", "NonZero", "Shape") or (kind, position) == ("TopK", 1):
            return Interval(0, max((self._count([dim]) for dim in facts.dims(x)), default=0))
        if kind == "Size" or (kind, position) == ("MaxPool", 1):
            return Interval(0, self._count(facts.dims(x)))
        if kind == "ConstantOfShape":
            return _ZERO if (held := attribute(node, "value")) is None else Interval(*[held.numpy().item()] * 2)
        if kind == "Clip":
            low, high = (optional_input(node, at) for at in (1, 2))
            raised = _ARITHMETIC["Max"](
                self[x], self[low] if low else Interval(*[attribute(node, "min", -math.inf)] * 2)
            )
            return _ARITHMETIC["Min"](raised, self[high] if high else Interval(*[attribute(node, "max", math.inf)] * 2))
        if selected := selected_inputs(node):
            picked = _hull(self[node.inputs[at]] for at in selected)
            return picked.hull(_ZERO) if kind in ("Pad", "Trilu") else picked
        if kind in ("Cast", "ReduceMean") or (kind, position) == ("TopK", 0):
            return _hull([self[x], _ZERO])  # integers round toward 0
        if kind == "Div" and facts.dtype(x).is_integer():
            return Interval(-self[x].peak, self[x].peak)
        if kind in ("CumSum", "ReduceSum"):
            axes = reduced_axes(node, facts) if kind == "ReduceSum" else facts.ints(node.inputs[1])
            return _product(self[x], Interval(0, self._count([facts.dims(x)[axis] for axis in axes])))
        if kind in ("LayerNormalization", "RMSNormalization") and not position:
            # No element of a vector whose mean square is 1 is above the root of its length.
            peak = math.sqrt(self._count(facts.dims(x)[attribute(node, "axis", -1) :])) * self[node.inputs[1]].peak
            peak += self[bias].peak if (bias := optional_input(node, 2)) else 0
            return Interval(-peak, peak)
        raise Unknown
