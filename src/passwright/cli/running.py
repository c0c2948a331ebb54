"""`passwright run` and `passwright bench`."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from passwright.api.options import Demands, Options
from passwright.api.runner import Runner, engine_of
from passwright.backends.device import Device
from passwright.base.errors import LOG, InputError
from passwright.base.files import atomic_write
from passwright.base.files_in_use import note_output
from passwright.base.progress import report_progress
from passwright.base.stopwatch import race
from passwright.base.wording import counted, printable
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords, together
from passwright.cli.progress import showing_progress
from passwright.fitting.description import description_of
from passwright.planning import explain
from passwright.planning.assign import Target
from passwright.planning.plan import Plan
from passwright.report.summary import plan_json
from passwright.running import timing
from passwright.running.compiled_plan import CompiledPlan
from passwright.running.engine import Engine
from passwright.running.whole import WholeEngine
from passwright.stages.manifest import manifest_path
from passwright.verification.inputs.sample_files import write_npz

_running_options = together(
    options.model_argument,
    flags_of(Options, "backend", "trust"),
    click.option("--inputs", required=True, metavar="FEED.npz", help="One sample: an array for each input."),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="How many threads each runtime may use."),
    click.option("--tune", is_flag=True, help="Keep a partition only where it is measured to win."),
    click.option("--no-check", is_flag=True, help="Trust the backends, and run them in this process at once."),
    click.option("--recheck", is_flag=True, help="Check and tune again, whatever the cache holds."),
    click.option("--reproducer", metavar="FOLDER", help="Write a small model for each fault here, with its inputs."),
    options.tolerance_options,
    flags_of(Demands),
    options.save_plan_option,
    options.json_option,
)


@click.command("run")
@click.option("--output", "-o", required=True, metavar="OUT.npz", help="Where to write the outputs, by name.")
@click.option(
    "--ray", is_flag=True, help="Run the stages of a split model on Ray: at RAY_ADDRESS, or on a private cluster."
)
@_running_options
def run_command(**given: Any) -> None:
    """Run each partition on its backend, and the rest on the fallback.

    IN is a model, or the manifest that `split` wrote. By default it runs on what it was built for, or else on
    onnxruntime.
    """
    options.check_outputs(given["model"], None, results=given["output"], plan=given["save_plan"])
    is_split = manifest_path(given["model"]) is not None
    if is_split and given["save_plan"]:
        raise InputError("a split model has no one plan to save")
    with _notes() as notes, showing_progress():
        report_progress(f"reading {given['model']}")
        runner = click.get_current_context().with_resource(_runner(given))
        report_progress("checking and running")
        arrays = _by_name(runner(given["inputs"]))
        with atomic_write(given["output"]) as file:
            write_npz(file, arrays)
        if given["save_plan"]:
            runner.plan.save(given["save_plan"])
    if given["as_json"]:
        outputs = {name: {"dtype": str(array.dtype), "shape": array.shape} for name, array in arrays.items()}
        document = {"input": given["model"], "output": given["output"], "outputs": outputs}
        terminal.print_json(document | ({} if is_split else plan_json(runner.plan)) | _findings(runner, notes))
        return
    if not is_split:
        _say_headline(runner.plan)
    for name, array in arrays.items():
        terminal.say(f"  {name}: {array.dtype}{list(array.shape)}")
    terminal.say(f"wrote {given['output']}")


@click.command("bench")
@_running_options
@click.option("--runs", type=click.IntRange(1), metavar="N", help="How often to time each. By default, a few seconds.")
def bench_command(**given: Any) -> None:
    """Time the plan beside each runtime alone, and each partition beside the fallback."""
    options.check_outputs(given["model"], None, plan=given["save_plan"])
    with _notes() as notes, showing_progress():
        report_progress("checking")
        runner = _runner(given)
        engine, sample = engine_of(runner, given["inputs"])
        if not isinstance(engine, Engine):
            raise InputError("bench times one model; give it a stage, or the model before it was split")
        for name in engine.emulated:
            LOG.warning(printable(f"{name} runs on an emulator here, whose times say nothing of the chip's"))
        if isinstance(engine, WholeEngine):
            alone, segments = {}, []
            plan, *others = race([functools.partial(engine, engine.harness.feed(sample))], given["runs"])
        else:
            compiled, feed = engine.prepared(sample)
            alone = _alone(engine, feed)
            report_progress("timing")
            plan, *others = race([functools.partial(s, feed) for s in (compiled, *alone.values())], given["runs"])
            segments = timing.segment_times(compiled, feed, given["runs"])
        if given["save_plan"]:
            runner.plan.save(given["save_plan"])
    steps = [(each.segment.backend, len(each.segment.members), each.seconds, each.on_fallback) for each in segments]
    if given["as_json"]:
        named = [dict(zip(("backend", "nodes", "seconds", "on_fallback"), step)) for step in steps]
        document = {"input": given["model"], "seconds": plan, "alone": dict(zip(alone, others)), "steps": named}
        document["emulated"] = engine.emulated
        terminal.print_json(document | plan_json(runner.plan) | _findings(runner, notes))
        return
    _say_headline(runner.plan)
    if rows := [(backend or "fallback", nodes, _ms(own), _ms(other)) for backend, nodes, own, other in steps]:
        terminal.say()
        terminal.print_table(("step", "nodes", "ms", "ms on the fallback"), rows)
    totals = [("the plan, on an emulator" if engine.emulated else "the plan", plan)]
    if (description := description_of(engine.harness.model)) and description.cost and description.cost.seconds:
        totals.append((description.cost.source, description.cost.seconds))
    if runner.plan.predicted_seconds is not None:
        totals.append(("the plan, as predicted", runner.plan.predicted_seconds))
    totals += [(_title(name, each), took) for (name, each), took in zip(alone.items(), others)]
    terminal.say()
    terminal.print_table(("", "ms", "ratio"), [(name, _ms(took), f"{took / plan:.2f}") for name, took in totals])


def _say_headline(plan: Plan) -> None:
    for note in explain.notes(plan.placement):
        terminal.warn(note)
    terminal.say(explain.headline(plan.placement))


def _runner(given: dict[str, Any]) -> Runner:
    if given["reproducer"]:  # each fault gets a folder of its own in there, so other files may lie beside those
        note_output(Path(given["reproducer"], "FAULT"), "the reproducers")
    return Runner(
        given["model"],
        given["backend"] or None,
        check=not given["no_check"],
        tolerance=options.tolerance(given),
        resident=False,
        ray=given.get("ray", False),
        **{key: given[key] for key in ("threads", "recheck", "tune", "reproducer", "trust")},
        **keywords(Demands, given),
    )


def _alone(engine: Engine, feed: dict[str, Any]) -> dict[str, CompiledPlan]:
    """Compile a plan for each runtime alone, with all nodes that it gets right, and one for the fallback."""
    checker = engine.checker(feed)
    handover = checker.handover
    runtimes = [*(each.runtime for each in checker.settings.target.backends), *filter(None, [handover.fallback])]
    plans = {runtime.name: checker.compile([feed], Target([Device(runtime)])) for runtime in runtimes}
    if handover.fallback is None:
        everything = {runtimes[0].name: dict.fromkeys(range(len(handover.view.ops)), "")}
        plans["eager"] = checker.compile([feed], Target([Device(runtimes[0])]), everything)
    return plans


def _title(name: str, compiled: CompiledPlan) -> str:
    left = len(compiled.plan.fallback) if compiled.plan.partitions else 0
    return f"{name}, but for {counted(left, 'node')}" if left else f"{name} alone"


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1000:,.3f}"


def _by_name(results: dict[str, Any]) -> dict[str, np.ndarray]:
    """Name each array of the results for an `.npz` file, and refuse two of one name."""
    arrays: dict[str, np.ndarray] = {}
    for output, value in results.items():
        for name, array in _arrays(output, value):
            if name in arrays:
                raise InputError(f"two results would be stored as '{name}'; rename one with `optimize --rename`")
            arrays[name] = array
    return arrays


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Flatten a result for an `.npz` file: the items of a sequence or a map go under `name.key`."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(f"{name}.{key}", item)
    elif value is not None:
        yield name, np.asarray(value)


def _findings(runner: Runner, notes: list[str]) -> dict[str, Any]:
    return {"faults": [dataclasses.asdict(fault) for fault in runner.faults], "notes": notes}


@contextlib.contextmanager
def _notes() -> Iterator[list[str]]:
    """Print the runner's warnings as they come, and keep them."""
    notes: list[str] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notes.append(record.getMessage())
            terminal.warn(notes[-1])

    LOG.addHandler(keeper := Keeper())
    try:
        yield notes
    finally:
        LOG.removeHandler(keeper)
