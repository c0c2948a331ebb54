"""What is certain about each value of a graph: its dtype, its dimensions and, for sizes, its elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.sizes import Dim, Size
from passwright.onnx.graph.operators import MOVED_TO_INPUT, attribute, optional_input, stored_tensor
from passwright.onnx.graph.walk import reads, subgraphs
from passwright.passes.errors import Unknown

MAX_ELEMENTS = 32
"""Integer tensors up to this size are followed element by element."""
TRACKED = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)

UNEQUAL_DIMENSIONS = "passwright.unequal_dimensions"
"""The key, in `Model.meta`, of the names that inputs share for dimensions which were seen to differ."""
INFERRED_DIMENSIONS = "passwright.inferred_dimensions"
"""In the `Model.meta` of a part of a model, whose inputs share a name only for sizes that the whole makes equal."""

NON_EMPTY = "passwright.non_empty"
"""In the `Model.meta` of a model whose user promises that no batch and no sequence is empty."""

_LONGEST_SIZE = 160
ANONYMOUS = frozenset((None, "", "?", "-1", "*", "None", "none", "null", "unk", "unknown", "dynamic"))


class Fact(NamedTuple):
    dtype: ir.DataType | None = None
    """None if unknown, or if the value is no tensor."""
    dims: tuple[Dim, ...] | None = None
    elements: tuple[Dim, ...] | None = None
    """Flat, for a small integer or boolean tensor that derives from constants and dimensions."""


class Facts:
    """What `facts_about` a model gives. It infers on demand, and ignores annotations, which may be stale.

    The queries raise `Unknown` where they have no answer, which makes a rule pass over its node.
    """

    def __init__(
        self, model: ir.Model, opsets: Mapping[str, int] | None, infer: Callable[[ir.Node, Facts], Sequence[Fact]]
    ) -> None:
        """`opsets` are a function's own, for facts about its body, where no input's type is certain."""
        self.model, self._infer = model, infer
        self.opsets = model.opset_imports if opsets is None else opsets
        self.origins: dict[Dim, tuple[ir.Value, int]] = {}
        """For each dynamic dimension, the first value that was seen to have it, and its axis there."""
        self._facts: dict[ir.Value, Fact] = {}
        self._arrays: dict[ir.Value, np.ndarray] = {}
        self._unknowns: dict[tuple[ir.Value, object], Size] = {}
        self._in_function = opsets is not None
        if not self._in_function:
            for value in model.graph.inputs:
                self[value]

    @property
    def opset(self) -> int:
        """It can change: a model of nothing but calls gains the standard opset when one is inlined."""
        return self.opsets.get("", 1)

    def __getitem__(self, value: ir.Value) -> Fact:
        known = self._facts
        if value not in known:
            pending, entered = [value], set()
            while pending:
                top = pending[-1]
                node = top.producer()
                if top in known:
                    pending.pop()
                elif node is None or (node.op_type == "Constant" and not node.domain):
                    self._record(top, self._given(top))
                elif node not in entered and (missing := [each for each in _prerequisites(node) if each not in known]):
                    entered.add(node)
                    pending += missing
                else:
                    known.update(dict.fromkeys(node.outputs, Fact()))  # ends a cycle, which a faulty rule can make
                    for output, fact in zip(node.outputs, self._infer(node, self)):
                        self._record(output, fact)
        return known[value]

    def peek(self, value: ir.Value) -> Fact | None:
        """What has been inferred so far, without inferring more."""
        return self._facts.get(value)

    def forget(self, node: ir.Node) -> None:
        for value in node.outputs:
            self._facts.pop(value, None)

    def assume(self, value: ir.Value, fact: Fact) -> None:
        """State what is true of a value that is in no graph."""
        self._facts[value] = fact

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """A replacement has the dimensions of what it replaces, under the same symbols."""
        if (fact := self._facts.get(old)) is not None and new.producer() is not None:
            self._facts[new] = fact
            for axis, dim in enumerate(fact.dims or ()):
                if (old, axis) in self._unknowns:
                    self._unknowns[new, axis] = self._unknowns[old, axis]
                if isinstance(dim, Size) and self.origins.get(dim, (None,))[0] is old:
                    self.origins[dim] = new, axis

    def unknown(self, value: ir.Value, key: object, *, signed: bool = False) -> Size:
        """A symbol for a number that only running tells. The same question gets the same symbol."""
        if (value, key) not in self._unknowns:
            self._unknowns[value, key] = sizes.unknown(len(self._unknowns), signed=signed)
        return self._unknowns[value, key]

    def tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """The value's tensor if it is a constant. Its bytes are not read."""
        return None if value is None else stored_tensor(value, self.model.ir_version)

    def array(self, value: ir.Value | None) -> np.ndarray:
        if value in self._arrays:
            return self._arrays[value]
        if value is None or (tensor := self.tensor(value)) is None:
            raise _unknown("contents", value)
        array = tensor.numpy()
        if array.size <= MAX_ELEMENTS:
            self._arrays[value] = array
        return array

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        if value is None or (dtype := self[value].dtype) is None:
            raise _unknown("dtype", value)
        return dtype

    def dims(self, value: ir.Value | None) -> tuple[Dim, ...]:
        if value is None or (dims := self[value].dims) is None:
            raise _unknown("shape", value)
        return dims

    def elements(self, value: ir.Value | None) -> tuple[Dim, ...]:
        if value is None or (elements := self[value].elements) is None:
            raise _unknown("contents", value)
        return elements

    def ints(self, value: ir.Value | None) -> list[int]:
        if value is not None and self[value].elements is None:
            return [int(item) for item in self.array(value).flat]
        return static(self.elements(value))

    def argument(self, node: ir.Node, name: str, *, symbolic: bool = False) -> Any:
        """A list of integers that is an attribute or an input, depending on the opset. None if it is absent."""
        position, since = MOVED_TO_INPUT[node.op_type][name]
        if self.opset < since:
            found = attribute(node, name)
            return None if found is None else list(found)
        if (value := optional_input(node, position)) is None:
            return None
        return list(self.elements(value)) if symbolic else self.ints(value)

    def _given(self, value: ir.Value) -> Fact:
        if (tensor := self.tensor(value)) is not None:
            tracked = tensor.dtype in TRACKED and tensor.size <= MAX_ELEMENTS
            elements = tuple(map(int, self.array(value).flat)) if tracked else None
            return Fact(tensor.dtype, tuple(tensor.shape.numpy()), elements)
        if not isinstance(value.type, ir.TensorType) or self._in_function:
            return Fact()
        # What a loop's body declares may hold for the first round only.
        if value.shape is None or value.graph is not self.model.graph:
            return Fact(value.dtype)
        return Fact(value.dtype, tuple(self._declared(value, axis, dim) for axis, dim in enumerate(value.shape)))

    def _declared(self, value: ir.Value, axis: int, dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else self.unknown(value, axis)
        if dim.value in ANONYMOUS:
            return self.unknown(value, axis)
        named = sizes.named(str(dim.value))
        is_shared = named.text not in self.model.meta.get(UNEQUAL_DIMENSIONS, ())
        return named if is_shared else sizes.named(f"{dim.value} at {axis} of {value.name}")

    def _record(self, value: ir.Value, fact: Fact) -> None:
        """Give each open or unwieldy dimension a symbol, and note where symbols first appear."""
        if fact.dims and not all(type(dim) is int and dim >= 0 for dim in fact.dims):
            dims = tuple(dim if _is_handy(dim) else self.unknown(value, axis) for axis, dim in enumerate(fact.dims))
            fact = fact._replace(dims=dims)
            for axis, dim in enumerate(dims):
                if isinstance(dim, Size):
                    origin = self.origins.get(dim)
                    if origin is None or origin[0].graph is None:
                        self.origins[dim] = value, axis
        if fact.elements and any(isinstance(each, Size) and len(each.text) > _LONGEST_SIZE for each in fact.elements):
            fact = fact._replace(elements=None)
        self._facts[value] = fact


def _is_handy(dim: Dim | None) -> bool:
    return len(dim.text) <= _LONGEST_SIZE if isinstance(dim, Size) else dim is not None and dim >= 0


def static(dims: Sequence[Dim]) -> list[int]:
    whole = [dim for dim in dims if isinstance(dim, int)]
    if len(whole) != len(dims):
        raise Unknown("it needs a fixed size where there is a dynamic one")
    return whole


def is_static(node: ir.Node, facts: Facts) -> bool:
    """Whether all that the node reads and makes has a fixed shape."""
    shapes = [facts[value].dims for value in (*reads(node), *node.outputs) if value.name != ""]
    return all(dims is not None and all(isinstance(dim, int) for dim in dims) for dims in shapes)


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    """The axes counted from the front. Invalid ones are for the runtime to refuse."""
    if any(not -rank <= axis < rank for axis in axes):
        raise Unknown
    return [axis % rank for axis in axes]


def _prerequisites(node: ir.Node) -> list[ir.Value]:
    values = [value for value in node.inputs if value is not None]
    return values + [value for body in subgraphs(node) for value in body.outputs] if node.attributes.data else values


def _unknown(what: str, value: ir.Value | None) -> Unknown:
    return Unknown(f"it needs the {what} of '{value and value.name}', which only running tells")
