"""Conditions that lowerings share. Each gives the lowering up where it does not hold."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import MOVED_TO_INPUT, schema
from passwright.onnx.graph.walk import subgraphs
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import made_by, uniform
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.rounding import require_smooth_users
from passwright.passes.errors import Unknown
from passwright.passes.rules import Rule

# onnxruntime, which verifies the result, has kernels for few ops in other dtypes.
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
FLOAT32 = (ir.DataType.FLOAT,)
"""A sum in a narrower dtype would overflow, where the op that it stands for sums in float32."""
INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
NUMBERS = (*FLOATS, *INTEGERS)


def lowering_rule(
    *op_types: str, rounds: bool = False, spreads_nans: bool = False
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Like `rule`, for another way to compute an op, which the `lower` pass tries where a backend refuses the op.

    It holds back where the model's opset lacks an op that it builds, or that op's dtype.
    One that `rounds` floats differently also holds back where a step function would show that.
    One that `spreads_nans` may carry a NaN or an infinity to other results than the reference's kernel does.
    """

    def decorate(function: Callable[..., Replacement]) -> Rule:
        @functools.wraps(function)
        def checked(node: ir.Node, op: Builder, **matched: Any) -> Replacement:
            mark = len(op.built)
            replacement = function(node, op, **matched)
            if rounds and replacement is not None and op.dtype(node.inputs[0]).is_floating_point():
                require_smooth_users(node, op)
            built = op.built[mark:]
            if lacking := [new.op_type for new in built if subgraphs(new) or not is_in_opset(new, op.facts, op.opset)]:
                raise Unknown(f"the model's opset lacks {lacking[0]}, or lacks it for this dtype")
            return replacement

        made = rule(*op_types)(checked)
        made.is_lowering, made.spreads_nans = True, spreads_nans
        return made

    return decorate


def is_in_opset(node: ir.Node, facts: Facts, opset: int) -> bool:
    """Whether the opset has the node's op, for the dtypes of its inputs."""
    if node.domain:  # a plug-in knows its own ops
        return True
    found = schema(node.op_type, node.domain, opset)
    if found is None:
        return False
    allowed = _allowed_types(found)
    moved = [at for at, since in MOVED_TO_INPUT.get(node.op_type, {}).values() if opset < since]
    return all(
        f"tensor({dtype.name.lower()})" in allowed[min(at, len(allowed) - 1)]
        for at, value in enumerate(node.inputs)
        if value is not None and (dtype := facts[value].dtype) and at not in moved
    )


@functools.cache
def _allowed_types(found: onnx.defs.OpSchema) -> list[set[str]]:
    return [set(each.types) for each in found.inputs]


def operands(node: ir.Node, op: Builder, dtypes: tuple[ir.DataType, ...] = FLOATS) -> Any:
    """The node's inputs, if the first has one of these dtypes."""
    if op.dtype(node.inputs[0]) not in dtypes:
        raise Unknown(f"it is not for {op.dtype(node.inputs[0]).name.lower()}")
    return node.inputs


def require_non_negative(value: ir.Value | None, op: Builder) -> None:
    if not _is_non_negative(value, op, 5):
        raise Unknown("its operand may be negative")


def _is_non_negative(value: ir.Value | None, op: Builder, reach: int) -> bool:
    if op.is_constant(value):
        return (fill := uniform(value, op)) is not None and bool(np.asarray(fill) >= 0)
    if made_by(value, "Abs", "Exp", "ReduceL2", "ReduceSumSquare", "Relu", "Sigmoid", "Softmax", "Softplus"):
        return True
    if (power := made_by(value, "Pow")) and uniform(power.inputs[1], op) == 2:
        return True
    if (product := made_by(value, "Mul")) and product.inputs[0] is product.inputs[1]:
        return True
    if mean := made_by(value, "ReduceMean", "ReduceSum", "Sqrt"):
        return reach > 0 and _is_non_negative(mean.inputs[0], op, reach - 1)
    both = made_by(value, "Add", "Div", "Mul")
    return both is not None and reach > 0 and all(_is_non_negative(each, op, reach - 1) for each in both.inputs)
