"""`passwright split`."""

from pathlib import Path
from typing import Any

import click

from passwright.api.options import Options
from passwright.api.outcome import Outcome
from passwright.api.splitting import split_and_verify
from passwright.base.progress import report_progress
from passwright.base.wording import byte_size
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of
from passwright.cli.progress import showing_progress
from passwright.stages.manifest import read_manifest


@click.command("split")
@options.model_argument
@click.option("--output", "-o", metavar="FOLDER", help="A new folder for the stages. By default, NAME.stages here.")
@click.option("--max-size", metavar="200MB", help="The largest that a stage may be.")
@click.option("--stages", type=click.IntRange(1), metavar="N", help="How many stages to make.")
@click.option(
    "--balance",
    type=click.Choice(["size", "time"], case_sensitive=False),
    default="size",
    help="Make the stages equal in bytes, or in measured time.",
)
@flags_of(Options, "inputs", "verify")
@options.json_option
def split_command(model: str, output: str | None, as_json: bool, **given: Any) -> None:
    """Write an ONNX model as standalone stages, and a manifest that `run` takes."""
    limits = given["max_size"], given["stages"]
    if limits == (None, None):
        raise click.UsageError("Give --max-size or --stages.")
    with showing_progress():
        report_progress("splitting")
        folder = output or f"{Path(model).stem}.stages"
        inputs = given["inputs"] or None
        path, verdict = split_and_verify(model, folder, *limits, given["verify"], inputs, given["balance"])
    manifest = read_manifest(path)
    outcome = Outcome(verification=verdict)
    if as_json:
        verification = None if verdict is None else verdict.as_json()
        document = {"verdict": outcome.as_json(), "input": model, "manifest": str(path), "verification": verification}
        terminal.conclude(outcome, document | manifest.as_json())
        return
    terminal.conclude(outcome)
    terminal.say()
    rows = [(stage.file, byte_size(stage.bytes), len(stage.inputs), len(stage.outputs)) for stage in manifest.stages]
    terminal.print_table(("stage", "size", "inputs", "outputs"), rows)
    terminal.say()
    terminal.say(f"wrote {path}")
