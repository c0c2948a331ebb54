"""Preparing a quantised model for a backend that takes each op together with its Q and DQ nodes."""

import onnx_ir as ir

from passwright.onnx.graph.walk import use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import made_by
from passwright.onnx.rewriting.patterns import rule


@rule()
def copy_dequantize(node: ir.Node, op: Builder) -> Replacement:
    """Each reader of a DequantizeLinear gets a copy of its own, so that a refused reader holds back no other."""

    def own(value: ir.Value | None) -> ir.Value | None:
        maker = made_by(value, "DequantizeLinear")
        is_shared = value and maker and use_count(value) > node.inputs.count(value)
        return op.copy(maker, *maker.inputs) if maker and is_shared else value

    operands = tuple(map(own, node.inputs))
    return op.copy(node, *operands) if operands != node.inputs else None
