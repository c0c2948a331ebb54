"""Passes that change a model's inputs and outputs."""

from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.constraints import equalities
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.walk import all_graphs, defined, label, use_count
from passwright.onnx.rules.annotation import annotate, input_dimension_names
from passwright.onnx.rules.cleanup import DeadCode
from passwright.passes.base import Pass


@dataclass(frozen=True)
class FreezeInputs(Pass):
    """Make each input that has a default a constant, which passes can then fold."""

    changes_interface = True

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

    changes_interface = True
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        inputs = {value.name or "": value for value in model.graph.inputs}
        sizes: dict[object, int | None] = {}
        before = [value.shape for value in inputs.values()]
        known = set(input_dimension_names(model, facts_about(model)).values())
        for name, shape in self.shapes.items():
            if name not in inputs:
                raise InputError(f"'{name}' is no input of the model{suggestion(name, inputs)}")
            declared = inputs[name].shape
            fits = declared is None or len(declared) == len(shape)
            for dim, size in zip(declared or (), shape):
                if isinstance(dim, int):
                    fits &= dim == size or dim < 0
                elif dim.value in known and sizes.setdefault(dim, size) != size:
                    sizes[dim] = None  # exporters give unrelated dimensions one name
            if not fits or min(shape, default=0) < 0:
                raise InputError(f"the shape {list(shape)} does not fit '{name}', which is {declared}")
            inputs[name].shape = ir.Shape(shape)
        for graph in all_graphs(model):
            for value in defined(graph):
                if value.shape is not None and any(dim in sizes for dim in value.shape):
                    value.shape = ir.Shape([sizes.get(dim, dim) for dim in value.shape])
        facts = facts_about(model)
        for node, left, right, _ in equalities(facts):
            if isinstance(left, int) and isinstance(right, int):
                raise InputError(
                    f"the shapes don't fit together: the {node.op_type} '{label(node)}' gets sizes {left} and {right}"
                )
        for value in model.graph.outputs:
            annotate(value, facts[value], input_dimension_names(model, facts))
        return before != [value.shape for value in inputs.values()]


@dataclass(frozen=True)
class KeepOutputs(Pass):
    """Keep only these outputs, which may be intermediate values, and only the inputs that they need."""

    changes_interface = True
    names: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        graph, facts = model.graph, facts_about(model)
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
