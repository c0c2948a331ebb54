"""`passwright split`."""

from pathlib import Path

import click

from passwright.base.wording import byte_size
from passwright.cli import options, terminal
from passwright.stages.manifest import read_manifest
from passwright.stages.splitting import split


@click.command("split")
@options.model_argument
@click.option("--output", "-o", metavar="FOLDER", help="A new folder for the stages. By default, NAME.stages here.")
@click.option("--max-size", metavar="200MB", help="The largest that a stage may be.")
@click.option("--stages", type=click.IntRange(1), metavar="N", help="How many stages to make.")
@options.json_option
def split_command(model: str, output: str | None, max_size: str | None, stages: int | None, as_json: bool) -> None:
    """Write an ONNX model as standalone stages, and a manifest that `run` takes."""
    if max_size is None and stages is None:
        raise click.UsageError("Give --max-size or --stages.")
    with terminal.progress() as show:
        show("splitting")
        path = split(model, output or f"{Path(model).stem}.stages", max_size=max_size, stages=stages)
    manifest = read_manifest(path)
    if as_json:
        terminal.print_json({"input": model, "manifest": str(path), **manifest.as_json()})
        return
    rows = [(stage.file, byte_size(stage.bytes), len(stage.inputs), len(stage.outputs)) for stage in manifest.stages]
    terminal.print_table(("stage", "size", "inputs", "outputs"), rows)
    terminal.say(f"wrote {path}")
