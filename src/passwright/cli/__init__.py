"""The `passwright` command."""

import gc
import importlib
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from passwright.base.errors import PasswrightError
from passwright.base.wording import printable

# Each command's module is imported only when it is called, as start-up time counts.
_COMMANDS = {
    "compile": "optimizing",
    "optimize": "optimizing",
    "partition": "partitioning",
    "run": "running",
    "bench": "running",
    "split": "splitting",
    "verify": "verifying",
    "replay": "verifying",
    "passes": "listing",
}
_BAD_INPUT, _INTERRUPTED = 2, 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}"), f"{cmd_name}_command"
        )
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="passwright", prog_name="passwright")
def _passwright() -> None:
    """Optimise, verify, partition and run ONNX and PyTorch models.

    Exit status: 0 done, 1 results differ, 2 bad input or usage, 3 verification was inconclusive.
    """


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        return int(_passwright.main(list(arguments), "passwright", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        message = error.format_message()
    except PasswrightError as error:
        message = str(error)
        click.echo(f"passwright: {printable(message)}", err=True)
    except click.Abort:
        click.echo("passwright: interrupted", err=True)
        return _INTERRUPTED
    if "--json" in arguments:
        click.echo(json.dumps({"error": message}))
    return _BAD_INPUT


def main() -> NoReturn:
    # A model is a great many objects that live to the end, and NumPy is asked for no linear algebra.
    gc.set_threshold(200_000, 10, 10)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    status = execute(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
