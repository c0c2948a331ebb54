"""`compile`, the main job: optimise for a backend, verify, fit to its number formats, partition and fuse."""

import dataclasses
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from passwright.api.models import fuse, partition
from passwright.api.optimizing import Optimized, optimize
from passwright.api.verifying import write_checked
from passwright.backends.base import Backend
from passwright.backends.targets import backends_from
from passwright.base.errors import InputError
from passwright.base.files import check_writable
from passwright.base.progress import report_progress
from passwright.base.wording import as_names
from passwright.frontend.interface import frontend_of
from passwright.planning.plan import Plan
from passwright.planning.support import Support

_PLANNING = [name for name in list(inspect.signature(partition).parameters)[2:] if name != "inputs"]
_FUNCTIONS_SINCE = 8


@dataclass(frozen=True)
class Compilation(Optimized):
    """What `compile` gives back. Its `model` is the fused one, which was held to the same results."""

    plan: Plan = field(kw_only=True)
    """It belongs to the optimised model, before that was fused."""


def compile(model: Any, backend: object, *, precompiled: bool = False, **options: Any) -> Compilation:
    """Optimise a model for a backend, verify it, fit it to the backend's dtypes, partition it and fuse the partitions.

    The options are those of `optimize` and of `partition`, and `precision` is "auto" by default. With `precompiled`,
    the model holds the backend's compiled code. Raises a `MismatchError` if the results change, or miss the budget.
    """
    frontend, backends = frontend_of(model), backends_from(backend)
    demands = {name: options.pop(name) for name in _PLANNING if name in options}
    demands["inputs"] = options.get("inputs")
    if (output := options.pop("output", None)) is not None:
        check_writable(output)
    if (options.get("ir_version") or _FUNCTIONS_SINCE) < _FUNCTIONS_SINCE:
        raise InputError(f"a fused model holds functions, which need IR version {_FUNCTIONS_SINCE}")
    precompiler = _precompiler(backends, frontend.name) if precompiled else None
    result = optimize(model, backend=backends, precision=options.pop("precision", None) or "auto", **options)
    unfused = frontend.open(result.model, private=False)
    report_progress("partitioning")
    plan = _planned(unfused, backends, result, demands)
    if precompiler is None:
        write_checked(made := fuse(unfused, plan), output, result.verifier)
    else:
        from passwright.fitting.precompiling import precompile

        write_checked(made := precompile(unfused, precompiler, result.verifier, options.get("max_error")), output, None)
    return Compilation(**vars(dataclasses.replace(result, model=frontend.close(made, model))), plan=plan)


def _precompiler(backends: Sequence[Support], ir: str) -> Backend:
    only = backends[0]
    if (
        ir != "onnx"
        or len(backends) > 1
        or not isinstance(only, Backend)
        or not only.offers("precompile")
        or only.name == "onnxruntime"
    ):
        raise InputError("a precompiled model needs an ONNX model and one backend that compiles, such as qnn")
    return only


def _planned(model: Any, backends: Sequence[Support], result: Optimized, demands: dict[str, Any]) -> Plan:
    if result.accuracy is None:
        return partition(model, backends, **demands)
    from passwright.fitting.placing import AsPlaced, preparatory_nodes

    if result.accuracy.refusals is not None:
        return partition(model, AsPlaced(backends[0], result.accuracy.refusals), **demands)
    plan = partition(model, backends, **demands)
    if demands.get("pin") or not (ahead := preparatory_nodes(plan)):
        return plan
    return partition(model, backends, exclude=[*as_names(demands.pop("exclude", ())), *ahead], **demands)
