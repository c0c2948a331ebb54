"""Edits of which values are a model's inputs and outputs, of their names and of their layout."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.wording import suggestion
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.names import Names, names_of
from passwright.onnx.graph.walk import defined, label, nested_graphs, redirect_uses, set_input, use_count
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rules.annotation import annotate, input_dimension_names
from passwright.onnx.rules.cleanup import DeadCode
from passwright.passes.base import Pass
from passwright.verification.edits import Comparison, Edit, EditTrial
from passwright.verification.executable import Values
from passwright.verification.inputs import stated_ranges

STATE = "passwright.state"
"""The key, in a model's metadata, of the outputs that are fed back, and of the roles of a decoder's inputs."""

_MOST_SUGGESTED = 5000


@dataclass(frozen=True)
class KeepOutputs(Pass):
    """Keep only these outputs, which may be intermediate values, and only the inputs that they need."""

    changes_interface = True
    names: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        graph, facts = model.graph, facts_about(model)
        if not self.names:
            raise InputError("name at least one output to keep")
        outputs = named(self.names, defined(graph), "value")
        if outputs == list(graph.outputs):
            return False
        for value in outputs:
            if not value.is_graph_output():
                annotate(value, facts[value], input_dimension_names(model, facts))
        needed = [value for value in graph.inputs if use_count(value)]
        graph.outputs[:] = outputs
        _drop_unused(model, needed)
        return True


@dataclass(frozen=True)
class KeepInputs(Edit):
    """Make these intermediate values inputs, and drop what was needed only to compute them."""

    names: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        graph, facts = model.graph, facts_about(model)
        cuts = [value for value in named(self.names, defined(graph), "value") if not value.is_graph_input()]
        needed, dimension_names = [v for v in graph.inputs if use_count(v)], input_dimension_names(model, facts)
        for value in cuts:
            annotate(value, facts[value], dimension_names)
        for value in cuts:
            if value.is_graph_output():
                raise InputError(f"'{value.name}' is an output, so nothing lies between the two")
            if value.type is None or value.shape is None:
                maker = value.producer()
                raise InputError(f"the rank or dtype of '{value.name}' is not known after '{maker and label(maker)}'")
            fed = ir.Value(name=value.name, type=value.type, shape=value.shape, doc_string=value.doc_string)
            redirect_uses(value, fed)
            value.name = Names.of_values(nested_graphs(graph)).claim(f"{value.name}_computed")
            graph.inputs.append(fed)
        _drop_unused(model, needed)
        if idle := [value.name for value in named(self.names, graph.inputs, "value") if not use_count(value)]:
            raise InputError(f"no output depends on '{idle[0]}'")
        return bool(cuts)

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        for feed, expected in trial.samples(2):
            values = feed | trial.before.values(feed)
            if values.keys() >= set(self.names):  # a weight that became an input has no computed value
                yield Comparison(expected, trial.run_after(values))


@dataclass(frozen=True)
class Rename(Edit):
    """Give inputs and outputs new names."""

    names: dict[str, str] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        graph = model.graph
        renamed = named(self.names, (*graph.inputs, *graph.outputs), "input or output")
        finals = [self.names.get(name, name) for name in dict.fromkeys(names_of([*graph.inputs, *graph.outputs]))]
        for name in self.names.values():
            if not name or finals.count(name) > 1:
                raise InputError(f"'{name}' would name two inputs or outputs" if name else "a name can't be empty")
        taken = Names([*self.names.values(), *(v.name for each in nested_graphs(graph) for v in defined(each))])
        for value in [value for each in nested_graphs(graph) for value in defined(each)]:
            if value in renamed or value.name in self.names.values():  # out of the way first, so that names can swap
                value.name = taken.claim(str(value.name))
        for value, name in zip(renamed, self.names.values()):
            value.name = name
        if (stated := model.metadata_props.get(stated_ranges.METADATA_KEY)) is not None:
            model.metadata_props[stated_ranges.METADATA_KEY] = stated_ranges.as_text(
                _renamed(stated_ranges.from_text(stated), self.names)
            )
        if (state := model.metadata_props.get(STATE)) is not None:
            model.metadata_props[STATE] = json.dumps(_with_texts_renamed(json.loads(state), self.names))
        return any(old != new for old, new in self.names.items())

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        for feed, expected in trial.samples(1):
            yield Comparison(_renamed(expected, self.names), trial.run_after(_renamed(feed, self.names)))


@dataclass(frozen=True)
class ChannelsLast(Edit):
    """Move the channels of these inputs and outputs from the second axis to the last, as from NCHW to NHWC."""

    names: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        editor, graph = Editor(model), model.graph
        for value in named(self.names, (*graph.inputs, *graph.outputs), "input or output"):
            if value.shape is None:
                annotate(value, editor.facts[value], input_dimension_names(model, editor.facts))
            if value.shape is None or len(value.shape) < 3:
                raise InputError(f"'{value.name}' needs a batch, channels and at least one more axis: {value.shape}")
            if value.is_initializer() or (value.is_graph_input() and value.is_graph_output()):
                raise InputError(f"'{value.name}' has a default, or is both an input and an output")
            rank, shape = len(value.shape), ir.Shape([value.shape[axis] for axis in _channels_last(len(value.shape))])
            if value.is_graph_input():
                uses = value.uses()
                moved = editor.insert(graph[0], "Transpose", value, perm=[0, rank - 1, *range(1, rank - 1)])
                for user, position in uses:
                    set_input(user, position, moved)
            else:
                editor.set_output(value, value := editor.insert(None, "Transpose", value, perm=_channels_last(rank)))
            value.shape = shape
        return bool(self.names)

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        def moved(values: Values) -> Values:
            named_here = (name for name in self.names if name in values)
            return values | {name: values[name].transpose(_channels_last(values[name].ndim)) for name in named_here}

        for feed, expected in trial.samples(1):
            yield Comparison(moved(expected), trial.run_after(moved(feed)))


def named(names: Iterable[str], values: Iterable[ir.Value], kind: str) -> list[ir.Value]:
    """The values that have these names, each once."""
    found = {value.name or "": value for value in values}
    for name in names:
        if name not in found:
            raise InputError(f"the model has no {kind} '{name}'{suggestion(name, list(found)[-_MOST_SUGGESTED:])}")
    return [found[name] for name in dict.fromkeys(names)]


def _drop_unused(model: ir.Model, once_needed: list[ir.Value]) -> None:
    DeadCode().run(model)
    model.graph.inputs[:] = [value for value in model.graph.inputs if use_count(value) or value not in once_needed]


def _renamed(values: Values, names: Mapping[str, str]) -> Values:
    return {names.get(name, name): value for name, value in values.items()}


def _with_texts_renamed(document: object, names: Mapping[str, str]) -> object:
    if isinstance(document, dict):
        return {key: _with_texts_renamed(each, names) for key, each in document.items()}
    if isinstance(document, list):
        return [_with_texts_renamed(each, names) for each in document]
    return names.get(document, document) if isinstance(document, str) else document


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]
