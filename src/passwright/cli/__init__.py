"""The `passwright` command."""

import gc
import importlib
import json
import sys
from collections.abc import Sequence
from typing import NoReturn, cast

import click

from passwright.base.errors import PasswrightError
from passwright.base.files_in_use import inputs_protected
from passwright.base.wording import printable
from passwright.cli.startup import import_onnx_ir_without_sympy, prepare_process

# Each command's module is imported only when it is called, as start-up time counts.
_COMMANDS = {
    "compile": "optimizing",
    "build": "shipping",
    "pack": "shipping",
    "optimize": "optimizing",
    "partition": "partitioning",
    "diagnose": "diagnosing",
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
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        return cast(click.Command, getattr(module, f"{cmd_name}_command"))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="passwright", prog_name="passwright")
def _passwright() -> None:
    """Optimise, verify, partition and run ONNX and PyTorch models.

    Exit status: 0 done, 1 missed (the results, the error budget or the coverage), 2 bad input or usage, 3 inconclusive.
    """


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        with inputs_protected():
            return int(_passwright.main(list(arguments), "passwright", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        message = error.format_message()
    except PasswrightError as error:
        from passwright.api.outcome import MISSES, outcome_of
        from passwright.cli import terminal
        from passwright.report.summary import Summary

        if isinstance(error, MISSES):
            return terminal.finish(Summary(outcome_of(error), None), as_json="--json" in arguments, report=None)
        message = str(error)
        click.echo(f"passwright: {printable(message)}", err=True)
    except click.Abort:
        click.echo("passwright: interrupted", err=True)
        return _INTERRUPTED
    if "--json" in arguments:
        click.echo(json.dumps({"error": message}))
    return _BAD_INPUT


def main() -> NoReturn:
    prepare_process()
    if len(sys.argv) > 2 and not {"-h", "--help"} & set(sys.argv):
        import_onnx_ir_without_sympy()
        gc.freeze()  # or each full collection would walk all that was imported
    status = execute(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
