"""From a file or a ModelProto to an `ir.Model` whose large weights are not read."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx_ir as ir
from google.protobuf.message import DecodeError

import onnx
from passwright.base.errors import InputError, first_line, logger_silenced, root_cause
from passwright.base.files import StrPath, open_binary, read_text
from passwright.onnx.graph.validity import check_expansion, put_in_order
from passwright.onnx.graph.walk import all_graphs
from passwright.onnx.graph.weights import DataFile, Stored, Weight, private
from passwright.onnx.io import wire
from passwright.onnx.io.extras import deserialize

DATA_FILES = "passwright.data_files"
"""The key, in `Model.meta`, of the external data files that a model was loaded from."""
OWN_FILE = "passwright.own_file"
"""The key, in `Model.meta`, of the path that a model was loaded from."""


def read(path: StrPath) -> ir.Model:
    path = Path(path)
    file = open_binary(path)
    own = DataFile(path, file, path)
    try:
        with file:
            is_text = path.suffix.lower() == ".onnxtxt"
            proto = parse_text(read_text(path)) if is_text else onnx.ModelProto.FromString(wire.skim(file, own.size))
        files = _Files(own)
        model = from_proto(proto, files.weight)
    except DecodeError as error:
        raise InputError(f"cannot read {path}: it is damaged, or not an ONNX model") from error
    except (wire.WireError, InputError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    model.meta[DATA_FILES], model.meta[OWN_FILE] = list(files.external.values()), own.path
    return model


def models_reading(data: Path) -> Iterator[Path]:
    """The models in a file's folder that keep weights in it, whatever they are called."""
    entry = onnx.StringStringEntryProto(key="location", value=data.name).SerializeToString()
    for path in data.parent.iterdir():
        with contextlib.suppress(OSError, wire.WireError):
            if path.is_file() and path != data:
                with path.open("rb") as file:
                    is_model = file.read(1) == wire.MODEL_START
                    if is_model and entry in wire.skim(file, path.stat().st_size):
                        yield path


def parse_text(text: str) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, ValueError, IndexError) as error:
        raise InputError(f"it is not ONNX text: {' '.join(str(error).split())[:300]}") from error


def from_proto(proto: onnx.ModelProto, adopt: Callable[[ir.TensorProtocol], ir.TensorProtocol] = private) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        raise InputError("it has no graph or no opset, so it is truncated or not an ONNX model")
    try:
        with logger_silenced("onnx_ir.serde"):
            model = deserialize(proto)
    except Exception as error:
        raise malformed(error) from error
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    for graph in all_graphs(model):
        _check_names(graph)
        for value in graph.initializers.values():
            value.const_value = adopt(value.const_value) if value.const_value is not None else None
        for node in graph:
            for name, attribute in node.attributes.data.items():
                if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                    node.attributes[name] = ir.AttrTensor(name, adopt(attribute.value), attribute.doc_string)
    put_in_order(model)
    check_expansion(model)
    return model


def malformed(error: BaseException) -> InputError:
    """Turn a parsing error into an InputError that names its root cause."""
    error = root_cause(error)
    return error if isinstance(error, InputError) else InputError(f"the model is malformed: {first_line(error)}")


def _check_names(graph: ir.Graph) -> None:
    """Refuse names that are not UTF-8, which protobuf hands over as bytes."""
    names: list[object] = [*graph.opset_imports]
    for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs):
        names += (value.name, *(dim.value for dim in value.shape or () if isinstance(dim, ir.SymbolicDim)))
    for node in graph:
        names += (node.name, node.domain, node.op_type, *node.attributes.data)
        names += [value.name for value in (*node.inputs, *node.outputs) if value is not None]
    if bytes in map(type, names):
        raise InputError("it has a name that is not UTF-8, so it is damaged")


class _Files:
    def __init__(self, own: DataFile) -> None:
        self._own = own
        self.external: dict[str, DataFile] = {}

    def weight(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        try:
            dtype, shape = tensor.dtype, tensor.shape.numpy()
            length = 0 if dtype == ir.DataType.STRING else tensor.nbytes
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"the weight '{tensor.name}' has no valid type") from error
        if not isinstance(tensor, ir.ExternalTensor):
            if isinstance(tensor, ir.TensorProtoTensor) and (min(shape, default=0) < 0 or not _is_whole(tensor)):
                raise InputError(f"the data of the weight '{tensor.name}' does not fill its shape {list(shape)}")
            return private(tensor)
        file, offset = self._file(os.fspath(tensor.location)), tensor.offset or 0
        if min(shape, default=0) < 0 or tensor.length not in (None, length):
            raise InputError(f"the data of the weight '{tensor.name}' does not fill its shape {list(shape)}")
        if offset + length > file.size:
            raise InputError(f"its external data {file.path} is truncated")
        return Weight(Stored(file, offset, dtype, shape, length), dtype, shape, like=tensor)

    def _file(self, location: str) -> DataFile:
        if location == wire.IN_MODEL_FILE:
            return self._own
        if location not in self.external:
            model = self._own.path
            path = model.parent / location
            if "\0" in location or _escapes(location) or not _stays_beside(path, model):
                raise InputError(f"its external data location '{location}' is outside the model's folder")
            if not path.is_file():
                raise InputError(f"its external data {path} is missing")
            with open_binary(path) as file:
                self.external[location] = DataFile(path, file, model)
        return self.external[location]


def _is_whole(tensor: ir.TensorProtoTensor) -> bool:
    if tensor.raw.HasField("raw_data"):
        return len(tensor.raw.raw_data) == tensor.nbytes
    return tensor.size == 0 or any(field.name.endswith("_data") for field, _ in tensor.raw.ListFields())


def _escapes(location: str) -> bool:
    normal = PurePosixPath(os.path.normpath(location.replace("\\", "/")))
    return normal.is_absolute() or bool(PureWindowsPath(location).drive) or ".." in normal.parts


def _stays_beside(data: Path, model: Path) -> bool:
    """External data must be in the model's folder.

    A symlink is allowed if it points to the same folder as the model's symlink, as in a Hugging Face cache.
    """

    def linked_folder(path: Path) -> str:
        return os.path.realpath((path.parent / path.readlink()).parent)

    if Path(os.path.realpath(data)).is_relative_to(os.path.realpath(model.parent)):
        return True
    return data.is_symlink() and model.is_symlink() and linked_folder(data) == linked_folder(model)
