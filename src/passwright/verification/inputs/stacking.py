"""Bringing the arrays of a file to the shapes of a model's inputs: without a batch axis, stacked, or as bare bytes."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from passwright.base.errors import LOG, InputError
from passwright.base.wording import printable
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.sample_files import SampleFile


def samples_in(file: SampleFile, specs: Sequence[InputSpec]) -> Iterator[SampleFile]:
    """Yield each sample of a file. Arrays that fit as they are stay so, and so do those that fit in no way."""
    required = [spec for spec in specs if spec.default is None]
    by_name = {spec.name: spec for spec in specs}
    if file.is_ordered and not {spec.name for spec in required} <= set(file.names):
        own: Sequence[InputSpec | None] = required if len(required) == len(file.arrays) else [None] * len(file.arrays)
    else:
        own = [by_name.get(name) for name in file.names]
    arrays = [_decoded(each, spec, file) if file.is_raw and spec else each for each, spec in zip(file.arrays, own)]
    stacks = [_as_stack(array, spec) for array, spec in zip(arrays, own)]
    counts = sorted({len(stack) for stack in stacks if stack is not None})
    if len(counts) > 1:
        raise InputError(f"{file.path} holds {counts[0]} samples for one input, and {counts[1]} for another")
    for number in range(max(counts, default=1)):
        taken = tuple(array if stack is None else stack[number, ...] for array, stack in zip(arrays, stacks))
        yield dataclasses.replace(file, arrays=taken, is_raw=False)


def _as_stack(array: np.ndarray, spec: InputSpec | None) -> np.ndarray | None:
    """The array with a first axis that counts its samples. None if it is one as it stands, or fits in no way."""
    if spec is None or spec.dims is None or not array.size or _fits(array.shape, spec.dims):
        return None
    if array.ndim and _fits(array.shape[1:], spec.dims):
        return array
    if _fits((1, *array.shape), spec.dims):
        return array[None, None]
    return array[:, None] if array.ndim and _fits((1, *array.shape[1:]), spec.dims) else None


def _fits(shape: Sequence[int], dims: Sequence[int | str]) -> bool:
    return len(shape) == len(dims) and all(isinstance(want, str) or want == got for want, got in zip(dims, shape))


def _decoded(data: np.ndarray, spec: InputSpec, file: SampleFile) -> np.ndarray:
    """Read bytes as Qualcomm's tools do: as float32, whatever the input's type, or else as that type."""
    dims = [1 if isinstance(dim, str) and not axis else dim for axis, dim in enumerate(spec.dims or ())]
    if spec.dtype is None or spec.dims is None or not all(isinstance(dim, int) for dim in dims):
        raise InputError(f"{file.path} has no shape of its own, so '{spec.name}' needs one; fix it with --fix-shape")
    shape = list(map(int, dims))
    count = math.prod(shape)
    if len(shape) == 4 and shape[1] in (3, 4):
        _warn_of_layout(spec.name)
    if data.size == 4 * count:
        floats = data.view(np.float32)
        # As a float, any small int32 but 0 is a tiny fraction or a NaN.
        if spec.dtype.kind not in "iu" or spec.dtype.itemsize != 4 or np.array_equal(floats, np.rint(floats)):
            return floats.reshape(shape)
    if data.size == spec.dtype.itemsize * count:
        return data.view(spec.dtype).reshape(shape)
    raise InputError(
        f"{file.path} has {data.size:,} bytes for '{spec.name}', which takes {count:,} numbers, as {shape}"
    )


@functools.cache
def _warn_of_layout(name: str) -> None:
    remedy = f"if they have those last, as Qualcomm's converters want, give --channels-last {name}"
    LOG.warning(printable(f"the .raw files for '{name}' are read with the channels first, like the model; {remedy}"))
