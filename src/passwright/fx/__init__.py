"""PyTorch programs: write rewrite rules with `rule`."""

from passwright.fx.builder import Builder, rule

__all__ = ["Builder", "rule"]
