"""`split`: write a model as stages that each fit in memory."""

import functools
from pathlib import Path
from typing import Any, Literal

from passwright.api.timing import node_seconds
from passwright.api.verifying import verify
from passwright.base.errors import InputError
from passwright.base.files import StrPath, atomic_folder, check_folder
from passwright.frontend.interface import frontend_of
from passwright.sources.hub import model_file
from passwright.stages.manifest import FILE_NAME
from passwright.stages.splitting import parse_size, write_stages
from passwright.verification.verdict import Verification, refuse_unless_acceptable


def split(
    model: Any,
    folder: StrPath,
    *,
    max_size: int | str | None = None,
    stages: int | None = None,
    verify: bool = True,
    inputs: object = None,
    balance: Literal["size", "time"] = "size",
) -> Path:
    """Write the model as stages in a new folder, and return the path of their manifest, which `Runner` takes.

    Give `max_size`, in bytes or as text such as "200MB", or the number of `stages`, or both.
    The stages are about equal in size or, with `balance="time"`, in their measured time on the first of the inputs.
    A weight that several stages read is written into each. Weights are streamed, so the model may exceed memory.
    The stages are verified, on `inputs` or on generated ones, before the folder takes its name.
    """
    return split_and_verify(model, folder, max_size, stages, verify, inputs, balance)[0]


def split_and_verify(
    model: Any,
    folder: StrPath,
    max_size: int | str | None,
    stages: int | None,
    verified: bool,
    inputs: object,
    balance: str,
) -> tuple[Path, Verification | None]:
    if max_size is None and stages is None:
        raise InputError("give the largest size of a stage, or the number of stages")
    if stages is not None and stages < 1:
        raise InputError(f"there must be 1 or more stages, not {stages}")
    if balance not in ("size", "time"):
        raise InputError(f"stages can be balanced by 'size' or 'time', not {balance!r}")
    timer = functools.partial(node_seconds, inputs=inputs) if balance == "time" else None
    limit = parse_size(max_size) if isinstance(max_size, str) else max_size
    check_folder(folder)
    model = model_file(model)
    if (frontend := frontend_of(model)).name != "onnx":
        raise InputError("only ONNX models can be split")
    verdict = None
    with atomic_folder(folder) as scratch:
        write_stages(frontend.open(model, private=True), scratch, limit, stages, timer)
        if verified:
            refuse_unless_acceptable(verdict := verify(model, scratch / FILE_NAME, inputs=inputs))
    return Path(folder, FILE_NAME), verdict
