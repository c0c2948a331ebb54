"""Run passes on ONNX and PyTorch models, check that the results are unchanged, partition by backend, fuse and run."""

import importlib
import os
from typing import TYPE_CHECKING

from passwright.api.dialects import register_dialects
from passwright.base.display import Displayable
from passwright.base.lazy import lazy_exports

if TYPE_CHECKING:
    from passwright.api.jobs import Compilation, Diagnosis, Optimized, compile, diagnose, optimize
    from passwright.api.models import fuse, load, load_plan, partition, save
    from passwright.api.outcome import Outcome
    from passwright.api.project import BuiltTarget, build
    from passwright.api.runner import Runner
    from passwright.api.shipping.assessing import Assessment
    from passwright.api.shipping.packing import pack
    from passwright.api.splitting import split
    from passwright.api.verifying import verify
    from passwright.backends.base import Backend
    from passwright.backends.device import Device
    from passwright.base.errors import InputError, PasswrightError
    from passwright.measuring.accuracy import Accuracy, BudgetError
    from passwright.onnx.precision.formats import Format, Limits
    from passwright.onnx.precision.integers.formats import Integers
    from passwright.passes.base import Pass, make_pass
    from passwright.passes.context import Context
    from passwright.passes.errors import OrderError, PassError, Unknown, UnstableError
    from passwright.passes.pipeline import Pipeline, Repeat, RepeatWhile, Result, UntilStable
    from passwright.passes.rules import Rule
    from passwright.planning.plan import Partition, Plan
    from passwright.planning.planner import CoverageError
    from passwright.planning.support import Support, Verdict, dtypes, modules, names, ops, predicate
    from passwright.planning.tables.reader import table
    from passwright.planning.view import Op
    from passwright.running.faults import Fault
    from passwright.running.sequence import Sequence
    from passwright.verification.observers import Observer, Ranges
    from passwright.verification.tolerance import Tolerance
    from passwright.verification.verdict import Culprit, InconclusiveError, MismatchError, Verification
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "api.jobs": "Compilation Diagnosis Optimized compile diagnose optimize",
            "api.outcome": "Outcome",
            "api.models": "fuse load load_plan partition save",
            "api.verifying": "verify",
            "api.runner": "Runner",
            "api.project": "BuiltTarget build",
            "api.shipping.assessing": "Assessment",
            "api.shipping.packing": "pack",
            "api.splitting": "split",
            "backends.base": "Backend",
            "backends.device": "Device",
            "base.errors": "InputError PasswrightError",
            "onnx.precision.formats": "Format Limits",
            "onnx.precision.integers.formats": "Integers",
            "passes.base": "Pass make_pass",
            "passes.context": "Context",
            "passes.errors": "OrderError PassError Unknown UnstableError",
            "passes.pipeline": "Pipeline Repeat RepeatWhile Result UntilStable",
            "passes.rules": "Rule",
            "planning.plan": "Partition Plan",
            "planning.planner": "CoverageError",
            "planning.support": "Support Verdict dtypes modules names ops predicate",
            "planning.tables.reader": "table",
            "planning.view": "Op",
            "running.faults": "Fault",
            "running.sequence": "Sequence",
            "measuring.accuracy": "Accuracy BudgetError",
            "verification.observers": "Observer Ranges",
            "verification.tolerance": "Tolerance",
            "verification.verdict": "Culprit InconclusiveError MismatchError Verification",
        },
        packages=("backends", "instruments"),
    )

__all__ = [
    "Accuracy", "Assessment", "Backend", "BudgetError", "BuiltTarget", "Compilation", "Context", "CoverageError",
    "Culprit", "Device", "Diagnosis", "Fault", "Format", "InconclusiveError", "InputError", "Integers", "Limits",
    "MismatchError", "Observer", "Op", "Optimized", "OrderError", "Outcome", "Partition", "Pass", "PassError",
    "PasswrightError", "Pipeline", "Plan", "Ranges", "Repeat", "RepeatWhile", "Result", "Rule", "Runner", "Sequence",
    "Support", "Tolerance", "Unknown", "UnstableError", "UntilStable", "Verdict", "Verification", "build", "compile",
    "diagnose", "dtypes", "fuse", "load", "load_plan", "make_pass", "modules", "names", "ops", "optimize", "pack",
    "partition", "predicate", "save", "split", "table", "verify",
]  # fmt: skip

# onnxruntime reads this when it is first imported, by us or by anyone else.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

register_dialects()
Displayable.render_html = lambda shown: importlib.import_module("passwright.report.notebook").as_html(shown)
