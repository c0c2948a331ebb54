"""Arrays as people save them: NumPy's, PyTorch's, ONNX's and Qualcomm's files, and folders of any of these."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from passwright.base.errors import LOG, InputError, first_line, missing_extra
from passwright.base.files import StrPath, open_binary, read_lines
from passwright.base.wording import printable
from passwright.verification.executable import Values

_TENSOR_FILE = re.compile(r"input_\d+\.pb", re.IGNORECASE)
ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".raw", ".safetensors")
DEEPEST = 4
"""Folders by class are searched so far down. It also ends a loop of links."""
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
    is_raw: bool = False
    """Whether the arrays are bytes, which only a model's inputs can give a type and a shape."""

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
    raise InputError(f"the folder {path} holds no samples: no {', '.join(ARRAY_SUFFIXES)} file, and no input_0.pb")


def class_of(sample: Path, root: Path) -> str | None:
    """The name of the folder by class that a sample lies in, under the folder that the user gave."""
    parts = sample.relative_to(root).parts
    return parts[0] if len(parts) > 1 else None


def read_samples(path: Path, inputs: Collection[str]) -> list[SampleFile]:
    """Read a file, which may list several samples, or a folder with a file for each input."""
    if path.is_dir():
        return [_read_folder(path, inputs)]
    if path.suffix.lower() in (".pt", ".pth"):
        return _read_torch_file(path)
    return _read_input_list(path) if is_input_list(path) else [_read_file(path)]


def read_sample(path: StrPath, inputs: Collection[str]) -> SampleFile:
    """Like `read_samples`, for where there must be just one."""
    first, *others = read_samples(Path(path), inputs)
    if others:
        raise InputError(f"{path} holds {1 + len(others)} samples, and one call takes one")
    return first


def is_input_list(path: Path) -> bool:
    """Whether it is a text that names a sample's `.raw` files on each line, as for `qnn-net-run`."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    return bool(lines := _listed_lines(path)) and all(line.lower().endswith(".raw") for line in lines)


def entries_in(folder: Path) -> list[Path]:
    """Its files and folders, less the hidden ones, with the numbers in their names in order."""

    def with_numbers_in_order(entry: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name)

    try:
        return sorted((each for each in folder.iterdir() if not each.name.startswith(".")), key=with_numbers_in_order)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error


def _read_folder(path: Path, inputs: Collection[str]) -> SampleFile:
    if not (files := _parts_of_one_sample(path, inputs)):
        raise InputError(f"the folder {path} is not one sample; name a file in it")
    parts, are_tensors = list(map(_read_file, files)), files[0].suffix.lower() == ".pb"
    names = tuple(part.names[0] if are_tensors else part.path.stem for part in parts)
    sample = SampleFile(
        path, names, tuple(part.arrays[0] for part in parts), are_tensors, tuple(files), parts[0].is_raw
    )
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


def _samples_under(path: Path, inputs: Collection[str], depth: int = 0) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if parts := _parts_of_one_sample(path, inputs):
        yield path
    entries = [entry for entry in entries_in(path) if entry not in parts]
    found = [
        entry for entry in entries if entry.suffix.lower() in ARRAY_SUFFIXES or _parts_of_one_sample(entry, inputs)
    ]
    if not found and not parts and depth < DEEPEST:
        found = [entry for entry in entries if entry.is_dir()]
    for entry in found:
        yield from _samples_under(entry, inputs, depth + 1)


def _parts_of_one_sample(folder: Path, inputs: Collection[str]) -> list[Path]:
    """The folder's files, if it has one for each input: `input_0.pb` and so on, or `NAME.npy`."""
    entries = entries_in(folder) if folder.is_dir() else []
    arrays = [entry for entry in entries if entry.suffix.lower() == ".npy"]
    arrays = arrays or [entry for entry in entries if entry.suffix.lower() == ".raw"]
    tensors = [entry for entry in entries if _TENSOR_FILE.fullmatch(entry.name)]
    if not any(entry.stem in inputs for entry in arrays):
        return tensors
    if tensors:
        raise InputError(f"{arrays[0]} and {tensors[0]} belong to two samples; {_ONE_FOLDER_EACH}")
    return arrays


def _read_file(path: Path) -> SampleFile:
    if path.suffix.lower() == ".pb":
        name, array = _read_tensor(path)
        return SampleFile(path, (name,), (array,), is_ordered=True)
    if path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    with open_binary(path) as file:
        if path.suffix.lower() == ".raw":
            return SampleFile(path, ("",), (np.frombuffer(file.read(), np.uint8),), is_ordered=True, is_raw=True)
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


def _listed_lines(path: Path) -> list[str]:
    return [line for line in read_lines(path) if not line.startswith(("#", "%"))]


def _read_input_list(path: Path) -> list[SampleFile]:
    """Each line has a file for each input, in their order or as `NAME:=FILE`."""
    samples = []
    for line in _listed_lines(path):
        entries = [entry.rpartition(":=") for entry in re.findall(r"(?i)\S.*?\.raw(?=\s|$)", line)]
        files = [path.parent / file if (path.parent / file).exists() else Path(file) for *_, file in entries]
        names, arrays = tuple(name for name, *_ in entries), tuple(_read_file(file).arrays[0] for file in files)
        samples.append(SampleFile(files[0], names, arrays, is_ordered=not all(names), is_raw=True))
    return samples


def _read_safetensors(path: Path) -> SampleFile:
    try:
        import safetensors.numpy
    except ImportError:
        raise missing_extra(f"reading {path}", "samples") from None
    with open_binary(path) as file:
        try:
            arrays = safetensors.numpy.load(file.read())
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(f"cannot read the arrays in {path}: {first_line(error)}") from error
    return SampleFile(path, tuple(arrays), tuple(arrays.values()), is_ordered=False)


def _read_torch_file(path: Path) -> list[SampleFile]:
    """It holds a tensor, a tuple or a dict of them, or a list of tuples or dicts. No code in it runs."""
    try:
        import torch
    except ImportError:
        raise missing_extra(f"reading {path}", "torch") from None
    with open_binary(path) as file:
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise InputError(
                f"{path} holds more than tensors, or is damaged; save tensors or a dict of them"
            ) from error

    def sample(item: Any) -> SampleFile:
        values = list(item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else [item])
        if not all(isinstance(each, torch.Tensor | int | float) for each in values):
            raise InputError(f"{path} holds more than tensors; save tensors or a dict of them")
        tensors = (each.float() if each.dtype == torch.bfloat16 else each for each in map(torch.as_tensor, values))
        names = tuple(map(str, item)) if isinstance(item, dict) else ("",) * len(values)
        return SampleFile(path, names, tuple(each.numpy(force=True) for each in tensors), not isinstance(item, dict))

    is_several = isinstance(loaded, list) and bool(loaded) and all(isinstance(each, dict | tuple) for each in loaded)
    return list(map(sample, loaded if is_several else [loaded]))
