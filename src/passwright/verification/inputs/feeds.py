"""The inputs that users bring, as files, arrays and tensors, checked against what the model takes."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from passwright.base.errors import LOG, InputError
from passwright.base.spool import Spool
from passwright.base.wording import listed, printable, suggestion
from passwright.verification.executable import Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.sample_files import SampleFile, read_sample, sample_paths
from passwright.verification.tolerance import is_float

Origin = Literal["given", "stored", "derived", "made up", "generated"]
"""Samples are the user's, or stored with the model, or derived from the user's, or derived from a prompt that was made
up, or generated one by one from the shapes of the inputs."""


class Feeds(NamedTuple):
    """Samples that are read, but not yet checked against a model, whose inputs the edits may still change."""

    items: Iterable[Any] = ()
    origin: Origin = "generated"

    def for_model(self, harness: Harness) -> Iterator[Values]:
        return map(harness.feed, self.items)


GENERATED = Feeds()


def read_feeds(given: object, harness: Harness, later_inputs: Collection[str] = ()) -> Feeds:
    """Read the `inputs` option: one feed, or a list or a folder of them. `later_inputs` are names that edits add.

    A feed is a file, a mapping by name, or a tuple by position.
    """
    if given is None or isinstance(given, Feeds):
        return given or GENERATED
    items = given if isinstance(given, list) and not all(hasattr(each, "shape") for each in given) else [given]
    if not any(isinstance(each, str | os.PathLike) for each in items):
        return Feeds(items, "given")
    names, read = {*later_inputs, *(spec.name for spec in harness.inputs)}, Spool[Any]()
    for each in items:
        if isinstance(each, str | os.PathLike):
            for path in sample_paths(each, names):
                read.append(read_sample(path, names))
        else:
            read.append(each)
    return Feeds(read, "given")


def conformed(given: Any, specs: Sequence[InputSpec]) -> Values:
    """The feed as arrays of the dtypes that the model takes. Others, such as a tokenizer adds, are left out."""
    where, required = "the inputs", [spec.name for spec in specs if spec.default is None]
    if isinstance(given, str | os.PathLike):
        names = [spec.name for spec in specs]
        sample = read_sample(given, names)
        if others := sample_paths(given, names)[1:]:
            LOG.warning(printable(f"one call takes one sample, which leaves out {listed(list(map(str, others)), 4)}"))
        given = sample
    if isinstance(given, SampleFile):
        given, where = given.contents(required), str(given.path)
    if not isinstance(given, Mapping):
        arrays = given if isinstance(given, tuple | list) else [given]
        if len(arrays) != len(required):
            raise InputError(f"{len(arrays)} arrays are in {where}, and the model takes {len(required)}: {required}")
        given = dict(zip(required, arrays))
    by_name = {spec.name: spec for spec in specs}
    for name in required:
        if name not in given:
            raise InputError(f"no array named '{name}' is in {where}; there are {', '.join(given) or 'none'}")
    for name in given:  # leaving out a misspelt name would silently give an input its default
        if name not in by_name and (hint := suggestion(name, [each for each in by_name if each not in given])):
            raise InputError(f"'{name}' in {where} is no input of the model{hint}")
    return {name: _conformed(value, by_name[name], where) for name, value in given.items() if name in by_name}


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
