"""Keeping a model's training information valid. It refers to values of the graph by name."""

from collections.abc import Callable

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError
from passwright.onnx.graph.walk import defined
from passwright.onnx.io.extras import TRAINING, nested_protos


def values_named(model: ir.Model) -> list[ir.Value]:
    """The values of the main graph that training reads or updates."""
    names = set[str]()
    for serialized in model.meta.get(TRAINING, ()):
        training = onnx.TrainingInfoProto.FromString(serialized)
        for binding in (*training.initialization_binding, *training.update_binding):
            names |= {binding.key, binding.value}
        for graph in nested_protos(training.algorithm):
            names.update(name for node in graph.node for name in node.input)
            names.update(value.name for value in graph.output)
    return [value for value in defined(model.graph) if value.name in names] if names else []


def keeping_its_values(model: ir.Model, run: Callable[[ir.Model], ir.Model]) -> ir.Model:
    """Run passes while the weights that training names are inputs, and its other values are outputs.

    Passes then leave those values and their names alone.
    """
    if not model.meta.get(TRAINING):
        return run(model)
    named, opset = values_named(model), model.opset_imports.get("")
    inputs = {value.name: value for value in named if value.is_initializer() and not value.is_graph_input()}
    outputs = {value.name: value for value in named if value.producer() and not value.is_graph_output()}
    names = {value.name for value in named}
    model.graph.inputs.extend(inputs.values())
    model.graph.outputs.extend(outputs.values())
    result = model
    try:
        result = run(model)
    finally:
        for graph in {model.graph, result.graph}:
            graph.inputs[:] = [value for value in graph.inputs if value.name not in inputs]
            graph.outputs[:] = [value for value in graph.outputs if value.name not in outputs]
    lost = sorted(map(str, names - {value.name for value in values_named(result)}))
    if lost or result.opset_imports.get("") != opset:
        need = f"the value '{lost[0]}'" if lost else f"opset {opset}"
        raise InputError(f"the model's training information needs {need}; to do without, clear its training_info first")
    return result
