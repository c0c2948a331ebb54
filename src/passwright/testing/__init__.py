"""For authors of ONNX passes and rules: before-and-after checks on text, and a fuzzer."""

from passwright.testing.fuzzer import fuzz
from passwright.testing.text_models import assert_rewrites, assert_unchanged, parse_model

__all__ = ["assert_rewrites", "assert_unchanged", "fuzz", "parse_model"]
