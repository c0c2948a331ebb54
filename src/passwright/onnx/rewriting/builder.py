"""What a rule is given: `op`, which builds new nodes and answers questions about values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import MOVED_TO_INPUT, attribute_kinds, schema
from passwright.onnx.graph.walk import detach

Replacement = Any
"""A value, one for each output of the node, a dict from old values to new ones, or None."""


class Builder:
    """`op.Add(a, b)` and the like build nodes. They join the graph only if the rule returns what they compute.

    A question that has no answer before run time ends the rule, which then leaves its node alone.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        """All that is inferred about the model."""
        self.built: list[ir.Node] = []
        """The nodes that the rule has built so far."""
        self._memos: dict[object, dict[Any, Any]] = {}
        self.target: Any = None
        """The backends that the run rewrites toward, if any."""
        self.imports = dict(facts.model.opset_imports)
        """The version of each domain that new nodes may come from."""
        self.precedes: Callable[[ir.Value, ir.Node], bool] = lambda value, node: False
        """Whether a node could read a value: it is still there, and is made earlier."""

    @property
    def opset(self) -> int:
        """The version of the standard ops."""
        return self.facts.opset

    def dtype(self, value: ir.Value | None) -> ir.DataType:
        """The inferred dtype."""
        return self.facts.dtype(value)

    def dims(self, value: ir.Value | None) -> tuple[Dim, ...]:
        """The inferred shape. A dynamic dimension is a symbol, equal to another only if they always are."""
        return self.facts.dims(value)

    def is_constant(self, value: ir.Value | None) -> bool:
        """Whether the value is the same on every run. An input with a default is not."""
        return self.facts.tensor(value) is not None

    def array(self, value: ir.Value | None) -> np.ndarray:
        """The contents of a constant. Don't write to it."""
        return self.facts.array(value)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """A new constant, from an array, a tensor, a number or a list. Python's floats become float32."""
        if hasattr(data, "metadata_props"):
            tensor = data
        else:
            array = np.asarray(data, None if dtype is None else dtype.numpy())
            if dtype is None and not isinstance(data, np.ndarray | np.generic) and array.dtype == np.float64:
                array = array.astype(np.float32 if array.size else np.int64)
            tensor = weights.from_array(array)
        return ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.dims), const_value=tensor)

    def copy(self, node: ir.Node, *inputs: Any, **attributes: Any) -> Any:
        """A node like the given one, with other inputs and some other attributes. It keeps the name."""
        kept = dict(node.attributes) | attributes
        made = self.build(node.op_type, *inputs, domain=node.domain, outputs=len(node.outputs), **kept)
        new = self.built[-1]
        new.name, new.doc_string = node.name, node.doc_string
        new.metadata_props.update(node.metadata_props)
        return made

    def like(self, node: ir.Node, *inputs: Any) -> Any:
        """A further node with the given one's op and attributes, on other inputs."""
        attributes: dict[str, Any] = dict(node.attributes)
        return self.build(node.op_type, *inputs, domain=node.domain, outputs=len(node.outputs), **attributes)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        """Inputs may be values, arrays, numbers or lists. `outputs=N` and `domain=` are not attributes."""
        if not op_type[0].isupper():
            raise AttributeError(f"a rule's 'op' has no '{op_type}'")
        return functools.partial(self.build, op_type)

    def build(self, op_type: str, /, *given: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> Any:
        """A node of an op type that is given as text."""
        found = schema(op_type, domain, self.facts.opsets.get(domain, 1))
        inputs = list(given)
        for name, (position, since) in MOVED_TO_INPUT.get(op_type, {}).items():
            if not domain and self.opset >= since and attributes.get(name) is not None:
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = attributes.pop(name)
        while inputs and inputs[-1] is None:
            inputs.pop()
        values = [self._as_value(inputs, at, found) for at in range(len(inputs))]
        converted = [_attribute(name, value, found) for name, value in attributes.items() if value is not None]
        node = ir.Node(domain, op_type, values, converted, num_outputs=outputs)
        self.built.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def _as_value(self, inputs: Sequence[Any], at: int, found: onnx.defs.OpSchema | None) -> ir.Value | None:
        """A plain number takes the dtype of the inputs that the op wants it to share."""
        given = inputs[at]
        if given is None or isinstance(given, ir.Value):
            return given
        if found is not None and isinstance(given, int | float | list | tuple):
            kinds = _input_kinds(found, len(inputs))
            for other, kind in zip(inputs, kinds):
                if isinstance(other, ir.Value) and kind == kinds[at]:
                    return self.constant(given, self.dtype(other))
        return self.constant(given)

    def memo(self, owner: object) -> dict[Any, Any]:
        """A table that lasts for one run of the driver over one scope."""
        return self._memos.setdefault(owner, {})

    def discard(self, keep: Sequence[ir.Node] = (), since: int = 0) -> None:
        """Drop the nodes built so far, or they would go on counting as users of their inputs."""
        kept = set(keep)
        for node in self.built[since:]:
            if node not in kept:
                detach(node)
        del self.built[since:]


@functools.cache
def _input_kinds(found: onnx.defs.OpSchema, count: int) -> list[str]:
    """The type variable of each of `count` inputs. The last one that the schema declares may repeat."""
    kinds = [each.type_str for each in found.inputs]
    return kinds + kinds[-1:] * (count - len(kinds))


def _attribute(name: str, value: Any, found: onnx.defs.OpSchema | None) -> ir.Attr:
    if isinstance(value, ir.Attr):
        return value if value.name == name else ir.Attr(name, value.type, value.value)
    kind = attribute_kinds(found).get(name) if found else None
    if kind is ir.AttributeType.TENSOR and isinstance(value, np.ndarray | np.generic):
        return ir.AttrTensor(name, weights.from_array(value))
    if kind is None or kind is ir.AttributeType.TENSOR:
        return ir.convenience.convert_attribute(name, value)
    return ir.Attr(name, kind, value)
