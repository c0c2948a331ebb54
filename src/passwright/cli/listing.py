"""`passwright passes`."""

import dataclasses
from typing import Any

import click

from passwright.api.options import Options
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of
from passwright.cli.progress import showing_progress
from passwright.passes.catalog import Catalog
from passwright.passes.pipeline import Pipeline
from passwright.passes.rules import Rule


@click.command("passes")
@click.option("--ir", type=click.Choice(["onnx", "fx"], case_sensitive=False), default="onnx", help="For which IR.")
@flags_of(Options, "plugins")
@options.json_option
def passes_command(ir: str, plugins: list[str], as_json: bool) -> None:
    """List the passes, rules and pipelines that --passes can name."""
    with showing_progress():
        entries = [describe(name, entry) for name, entry in Catalog(ir, plugins).entries().items()]
    if as_json:
        terminal.print_json({"passes": entries})
        return
    for entry in entries:
        shown = ", ".join(f"{name}={default}" for name, default in entry["options"].items())
        terminal.say(f"{entry['name']}({shown})" if shown else entry["name"])
        terminal.say(f"    {entry['kind']}: {entry['summary']}")


def describe(name: str, entry: Any) -> dict[str, Any]:
    fields = dataclasses.fields(entry) if dataclasses.is_dataclass(entry) else ()
    is_rule = issubclass(entry if isinstance(entry, type) else type(entry), Rule)
    summary = str(entry) if isinstance(entry, Pipeline) else " ".join((entry.__doc__ or "").split("\n\n")[0].split())
    return {
        "name": name,
        "kind": "rule" if is_rule else "pipeline" if isinstance(entry, Pipeline) else "pass",
        "options": {f.name: "..." if f.default is dataclasses.MISSING else repr(f.default) for f in fields},
        "summary": summary,
    }
