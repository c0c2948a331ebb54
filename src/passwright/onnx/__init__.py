"""ONNX models: write rewrite rules with `rule`, and lowerings with `lowering_rule`."""

from typing import TYPE_CHECKING

from passwright.base.lazy import lazy_exports

if TYPE_CHECKING:
    from passwright.onnx.lowering.conditions import lowering_rule
    from passwright.onnx.rewriting.builder import Builder
    from passwright.onnx.rewriting.patterns import rule
else:
    __getattr__ = lazy_exports(
        __name__, {"lowering.conditions": "lowering_rule", "rewriting.builder": "Builder", "rewriting.patterns": "rule"}
    )

__all__ = ["Builder", "lowering_rule", "rule"]
