"""`passwright verify` and `passwright replay`."""

from typing import Any

import click

import passwright
from passwright.api.options import Options, VerifyOptions
from passwright.api.outcome import Outcome
from passwright.base.progress import report_progress
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords
from passwright.cli.progress import showing_progress
from passwright.verification.reproducer import read_reproducer

_FOR_ANY = ("inputs", "preprocess", "shapes", "timeout", "custom_ops", "trust")
_VERIFYING = (*_FOR_ANY, "backend", "max_error", "metric", "ranges", "state", "labels", "score")


@click.command("verify")
@click.argument("original", metavar="A")
@click.argument("other", metavar="B")
@flags_of(VerifyOptions, *_VERIFYING)
@options.tolerance_options
@options.json_option
def verify_command(original: str, other: str, as_json: bool, **given: Any) -> int:
    """Compare the results of two models, and name the first value where they part.

    If B was built within a budget, or one is given, B is held to that on its backend. B may be a folder from `pack`.
    """
    with showing_progress():
        report_progress("verifying")
        arguments = keywords(VerifyOptions, given, *_VERIFYING)
        verification = passwright.verify(original, other, tolerance=options.tolerance(given), **arguments)
    if not isinstance(verification, passwright.Assessment):
        return _conclude(verification, as_json)
    status = terminal.conclude(verification.verdict, verification.as_json() if as_json else None)
    for note in verification.verdict.notes:
        terminal.warn(note)
    return status


@click.command("replay")
@click.argument("folder")
@flags_of(Options, "plugins")
@options.json_option
def replay_command(folder: str, plugins: list[str], as_json: bool) -> int:
    """Run a reproducer's step on its graph again. Exits with 1 while the fault is still there."""
    saved = read_reproducer(folder)
    with showing_progress():
        result = passwright.optimize(saved.model, passes=saved.pipeline, plugins=plugins, verify=False)
        verification = passwright.verify(saved.model, result.model, inputs=saved.inputs, tolerance=saved.tolerance)
    return _conclude(verification, as_json, saved.pipeline.strip())


def _conclude(verification: passwright.Verification, as_json: bool, step: str | None = None) -> int:
    outcome = Outcome(is_accepted=bool(verification), verification=verification)
    document = {"verdict": outcome.as_json(), **verification.as_json()}
    if verification.outcome == "different":
        document["culprit"] = {"step": step, "node": verification.first_node}
    return terminal.conclude(outcome, document if as_json else None)
