"""`compile`, the main job: optimise for a backend, verify, partition and fuse."""

import dataclasses
import inspect
from dataclasses import dataclass, field
from typing import Any

from passwright.api.models import fuse, partition, verify
from passwright.api.optimizing import Optimized, optimize
from passwright.backends.targets import backends_from
from passwright.frontend.interface import frontend_of
from passwright.planning.plan import Plan

_PLANNING = list(inspect.signature(partition).parameters)[2:]


@dataclass(frozen=True)
class Compilation(Optimized):
    """What `compile` gives back. Its `model` is the fused one, and its `verification` is of that."""

    plan: Plan = field(kw_only=True)
    """It belongs to the optimised model, before that was fused."""


def compile(model: Any, backend: object, **options: Any) -> Compilation:
    """Optimise a model for a backend, verify it, partition it and fuse the partitions.

    The options are those of `optimize` and of `partition`. Raises a `MismatchError` if the results change.
    """
    frontend, backends = frontend_of(model), backends_from(backend)
    demands = {name: options.pop(name) for name in _PLANNING if name in options}
    result = optimize(model, backend=backends, **options)
    unfused = frontend.open(result.model, private=False)
    plan = partition(unfused, backends, **demands)
    fused, verdict = fuse(unfused, plan), result.verification
    if result.verifier is not None and verdict is not None and result.approximation_error is None:
        if not verdict.sensitive:
            verdict = result.verifier.judge(fused)
        # A sensitive model is judged value by value, which functions hide, so it is held to the unfused one.
        elif not (beside_unfused := verify(unfused, fused, inputs=result.verifier.feeds)):
            verdict = beside_unfused
        if verdict.outcome == "different":
            from passwright.verification.blame import Culprit, MismatchError

            raise MismatchError(verdict, [Culprit("fuse", None, None, None, (), verdict.reason)])
    result = dataclasses.replace(result, model=frontend.close(fused, model), verification=verdict)
    return Compilation(**vars(result), plan=plan)
