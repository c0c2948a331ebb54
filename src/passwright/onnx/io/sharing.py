"""Writing several models that share one file of weights, or of compiled code."""

import contextlib
import functools
import operator
import shutil
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.files import atomic_write, locked, scratch_name, writing_to
from passwright.base.files_in_use import note_output
from passwright.onnx.graph import weights
from passwright.onnx.io import writer


class SharingDrafts:
    """Files under their final names in a scratch folder, where they can be checked before they are published."""

    def __init__(self, folder: Path, targets: list[Path]) -> None:
        self._folder, self._targets = folder, targets

    def path_of(self, target: Path) -> Path:
        return self._folder / target.name

    def publish(self) -> None:
        """They can't be replaced at once. The old models go first, so that none ever names another's weights."""
        first = self._targets[0]
        with writing_to(first), locked(first):
            for target in (each for each in self._targets if each.exists()):
                shutil.copymode(target, self.path_of(target))
                target.unlink()
            shared = set(self._folder.iterdir()).difference(map(self.path_of, self._targets))
            for path in (*shared, *map(self.path_of, reversed(self._targets))):
                path.replace(first.with_name(path.name))


@contextlib.contextmanager
def drafted_together(models: Mapping[Path, ir.Model]) -> Iterator[SharingDrafts]:
    """The paths are in one folder. Each weight is stored once, in a file that is named after the first."""
    targets = list(models)
    first, leader = targets[0], models[targets[0]]
    compiled: dict[str, bytes] = leader.meta.get(writer.SHARED_FILES, {})
    for name in compiled:
        note_output(first.with_name(name), "the compiled code")
    for path in (*targets, *map(first.with_name, compiled)):
        if (owner := writer.other_reader(leader, path, targets)) is not None:
            raise InputError(f"cannot write {path}: {owner} keeps its weights there")
    folder, data = scratch_name(first.absolute()), writer.data_path(leader, targets).name
    sources = [*targets, *writer.sources(leader)]
    large = functools.reduce(operator.or_, map(writer.large_weights, models.values()))
    owners: dict[Hashable, ir.Value] = {}
    stored_as = {value: owners.setdefault(weights.content(tensor), value) for value, tensor in large.items()}
    try:
        with writing_to(first):
            folder.mkdir()
        offsets: dict[ir.Value, int] = {}
        if large:
            with atomic_write(folder / data, sources) as file:
                offsets = writer.write_data({value: large[value] for value in owners.values()}, file)
        contents = dict(compiled)
        for target, model in models.items():
            own = {value: offsets[stored_as[value]] for value in writer.large_weights(model)}
            contents[target.name] = writer.skeleton(model, data, own).SerializeToString()
        for name, content in contents.items():
            with atomic_write(folder / name, sources) as file:
                file.write(content)
        yield SharingDrafts(folder, targets)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
