"""Lazily loaded weights."""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

import onnx
from passwright.base.errors import InputError

SMALL = 1024
"""Tensors up to this many bytes are read and copied freely."""

SPARSE = "passwright.sparse:"
"""Starts the doc string of the stand-in for a sparse tensor. The tensor follows, in hexadecimal."""

HOLDS_FILES_OPEN = os.name != "nt"
"""Windows can't rename a file over one that is open."""

_CHUNK = 4 * 2**20
_MAX_DERIVED_DEPTH = 8
_serials = itertools.count()


class DataFile:
    """A file of weights. It is held open, so that they outlive a new model being renamed over it."""

    def __init__(self, path: Path, file: BinaryIO, model: Path) -> None:
        self.path, self.model = path.absolute(), model.absolute()
        self._stamp = _stamp(os.fstat(file.fileno()))
        self.size = self._stamp[0]
        self._descriptor = os.dup(file.fileno()) if HOLDS_FILES_OPEN else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)

    def is_at_its_path(self) -> bool:
        """Whether another process could open it."""
        try:
            return _stamp(self.path.stat()) == self._stamp
        except OSError:
            return False

    def read(self, offset: int, length: int) -> bytes:
        now = None if self._descriptor is None else _stamp(os.fstat(self._descriptor))
        if not (self.is_at_its_path() if now is None else now == self._stamp):
            raise InputError(f"{self.path} was overwritten while a model still read its weights from it")
        if self._descriptor is None:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        # Threads and forked workers share the file's position, so it is never moved. One read stops at 2 GiB.
        starts = range(0, length, 2**30)
        return b"".join(os.pread(self._descriptor, min(2**30, length - at), offset + at) for at in starts)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


class Source:
    """Where a weight's bytes come from. It never changes, so copies of a model share it."""

    depth = 0

    def __init__(self) -> None:
        self.serial = next(_serials)

    def tensor(self) -> ir.TensorProtocol:
        raise NotImplementedError

    def chunks(self) -> Iterator[bytes | memoryview]:
        return _chunks_in_memory(self.tensor())

    def sample(self) -> Hashable:
        """Something cheap that is equal for equal weights."""
        return next(self.chunks(), b"")[:SMALL].hex()

    @functools.cached_property
    def digest(self) -> bytes:
        return digest_of(self.chunks())

    def __deepcopy__(self, memo: object) -> Source:
        return self


class Stored(Source):
    """A run of bytes in a file."""

    def __init__(self, file: DataFile, offset: int, dtype: ir.DataType, shape: Sequence[int], length: int) -> None:
        super().__init__()
        self.file, self.offset, self._length, self._dtype, self._shape = file, offset, length, dtype, shape

    def tensor(self) -> ir.TensorProtocol:
        data = self.file.read(self.offset, self._length)
        if self._dtype.bitwidth % 8:
            return ir.TensorProtoTensor(onnx.TensorProto(data_type=self._dtype, dims=self._shape, raw_data=data))
        return ir.Tensor(np.frombuffer(data, self._dtype.numpy()).reshape(self._shape), self._dtype)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self._length, _CHUNK):
            yield self.file.read(self.offset + start, min(_CHUNK, self._length - start))

    def sample(self) -> Hashable:
        return self.file.read(self.offset, min(SMALL, self._length)).hex()


class Held(Source):
    """A read-only tensor that is in memory already."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        super().__init__()
        self._tensor = tensor

    def tensor(self) -> ir.TensorProtocol:
        return self._tensor


class Derived(Source):
    """A function of other weights, computed anew each time, so that only one such result is ever in memory."""

    def __init__(self, compute: Callable[..., np.ndarray], inputs: Sequence[Weight], dtype: ir.DataType) -> None:
        super().__init__()
        self._compute, self._inputs, self._dtype = compute, [each.source for each in inputs], dtype
        self.depth = 1 + max((source.depth for source in self._inputs), default=0)

    def tensor(self) -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            return _frozen(self._compute(*(source.tensor().numpy() for source in self._inputs)), self._dtype)

    def sample(self) -> Hashable:
        return self.serial  # its inputs were compared already, and computing it is not cheap


class Weight(ir.LazyTensor):
    """A read-only tensor with a name of its own, over a shared source."""

    def __init__(self, source: Source, dtype: ir.DataType, shape: Sequence[Any], like: Any = None) -> None:
        named = like and {"name": like.name, "doc_string": like.doc_string, "metadata_props": dict(like.metadata_props)}
        super().__init__(source.tensor, dtype, ir.Shape(shape, frozen=True), **(named or {}))
        self.source = source


def from_array(array: np.ndarray | np.generic) -> ir.TensorProtocol:
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        encoded = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        return ir.StringTensor(encoded, shape=ir.Shape(array.shape))
    tensor = _frozen(array.copy(), ir.DataType.from_numpy(array.dtype))
    return Weight(Held(tensor), tensor.dtype, array.shape)


def derived(
    compute: Callable[..., np.ndarray], inputs: Sequence[ir.TensorProtocol], dtype: ir.DataType, shape: Sequence[int]
) -> ir.TensorProtocol:
    """The result of `compute` on the inputs' arrays, put off if it is large and its inputs can't change."""
    weights = [each for each in inputs if isinstance(each, Weight) and each.source.depth < _MAX_DERIVED_DEPTH]
    if len(weights) == len(inputs) and np.prod(shape) * dtype.itemsize > 16 * SMALL:
        return Weight(Derived(compute, weights, dtype), dtype, shape)
    with np.errstate(all="ignore"):
        return from_array(np.asarray(compute(*(each.numpy() for each in inputs))).astype(dtype.numpy(), copy=False))


def private(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor that renaming or editing the given one does not reach."""
    if isinstance(tensor, Weight | ir.ExternalTensor | ir.StringTensor) or tensor.dtype == ir.DataType.STRING:
        return copy.copy(tensor)
    if isinstance(tensor, ir.Tensor) and (array := tensor.numpy()).flags.writeable:
        props = dict(tensor.metadata_props)
        return ir.Tensor(
            array.copy(), tensor.dtype, name=tensor.name, doc_string=tensor.doc_string, metadata_props=props
        )
    return Weight(Held(tensor), tensor.dtype, tensor.shape.dims, like=tensor)


def is_readable(tensor: ir.TensorProtocol) -> bool:
    """False for external data that a ModelProto names, but that was never loaded."""
    return not isinstance(tensor, ir.ExternalTensor) or bool(tensor.base_dir)


def is_sparse(tensor: ir.TensorProtocol | None) -> bool:
    """Whether it is the empty stand-in for a sparse tensor, which onnx_ir has no type for."""
    return tensor is not None and (tensor.doc_string or "").startswith(SPARSE)


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    return tensor.source.chunks() if isinstance(tensor, Weight) else _chunks_in_memory(tensor)


def sample(tensor: ir.TensorProtocol) -> Hashable:
    return (tensor.source if isinstance(tensor, Weight) else Held(tensor)).sample()


def content(tensor: ir.TensorProtocol) -> Hashable:
    """Equal exactly for tensors that are equal bit for bit, so that 0.0 is not -0.0."""
    digest = tensor.source.digest if isinstance(tensor, Weight) else digest_of(_chunks_in_memory(tensor))
    return tensor.dtype, tensor.shape.dims, digest


def identity(tensor: ir.TensorProtocol) -> Hashable:
    """Like `content`, but a large weight that can't change is told by its source, and is not read."""
    if isinstance(tensor, ir.ExternalTensor):
        return tensor.path, tensor.offset
    return tensor.source.serial if isinstance(tensor, Weight) and tensor.size > SMALL else content(tensor)


def _frozen(array: np.ndarray, dtype: ir.DataType) -> ir.TensorProtocol:
    array = np.asarray(array, dtype.numpy(), order="C")
    array.flags.writeable = False
    return ir.Tensor(array, dtype)


def _chunks_in_memory(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    if tensor.dtype == ir.DataType.STRING:
        yield repr(tensor.numpy().tolist()).encode()
    elif isinstance(tensor, ir.Tensor) and tensor.dtype.bitwidth % 8 == 0:
        yield np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data
    else:
        yield tensor.tobytes()


def digest_of(pieces: Iterator[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
