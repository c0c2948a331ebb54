"""Run passes on ONNX and PyTorch models, prove the results unchanged, partition by backend, fuse and run."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from passwright.api import fuse, load, load_plan, partition, save, verify
from passwright.backends.base import Backend
from passwright.errors import InputError, PasswrightError
from passwright.optimizer import Optimized, optimize
from passwright.passes.base import Pass, make_pass
from passwright.passes.errors import OrderError, PassError, UnstableError
from passwright.passes.pipeline import Pipeline, Repeat, RepeatWhile, Result, UntilStable
from passwright.planning.plan import Partition, Plan
from passwright.planning.planner import CoverageError
from passwright.planning.support import Support, Verdict, dtypes, modules, names, ops, predicate
from passwright.planning.table_files import table
from passwright.planning.view import Op

if TYPE_CHECKING:
    from passwright.running.faults import Fault
    from passwright.running.runner import Runner
    from passwright.running.splitting import split
    from passwright.verification.blame import Culprit, MismatchError
    from passwright.verification.compare import Tolerance
    from passwright.verification.verifier import Verification

# onnxruntime reads this when it is first imported, by us or by anyone else.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Backend",
    "CoverageError",
    "Culprit",
    "Fault",
    "InputError",
    "MismatchError",
    "Op",
    "Optimized",
    "OrderError",
    "Partition",
    "Pass",
    "PassError",
    "PasswrightError",
    "Pipeline",
    "Plan",
    "Repeat",
    "RepeatWhile",
    "Result",
    "Runner",
    "Support",
    "Tolerance",
    "UnstableError",
    "UntilStable",
    "Verdict",
    "Verification",
    "dtypes",
    "fuse",
    "load",
    "load_plan",
    "make_pass",
    "modules",
    "names",
    "ops",
    "optimize",
    "partition",
    "predicate",
    "save",
    "split",
    "table",
    "verify",
]

# These need NumPy, which `import passwright` does not load.
_LATE = {
    "Culprit": "verification.blame",
    "Fault": "running.faults",
    "MismatchError": "verification.blame",
    "Runner": "running.runner",
    "Tolerance": "verification.compare",
    "Verification": "verification.verifier",
    "split": "running.splitting",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'passwright' has no attribute '{name}'")
        return getattr(importlib.import_module(f"passwright.{_LATE[name]}"), name)
