"""The inputs that users bring, as files, arrays and tensors, checked against what the model takes."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from passwright.base.errors import LOG, InputError
from passwright.base.spool import Spool
from passwright.base.wording import listed, printable, suggestion
from passwright.verification.executable import Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.sample_files import SampleFile, class_of, read_sample, read_samples, sample_paths
from passwright.verification.inputs.stacking import samples_in
from passwright.verification.tolerance import is_float

Origin = Literal["given", "stored", "derived", "made up", "generated"]
"""Samples are the user's, or stored with the model, or derived from the user's, or derived from a prompt that was made
up, or generated one by one from the shapes of the inputs."""


class Feeds(NamedTuple):
    """Samples that are read, but not yet checked against a model, whose inputs the edits may still change."""

    items: Iterable[Any] = ()
    origin: Origin = "generated"
    labels: Sequence[str] = ()
    """The class of each item, if they were all found in folders by class."""

    def for_model(self, harness: Harness) -> Iterator[Values]:
        return (harness.feed(each) for each, _ in self._unstacked(harness.inputs))

    def labels_for(self, harness: Harness) -> list[str]:
        """One for each feed of `for_model`, or none."""
        return [label for _, label in self._unstacked(harness.inputs) if label is not None]

    def conformed(self, specs: Sequence[InputSpec]) -> "Feeds":
        """The same samples, each as arrays by name."""
        return self._of((conformed(each, specs), label) for each, label in self._unstacked(specs))

    def mapped(self, change: Callable[[Any], Any]) -> "Feeds":
        """Change each item. One that becomes None is left out."""
        return self._of((change(each), label) for each, label in itertools.zip_longest(self.items, self.labels))

    def _of(self, pairs: Iterable[tuple[Any, str | None]]) -> "Feeds":
        items, labels = Spool[Any](), list[str]()
        for item, label in pairs:
            if item is not None:
                items.append(item)
                labels += [] if label is None else [label]
        return Feeds(items, self.origin, labels)

    def _unstacked(self, specs: Sequence[InputSpec]) -> Iterator[tuple[Any, str | None]]:
        for item, label in itertools.zip_longest(self.items, self.labels):
            for each in samples_in(item, specs) if isinstance(item, SampleFile) else [item]:
                yield each, label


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
    labels = list[str | None]()
    for each in items:
        if not isinstance(each, str | os.PathLike):
            read.append(each)
            labels.append(None)
            continue
        for path in sample_paths(each, names):
            for sample in read_samples(path, names):
                read.append(sample)
                labels.append(class_of(path, Path(each)))
    return Feeds(read, "given", [] if None in labels else list(map(str, labels)))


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
        where, (given, *more) = str(given.path), samples_in(given, specs)
        if more:
            raise InputError(f"{where} holds {1 + len(more)} samples, and one call takes one")
        given = given.contents(required)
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
