"""`load`, `save`, `partition` and `fuse`, for a model of either IR."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from passwright.api.options import PartitionOptions
from passwright.backends.device import Device
from passwright.backends.targets import devices_from
from passwright.base.declarations import takes
from passwright.base.errors import LOG
from passwright.base.files import StrPath
from passwright.base.files_in_use import inputs_protected
from passwright.base.wording import printable
from passwright.frontend.interface import frontend_of
from passwright.planning.assign import Target
from passwright.planning.plan import Plan, plan_from
from passwright.planning.plan_files import read_plan
from passwright.planning.planner import make_plan, with_inner_plans
from passwright.planning.view import GraphView
from passwright.sources.hub import model_file


def load(path: StrPath, *, trust: bool = False) -> Any:
    """Read an `.onnx` file, leaving its weights on disk until they are needed, or a `.pt2` file.

    A `.pt2` file that would run code of its own is refused, unless you `trust` it.
    """
    frontend = frontend_of(path := model_file(path))
    return frontend.close(frontend.open(path, private=True, trust=trust), path)


def save(model: Any, path: StrPath) -> None:
    """Write a model. An existing file is replaced only once the new one is complete."""
    frontend = frontend_of(model)
    frontend.save(frontend.open(model, private=False), path)


def files_of(model: StrPath) -> list[Path]:
    """A model's own file, and those of its weights."""
    if (path := Path(model)).suffix.lower() != ".onnx":
        return [path]
    from passwright.onnx.io import reader, writer

    with inputs_protected(anew=True):  # it may be what the job has just written
        return [path, *dict.fromkeys(writer.sources(reader.read(path))[1:])]


@takes(PartitionOptions)
def partition(options: PartitionOptions) -> Plan:
    """Plan which nodes run on which backend, in the fewest partitions. The model stays as it is.

    Each node goes to the first backend that takes it, unless the plan is to `minimize` something. For "latency"
    the backends are timed, on `inputs` or on generated ones. A dict of backends gives each a name.
    """
    target, frontend = options.target(devices_from(options.backend)), frontend_of(options.model)
    view = frontend.view(frontend.open(model_file(options.model), private=False, trust=options.trust))
    plan = make_plan(view, priced(target, view, options.inputs), require_all=options.require_all)
    return with_inner_plans(plan, target)


def priced(target: Target[Device], view: GraphView, inputs: object) -> Target[Device]:
    """The target, with the measured costs of the nodes if it minimises latency. The view's cautions are logged."""
    for caution in view.cautions():
        LOG.warning(printable(caution))
    if target.minimize != "latency":
        return target
    from passwright.api.timing import with_costs

    return with_costs(target, view, inputs)


def fuse(model: Any, plan: Plan) -> Any:
    """A new model in which each partition of the plan is one function or submodule."""
    frontend = frontend_of(model)
    return frontend.close(frontend.fuse(frontend.open(model, private=False), plan), model)


def load_plan(path: StrPath, model: Any) -> Plan:
    """Read a plan that `Plan.save` wrote for this model."""
    frontend = frontend_of(model)
    return plan_from(read_plan(path, frontend.view(frontend.open(model, private=False))))
