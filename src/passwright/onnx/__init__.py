"""ONNX models: write rewrite rules with `rule`, and lowerings with `lowering_rule`."""

from passwright.onnx.lowering.conditions import lowering_rule
from passwright.onnx.rewriting.builder import Builder
from passwright.onnx.rewriting.patterns import rule

__all__ = ["Builder", "lowering_rule", "rule"]
