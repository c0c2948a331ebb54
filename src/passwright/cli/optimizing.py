"""`passwright optimize` and `passwright compile`."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import passwright
from passwright.api.options import CompileOptions, OptimizeOptions, path_beside
from passwright.api.outcome import MISSES, outcome_of
from passwright.base.wording import printable
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords, names_in, together
from passwright.cli.progress import showing_progress
from passwright.frontend.interface import frontend_of
from passwright.instruments import Audit, Checks, Diffs, Instrument, Timing, Why
from passwright.passes.catalog import Catalog
from passwright.passes.instrument import Step
from passwright.report.summary import Summary, pass_rows

_shared_flags = together(
    options.tolerance_options,
    click.option("--check", is_flag=True, help="Check the model, and what each pass reports, after every pass."),
    click.option("--diff", is_flag=True, help="Print what each pass changed, to stderr."),
    click.option("--why", multiple=True, callback=names_in, metavar="RULE", help="Say why it did not fire."),
    options.json_option,
    options.report_option,
)


@click.command("optimize")
@options.model_argument
@flags_of(OptimizeOptions, required=("output",))
@_shared_flags
def optimize_command(**given: Any) -> int:
    """Run passes on a model, and verify that its results are unchanged. OUT may be IN."""
    return _run(given, functools.partial(passwright.optimize, **keywords(OptimizeOptions, given)))


@click.command("compile")
@options.model_argument
@flags_of(CompileOptions, required=("backend", "output"))
@options.save_plan_option
@_shared_flags
def compile_command(**given: Any) -> int:
    """Optimise a model for a backend, verify it, fit it to the backend's formats, partition it and fuse it."""
    return _run(given, functools.partial(passwright.compile, **keywords(CompileOptions, given)), may_export=True)


def _run(given: dict[str, Any], job: Callable[..., Any], *, may_export: bool = False) -> int:
    others = {"report": given["report"], "plan": given.get("save_plan"), "recipe": given["save_recipe"]}
    options.check_outputs(given["model"], given["output"], may_export=may_export, **others)
    with showing_progress():
        summary = _summary_of(job, given)
        if summary.output and summary.outcome.plan is not None and given["save_plan"]:
            summary.outcome.plan.save(given["save_plan"])
    if given["reproducer"] and Path(given["reproducer"], "reproducer.json").exists():
        summary.reproducer = given["reproducer"]
    return terminal.finish(summary, as_json=given["as_json"], report=given["report"])


class _FirstCount(Instrument):
    """Counts the ops of the model as the first pass finds it."""

    def __init__(self) -> None:
        self.ops = Counter[str]()

    def before(self, step: Step, model: Any) -> None:
        if not self.ops:
            self.ops = frontend_of(model).count(model)


def _summary_of(job: Callable[..., Any], given: dict[str, Any]) -> Summary:
    frontend = frontend_of(given["output"])
    first, timing, diffs, whys = _FirstCount(), Timing(), Diffs(), [Why(name) for name in given["why"]]
    for name in given["why"]:
        Catalog(frontend.name, given["plugins"]).find(name)
    instruments: list[Instrument] = [first, *whys]
    if given["check"]:
        instruments += [Checks(), Audit()]
    if given["diff"]:
        instruments.append(diffs)
    try:
        result = job(given["model"], tolerance=options.tolerance(given), instruments=[*instruments, timing])
    except MISSES as error:
        return Summary(outcome_of(error), given["model"], ops_before=first.ops)
    finally:
        for _, diff in diffs.records:
            click.echo("\n".join(map(printable, diff.splitlines())), err=True)
    plan = result.outcome.plan
    paths = {name: str(path_beside(given["output"], name)) for name in result.others}
    ops = frontend.count(result.model if plan is None else plan.placement.view.model)
    return Summary(
        result.outcome,
        given["model"],
        given["output"],
        first.ops or ops,
        ops,
        pass_rows(timing.records, result.trace),
        others={name: Summary(each.outcome, given["model"], paths[name]) for name, each in result.others.items()},
        why={why.rule: why.reasons for why in whys},
    )
