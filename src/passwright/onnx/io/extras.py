"""What a file may hold and onnx_ir can't: map and opaque types, sparse tensors, and training information.

Each is set aside before a model is deserialised, travels with the model, and is put back once that is serialised.
"""

import copy
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

import onnx
from passwright.base.errors import logger_filtered
from passwright.onnx.graph import weights

TRAINING = "passwright.training_info"
"""The key, in `Model.meta`, of a model's training information."""

_TYPE = "passwright.type"


def nested_protos(graph: Any) -> Iterator[Any]:
    """A graph or a function, and all the graphs inside it."""
    pending = [graph]
    while pending:
        yield (top := pending.pop())
        for node in top.node:
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    pending.append(attribute.g)
                elif attribute.type == onnx.AttributeProto.GRAPHS:
                    pending += attribute.graphs


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    if any(_foreign_values(graph) or _sparse_tensors(graph) for graph in _graphs(proto)):
        proto = copy.deepcopy(proto)  # the caller's stays as it is
        for graph in list(_graphs(proto)):
            _set_aside(graph)
    model = ir.serde.deserialize_model(proto)
    if proto.training_info:
        model.meta[TRAINING] = [each.SerializeToString() for each in proto.training_info]
    return model


def serialize(model: ir.Model) -> onnx.ModelProto:
    """The model as a proto, with all that `deserialize` set aside put back."""
    # onnxruntime keeps compiled code in this string attribute. onnx_ir writes it whole, but calls the model invalid.
    with logger_filtered("onnx_ir.serde", lambda record: record.args != ("ep_cache_context",)):
        proto = ir.serde.serialize_model(model)
    for training in model.meta.get(TRAINING, ()):
        proto.training_info.add().ParseFromString(training)
    for graph in _graphs(proto):
        for value in _declared(graph):
            for at, entry in enumerate(value.metadata_props):
                if entry.key == _TYPE:
                    value.type.ParseFromString(bytes.fromhex(entry.value))
                    del value.metadata_props[at]
        for at, tensor in reversed(list(enumerate(getattr(graph, "initializer", ())))):
            if tensor.doc_string.startswith(weights.SPARSE):
                graph.sparse_initializer.append(_sparse_in(tensor))
                for declared in [each for each in graph.value_info if each.name == tensor.name]:
                    graph.value_info.remove(declared)
                del graph.initializer[at]
        for held in _constant_attributes(graph):
            if held.t.doc_string.startswith(weights.SPARSE):
                held.CopyFrom(onnx.helper.make_attribute("sparse_value", _sparse_in(held.t)))
    return proto


def _graphs(proto: onnx.ModelProto) -> Iterator[Any]:
    return (graph for root in (proto.graph, *proto.functions) for graph in nested_protos(root))


def _declared(graph: Any) -> list[onnx.ValueInfoProto]:
    if isinstance(graph, onnx.GraphProto):
        return [*graph.value_info, *graph.input, *graph.output]
    return list(graph.value_info)


def _foreign_values(graph: Any) -> list[onnx.ValueInfoProto]:
    def is_foreign(kind: onnx.TypeProto) -> bool:
        which = kind.WhichOneof("value")
        if which in ("sequence_type", "optional_type"):
            return is_foreign(getattr(kind, which).elem_type)
        return which in ("map_type", "opaque_type")

    return [value for value in _declared(graph) if is_foreign(value.type)]


def _constant_attributes(graph: Any) -> Iterator[onnx.AttributeProto]:
    return (each for node in graph.node if node.op_type == "Constant" for each in node.attribute)


def _sparse_tensors(graph: Any) -> list[Any]:
    in_nodes = [each for each in _constant_attributes(graph) if each.HasField("sparse_tensor")]
    return [*getattr(graph, "sparse_initializer", ()), *in_nodes]


def _set_aside(graph: Any) -> None:
    for value in _foreign_values(graph):
        value.metadata_props.add(key=_TYPE, value=value.type.SerializeToString().hex())
        value.ClearField("type")
    for held in _sparse_tensors(graph):
        sparse = getattr(held, "sparse_tensor", held)
        stand_in = onnx.TensorProto(name=sparse.values.name, data_type=sparse.values.data_type, dims=[0])
        stand_in.doc_string = weights.SPARSE + sparse.SerializeToString().hex()
        if sparse is held:
            graph.initializer.append(stand_in)
            graph.value_info.append(onnx.helper.make_tensor_value_info(stand_in.name, stand_in.data_type, sparse.dims))
        else:
            held.CopyFrom(onnx.helper.make_attribute("value", stand_in))
    if isinstance(graph, onnx.GraphProto):
        graph.ClearField("sparse_initializer")


def _sparse_in(stand_in: onnx.TensorProto) -> onnx.SparseTensorProto:
    sparse = onnx.SparseTensorProto()
    sparse.ParseFromString(bytes.fromhex(stand_in.doc_string.removeprefix(weights.SPARSE)))
    sparse.values.name = stand_in.name
    return sparse
