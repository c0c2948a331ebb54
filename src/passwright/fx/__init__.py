"""PyTorch programs: write rewrite rules with `rule` or `rule_from`, and lowerings with `lowering_rule`."""

from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.function_rules import rule_from
from passwright.fx.rewriting.patterns import lowering_rule, rule

__all__ = ["Builder", "lowering_rule", "rule", "rule_from"]
