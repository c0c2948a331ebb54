"""From an `ir.Model` to files, one weight at a time."""

import contextlib
import copy
import itertools
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError
from passwright.base.files import DraftFile, StrPath, atomic_write, is_scratch, locked, writing_to
from passwright.base.files_in_use import is_output
from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import Copier
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.walk import nested_graphs
from passwright.onnx.io import wire
from passwright.onnx.io.extras import serialize
from passwright.onnx.io.reader import DATA_FILES, OWN_FILE, malformed, models_reading

_EMBEDDED_LIMIT = 2**31 - 2**26
"""Protobuf's 2 GiB, less room for the graph."""
ALIGNMENT = 4096
EXTERNAL_DATA = "passwright.external_data"
"""The key, in `Model.meta`, of whether the user wants the weights in a file of their own."""
SHARED_FILES = "passwright.shared_files"
"""The key of the files, by name, in which a precompiled model shares its code with another."""


def write(model: ir.Model, path: StrPath) -> None:
    with drafted(model, path) as draft:
        draft.publish()


@contextlib.contextmanager
def drafted(model: ir.Model, path: StrPath) -> Iterator[DraftFile]:
    """Write the model under a scratch name, from which it can be published as `path`."""
    if model.meta.get(SHARED_FILES):
        raise InputError("the model shares its compiled code with another, so copy the files that `compile` wrote")
    large, is_text = large_weights(model), Path(path).suffix.lower() == ".onnxtxt"
    is_pair = _wants_data_file(model, large) and not is_text
    if (owner := other_reader(model, Path(path), [Path(path)])) is not None:
        raise InputError(f"cannot write {path}: {owner} keeps its weights there")
    with _PairDraft(path, model) if is_pair else DraftFile(path, sources(model)) as draft:
        try:
            with draft.opened() as file:
                if isinstance(draft, _PairDraft):
                    file.write(draft.with_data_written(large))
                elif is_text:
                    file.write(onnx.printer.to_text(to_proto(model)).encode())
                else:
                    _write_embedded(model, large, file)
        except ir.serde.SerdeError as error:
            raise malformed(error) from error
        yield draft


def _wants_data_file(model: ir.Model, large: Mapping[ir.Value, ir.TensorProtocol]) -> bool:
    """Unless the user chose, weights go to `<name>.data` if they came from such a file, or don't fit in the model's."""
    was_external = model.meta.get(DATA_FILES) or any(isinstance(each, ir.ExternalTensor) for each in large.values())
    is_external, size = model.meta.get(EXTERNAL_DATA), sum(tensor.nbytes for tensor in large.values())
    if is_external is None:
        is_external = was_external or size > _EMBEDDED_LIMIT
    elif not is_external and size > _EMBEDDED_LIMIT:
        raise InputError(f"the weights take {size / 2**30:.2f} GiB, and one ONNX file holds less than 2")
    return bool(large and is_external)


def large_weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Find the weights that are worth streaming, and any that lie in another file."""
    return {
        value: tensor
        for graph in nested_graphs(model.graph)
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
        if (tensor.nbytes > weights.SMALL and not _may_hold_sizes(tensor)) or isinstance(tensor, ir.ExternalTensor)
    }


def _may_hold_sizes(tensor: ir.TensorProtocol) -> bool:
    """Whether it may be a Split's sizes or the like, which onnxruntime refuses in external data."""
    return tensor.dtype in (ir.DataType.INT32, ir.DataType.INT64) and len(tensor.shape) <= 1 and tensor.size <= 2**17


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


def to_proto(model: ir.Model) -> onnx.ModelProto:
    return skeleton(model, "", {})


def skeleton(model: ir.Model, location: str, offsets: Mapping[ir.Value, int]) -> onnx.ModelProto:
    """The model as a proto in which the given weights refer to external data. Other threads may read the model."""
    copier = Copier()
    graph: Any = model.graph
    if any(value.graph is not graph for value in offsets):
        graph = copier.graph(graph)
    elif offsets:
        held = graph.initializers.values()
        stand_ins = [copier.value(value, weight=False) if value in offsets else value for value in held]
        parts = {name: getattr(graph, name) for name in ("doc_string", "opset_imports", "name", "metadata_props")}
        graph = ir.GraphView(graph.inputs, graph.outputs, nodes=graph, initializers=stand_ins, **parts)
    for value, offset in offsets.items():
        tensor, stand_in = value.const_value, copier.values[value]
        assert tensor is not None and stand_in is not None
        stand_in.const_value = ir.ExternalTensor(
            location,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=value.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )
    shell = copy.copy(model)
    shell.graph = graph
    return serialize(shell)


def without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model as a proto in which large top-level weights are inputs, for tools that need only types."""
    left_out = [value for value in large_weights(model) if value.graph is model.graph]
    return weights_as_inputs(skeleton(model, "", dict.fromkeys(left_out, 0)), set(names_of(left_out)))


def weights_as_inputs(proto: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    declared = {value.name for value in proto.graph.input}
    for at, tensor in reversed(list(enumerate(proto.graph.initializer))):
        if tensor.name in names:
            if tensor.name not in declared:
                proto.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del proto.graph.initializer[at]
    return proto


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


class _PairDraft(DraftFile):
    """A model and its data file. The two can't be replaced at once, so the data first has an interim name.

    At every moment, the target names data that is whole and its own.
    """

    def __init__(self, target: StrPath, model: ir.Model) -> None:
        super().__init__(target, sources(model))
        self._model, self._data = model, data_path(model, [self.target])
        self._interim = self._data.with_name(f"{self._data.name}.{secrets.token_hex(4)}")
        self._offsets: dict[ir.Value, int] = {}
        self._is_interim_in_use = False

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if not self._is_interim_in_use:
            self._interim.unlink(missing_ok=True)

    def with_data_written(self, large: Mapping[ir.Value, ir.TensorProtocol]) -> bytes:
        """Write the weights, and return the model that refers to them."""
        with atomic_write(self._interim, [self.target, self._data, *sources(self._model)]) as file:
            self._offsets = write_data(large, file)
        if self._data.exists():
            shutil.copymode(self._data, self._interim)
        return self._referring_to(self._interim)

    def publish(self) -> None:
        with writing_to(self.target), locked(self.target):  # or one writer's model could come to name another's data
            if os.path.lexists(self._data):
                super().publish()
                self._is_interim_in_use = True
                try:
                    self.path.hardlink_to(self._interim)
                except OSError:
                    return  # a file system without links: the model is complete under the interim name
                self.path.replace(self._data)
                self._point_at_data()
                self._is_interim_in_use = False
            else:
                self._interim = self._interim.replace(self._data)
                self._point_at_data()
                self._is_interim_in_use = True

    def _point_at_data(self) -> None:
        with atomic_write(self.target, sources(self._model)) as file:
            file.write(self._referring_to(self._data))

    def _referring_to(self, data: Path) -> bytes:
        return bytes(skeleton(self._model, data.name, self._offsets).SerializeToString())


def sources(model: ir.Model) -> list[Path]:
    """The files that the model was read from."""
    own = [model.meta[OWN_FILE]] if OWN_FILE in model.meta else []
    return [*own, *(file.path for file in model.meta.get(DATA_FILES, ()))]


def data_path(model: ir.Model, targets: Sequence[Path]) -> Path:
    """`<first name>.data`, unless another model than the targets keeps its weights there, or the run another output."""
    target = targets[0]
    names = (f"{target.name}.{number}.data" if number else f"{target.name}.data" for number in itertools.count())
    free = (path for path in map(target.with_name, names) if not is_output(path))
    return next(path for path in free if other_reader(model, path, targets) is None)


def other_reader(model: ir.Model, data: Path, targets: Sequence[Path]) -> Path | None:
    """A model, other than the targets, whose weights are in this file: the one that was loaded, or one beside it."""
    if not data.exists():
        return None
    loaded = (file.model for file in model.meta.get(DATA_FILES, ()) if _entry(file.path) == _entry(data))
    readers = itertools.chain(loaded, (path for path in models_reading(data) if not is_scratch(path)))
    return next((path for path in readers if _entry(path) not in map(_entry, targets)), None)


def _entry(path: Path) -> Path:
    """The path with the links in its folder resolved. A link itself is replaced, and not what it points to."""
    return path.parent.resolve() / path.name


def model_digest(model: ir.Model, *, with_weights: bool) -> str:
    """Equal for equal models, across processes."""
    large = large_weights(model)
    parts = [skeleton(model, "", dict.fromkeys(large, 0)).SerializeToString(deterministic=True)]
    if with_weights:
        parts += [repr(weights.content(tensor)).encode() for tensor in large.values()]
    return weights.digest_of(iter(parts)).hex()
