"""Samples as people save them: `.npz` and `.npy` files, ONNX's `test_data_set_*`, and folders of any of these."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from passwright.base.errors import InputError, first_line
from passwright.base.files import StrPath, open_binary
from passwright.verification.executable import Values

_TENSOR_FILE = re.compile(r"input_\d+\.pb", re.IGNORECASE)


def sample_paths(path: StrPath, required: Collection[str]) -> list[Path]:
    """The samples at a path, in the order of their names. `required` are the names of the model's inputs."""
    if found := list(_samples_under(Path(path), required)):
        return found
    raise InputError(f"the folder {path} holds no samples: no .npz or .npy file, and no input_0.pb")


def read_sample(path: StrPath, required: Collection[str]) -> Values | tuple[np.ndarray, ...]:
    """The arrays of one sample, by name or, where the file has no names of the model's, by position."""
    if not Path(path).is_dir():
        return _read_file(Path(path), required)
    if not (files := _parts_of_one_sample(Path(path), required)):
        raise InputError(f"the folder {path} is not one sample; name a file in it")
    if files[0].suffix.lower() == ".npy":
        return {file.stem: _read_file(file, required)[0] for file in files}  # type: ignore[index]
    named = [_read_tensor(file) for file in files]
    return dict(named) if set(required) <= dict(named).keys() else tuple(array for _, array in named)


def write_npz(file: Any, arrays: Values) -> None:
    """Like `numpy.savez`, which can't take every name: "file" is one of its own arguments."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                storable = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)
                np.lib.format.write_array(member, array.astype(storable, copy=False), allow_pickle=False)


def _samples_under(path: Path, required: Collection[str]) -> Iterator[Path]:
    if not path.is_dir() or _parts_of_one_sample(path, required):
        yield path
        return
    for entry in _entries(path):
        if entry.suffix.lower() in (".npy", ".npz") or _parts_of_one_sample(entry, required):
            yield entry


def _parts_of_one_sample(folder: Path, required: Collection[str]) -> list[Path]:
    """The folder's files, if it has one for each input: `input_0.pb` and so on, or `NAME.npy`."""
    entries = _entries(folder) if folder.is_dir() else []
    arrays = [entry for entry in entries if entry.suffix.lower() == ".npy"]
    if required and set(required) <= {entry.stem for entry in arrays}:
        return arrays
    return [entry for entry in entries if _TENSOR_FILE.fullmatch(entry.name)]


def _entries(folder: Path) -> list[Path]:
    def with_numbers_in_order(entry: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name)

    try:
        return sorted((each for each in folder.iterdir() if not each.name.startswith(".")), key=with_numbers_in_order)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error


def _read_file(path: Path, required: Collection[str]) -> Values | tuple[np.ndarray, ...]:
    if path.suffix.lower() == ".pb":
        return (_read_tensor(path)[1],)
    with open_binary(path) as file:
        if not file.read(8).startswith((b"PK", np.lib.format.MAGIC_PREFIX)):
            raise InputError(
                f"{path} is not an .npz file, nor an .npy file; write one with numpy.savez(path, name=array)"
            )
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return (loaded,)
            arrays = dict(loaded)
        except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read the arrays in {path}: {first_line(error)}") from error
    positional = [f"arr_{number}" for number in range(len(arrays))]
    if arrays.keys() == set(positional) and arrays.keys().isdisjoint(required):
        return tuple(arrays[name] for name in positional)
    return arrays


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
