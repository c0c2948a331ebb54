"""Matrix products."""

import itertools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.lowering.movement import reshape_to
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.passes.errors import Unknown


@lowering_rule("Gemm", rounds=True)
def gemm_as_matmul(node: ir.Node, op: Builder) -> Replacement:
    """Gemm(a, b, c) = alpha * MatMul(a, b) + beta * c."""

    def swapped(value: ir.Value) -> Any:
        rank = 2 if op.opset < 29 else len(op.dims(value))
        return op.Transpose(value, perm=[*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else value

    if op.dtype(node.inputs[0]) != ir.DataType.FLOAT and attribute(node, "alpha", 1.0) != 1:
        return None  # the product alone could overflow
    sides = zip(operands(node, op), ("transA", "transB"))
    a, b = (swapped(value) if attribute(node, flag, 0) else value for value, flag in sides)
    product, c = op.Mul(op.MatMul(a, b), attribute(node, "alpha", 1.0)), optional_input(node, 2)
    beta = attribute(node, "beta", 1.0)
    return op.Add(product, op.Mul(c, beta)) if c is not None and beta else product


@lowering_rule("MatMul")
def matmul_as_gemm(node: ir.Node, op: Builder) -> Replacement:
    """A MatMul by a matrix is a Gemm of the flattened batch."""
    a, b = operands(node, op)
    if len(op.dims(b)) != 2 or not op.dims(a):
        return None
    rows = reshape_to(a, [sizes.product(op.dims(a)[:-1]), op.dims(a)[-1]], node, op)
    return reshape_to(op.Gemm(rows, b, 0 if op.opset < 11 else None), op.dims(node.outputs[0]), node, op)


class _Term(NamedTuple):
    """An operand of an Einsum, with a letter for each axis."""

    value: ir.Value
    labels: str


@lowering_rule("Einsum", rounds=True, spreads_nans=True)
def einsum_as_matmuls(node: ir.Node, op: Builder) -> Replacement:
    """An Einsum that takes no diagonal is a MatMul for each operand after the first, between Transposes."""
    terms, result = _einsum_terms(node, op)
    size_of: dict[str, Dim] = {}
    for value, labels in terms:
        has_diagonal = len(set(labels)) < len(labels)
        if has_diagonal or any(size_of.setdefault(label, dim) != dim for label, dim in zip(labels, op.dims(value))):
            return None

    def grouped(term: _Term, *groups: Sequence[str]) -> Any:
        shape = [sizes.product([size_of[label] for label in group]) for group in groups]
        return reshape_to(_arranged(term, "".join(itertools.chain(*groups)), op), shape, node, op)

    left, *rest = terms
    for at, right in enumerate(rest, 1):
        needed = set(result).union(*(term.labels for term in rest[at:]))
        batch = [label for label in left.labels if label in right.labels and label in needed]
        summed = [label for label in left.labels if label in right.labels and label not in needed]
        rows = [label for label in left.labels if label not in right.labels and label in needed]
        columns = [label for label in right.labels if label not in left.labels and label in needed]
        outer = [batch] if batch else []
        product = op.MatMul(grouped(left, *outer, rows, summed), grouped(right, *outer, summed, columns))
        labels = "".join([*batch, *rows, *columns])
        left = _Term(reshape_to(product, [size_of[label] for label in labels], node, op), labels)
    return _arranged(left, result, op)


def _einsum_terms(node: ir.Node, op: Builder) -> tuple[list[_Term], str]:
    """The operands, and the labels of the result. An ellipsis is spelt out in digits."""
    given, arrow, result = attribute(node, "equation", "").replace(" ", "").partition("->")
    if not given:
        raise Unknown("it has no equation")
    terms, widest = [], ""
    for text, value in zip(given.split(","), operands(node, op, FLOAT32)):
        spelt = string.digits[: len(op.dims(value)) - len(text.replace("...", ""))][::-1]
        terms.append(_Term(value, text.replace("...", spelt)))
        widest = max(widest, spelt, key=len)
    if not arrow:
        result = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    return terms, result.replace("...", widest)


def _arranged(term: _Term, wanted: str, op: Builder) -> Any:
    """The operand with its axes in the wanted order, and summed over all others."""
    value, labels = term
    if others := [axis for axis, label in enumerate(labels) if label not in wanted]:
        value = op.ReduceSum(value, axes=others, keepdims=0)
    kept = [label for label in labels if label in wanted]
    return value if kept == list(wanted) else op.Transpose(value, perm=list(map(kept.index, wanted)))
