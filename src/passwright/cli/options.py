"""The flags that several commands share and that no function has, and the check of their output files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from passwright.base.errors import InputError
from passwright.base.files import check_writable, is_same_file
from passwright.base.files_in_use import note_output
from passwright.cli.flags import together

if TYPE_CHECKING:
    from passwright.verification.tolerance import Tolerance

model_argument = click.argument("model", metavar="IN")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
report_option = click.option("--report", metavar="FILE.html", help="Write a self-contained page about the run.")
save_plan_option = click.option("--save-plan", metavar="FILE.json", help="Write the plan.")
tolerance_options = together(
    click.option("--rtol", type=float, help="Relative tolerance. By default it follows the dtype."),
    click.option("--atol", type=float, help="Absolute tolerance. By default it follows each tensor's scale."),
)


def tolerance(given: dict[str, Any]) -> Tolerance | None:
    if given["rtol"] is None and given["atol"] is None:
        return None
    from passwright.verification.tolerance import Tolerance

    return Tolerance(given["rtol"], given["atol"])


def check_outputs(model: str, output: str | None, *, may_export: bool = False, **others: str | None) -> None:
    """Refuse, before any work, what can't be written. Only the `output` may replace a file that is read: the model."""
    is_program, gives_program = (Path(path).suffix.lower() == ".pt2" for path in (model, output or model))
    if is_program != gives_program and not (may_export and is_program):
        raise InputError(f"{output} must be in the format of {model}: only compile converts, and only to ONNX")
    if output:
        check_writable(output)
        note_output(output, "the model", may_be_read=is_same_file(model, output))
    for what, path in others.items():
        if path:
            check_writable(path)
            note_output(path, f"the {what}")
