"""`passwright diagnose`."""

from typing import Any

import click

import passwright
from passwright.api.options import DiagnoseOptions
from passwright.base.wording import counted, listed
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords
from passwright.verification.diagnosis import Diagnosis

_LISTED = 8


@click.command("diagnose")
@options.model_argument
@flags_of(DiagnoseOptions)
@options.tolerance_options
@options.json_option
@options.report_option
def diagnose_command(model: str, as_json: bool, report: str | None, **given: Any) -> None:
    """Rank the nodes by the error that each adds on a backend, and list each overflow with its cause."""
    options.check_outputs(model, None, report)
    with terminal.progress():
        found = passwright.diagnose(model, tolerance=options.tolerance(given), **keywords(DiagnoseOptions, given))
    if report is not None:
        from passwright.report.page import write_diagnosis

        write_diagnosis(model, found, report)
    for note in found.notes:
        terminal.warn(note)
    if as_json:
        terminal.print_json(found.as_json())
        return
    _print(found)
    if report is not None:
        terminal.say(f"wrote {report}")


def _print(found: Diagnosis) -> None:
    terminal.say(f"the error on {found.backend} is {found.error:.2g}")
    if found.in_context:
        terminal.say(
            f"'{found.in_context[0]}' is the first to go wrong, but only after {listed(found.in_context[1:], _LISTED)}"
        )
    if found.nodes:
        terminal.say()
        terminal.print_table(
            ("op", "nodes", "error"), [(each.op, len(each.nodes), f"{each.error:.2g}") for each in found.ops[:_LISTED]]
        )
        terminal.say()
    if found.layers:
        rows = [(each.node, each.op, each.format, f"{each.error:.2g}") for each in found.layers[: len(found.nodes)]]
        terminal.print_table(("layer", "op", "format", "error"), rows)
    elif found.nodes:
        terminal.print_table(
            ("node", "op", "error"), [(each.nodes[0], each.op, f"{each.error:.2g}") for each in found.nodes]
        )
    if found.overflows:
        terminal.say()
        terminal.say(f"{counted(len(found.overflows), 'overflow')} of float16, which ends at 65504:")
    for each in found.overflows[:_LISTED]:
        terminal.say(f"  {each.node} ({each.op}) reaches {each.peak:.3g}: {each.cause}")
    if len(found.overflows) > _LISTED:
        terminal.say(f"  and {len(found.overflows) - _LISTED:,} more, which --json and --report list")
