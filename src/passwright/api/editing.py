"""The first stage of `optimize`: the edits that the user asks for, each checked against the model before it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from passwright.api.job import Job
from passwright.base.errors import InputError
from passwright.base.files import StrPath
from passwright.base.wording import as_names
from passwright.passes.base import Pass
from passwright.passes.catalog import Catalog
from passwright.passes.pipeline import Pipeline, Result
from passwright.verification.edits import Edit, EditTrial, check_edit
from passwright.verification.harness import Harness

if TYPE_CHECKING:
    from passwright.verification.verifier import Verifier


def requested_edits(
    catalog: Catalog,
    *,
    custom_ops: StrPath | Iterable[StrPath] = (),
    outputs: Sequence[str] | None = None,
    keep_inputs: Sequence[str] = (),
    dynamic_shapes: Mapping[str, Sequence[int | str]] | None = None,
    fix_shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    freeze_inputs: bool = False,
    channels_last: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    opset: int | None = None,
    ir_version: int | None = None,
    external_data: bool | None = None,
) -> list[Pass]:
    """The passes for these arguments of `optimize`, in an order in which all names and axes are the original's."""
    libraries = tuple(map(str, [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops))
    wanted = {
        "use_custom_ops": libraries or None,
        "keep_outputs": None if outputs is None else as_names(outputs),
        "keep_inputs": as_names(keep_inputs) or None,
        "dynamic_shapes": {name: tuple(shape) for name, shape in (dynamic_shapes or {}).items()} or None,
        "fix_shapes": {name: tuple(map(int, shape)) for name, shape in (fix_shapes or {}).items()} or None,
        "fix_dimensions": dict(dims or {}) or None,
        "freeze_inputs": freeze_inputs or None,
        "channels_last": as_names(channels_last) or None,
        "rename": dict(rename or {}) or None,
        "upgrade_opset": opset,
        "set_ir_version": ir_version,
        "store_weights": external_data,
    }
    edits = []
    for name, option in wanted.items():
        if option is not None:
            kind: Any = catalog.entries().get(name)
            if kind is None:
                raise InputError(f"'{name}' is for ONNX models only")
            edits.append(kind() if name == "freeze_inputs" else kind(option))
    return edits


def toward_opset(passes: Sequence[Pass], opset: int | None, model: Any, catalog: Catalog) -> list[Pass]:
    """The passes, with the one that `opset` stands for turned round if the model's own opset is newer."""
    if opset is None or opset >= model.opset_imports.get("", opset):
        return list(passes)
    downgrade: Any = catalog.find("downgrade_opset")
    return [downgrade(opset) if each.name == "upgrade_opset" else each for each in passes]


def edited(
    job: Job, edits: Sequence[Pass], model: Any, verifier_of: Callable[[Harness], Verifier] | None, *, copy: bool
) -> tuple[Result, str | None]:
    """Make the edits, and say what leaves them in doubt, if anything. Without `verifier_of`, none is checked."""
    result, doubt = job.run(Pipeline([]), model, copy=copy), None
    for edit in edits:
        is_checked = verifier_of is not None and isinstance(edit, Edit)
        step = job.run(Pipeline([edit]), result.model, copy=is_checked)
        if verifier_of is not None and isinstance(edit, Edit) and step.changed:
            before = job.frontend.harness(result.model)
            doubt = check_edit(edit, EditTrial(before, before.rewritten(step.model), verifier_of)) or doubt
        result = dataclasses.replace(
            step,
            changed=result.changed or step.changed,
            trace=result.trace + step.trace,
            notes=result.notes + step.notes,
        )
    return result, doubt
