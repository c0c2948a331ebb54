"""`compile`, the main job: optimise for a backend, verify, partition and fuse."""

import dataclasses
import inspect
from dataclasses import dataclass, field
from typing import Any

from passwright.api.models import fuse, partition
from passwright.api.optimizing import Optimized, optimize
from passwright.api.verifying import write_checked
from passwright.backends.targets import backends_from
from passwright.base.files import check_writable
from passwright.base.progress import report_progress
from passwright.frontend.interface import frontend_of
from passwright.planning.plan import Plan

_PLANNING = list(inspect.signature(partition).parameters)[2:]


@dataclass(frozen=True)
class Compilation(Optimized):
    """What `compile` gives back. Its `model` is the fused one, which was held to the same results."""

    plan: Plan = field(kw_only=True)
    """It belongs to the optimised model, before that was fused."""


def compile(model: Any, backend: object, **options: Any) -> Compilation:
    """Optimise a model for a backend, verify it, partition it and fuse the partitions.

    The options are those of `optimize` and of `partition`. Raises a `MismatchError` if the results change.
    """
    frontend, backends = frontend_of(model), backends_from(backend)
    demands = {name: options.pop(name) for name in _PLANNING if name in options}
    if (output := options.pop("output", None)) is not None:
        check_writable(output)
    result = optimize(model, backend=backends, **options)
    unfused = frontend.open(result.model, private=False)
    report_progress("partitioning")
    plan = partition(unfused, backends, **demands)
    write_checked(fused := fuse(unfused, plan), output, result.verifier)
    return Compilation(**vars(dataclasses.replace(result, model=frontend.close(fused, model))), plan=plan)
