"""From an `ir.Model` to files, one weight at a time."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.files import StrPath, atomic_write, check_writable, scratch_name
from passwright.onnx.graph import weights
from passwright.onnx.graph.walk import nested_graphs
from passwright.onnx.io import wire
from passwright.onnx.io.reader import DATA_FILES, malformed

_EMBEDDED_LIMIT = 2**31 - 2**26
"""Protobuf's 2 GiB, less room for the graph."""
ALIGNMENT = 4096


def write(model: ir.Model, path: StrPath) -> None:
    """Weights go to `<name>.data` if they came from external data, or are too many for one file."""
    check_writable(path)
    try:
        _write(model, Path(path))
    except ir.serde.SerdeError as error:
        raise malformed(error) from error


def _write(model: ir.Model, path: Path) -> None:
    large = large_weights(model)
    was_external = model.meta.get(DATA_FILES) or any(isinstance(each, ir.ExternalTensor) for each in large.values())
    if path.suffix.lower() == ".onnxtxt":
        with atomic_write(path) as file:
            file.write(onnx.printer.to_text(ir.serde.serialize_model(model)).encode())
    elif large and (was_external or sum(tensor.nbytes for tensor in large.values()) > _EMBEDDED_LIMIT):
        _write_pair(model, large, path)
    else:
        with atomic_write(path) as file:
            _write_embedded(model, large, file)


def large_weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Those that are worth streaming, and any that lie in another file."""
    return {
        value: tensor
        for graph in nested_graphs(model.graph)
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
        if tensor.nbytes > weights.SMALL or isinstance(tensor, ir.ExternalTensor)
    }


def write_data(large: Mapping[ir.Value, ir.TensorProtocol], file: BinaryIO) -> dict[ir.Value, int]:
    """Write the weights one after another, and return where each starts."""
    offsets = {}
    for value, tensor in large.items():
        if not weights.is_readable(tensor):
            raise InputError(f"the external data of '{value.name}' was not loaded; give the model's path instead")
        if tensor.nbytes >= 16 * ALIGNMENT:  # so that a runtime can map it
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.write(bytes(-file.tell() % 64))
        offsets[value] = file.tell()
        file.writelines(weights.chunks(tensor))
    return offsets


def skeleton(model: ir.Model, location: str, offsets: Mapping[ir.Value, int]) -> onnx.ModelProto:
    """The model as a proto in which the given weights refer to external data."""
    with _referring(location, offsets):
        return ir.serde.serialize_model(model)


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model as a proto in which large top-level weights are inputs, for tools that need only types."""
    left_out = {value.name: value for value in large_weights(model) if value.graph is model.graph}
    proto = skeleton(model, "", dict.fromkeys(left_out.values(), 0))
    declared = {value.name for value in proto.graph.input}
    for at, tensor in reversed(list(enumerate(proto.graph.initializer))):
        if tensor.name in left_out:
            if tensor.name not in declared:
                proto.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del proto.graph.initializer[at]
    return proto


@contextlib.contextmanager
def _referring(location: str, offsets: Mapping[ir.Value, int]) -> Iterator[None]:
    tensors = {value: value.const_value for value in offsets if value.const_value is not None}
    try:
        for value, tensor in tensors.items():
            value.const_value = ir.ExternalTensor(
                location,
                offsets[value],
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
                doc_string=tensor.doc_string,
                metadata_props=dict(tensor.metadata_props),
            )
        yield
    finally:
        for value, tensor in tensors.items():
            value.const_value = tensor


def _write_embedded(model: ir.Model, large: Mapping[ir.Value, ir.TensorProtocol], file: BinaryIO) -> None:
    streamed = {value.name: value for value in large if value.graph is model.graph}
    proto = skeleton(model, "", dict.fromkeys(streamed.values(), 0))
    heads: list[tuple[bytes, ir.TensorProtocol | None]] = []
    for initializer in proto.graph.initializer:
        tensor = large[streamed[initializer.name]] if initializer.name in streamed else None
        raw_header, length = b"", 0
        if tensor is not None:
            initializer.ClearField("external_data")
            initializer.ClearField("data_location")
            raw_header, length = wire.header(wire.TENSOR_RAW_DATA, tensor.nbytes), tensor.nbytes
        head = initializer.SerializeToString() + raw_header
        heads.append((wire.header(wire.GRAPH_INITIALIZER, len(head) + length) + head, tensor))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    size = len(graph) + sum(len(head) + (0 if tensor is None else tensor.nbytes) for head, tensor in heads)
    # The graph comes first, so that a file cut short anywhere lacks something that a reader will miss.
    file.write(onnx.ModelProto(ir_version=proto.ir_version).SerializeToString())
    file.write(wire.header(wire.MODEL_GRAPH, size) + graph)
    for head, tensor in heads:
        file.write(head)
        if tensor is not None:
            file.writelines(weights.chunks(tensor))
    proto.ClearField("ir_version")
    file.write(proto.SerializeToString())


def _write_pair(model: ir.Model, large: Mapping[ir.Value, ir.TensorProtocol], path: Path) -> None:
    """Two files can't be replaced at once. So at every moment `path` names data that is whole and its own."""
    data = _data_path(model, path)
    interim = data.with_name(f"{data.name}.{secrets.token_hex(4)}") if os.path.lexists(data) else data

    def point_at(name: str) -> None:
        with atomic_write(path) as file:
            file.write(skeleton(model, name, offsets).SerializeToString())

    with atomic_write(interim) as file:
        offsets = write_data(large, file)
    before = path.stat().st_ino if path.exists() else None
    try:
        point_at(interim.name)
    finally:
        if before == (path.stat().st_ino if path.exists() else None):
            interim.unlink()
    if interim == data:
        return
    twin = scratch_name(data)
    try:
        twin.hardlink_to(interim)
    except OSError:
        return  # a file system without links: the model is complete under the interim name
    twin.replace(data)
    point_at(data.name)
    interim.unlink()


def _data_path(model: ir.Model, path: Path) -> Path:
    """`<name>.data`, unless another model, the one that was loaded, keeps its weights there."""
    taken = {
        file.path.parent.resolve() / file.path.name
        for file in model.meta.get(DATA_FILES, ())
        if file.model.parent.resolve() / file.model.name != path.parent.resolve() / path.name
    }
    names = (f"{path.name}.{number}.data" if number else f"{path.name}.data" for number in itertools.count())
    return next(path.with_name(name) for name in names if path.parent.resolve() / name not in taken)


def model_digest(model: ir.Model, *, with_weights: bool) -> str:
    """Equal for equal models, across processes."""
    large = large_weights(model)
    parts = [skeleton(model, "", dict.fromkeys(large, 0)).SerializeToString(deterministic=True)]
    parts += [repr(weights.content(tensor)).encode() for tensor in large.values() if with_weights]
    return weights.digest_of(iter(parts)).hex()
