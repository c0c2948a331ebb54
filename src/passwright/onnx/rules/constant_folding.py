"""Constant folding, and sharing of common subexpressions."""

import math
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import Node

from passwright.onnx.analysis.evaluation import evaluate
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.graph.operators import COMMUTATIVE, RANDOM_OPS
from passwright.onnx.graph.walk import subgraphs, use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.patterns import rule
from passwright.passes.errors import Unknown
from passwright.passes.rules import Rule

_QUANTISING = frozenset(("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"))
_SELECTING = frozenset(("Compress", "NonZero", "Unique"))
"""Only running them tells the size of their result, but it is within a small multiple of their input's."""


def _is_pure(node: ir.Node) -> bool:
    """Whether a node is known to be a pure function. Foreign ops are not, and a subgraph may hide a random one."""
    return not node.domain and node.op_type not in RANDOM_OPS and node.op_type != "Constant" and not subgraphs(node)


@rule()
def share_subexpression(node: ir.Node, op: Builder) -> Replacement:
    """Two nodes with the same op, attributes and inputs are one.

    Random ops are never merged. Nor are DequantizeLinear nodes: integer backends need one for each reader.
    """
    if not _is_pure(node) or node.op_type == "DequantizeLinear":
        return None
    seen, key = op.memo(share_subexpression), _signature(node)
    twin = seen.get(key)
    if twin is not None and twin is not node and op.precedes(twin.outputs[0], node) and _signature(twin) == key:
        # Two outputs of the graph need a node each.
        if not any(mine.is_graph_output() and its.is_graph_output() for mine, its in zip(node.outputs, twin.outputs)):
            return twin.outputs
        return None
    seen[key] = node
    return None


def _signature(node: ir.Node) -> object:
    operands = frozenset(node.inputs) if node.op_type in COMMUTATIVE else node.inputs
    return node.graph, node.op_type, operands, attribute_key(node), tuple([not v.name for v in node.outputs])


@dataclass(frozen=True)
class FoldConstants(Rule):
    """A node whose inputs are all constant is its result. Random and quantising ops stay.

    A fold may add `max_growth` bytes to the model, or a thousandth of its weights if that is more. It reads
    at most `max_bytes`, which bounds the memory that optimising takes.
    """

    ir = "onnx"
    max_growth: int = 8192
    max_bytes: int = 64 * 2**20

    def apply(self, node: Node, op: Builder) -> Replacement:
        tensors = {value: op.facts.tensor(value) for value in node.inputs if value is not None}
        if not tensors or None in tensors.values() or not _is_pure(node) or _quantises(node, op):
            return None
        sizes = {value: _nbytes(tensor) for value, tensor in tensors.items() if tensor is not None}
        if sum(sizes.values()) > self.max_bytes:
            return None
        room = self._allowance(op) + sum(size * _share_freed(value, op) for value, size in sizes.items())
        if node.op_type not in _SELECTING and _result_bytes(node, op) > room:
            return None
        results = evaluate(node, op.facts)
        return [op.constant(tensor) for tensor in results] if sum(map(_nbytes, results)) <= room else None

    def _allowance(self, op: Builder) -> int:
        memo = op.memo(self)
        if not memo:
            held = (value.const_value for value in op.facts.model.graph.initializers.values())
            memo["bytes"] = sum(_nbytes(tensor) for tensor in held if tensor is not None) // 1000
        return self.max_growth and max(self.max_growth, int(memo["bytes"]))


def _nbytes(tensor: ir.TensorProtocol) -> int:
    return tensor.size * 8 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _result_bytes(node: ir.Node, op: Builder) -> float:
    if any(op.dtype(value) == ir.DataType.STRING for value in node.outputs):
        raise Unknown
    return sum(math.prod(static(op.dims(value))) * op.dtype(value).itemsize for value in node.outputs)


def _share_freed(value: ir.Value, op: Builder) -> float:
    """Find the share of a weight that a fold frees. It goes once all its users are folded."""
    if use_count(value) > 16 or value.is_graph_output():
        return 0
    users = value.consumers()
    folds = all(each is None or op.is_constant(each) for user in users for each in user.inputs)
    return 1 / len(users) if folds else 0


def _quantises(node: ir.Node, op: Builder) -> bool:
    if node.op_type in ("Cast", "CastLike"):
        source = op.facts.tensor(node.inputs[0])
        if source is None or source.dtype in (ir.DataType.BOOL, ir.DataType.STRING):
            return False
        return source.dtype.bitwidth <= 8 and source.size > 1 and op.dtype(node.outputs[0]).bitwidth > 8
    return node.op_type in _QUANTISING
