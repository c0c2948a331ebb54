"""`load`, `save`, `partition` and `fuse`, for a model of either IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from passwright.backends.targets import backends_from
from passwright.base.errors import LOG
from passwright.base.files import StrPath
from passwright.base.wording import as_names, printable
from passwright.frontend.interface import frontend_of
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.planning.plan_files import read_plan
from passwright.planning.planner import make_plan


def load(path: StrPath) -> Any:
    """Read an `.onnx` file, leaving its weights on disk until they are needed, or a `.pt2` file."""
    frontend = frontend_of(path)
    return frontend.close(frontend.open(path, private=True), path)


def save(model: Any, path: StrPath) -> None:
    """Write a model. Whatever was at `path` stays whole until the new model is."""
    frontend = frontend_of(model)
    frontend.save(frontend.open(model, private=False), path)


def partition(
    model: Any,
    backend: object,
    *,
    pin: Mapping[str, str] | None = None,
    exclude: str | Sequence[str] = (),
    together: Sequence[Sequence[str]] = (),
    min_size: int = 1,
    require_all: bool = False,
    minimize: Literal["partitions", "latency"] | None = None,
    inputs: object = None,
) -> Plan:
    """Plan which nodes run on which backend, in the fewest partitions. The model stays as it is.

    `backend` is a support rule, a table's name or file, or a list or dict of them by priority. `pin` maps
    patterns of node names or source modules to backends, and `exclude` keeps such nodes on the fallback.
    Each group in `together` stays in one partition: op types along a path, or node names.
    Each node goes to the first backend that takes it, unless the plan is to `minimize` something. For "latency"
    the backends are timed, on `inputs` or on generated ones.
    """
    target = Target(backends_from(backend), pin or {}, as_names(exclude), together, min_size, minimize)
    frontend = frontend_of(model)
    view = frontend.view(frontend.open(model, private=False))
    for caution in view.cautions():
        LOG.warning(printable(caution))
    if minimize == "latency":
        from passwright.api.measuring import with_costs

        target = with_costs(target, view, inputs)
    return make_plan(view, target, require_all=require_all)


def fuse(model: Any, plan: Plan) -> Any:
    """A new model in which each partition of the plan is one function or submodule."""
    frontend = frontend_of(model)
    return frontend.close(frontend.fuse(frontend.open(model, private=False), plan), model)


def load_plan(path: StrPath, model: Any) -> Plan:
    """Read a plan that `Plan.save` wrote for this model."""
    frontend = frontend_of(model)
    return Plan(read_plan(path, frontend.view(frontend.open(model, private=False))))
