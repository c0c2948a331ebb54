"""`passwright diagnose`."""

from typing import Any

import click

import passwright
from passwright.api.options import DiagnoseOptions
from passwright.base.wording import counted, listed
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords
from passwright.cli.progress import showing_progress

_LISTED = 8


@click.command("diagnose")
@options.model_argument
@flags_of(DiagnoseOptions)
@options.tolerance_options
@options.json_option
@options.report_option
def diagnose_command(model: str, as_json: bool, report: str | None, **given: Any) -> None:
    """Rank the nodes by the error that each adds on a backend, and list each overflow with its cause."""
    options.check_outputs(model, None, report=report)
    with showing_progress():
        found = passwright.diagnose(model, tolerance=options.tolerance(given), **keywords(DiagnoseOptions, given))
    if report is not None:
        from passwright.report.page import write_diagnosis

        write_diagnosis(model, found, report)
    terminal.conclude(found.outcome, found.as_json() if as_json else None)
    if not as_json:
        _print(found)
    if not as_json and report is not None:
        terminal.say(f"wrote {report}")
    for note in found.notes:
        terminal.warn(note)


def _print(found: passwright.Diagnosis) -> None:
    if found.in_context:
        terminal.say()
        terminal.say(f"'{found.in_context[0]}' is right alone, and wrong after {listed(found.in_context[1:], _LISTED)}")
    if found.nodes:
        terminal.say()
        by_op = [(each.op, len(each.nodes), f"{each.error:.2g}") for each in found.ops[:_LISTED]]
        terminal.print_table(("op", "nodes", "error"), by_op)
        terminal.say()
    if found.layers:
        rows = [(each.node, each.op, each.format, f"{each.error:.2g}") for each in found.layers[: len(found.nodes)]]
        terminal.print_table(("layer", "op", "format", "error"), rows)
    elif found.nodes:
        terminal.print_causes(found.nodes)
        terminal.say(f"these are the worst {len(found.nodes):,} of {counted(found.node_count, 'node')}")
    if found.overflows:
        terminal.say()
        terminal.say(f"{counted(len(found.overflows), 'overflow')} of float16, which ends at 65504:")
    for each in found.overflows[:_LISTED]:
        terminal.say(f"  {each.node} ({each.op}) reaches {each.peak:.3g}: {each.cause}")
    if len(found.overflows) > _LISTED:
        terminal.say(f"  and {len(found.overflows) - _LISTED:,} more, which --json and --report list")
