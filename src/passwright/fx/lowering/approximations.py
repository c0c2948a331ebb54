"""Inexact ways to say an op. `lower(approximate=True)` alone uses them."""

import math
from typing import Any

from torch.fx import Node

from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.patterns import lowering_rule


@lowering_rule("aten.erf.default")
def erf_as_tanh(node: Node, op: Builder) -> Any:
    """erf(x) is within 4e-4 of tanh(2 / sqrt(pi) * (x + 0.08943 * x ** 3)), as in the tanh form of GELU."""
    x = node.args[0]
    factor = op.add.Tensor(op.mul.Tensor(op.mul.Tensor(x, 0.08943), x), 1.0)
    return op.tanh(op.mul.Tensor(op.mul.Tensor(factor, x), 2 / math.sqrt(math.pi)))
