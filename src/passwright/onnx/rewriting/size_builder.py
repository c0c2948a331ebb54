"""Building the nodes that compute given sizes, from what the graph has already."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from passwright.onnx.analysis.sizes import Atom, Dim, Size, least, of_atom
from passwright.onnx.rewriting.builder import Builder
from passwright.passes.errors import Unknown

_INT64 = ir.DataType.INT64


def known_sizes(op: Builder) -> dict[tuple[object, ...], ir.Value]:
    """The values seen so far that hold sizes, by dtype, shape and elements."""
    return op.memo(known_sizes)


class SizeBuilder:
    """Builds int64 tensors of sizes for `node` to read, or gives up with `Unknown`."""

    def __init__(self, node: ir.Node, op: Builder, *, from_inputs: bool = False) -> None:
        """With `from_inputs`, no computed tensor is read, so the result is ready before all else runs."""
        self._node, self._op, self._from_inputs = node, op, from_inputs
        self._made: dict[object, ir.Value] = {}

    def tensor(self, elements: Sequence[Dim], dims: Sequence[Dim]) -> Any:
        if len(dims) > 1:
            raise Unknown
        if dims:
            return self.vector(elements)
        if (origin := self._origin(elements[0])) and not self._existing(tuple(elements), 1):
            return self._op.Gather(self._shape(origin[0]), self._op.constant(origin[1]))
        return self._op.Squeeze(self.vector(elements), axes=[0])

    def vector(self, elements: Sequence[Dim]) -> ir.Value:
        key = tuple(elements)
        if key not in self._made:
            self._made[key] = self._existing(key, 1) or self._new_vector(key)
        return self._made[key]

    def _new_vector(self, elements: tuple[Dim, ...]) -> Any:
        op = self._op
        if all(isinstance(each, int) for each in elements):
            return op.constant(elements, _INT64)
        origins = [origin for each in elements if (origin := self._origin(each))]
        if len(origins) == len(elements) and len({value for value, _ in origins}) == 1:
            return self._axes_of(origins[0][0], [axis for _, axis in origins])
        if len(elements) > 1:
            runs = itertools.groupby(enumerate(elements), lambda pair: self._run_of(*pair))
            return op.Concat(*(self.vector([each for _, each in run]) for _, run in runs), axis=0)
        if scalar := self._existing(elements, 0):
            return op.Unsqueeze(scalar, axes=[0])
        return self._arithmetic(elements[0])

    def _run_of(self, position: int, element: Dim) -> object:
        """Neighbours for which this is equal can be made by one node."""
        if isinstance(element, int):
            return None
        origin = self._origin(element)
        return position if origin is None or self._existing((element,), 1) else origin[0]

    def _axes_of(self, value: ir.Value, axes: list[int]) -> Any:
        op, rank = self._op, len(self._op.dims(value))
        if axes == list(range(rank)):
            return self._shape(value)
        if op.opset >= 15 and axes == list(range(axes[0], axes[-1] + 1)):
            return op.Shape(value, start=axes[0], end=axes[-1] + 1)
        return op.Gather(self._shape(value), op.constant(axes))

    def _shape(self, value: ir.Value) -> ir.Value:
        if value not in self._made:
            self._made[value] = self._existing(self._op.dims(value), 1) or self._op.Shape(value)
        return self._made[value]

    def _arithmetic(self, size: Dim) -> Any:
        assert isinstance(size, Size)
        op = self._op
        if size.atom:
            return self._function(size.atom)
        terms = []
        for monomial, factor in size.terms.items():
            factors = [self.vector([of_atom(atom)]) for atom in monomial]
            if factor != 1 or not factors:
                factors.append(self.vector([factor]))
            terms.append(functools.reduce(op.Mul, factors))
        return functools.reduce(op.Add, terms)

    def _function(self, atom: Atom) -> Any:
        op, arguments = self._op, atom.arguments
        if atom.kind == "floordiv" and min(map(least, arguments)) >= 0:
            return op.Div(*(self.vector([each]) for each in arguments))
        if atom.kind in ("min", "max") and op.opset >= 12:
            return op.build(atom.kind.title(), *(self.vector([each]) for each in arguments))
        raise Unknown

    def _origin(self, size: Dim) -> tuple[ir.Value, int] | None:
        origin = self._op.facts.origins.get(size)
        if origin is None or not self._op.precedes(origin[0], self._node):
            return None
        return origin if origin[0].producer() is None or not self._from_inputs else None

    def _existing(self, elements: tuple[Dim, ...], rank: int) -> ir.Value | None:
        found = known_sizes(self._op).get((_INT64, (len(elements),) * rank, elements))
        return found if found is not None and not self._from_inputs and self._op.precedes(found, self._node) else None


def reshape_target(source: Sequence[Dim], wanted: Sequence[Dim], inferred: int | None = None) -> list[int] | None:
    """A constant Reshape target that gives `wanted` at every size, if there is one.

    A -1 beside a copied dimension fails on an empty tensor, so it is used only at the axis `inferred`,
    where the model had one already.
    """
    target = [
        dim if isinstance(dim, int) else 0 if axis < len(source) and source[axis] == dim else -1
        for axis, dim in enumerate(wanted)
    ]
    if 0 in wanted or target.count(-1) > 1:
        return None
    if -1 in target and target.index(-1) != inferred and any(t == 0 and least(d) < 1 for t, d in zip(target, wanted)):
        return None
    return target
