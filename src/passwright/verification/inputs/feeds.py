"""The inputs that users bring: `.npz` files, arrays and tensors, checked against what the model takes."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from passwright.base.errors import InputError, first_line
from passwright.base.files import StrPath, open_binary
from passwright.base.wording import suggestion
from passwright.verification.executable import Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.tolerance import is_float


def read_npz(path: StrPath) -> Values:
    with open_binary(path) as file:
        if not zipfile.is_zipfile(file):
            raise InputError(f"{path} is not an .npz file; write one with numpy.savez(path, name=array)")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                return dict(archive)
        except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read the arrays in {path}: {first_line(error)}") from error


def write_npz(file: Any, arrays: Values) -> None:
    """Like `numpy.savez`, which can't take every name: "file" is one of its own arguments."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                storable = {"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype)
                np.lib.format.write_array(member, array.astype(storable, copy=False), allow_pickle=False)


def given_feeds(given: object, harness: Harness) -> Iterator[Values]:
    """Read one feed, or a list of them one at a time. A feed is a file, a mapping by name, or a tuple by position."""
    several = isinstance(given, list) and not all(hasattr(each, "shape") for each in given)
    return map(harness.feed, given if isinstance(given, list) and several else [given])


def conformed(given: Any, specs: Sequence[InputSpec]) -> Values:
    """The feed as arrays of the dtypes that the model takes."""
    where = "the inputs"
    required = [spec.name for spec in specs if spec.default is None]
    if isinstance(given, str | os.PathLike):
        given, where = read_npz(given), os.fspath(given)
    elif not isinstance(given, Mapping):
        arrays = given if isinstance(given, tuple | list) else [given]
        if len(arrays) != len(required):
            raise InputError(f"{len(arrays)} inputs were given, and the model takes {len(required)}: {required}")
        given = dict(zip(required, arrays))
    by_name = {spec.name: spec for spec in specs}
    for name in required:
        if name not in given:
            raise InputError(f"no array named '{name}' is in {where}; there are {', '.join(given) or 'none'}")
    for name in given:
        if name not in by_name:
            raise InputError(f"'{name}' in {where} is no input of the model{suggestion(name, by_name)}")
    return {name: _conformed(value, by_name[name], where) for name, value in given.items()}


def _conformed(value: Any, spec: InputSpec, where: str) -> Any:
    if spec.dtype is None:
        return value
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
    array = np.asarray(value)
    if spec.dims is not None:
        fixed = all(isinstance(want, str) or want == got for want, got in zip(spec.dims, array.shape))
        if len(spec.dims) != array.ndim or not fixed:
            wanted = ", ".join(map(str, spec.dims))
            raise InputError(f"'{spec.name}' in {where} has shape {list(array.shape)}, and the model takes [{wanted}]")
    if array.dtype.kind == "S" and spec.dtype.kind == "O":
        try:
            array = np.char.decode(array, "utf-8")
        except UnicodeDecodeError:
            raise InputError(f"'{spec.name}' in {where} holds bytes that are not UTF-8 text") from None
    if array.dtype == spec.dtype:
        return array
    if (array.dtype.kind in "OUS") == (spec.dtype.kind == "O") and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        # Floats may be rounded, as NumPy's default is float64. Whole numbers must survive.
        if is_float(spec.dtype) or np.array_equal(converted, array):
            return converted
    raise InputError(f"'{spec.name}' in {where} is {array.dtype}, and its values don't fit the model's {spec.dtype}")
