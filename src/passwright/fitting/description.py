"""What a built model says of itself, in its metadata. It holds no sample and no path."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from passwright.backends.device import Device
from passwright.backends.names import runtime_named
from passwright.backends.toolchains.interface import Cost
from passwright.base.errors import InputError
from passwright.base.file_formats import checked
from passwright.base.files import StrPath, contents_digest
from passwright.measuring.inputs.case import Case, feed_digest
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.walk import all_graphs
from passwright.onnx.io import reader, writer
from passwright.planning.tables.reader import table_names
from passwright.verification.inputs.padding import Padding

KEY, _VERSION = "passwright.build", 1
_DESIGNATION = re.compile(r"[\w-]+(:\w+)?")
"""A name and a chip. A model is data, so it may not name a file to read or a library to load."""


class Promise(msgspec.Struct, frozen=True, kw_only=True):
    """The budget of an inexact model, and what it was held to that on."""

    metric: str | None
    """As `--metric` takes it. None for the L2 distance, and for a function of the user's."""
    unit: str
    max_error: float
    error: float
    holds_for: tuple[str, ...]
    """The ways in which the samples were varied."""
    holds_whole_ranges: bool
    is_quantised: bool
    samples: str | None
    """One digest of all the user's samples, by which `verify` tells whether it is given new ones."""


class Description(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION
    structure: str
    """A digest of the graph. If another tool changes that, the description no longer counts."""
    original: str
    """A digest of the model that it was built from."""
    devices: list[str]
    """In words."""
    backends: list[str] | None
    """As `--backend` takes them. None if that would take a file or further options."""
    versions: dict[str, str]
    settings: dict[str, Any]
    promise: Promise | None = None
    cost: Cost | None = None
    padding: Padding | None = None
    graph: str = ""
    """Its name among the graphs of its job."""
    prefill_tokens: int | None = None
    sizes: dict[str, dict[str, int]] = {}
    """By name, the dimensions of each graph that was built for one of several sizes."""
    compiled: str | None = None
    """The SHA-256 of the vendor's file that was made from it, if it lies beside one."""

    def write(self, model: ir.Model) -> None:
        model.metadata_props[KEY] = msgspec.json.encode(self, order="deterministic").decode()


def description_of(model: object) -> Description | None:
    """None for a model that has none, or that was changed since."""
    if not isinstance(model, ir.Model) or KEY not in model.metadata_props:
        return None
    try:
        document = json.loads(model.metadata_props[KEY])
        if (version := document["version"]) <= _VERSION:
            found = checked(document, Description)
            if not all(map(_DESIGNATION.fullmatch, found.backends or ())):
                raise ValueError("a backend is more than a name and a chip")
            return found if found.structure == structure_digest(model) else None
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"'{KEY}' in the model's metadata is damaged: {error}") from error
    raise InputError(f"the model was built with format version {version}; this passwright reads up to {_VERSION}")


def given_path(compiled: StrPath) -> Path:
    """Where the ONNX model lies that a vendor's file was made from."""
    return Path(f"{os.fspath(compiled)}.onnx")


def runnable(model: Any) -> Any:
    """For a vendor's file, which only a device runs, the ONNX model that was written beside it. Else the model."""
    if not isinstance(model, str | os.PathLike) or not (given := given_path(model)).is_file():
        return model
    description = description_of(reader.read(given))
    if description is None or description.compiled is None:
        return model
    if description.compiled != contents_digest([Path(model)]):
        raise InputError(f"{model} is not the file that was compiled from {given}; build it again")
    return given


def structure_digest(model: ir.Model) -> str:
    ops = sorted(node.op_type for graph in all_graphs(model) for node in graph if node.op_type != "Constant")
    edges = names_of([*model.graph.inputs, *model.graph.outputs])
    return hashlib.sha256(json.dumps([ops, edges]).encode()).hexdigest()[:32]


def original_digest(model: ir.Model, *, is_file: bool) -> str:
    """The SHA-256 of the model's files, one after another, or else a digest of the graph and its weights."""
    if not is_file or not (paths := writer.sources(model)):
        return f"graph:{writer.model_digest(model, with_weights=True)}"
    return f"sha256:{contents_digest(dict.fromkeys(paths))}"


def samples_digest(cases: Iterable[Case]) -> str:
    return hashlib.sha256(b"".join(sorted(feed_digest(case.feed) for case in cases if case.is_sample))).hexdigest()[:32]


def designations(devices: Sequence[Device], given: object) -> list[str] | None:
    """The words that name these devices again, which the user named as `given`. None if there are none for one."""
    words = list(given) if isinstance(given, list | tuple) else [given] * len(devices)
    found = [_designation(device, word) for device, word in zip(devices, words)]
    return None if None in found else list(map(str, found))


def _designation(device: Device, given: object) -> str | None:
    if not device.has_runtime:
        return given.lower() if isinstance(given, str) and given.lower() in table_names() else None
    runtime, chip = device.runtime, device.chip.name.removeprefix("chip ")
    # A toolchain places the file's nodes by itself, so a table that restricted it has done its work.
    if runtime.toolchain is None and device.parts[0] is not runtime:
        return None
    for word in filter(_DESIGNATION.fullmatch, (f"{runtime.name}:{chip}", runtime.name, f"onnxruntime:{runtime.name}")):
        try:
            if (named := runtime_named(word)) is not None and named.cache_identity() == runtime.cache_identity():
                return word
        except InputError:
            continue
    return None
