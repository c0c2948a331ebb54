"""`passwright optimize` and `passwright compile`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import passwright
from passwright.api.optimizing import Optimized
from passwright.backends.targets import backends_from
from passwright.base.files import read_text
from passwright.base.wording import printable
from passwright.cli import options, terminal
from passwright.frontend.interface import frontend_of
from passwright.instruments import Audit, Checks, Diffs, Instrument, Timing, Why
from passwright.passes.catalog import Catalog
from passwright.passes.instrument import Step
from passwright.report.summary import Summary, pass_rows
from passwright.verification.verdict import EXIT_STATUS, InconclusiveError, MismatchError

_PASSED_ON = """approximate backend fix_shapes freeze_inputs on_mismatch opset output plugins reproducer shapes
    skip strict timeout precision max_error native_ops dims dynamic_shapes keep_inputs rename channels_last
    ir_version external_data custom_ops""".split()  # noqa: SIM905

_optimizing_options = options.together(
    click.option("--output", "-o", required=True, metavar="OUT", help="Where to write the model. It may be IN."),
    click.option("--passes", default="default", metavar="TEXT", help="The pipeline, or @FILE to read it from a file."),
    click.option("--skip", multiple=True, callback=options.names_in, metavar="NAME", help="Leave out a pass or rule."),
    options.plugin_option,
    click.option("--approximate", is_flag=True, help="Allow inexact rewrites toward the backend; reports their error."),
    options.precision_option,
    click.option(
        "--max-error",
        type=float,
        metavar="E",
        help="The budget for all inexact changes: a relative L2 distance, 0.02 by default.",
    ),
    click.option("--native-ops", is_flag=True, help="Use the backend's own fused ops, where they are faster."),
    options.editing_options,
    options.no_verify_option,
    options.verification_options,
    options.custom_ops_option,
    click.option("--strict", is_flag=True, help="If verification is inconclusive, write nothing and exit with 3."),
    click.option(
        "--on-mismatch",
        type=click.Choice(["fail", "skip"], case_sensitive=False),
        default="fail",
        help="Write nothing, or leave out the guilty rewrites.",
    ),
    click.option("--reproducer", metavar="FOLDER", help="On a mismatch, write the smallest graph that shows it."),
    click.option("--check", is_flag=True, help="Check the model, and what each pass reports, after every pass."),
    click.option("--diff", is_flag=True, help="Print what each pass changed, to stderr."),
    click.option("--why", multiple=True, callback=options.names_in, metavar="RULE", help="Say why it did not fire."),
    options.json_option,
    options.report_option,
)


@click.command("optimize")
@options.model_argument
@options.backend_option(required=False)
@_optimizing_options
def optimize_command(**given: Any) -> int:
    """Run passes on a model, and verify that its results are unchanged."""
    return _run(given, passwright.optimize)


@click.command("compile")
@options.model_argument
@options.backend_option(required=True)
@_optimizing_options
@options.planning_options
@click.option("--precompiled", is_flag=True, help="Write the backend's compiled code, as an EPContext model.")
def compile_command(**given: Any) -> int:
    """Optimise a model for a backend, verify it, fit it to the backend's dtypes, partition it and fuse it."""
    own = {key: given[key] for key in (*options.PLANNING, "precompiled")}
    return _run(given, functools.partial(passwright.compile, **own))


def _run(given: dict[str, Any], job: Callable[..., Optimized]) -> int:
    options.check_outputs(given["model"], given["output"], given["report"], given.get("save_plan"))
    given["backend"] = backends_from(given["backend"]) if given["backend"] else None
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
        self._summary, self._count = summary, frontend_of(summary.input).count

    def before(self, step: Step, model: Any) -> None:
        if not self._summary.ops_before:
            self._summary.ops_before = self._count(model)


def _fill_in(summary: Summary, job: Callable[..., Optimized], given: dict[str, Any]) -> None:
    frontend = frontend_of(given["model"])
    timing, diffs, whys = Timing(), Diffs(), [Why(name) for name in given["why"]]
    for name in given["why"]:
        Catalog(frontend.name, given["plugins"]).find(name)
    instruments: list[Instrument] = [_FirstCount(summary), *whys]
    instruments += [*([Checks(), Audit()] if given["check"] else []), *([diffs] if given["diff"] else []), timing]
    try:
        result = job(
            given["model"],
            passes=read_text(given["passes"][1:]) if given["passes"].startswith("@") else given["passes"],
            outputs=given["outputs"] or None,
            verify=not given["no_verify"],
            inputs=list(given["inputs"]) or None,
            tolerance=options.tolerance(given["rtol"], given["atol"]),
            instruments=instruments,
            **{name: given[name] for name in _PASSED_ON},
        )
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
    summary.approximation_error, summary.accuracy = result.approximation_error, result.accuracy
