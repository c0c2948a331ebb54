"""ONNX models: write rewrite rules with `rule`."""

from passwright.onnx.builder import Builder, rule

__all__ = ["Builder", "rule"]
