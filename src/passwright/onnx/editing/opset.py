"""Converting a model to another opset."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError, first_line
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import Names
from passwright.onnx.graph.walk import all_graphs, defined
from passwright.onnx.io import reader, writer
from passwright.onnx.io.runtime_traits import loads_opset
from passwright.onnx.rules.cleanup import LiftConstants
from passwright.onnx.rules.control import inline_functions
from passwright.verification.edits import Comparison, Edit, EditTrial

_HIDDEN = "passwright.hidden"
"""The domain, while ONNX converts a model, of ops such as SimplifiedLayerNormalization, for which it has no schema."""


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

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        if not loads_opset(self.version):
            newest = next(filter(loads_opset, range(self.version, 0, -1)))
            raise InputError(
                f"the installed onnxruntime loads opsets up to {newest}, so a model of opset {self.version} can't be "
                "checked; ask for an older opset, upgrade onnxruntime, or pass --no-verify"
            )
        # A prompt's cache is empty. Newer ops take that too, so such samples serve where there are no others.
        for feed, expected in trial.samples() if any(trial.samples(1)) else trial.verifier.samples:
            yield Comparison(expected, trial.run_after(feed))


def _converted_proto(model: ir.Model, version: int) -> onnx.ModelProto:
    """Run ONNX's converter, and hide from it the ops that onnxruntime adds to the standard's domain."""
    import onnx.version_converter

    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _HIDDEN
    proto = writer.without_weights(model)
    proto.opset_import.add(domain=_HIDDEN, version=1)
    return onnx.version_converter.convert_version(proto, version)


def _converted(original: ir.Model, version: int) -> ir.Model:
    model = copy_model(original)
    inline_functions(model)  # the converter leaves their bodies behind
    LiftConstants().run(model)
    try:
        proto = _converted_proto(model, version)
    except Exception as error:
        raise InputError(f"ONNX can't convert the model to opset {version}: {first_line(error)}") from error
    converted = reader.from_proto(proto).graph
    converted.opset_imports.pop(_HIDDEN, None)
    for node in converted.all_nodes():
        if node.domain == _HIDDEN:
            node.domain = ""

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
