"""`passwright optimize` and `passwright compile`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import passwright
from passwright.api.options import CompileOptions, OptimizeOptions, prefill_path
from passwright.base.wording import printable
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords, names_in, together
from passwright.frontend.interface import frontend_of
from passwright.instruments import Audit, Checks, Diffs, Instrument, Timing, Why
from passwright.passes.catalog import Catalog
from passwright.passes.instrument import Step
from passwright.report.summary import Summary, pass_rows
from passwright.verification.verdict import EXIT_STATUS, InconclusiveError, MismatchError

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
    options.check_outputs(
        given["model"],
        given["output"],
        given["report"],
        given.get("save_plan"),
        given["save_recipe"],
        may_export=may_export,
    )
    summary = Summary(given["model"])
    with terminal.progress():
        _fill_in(summary, job, given)
        if summary.plan is not None and given["save_plan"]:
            summary.plan.save(given["save_plan"])
    if given["reproducer"] and Path(given["reproducer"], "reproducer.json").exists():
        summary.reproducer = given["reproducer"]
    outcome = summary.verification.outcome if summary.verification is not None else "equal"
    if outcome == "inconclusive" and summary.output:
        summary.notes.append("the model was written, but it is not verified: verification was inconclusive")
    terminal.finish(summary, as_json=given["as_json"], report=given["report"])
    return 0 if summary.output else EXIT_STATUS[outcome]


class _FirstCount(Instrument):
    """Counts the ops of the model as the first pass finds it."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary

    def before(self, step: Step, model: Any) -> None:
        if not self._summary.ops_before:
            self._summary.ops_before = frontend_of(model).count(model)


def _fill_in(summary: Summary, job: Callable[..., Any], given: dict[str, Any]) -> None:
    frontend = frontend_of(given["output"])
    timing, diffs, whys = Timing(), Diffs(), [Why(name) for name in given["why"]]
    for name in given["why"]:
        Catalog(frontend.name, given["plugins"]).find(name)
    instruments: list[Instrument] = [_FirstCount(summary), *whys]
    if given["check"]:
        instruments += [Checks(), Audit()]
    if given["diff"]:
        instruments.append(diffs)
    instruments.append(timing)
    try:
        result = job(given["model"], tolerance=options.tolerance(given), instruments=instruments)
    except MismatchError as error:
        summary.verification, summary.culprits = error.verification, error.culprits
        summary.notes += [
            str(error),
            "no model was written" + "; --on-mismatch skip goes on without the guilty steps" * bool(error.culprits),
        ]
        return
    except InconclusiveError as error:
        summary.verification, summary.notes = error.verification, [str(error)]
        return
    finally:
        for _, diff in diffs.records:
            click.echo("\n".join(map(printable, diff.splitlines())), err=True)
    summary.output, summary.plan = given["output"], getattr(result, "plan", None)
    summary.ops_after = frontend.count(result.model if summary.plan is None else summary.plan.placement.view.model)
    summary.ops_before = summary.ops_before or summary.ops_after
    summary.passes, summary.why = pass_rows(timing.records, result.trace), {why.rule: why.reasons for why in whys}
    summary.verification, summary.culprits, summary.notes = result.verification, result.skipped, result.notes
    summary.accuracy = result.accuracy
    if result.prefill is not None:
        summary.prefill = Summary(given["model"], output=str(prefill_path(given["output"])))
        summary.prefill.plan, summary.prefill.accuracy = getattr(result.prefill, "plan", None), result.prefill.accuracy
        summary.notes += [f"prefill: {note}" for note in result.prefill.notes if note not in result.notes]
