"""`passwright build` and `passwright pack`."""

from pathlib import Path
from typing import Any

import click
import msgspec

import passwright
from passwright.api.options import Options
from passwright.base.wording import byte_size, counted, error_figure
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of, keywords
from passwright.cli.progress import showing_progress

_PACKING = ("inputs", "preprocess", "backend", "max_error", "metric")
_ENOUGH_DATA_SETS = 16


@click.command("build")
@click.argument("file", default="passwright.toml")
@click.option("--target", "-t", "targets", multiple=True, metavar="NAME", help="Build only this one. Repeatable.")
@click.option("--force", is_flag=True, help="Build a target even if it is up to date.")
@options.json_option
@options.report_option
def build_command(file: str, targets: tuple[str, ...], force: bool, as_json: bool, report: str | None) -> int:
    """Make each target of a project file, and end with a table of them. FILE is passwright.toml by default."""
    options.check_outputs(file, None, report=report)
    with showing_progress():
        built = passwright.build(file, targets, force=force)
    if report is not None:
        from passwright.report.page import write_project

        write_project(file, built, report)
    if as_json:
        terminal.print_json({"targets": msgspec.json.decode(msgspec.json.encode(built))})
    else:
        _print_targets(built)
    return min((each.exit_status for each in built if each.exit_status), default=0)


def _print_targets(built: list[passwright.BuiltTarget]) -> None:
    for each in (each for each in built if each.level != "pass"):
        terminal.say(f"{each.name}: {each.level.upper()}  {each.verdict}")
        terminal.say(f"  next  {each.next_step}")
        terminal.say()
    rows = [
        (
            each.name,
            each.level.upper(),
            "" if each.error is None else error_figure(each.error),
            "" if each.seconds is None else round(each.seconds * 1e6),
            "" if each.size is None else byte_size(each.size),
            f"{each.files[0]}{', up to date' if each.was_up_to_date else ''}" if each.files else "",
        )
        for each in built
    ]
    terminal.print_table(("target", "verdict", "error", "estimated µs", "size", "file"), rows)


@click.command("pack")
@click.argument("model", metavar="BUILT")
@click.option("--original", required=True, metavar="MODEL", help="The model that it was built from.")
@click.option("--output", "-o", required=True, metavar="FOLDER", help="A new or empty folder.")
@flags_of(Options, *_PACKING, required=("inputs",))
@options.json_option
def pack_command(model: str, original: str, output: str, as_json: bool, **given: Any) -> None:
    """Write a folder that checks and times a built model on the real device."""
    with showing_progress():
        folder = passwright.pack(model, original=original, output=output, **keywords(Options, given, *_PACKING))
    count = sum(1 for _ in folder.glob("test_data_set_*"))
    if as_json:
        terminal.print_json({"input": model, "output": output, "data_sets": count})
        return
    terminal.say(f"wrote {output}, with {counted(count, 'data set')} of your inputs")
    terminal.say(f"  next  copy it to the device and run `python {Path(output, 'check.py')}` there")
    terminal.say(f"  then  copy it back, and `passwright verify {original} {output}` judges what the device gave")
    if count < _ENOUGH_DATA_SETS:
        terminal.warn(f"with fewer than {_ENOUGH_DATA_SETS} inputs, `verify` may find too few to vouch for the next")
