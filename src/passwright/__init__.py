"""Run passes on ONNX and PyTorch models, prove the results unchanged, partition by backend, fuse and run."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from passwright.api.compiling import Compilation, compile
from passwright.api.dialects import register_dialects
from passwright.api.models import fuse, load, load_plan, partition, save, verify
from passwright.api.optimizing import Optimized, optimize
from passwright.backends.base import Backend
from passwright.base.display import Displayable
from passwright.base.errors import InputError, PasswrightError
from passwright.passes.base import Pass, make_pass
from passwright.passes.context import Context
from passwright.passes.errors import OrderError, PassError, Unknown, UnstableError
from passwright.passes.pipeline import Pipeline, Repeat, RepeatWhile, Result, UntilStable
from passwright.passes.rules import Rule
from passwright.planning.plan import Partition, Plan
from passwright.planning.planner import CoverageError
from passwright.planning.support import Support, Verdict, dtypes, modules, names, ops, predicate
from passwright.planning.table_reader import table
from passwright.planning.view import Op

if TYPE_CHECKING:
    from passwright.api.runner import Runner
    from passwright.running.faults import Fault
    from passwright.stages.splitting import split
    from passwright.verification.blame import Culprit, MismatchError
    from passwright.verification.tolerance import Tolerance
    from passwright.verification.verifier import Verification

# onnxruntime reads this when it is first imported, by us or by anyone else.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

register_dialects()
Displayable.render_html = lambda shown: importlib.import_module("passwright.report.notebook").as_html(shown)

__all__ = [
    "Backend", "Compilation", "Context", "CoverageError", "Culprit", "Fault", "InputError", "MismatchError", "Op",
    "Optimized", "OrderError", "Partition", "Pass", "PassError", "PasswrightError", "Pipeline", "Plan", "Repeat",
    "RepeatWhile", "Result", "Rule", "Runner", "Support", "Tolerance", "Unknown", "UnstableError", "UntilStable",
    "Verdict", "Verification", "compile", "dtypes", "fuse", "load", "load_plan", "make_pass", "modules", "names", "ops",
    "optimize", "partition", "predicate", "save", "split", "table", "verify",
]  # fmt: skip

# These need NumPy, which `import passwright` does not load.
_LATE = {
    "Culprit": "verification.blame",
    "Fault": "running.faults",
    "MismatchError": "verification.blame",
    "Runner": "api.runner",
    "Tolerance": "verification.tolerance",
    "Verification": "verification.verifier",
    "split": "stages.splitting",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'passwright' has no attribute '{name}'")
        return getattr(importlib.import_module(f"passwright.{_LATE[name]}"), name)
