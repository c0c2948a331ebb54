"""`passwright split`."""

from pathlib import Path
from typing import Any

import click

from passwright.api.options import Options
from passwright.api.splitting import split_and_verify
from passwright.base.wording import byte_size
from passwright.cli import options, terminal
from passwright.cli.flags import flags_of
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
def split_command(
    model: str, output: str | None, max_size: str | None, stages: int | None, as_json: bool, **given: Any
) -> None:
    """Write an ONNX model as standalone stages, and a manifest that `run` takes."""
    if max_size is None and stages is None:
        raise click.UsageError("Give --max-size or --stages.")
    with terminal.progress() as show:
        show("splitting")
        folder = output or f"{Path(model).stem}.stages"
        path, verdict = split_and_verify(
            model, folder, max_size, stages, given["verify"], given["inputs"] or None, given["balance"]
        )
    manifest = read_manifest(path)
    if as_json:
        terminal.print_json(
            {
                "input": model,
                "manifest": str(path),
                **manifest.as_json(),
                "verification": None if verdict is None else verdict.as_json(),
            }
        )
        return
    rows = [(stage.file, byte_size(stage.bytes), len(stage.inputs), len(stage.outputs)) for stage in manifest.stages]
    terminal.print_table(("stage", "size", "inputs", "outputs"), rows)
    if verdict is not None:
        terminal.say(f"verification: {verdict}")
    terminal.say(f"wrote {path}")
