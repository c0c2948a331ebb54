"""Options that several commands share, parsed into the arguments of the public functions."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from passwright.base.errors import InputError
from passwright.base.files import check_writable
from passwright.planning.assign import AIMS

if TYPE_CHECKING:
    from passwright.verification.tolerance import Tolerance

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


_NUMBER = re.compile(r"[0-9]{1,18}")


def _shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for each in given:
        name, _equals, dims = each.rpartition("=")
        sizes = [size for size in re.split(r"[\s,xX]+", dims.strip(" []()")) if size]
        if not name or not all(map(_NUMBER.fullmatch, sizes)):
            raise click.BadParameter(f"write NAME=1,3,224,224, not {each!r}")
        shapes[name.strip()] = tuple(map(int, sizes))
    return shapes


def _open_shapes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, tuple[int | str, ...]]:
    shapes = {}
    for each in given:
        name, _equals, dims = each.rpartition("=")
        sizes = [size for size in re.split(r"[\s,]+", dims.strip(" []()")) if size]
        if not name or not all(_NUMBER.fullmatch(size) or size.isidentifier() for size in sizes):
            raise click.BadParameter(f"write NAME=N,3,224,224, with a name for each dynamic size, not {each!r}")
        shapes[name.strip()] = tuple(size if size.isidentifier() else int(size) for size in sizes)
    return shapes


def _pairs(_: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [(key.strip(), value.strip()) for key, _equals, value in (each.rpartition("=") for each in given)]
    if not all(map(all, pairs)):
        raise click.BadParameter(f"write {parameter.metavar}")
    if len(dict(pairs)) < len(set(pairs)):
        raise click.BadParameter("one name is given two values")
    return dict(pairs)


def _sizes(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    pairs = _pairs(context, parameter, tuple(names_in(context, parameter, given)))
    if not all(map(_NUMBER.fullmatch, pairs.values())):
        raise click.BadParameter("write NAME=SIZE, with a whole number")
    return {name: int(size) for name, size in pairs.items()}


def _pins(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in each for each in given):
        raise click.BadParameter("write PATTERN=BACKEND")
    return {pattern: backend for pattern, _equals, backend in (each.rpartition("=") for each in given)}


def names_in(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name.strip() for each in given for name in each.split(",") if name.strip()]


def _groups(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[list[str]]:
    return [names_in(context, parameter, (each,)) for each in given]


def shape_option(flag: str, name: str, explanation: str) -> Decorator:
    return click.option(flag, name, multiple=True, callback=_shapes, metavar="NAME=1,3,224,224", help=explanation)


def backend_option(*, required: bool) -> Decorator:
    explanation = "A runtime, a table or TABLE@RUNTIME. Repeat it, in order of priority."
    return click.option("--backend", "-b", multiple=True, required=required, metavar="B", help=explanation)


model_argument = click.argument("model", metavar="IN")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
report_option = click.option("--report", metavar="FILE.html", help="Write a self-contained page about the run.")
plugin_option = click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="Run this file; its rules and passes become names."
)
inputs_option = click.option("--inputs", multiple=True, metavar="FEED.npz", help="Verify on these inputs. Repeatable.")
verification_options = together(
    inputs_option,
    shape_option("--shape", "shapes", "Generate this input in this shape. Repeatable."),
    click.option("--rtol", type=float, help="Relative tolerance. By default it follows the dtype."),
    click.option("--atol", type=float, help="Absolute tolerance. By default it follows each tensor's scale."),
    click.option("--timeout", type=float, metavar="SECONDS", help="How long one run of a model may take."),
)
custom_ops_option = click.option(
    "--custom-ops", multiple=True, metavar="LIBRARY", help="Have onnxruntime load these ops to verify. Repeatable."
)
fix_shape_option = shape_option("--fix-shape", "fix_shapes", "Give an input a fixed shape. Repeatable.")
editing_options = together(
    click.option(
        "--keep-output", "outputs", multiple=True, metavar="VALUE", help="Keep only these outputs. Repeatable."
    ),
    click.option(
        "--keep-input", "keep_inputs", multiple=True, metavar="VALUE", help="Make this value an input. Repeatable."
    ),
    click.option(
        "--dynamic",
        "dynamic_shapes",
        multiple=True,
        callback=_open_shapes,
        metavar="NAME=N,3,224,224",
        help="Give an input a shape with dynamic sizes. Repeatable.",
    ),
    fix_shape_option,
    click.option(
        "--dim",
        "dims",
        multiple=True,
        callback=_sizes,
        metavar="NAME=SIZE",
        help="Fix a named dimension everywhere. Repeatable.",
    ),
    click.option("--freeze-inputs", is_flag=True, help="Make inputs that have defaults constants."),
    click.option("--channels-last", multiple=True, metavar="NAME", help="Take or give this image as NHWC. Repeatable."),
    click.option(
        "--rename", multiple=True, callback=_pairs, metavar="OLD=NEW", help="Rename an input or output. Repeatable."
    ),
    click.option("--opset", type=int, metavar="N", help="Convert the model to this opset, newer or older."),
    click.option("--ir-version", type=int, metavar="N", help="Set the IR version."),
    click.option(
        "--external-data/--no-external-data",
        default=None,
        help="Write the weights beside the model, or into it. By default, as they came.",
    ),
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "float16", "float32"], case_sensitive=False),
    help="Compute in float16 as far as the backend needs, wherever the budget allows, or nowhere.",
)
no_verify_option = click.option("--no-verify", is_flag=True, help="Don't compare the results.")
planning_options = together(
    click.option("--pin", multiple=True, callback=_pins, metavar="PATTERN=B", help="Put these nodes or modules on B."),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Keep these nodes or modules on the fallback."),
    click.option("--together", multiple=True, callback=_groups, metavar="A,B", help="Never part these ops or nodes."),
    click.option(
        "--min-size", type=click.IntRange(1), default=1, metavar="N", help="Make no partition of fewer nodes."
    ),
    click.option("--require-all", is_flag=True, help="Fail unless every node goes to a backend."),
    click.option(
        "--minimize",
        type=click.Choice(AIMS, case_sensitive=False),
        help="Place nodes among the backends by this aim, not by priority.",
    ),
    click.option("--save-plan", metavar="FILE.json", help="Write the plan."),
)
PLANNING = ("pin", "exclude", "together", "min_size", "require_all", "minimize")
"""Those of the planning options that are arguments of `partition`."""


def tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    if rtol is None and atol is None:
        return None
    from passwright.verification.tolerance import Tolerance

    return Tolerance(rtol, atol)


def check_outputs(model: str, output: str | None, *others: str | None) -> None:
    """Refuse, before any work, what can't be written, and what would overwrite a model with something else."""
    if output is not None and (Path(model).suffix.lower() == ".pt2") != (Path(output).suffix.lower() == ".pt2"):
        raise InputError(f"{output} must be in the format of {model}: passwright does not convert between the two")
    taken = {os.path.realpath(path) for path in (model, output) if path is not None}
    for path in (output, *others):
        if path is not None:
            check_writable(path)
    for path in filter(None, others):
        if os.path.realpath(path) in taken:
            raise InputError(f"{path} is given for two different files")
        taken.add(os.path.realpath(path))
