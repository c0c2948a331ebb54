"""The manifest of a split model: which files to run, in what order."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from passwright.base.file_formats import FileFormat, checked
from passwright.base.files import StrPath

FORMAT = FileFormat("passwright-split", 1, "manifest of a split model")
FILE_NAME = "manifest.json"


@dataclass(frozen=True)
class StageFile:
    file: str
    """Beside the manifest."""
    inputs: list[str]
    outputs: list[str]
    bytes: int
    """On disk, with any external data."""


@dataclass(frozen=True)
class Manifest:
    inputs: list[str]
    outputs: list[str]
    stages: list[StageFile]

    def as_json(self) -> dict[str, object]:
        return FORMAT.stamped(dataclasses.asdict(self))

    def save(self, folder: Path) -> None:
        FORMAT.write(folder / FILE_NAME, dataclasses.asdict(self))


def manifest_path(source: object) -> Path | None:
    """The manifest that the user means, given it or its folder. None for a model."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    if (path / FILE_NAME).is_file():
        return path / FILE_NAME
    return path if path.suffix.lower() == ".json" else None


def read_manifest(path: StrPath) -> Manifest:
    with FORMAT.reading(path) as document:
        manifest = checked(document, Manifest)
        _check_wiring(manifest, Path(path).parent)
    return manifest


def _check_wiring(manifest: Manifest, folder: Path) -> None:
    known = set(manifest.inputs)
    for stage in manifest.stages:
        if Path(stage.file).name != stage.file or not (folder / stage.file).is_file():
            raise ValueError(f"there is no stage '{stage.file}' beside it")
        if missing := [name for name in stage.inputs if name not in known]:
            raise ValueError(f"nothing before '{stage.file}' gives '{missing[0]}'")
        known.update(stage.outputs)
    if missing := [name for name in manifest.outputs if name not in known]:
        raise ValueError(f"no stage gives the output '{missing[0]}'")
