"""Samples as people save them: `.npz` and `.npy` files, ONNX's `test_data_set_*`, and folders of any of these."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from passwright.base.errors import LOG, InputError, first_line
from passwright.base.files import StrPath, open_binary
from passwright.base.wording import printable
from passwright.verification.executable import Values

_TENSOR_FILE = re.compile(r"input_\d+\.pb", re.IGNORECASE)
_ONE_FOLDER_EACH = "a folder with a file for each input is one sample, so give each sample a folder or an .npz file"


@dataclass(frozen=True)
class SampleFile:
    """The arrays of one sample, as they were read."""

    path: Path
    names: tuple[str, ...]
    arrays: tuple[np.ndarray, ...]
    is_ordered: bool
    """Whether their order says which input each is, if their names don't."""
    files: tuple[Path, ...] = ()
    """For a folder, the file of each."""

    def contents(self, required: Collection[str]) -> Values | tuple[np.ndarray, ...]:
        """The arrays by name or, where they don't have the names of the model's inputs, by position."""
        is_named = not self.is_ordered or set(required) <= set(self.names)
        if not is_named:
            return self.arrays
        for at, name in enumerate(self.names):
            if name in self.names[:at]:
                both = f"{self.files[self.names.index(name)]} and {self.files[at]}"
                raise InputError(f"{both} are both for '{name}'; {_ONE_FOLDER_EACH}")
        return dict(zip(self.names, self.arrays))

    def leave_out_all_but(self, inputs: Collection[str]) -> None:
        """Name the files of a folder that are for no input. Refuse one that may be a further sample."""
        used = {name: array for name, array in zip(self.names, self.arrays) if name in inputs}
        for file, name, array in zip(self.files, self.names, self.arrays):
            if name in inputs:
                continue
            alike = [each for each, other in used.items() if (other.dtype, other.ndim) == (array.dtype, array.ndim)]
            for each in alike:
                if len(used) == 1 or not name or name.startswith(each):
                    raise InputError(f"{file} is for no input, and may be another '{each}'; {_ONE_FOLDER_EACH}")
            LOG.warning(printable(f"{file} is left out, as the model has no input '{name}'"))


def sample_paths(path: StrPath, inputs: Collection[str]) -> list[Path]:
    """Find the samples at a path, in the order of their names. `inputs` are the names of the model's."""
    if found := list(_samples_under(Path(path), inputs)):
        return found
    raise InputError(f"the folder {path} holds no samples: no .npz or .npy file, and no input_0.pb")


def read_sample(path: StrPath, inputs: Collection[str]) -> SampleFile:
    """Read a file, or a folder with a file for each input."""
    if not (path := Path(path)).is_dir():
        return _read_file(path)
    if not (files := _parts_of_one_sample(path, inputs)):
        raise InputError(f"the folder {path} is not one sample; name a file in it")
    parts, are_tensors = list(map(_read_file, files)), files[0].suffix.lower() == ".pb"
    names = tuple(part.names[0] if are_tensors else part.path.stem for part in parts)
    sample = SampleFile(path, names, tuple(part.arrays[0] for part in parts), are_tensors, tuple(files))
    if not are_tensors or len(files) > len(inputs) or set(inputs) <= set(names):  # or they may go by position
        sample.leave_out_all_but(inputs)
    return sample


def write_npz(file: Any, arrays: Values) -> None:
    """Like `numpy.savez`, which can't take every name: "file" is one of its own arguments."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                storable = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)
                np.lib.format.write_array(member, array.astype(storable, copy=False), allow_pickle=False)


def _samples_under(path: Path, inputs: Collection[str]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if parts := _parts_of_one_sample(path, inputs):
        yield path
    for entry in _entries(path):
        if entry not in parts and (entry.suffix.lower() in (".npy", ".npz") or _parts_of_one_sample(entry, inputs)):
            yield from _samples_under(entry, inputs)


def _parts_of_one_sample(folder: Path, inputs: Collection[str]) -> list[Path]:
    """The folder's files, if it has one for each input: `input_0.pb` and so on, or `NAME.npy`."""
    entries = _entries(folder) if folder.is_dir() else []
    arrays = [entry for entry in entries if entry.suffix.lower() == ".npy"]
    tensors = [entry for entry in entries if _TENSOR_FILE.fullmatch(entry.name)]
    if not any(entry.stem in inputs for entry in arrays):
        return tensors
    if tensors:
        raise InputError(f"{arrays[0]} and {tensors[0]} belong to two samples; {_ONE_FOLDER_EACH}")
    return arrays


def _entries(folder: Path) -> list[Path]:
    def with_numbers_in_order(entry: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name)

    try:
        return sorted((each for each in folder.iterdir() if not each.name.startswith(".")), key=with_numbers_in_order)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error


def _read_file(path: Path) -> SampleFile:
    if path.suffix.lower() == ".pb":
        name, array = _read_tensor(path)
        return SampleFile(path, (name,), (array,), is_ordered=True)
    with open_binary(path) as file:
        if not file.read(8).startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
            raise InputError(
                f"{path} is not an .npz file, nor an .npy file; write one with numpy.savez(path, name=array)"
            )
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return SampleFile(path, ("",), (loaded,), is_ordered=True)
            arrays = dict(loaded)
            if len(arrays) < len(loaded.files):
                raise ValueError("two of them have one name")
        except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read the arrays in {path}: {first_line(error)}") from error
    positional = [f"arr_{number}" for number in range(len(arrays))]
    is_ordered = arrays.keys() == set(positional)
    names = tuple(positional if is_ordered else arrays)
    return SampleFile(path, names, tuple(arrays[name] for name in names), is_ordered)


def _read_tensor(path: Path) -> tuple[str, np.ndarray]:
    from google.protobuf.message import DecodeError

    import onnx

    with open_binary(path) as file:
        try:
            tensor = onnx.TensorProto.FromString(file.read())
            if tensor.external_data:
                raise ValueError("its data is in another file")
            return tensor.name, onnx.numpy_helper.to_array(tensor)
        except (DecodeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"cannot read {path} as an ONNX tensor: {first_line(error)}") from error
