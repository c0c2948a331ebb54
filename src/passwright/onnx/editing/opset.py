"""Converting a model to another opset."""

from dataclasses import dataclass

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError, first_line
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import Names
from passwright.onnx.graph.walk import all_graphs, defined
from passwright.onnx.io import reader, writer
from passwright.onnx.rules.cleanup import LiftConstants
from passwright.onnx.rules.control import inline_functions
from passwright.verification.edits import Edit


@dataclass(frozen=True)
class UpgradeOpset(Edit):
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

    model = copy_model(original)
    inline_functions(model)  # the converter leaves their bodies behind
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
    taken = Names(())  # a node that the converter opens into several leaves its name on more than one
    for node in reversed(list(converted.all_nodes())):
        node.name = node.name and taken.claim(node.name)
    declared = {value.name for value in model.graph.inputs}
    converted.inputs[:] = [value for value in converted.inputs if value.name in declared]
    converted.metadata_props.update(model.graph.metadata_props)
    model.graph = converted
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)
    return model
