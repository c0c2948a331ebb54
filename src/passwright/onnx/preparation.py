"""Passes that users ask for before optimising: another opset, or another interface."""

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from passwright.errors import InputError
from passwright.onnx import driver, reader, writer
from passwright.onnx.annotation import annotate, input_dimension_names
from passwright.onnx.cleanup import DeadCode, LiftConstants
from passwright.onnx.facts import Facts
from passwright.onnx.graphs import all_graphs, defined, use_count
from passwright.onnx.rules.control import inline
from passwright.passes.base import Pass
from passwright.passes.context import Context
from passwright.passes.dialect import Dialect
from passwright.text import first_line, suggestion


@dataclass(frozen=True)
class FreezeInputs(Pass):
    """Make each input that has a default a constant, which passes can then fold."""

    _redefines = True

    def run(self, model: ir.Model) -> bool:
        required = [value for value in model.graph.inputs if not value.is_initializer()]
        changed = len(required) < len(model.graph.inputs)
        if changed:
            model.graph.inputs[:] = required
            model.ir_version = max(model.ir_version, 4)
        return changed


@dataclass(frozen=True)
class FixShapes(Pass):
    """Give inputs fixed shapes. A named dimension is fixed wherever it appears."""

    _redefines = True
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        inputs = {value.name or "": value for value in model.graph.inputs}
        sizes: dict[object, int] = {}
        before = [value.shape for value in inputs.values()]
        known = set(input_dimension_names(model, Facts(model)).values())
        for name, shape in self.shapes.items():
            if name not in inputs:
                raise InputError(f"'{name}' is no input of the model{suggestion(name, inputs)}")
            declared = inputs[name].shape
            fits = declared is None or len(declared) == len(shape)
            for dim, size in zip(declared or (), shape):
                if isinstance(dim, int):
                    fits &= dim == size or dim < 0
                elif dim.value in known and sizes.setdefault(dim, size) != size:
                    raise InputError(f"the dimension '{dim}' is given as both {sizes[dim]} and {size}")
            if not fits or min(shape, default=0) < 0:
                raise InputError(f"the shape {list(shape)} does not fit '{name}', which is {declared}")
            inputs[name].shape = ir.Shape(shape)
        for graph in all_graphs(model):
            for value in defined(graph):
                if value.shape is not None and any(dim in sizes for dim in value.shape):
                    value.shape = ir.Shape([sizes.get(dim, dim) for dim in value.shape])
        facts = Facts(model)
        for value in model.graph.outputs:
            annotate(value, facts[value], input_dimension_names(model, facts))
        return before != [value.shape for value in inputs.values()]


@dataclass(frozen=True)
class KeepOutputs(Pass):
    """Keep only these outputs, which may be intermediate values, and only the inputs that they need."""

    _redefines = True
    names: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        graph, facts = model.graph, Facts(model)
        values = {value.name or "": value for value in defined(graph)}
        if not self.names:
            raise InputError("name at least one output to keep")
        for name in self.names:
            if name not in values:
                raise InputError(f"the model has no value '{name}'{suggestion(name, list(values)[-5000:])}")
            if not values[name].is_graph_output():
                annotate(values[name], facts[values[name]], input_dimension_names(model, facts))
        outputs = [values[name] for name in dict.fromkeys(self.names)]
        if outputs == list(graph.outputs):
            return False
        needed = [value for value in graph.inputs if use_count(value)]
        graph.outputs[:] = outputs
        DeadCode().run(model)
        graph.inputs[:] = [value for value in graph.inputs if use_count(value) or value not in needed]
        return True


@dataclass(frozen=True)
class UpgradeOpset(Pass):
    """Convert the model to a newer opset, with ONNX's version converter."""

    in_place = False
    version: int

    def run(self, model: ir.Model) -> tuple[ir.Model, bool]:
        current, newest = model.opset_imports.get("", self.version), onnx.defs.onnx_opset_version()
        if not current <= self.version <= newest:
            raise InputError(f"the opset must be from the model's own, {current}, to {newest}, not {self.version}")
        if current == self.version:
            return model, False
        if current < 21 <= self.version and "GroupNormalization" in {n.op_type for g in all_graphs(model) for n in g}:
            raise InputError("ONNX can't convert GroupNormalization to opset 21, where its scale is for each channel")
        return _converted(model, self.version), True


def _converted(original: ir.Model, version: int) -> ir.Model:
    import onnx.version_converter

    from passwright.onnx.copying import copy_model

    model = copy_model(original)
    if model.functions:  # the converter leaves their bodies behind
        driver.rewrite(model, [inline], Context(Dialect()))
        DeadCode().run(model)
    LiftConstants().run(model)
    try:
        proto = onnx.version_converter.convert_version(writer.without_weights(model), version)
    except Exception as error:
        raise InputError(f"ONNX can't convert the model to opset {version}: {first_line(error)}") from error
    converted = reader.from_proto(proto).graph

    # The converter knows nothing of metadata, and makes up dimension names.
    old_values = {value.name: value for value in defined(model.graph)}
    for value in list(defined(converted)):
        old = old_values.get(value.name)
        if old is not None and old.is_initializer() and not value.is_initializer():
            value.const_value = old.const_value
            converted.initializers.add(value)
        if old is not None:
            value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
            value.metadata_props.update(old.metadata_props)
            if (new_node := value.producer()) and (old_node := old.producer()):
                new_node.name = old_node.name
                new_node.metadata_props.update(old_node.metadata_props)
        elif not value.is_initializer():
            value.shape = None
    declared = {value.name for value in model.graph.inputs}
    converted.inputs[:] = [value for value in converted.inputs if value.name in declared]
    converted.metadata_props.update(model.graph.metadata_props)
    model.graph = converted
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)
    return model
