"""Predicates that rules share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import attribute
from passwright.onnx.graph.walk import use_count
from passwright.onnx.rewriting.builder import Builder

WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
"""The dtypes with enough range and precision for constants to be combined."""

_SEARCHED = 32
_BLURRING = frozenset(("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "MatMul", "Shape", "Softmax"))
_LARGEST_SCANNED = 2**16


def inputs(node: ir.Node) -> Any:
    """The node's inputs, for a rule that knows from the op's schema which of them are there."""
    return node.inputs


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    producer = None if value is None else value.producer()
    return producer if producer is not None and producer.op_type in op_types and not producer.domain else None


def private_to(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Like `made_by`, but only if the producer would go with its one user, and is not outside that user's loop."""
    producer = made_by(value, *op_types)
    if value is None or producer is None or sum(map(use_count, producer.outputs)) != 1 or value.is_graph_output():
        return None
    return producer if value.consumers()[0].graph is producer.graph else None


def both_ways(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The operands of a binary op in each order that gives the same result."""
    a, b = inputs(node)
    yield a, b
    if node.op_type in ("Add", "And", "Mul", "Or"):
        yield b, a


def uniform(value: ir.Value | None, op: Builder) -> Any:
    """The one number that fills a value, or None."""
    if fill := made_by(value, "ConstantOfShape"):
        held = attribute(fill, "value")
        return np.float32(0) if held is None else held.numpy().flat[0]
    if spread := made_by(value, "Expand"):
        value = spread.inputs[0]
    tensor = op.facts.tensor(value)
    if tensor is None or not 0 < tensor.size <= _LARGEST_SCANNED or tensor.dtype == ir.DataType.STRING:
        return None
    array = op.array(value)
    return array.flat[0] if array.size == 1 or array.tobytes() == array.flat[0].tobytes() * array.size else None


def scalar(value: ir.Value | None, op: Builder, *, beside: ir.Value) -> float | None:
    """The number in a one-element constant that would not add axes to `beside`."""
    tensor = op.facts.tensor(value)
    if tensor is None or tensor.size != 1 or (len(tensor.shape) and len(tensor.shape) > len(op.dims(beside))):
        return None
    return float(op.array(value).flat[0])


def squared(value: ir.Value | None, facts: Facts) -> ir.Value | None:
    """The value whose square this one is, if any."""
    if (product := made_by(value, "Mul")) and product.inputs[0] is product.inputs[1]:
        return product.inputs[0]
    if (power := made_by(value, "Pow")) is None or facts.tensor(power.inputs[1]) is None:
        return None
    is_same_shape = facts[power.outputs[0]].dims == facts[inputs(power)[0]].dims
    return power.inputs[0] if is_same_shape and (facts.array(power.inputs[1]) == 2).all() else None


def keeps_shape(node: ir.Node, value: ir.Value | None, op: Builder) -> bool:
    return op.dims(value) == op.dims(node.outputs[0])


def feeds(node: ir.Node, is_sought: Callable[[ir.Node, int], bool]) -> bool:
    """Whether a nearby user downstream, with no sum over many elements in between, is one of those sought."""
    pending, seen = [node], {node}
    while pending and len(seen) < _SEARCHED:
        for value in pending.pop(0).outputs:
            if use_count(value) >= _SEARCHED:
                continue
            for user, position in value.uses():
                if is_sought(user, position):
                    return True
                if user not in seen and user.op_type not in _BLURRING:
                    seen.add(user)
                    pending.append(user)
    return False


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value, if it is in the same graph and the value is no output."""
    reader = value.consumers()[0] if use_count(value) == 1 and value.uses() else None
    return reader if reader is not None and reader.graph is value.graph else None
