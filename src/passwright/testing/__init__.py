"""For authors of passes, rules and backends: before-and-after checks on text, a fuzzer, and a check of backends."""

from passwright.testing.backend_check import check_backend
from passwright.testing.backend_report import BackendReport, FailedProbe
from passwright.testing.fuzzer import fuzz
from passwright.testing.text_models import assert_rewrites, assert_unchanged, parse_model

__all__ = [
    "BackendReport",
    "FailedProbe",
    "assert_rewrites",
    "assert_unchanged",
    "check_backend",
    "fuzz",
    "parse_model",
]
