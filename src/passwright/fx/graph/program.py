"""A common interface to GraphModule and ExportedProgram."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from passwright.fx.graph.copying import Memo, copy_module, copy_state
from passwright.fx.graph.nodes import argument, attribute_of, fetch, op_of, value_of
from passwright.fx.graph.torch_internals import MODULE_TABLES, input_tree, set_fields

Model = GraphModule | ExportedProgram

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
_OF_TRAINING = (OutputKind.LOSS_OUTPUT, OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)
_ARGUMENTS = {torch.SymInt: SymIntArgument, torch.SymFloat: SymFloatArgument, torch.SymBool: SymBoolArgument}


def program_of(model: Model | Program) -> Program:
    if isinstance(model, Program):
        return model
    return Exported(model) if isinstance(model, ExportedProgram) else Program(model, model)


class Program:
    """A GraphModule, which holds its weights."""

    is_exported = in_control_flow = in_autocast = False
    prefix = ""
    """What the names of its nodes start with in messages. For a body, that is its path."""

    def __init__(self, model: Any, module: GraphModule) -> None:
        self.model, self.module = model, module

    @property
    def graph(self) -> Graph:
        return self.module.graph

    @functools.cached_property
    def trains(self) -> bool:
        """Whether its parameters are still to change. The module of an export is always flagged as training."""
        if hasattr(self.module, "range_constraints"):
            return _has_training_call(self.module)
        return self.module.training

    def clone(self, graph: Graph | None = None) -> Any:
        """A copy with its own weights, around a copy of the graph or the one given."""
        return copy_module(self.module, {}, graph)

    def sharing_weights(self) -> Program:
        """A copy of its graphs, for running."""
        module = copy_module(self.module, {id(each): each for each in self.tensors().values()})
        return program_of(self.with_module(module))

    def with_module(self, module: GraphModule) -> Any:
        return module

    def inputs(self) -> list[Node]:
        """The placeholders that the caller fills."""
        return list(self.graph.find_nodes(op="placeholder"))

    def following_inputs(self) -> set[Node]:
        """The inputs, and all nodes that are computed from them."""
        found = set(self.inputs())
        for node in self.graph.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def state_behind(self, node: Node) -> Any:
        """The weight or other object that a node stands for; None for an input or a call."""
        return attribute_of(node) if node.op == "get_attr" else None

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every weight, buffer and constant by its path."""
        found: dict[str, torch.Tensor] = {}
        for path, part in self.module.named_modules(remove_duplicate=False):
            for table in filter(None, (*map(vars(part).get, MODULE_TABLES), vars(part))):
                found |= {f"{path}.{name}".lstrip("."): each for name, each in table.items() if torch.is_tensor(each)}
        return found

    def written_back(self) -> dict[Node, int]:
        """The placeholders that are overwritten once the graph has run, each with the output that it takes."""
        return {}

    def results(self) -> list[int] | None:
        """Which outputs of the graph the caller gets, where that is not all of them."""
        return None

    def range_constraints(self) -> dict[Any, Any]:
        return dict(getattr(self.module, "range_constraints", None) or {})

    def input_structure(self) -> Any:
        """The pytree spec of `(args, kwargs)`, where the placeholders are its leaves."""
        return input_tree(self.graph)

    def free_name(self, wanted: str) -> str:
        names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1)))
        return next(name for name in names if not self._has(name))

    def hold(self, state: torch.Tensor | torch.nn.Module, wanted: str) -> str:
        """Put a new weight or submodule on the module, and return its name."""
        name = self.free_name(wanted)
        if isinstance(state, torch.nn.Parameter):
            self.module.register_parameter(name, state)
        elif isinstance(state, torch.Tensor):
            self.module.register_buffer(name, state)
        else:
            self.module.add_module(name, state)
        return name

    def release(self, weight: Node) -> None:
        """Remove a weight that no node reads."""
        self.graph.erase_node(weight)
        if weight.op == "get_attr":
            self.forget({str(weight.target)})

    def forget(self, paths: set[str]) -> None:
        """Delete those of these attributes that the graph no longer reaches."""
        if not paths:
            return
        used = {str(node.target) for node in self.graph.nodes if node.op in ("get_attr", "call_module")}
        holders = {holder for path in used for holder in _prefixes(path)}
        for path in sorted(paths - holders, reverse=True):
            if used.isdisjoint(_prefixes(path)):
                holder, _, name = path.rpartition(".")
                delattr(fetch(self.module, holder), name)

    def update_signature(self) -> None:
        """Bring what describes the graph in step with it."""

    def check(self) -> None:
        self.graph.lint()

    def _has(self, name: str) -> bool:
        return hasattr(self.module, name)


class Exported(Program):
    """An ExportedProgram, which takes its weights as inputs."""

    is_exported = True

    def __init__(self, model: ExportedProgram) -> None:
        super().__init__(model, model.graph_module)
        self._read_signature()

    @functools.cached_property
    def trains(self) -> bool:
        gradients = (spec.kind in _OF_TRAINING for spec in self.model.graph_signature.output_specs)
        return any(gradients) or _has_training_call(self.module)

    def clone(self, graph: Graph | None = None) -> Any:
        memo: Memo = {}
        twin = self.with_module(copy_module(self.module, memo, graph))
        for held in (twin.state_dict, twin.constants):
            held.update({path: copy_state(value, memo) for path, value in held.items()})
        return twin

    def with_module(self, module: GraphModule) -> Any:
        """A program with the same weights around another graph. Its signature is yet to be updated."""
        twin = copy.copy(self.model)
        for name in ("state_dict", "constants", "range_constraints"):
            set_fields(twin, **{name: dict(getattr(twin, name))})
        set_fields(twin, graph_module=module, graph_signature=copy.deepcopy(twin.graph_signature))
        set_fields(twin, module_call_graph=list(map(copy.copy, twin.module_call_graph)))
        return twin

    def inputs(self) -> list[Node]:
        return [node for node in super().inputs() if self._kind(node) == InputKind.USER_INPUT]

    def state_behind(self, node: Node) -> Any:
        if node.op != "placeholder":
            return super().state_behind(node)
        if self._kind(node) == InputKind.USER_INPUT:
            return None
        if self._kind(node) == InputKind.TOKEN:
            return torch.empty(0)
        path = self._specs[node.name].target
        return self.model.state_dict[path] if path in self.model.state_dict else self.model.constants[path]

    def tensors(self) -> dict[str, torch.Tensor]:
        held = {**self.model.state_dict, **self.model.constants}
        return super().tensors() | {path: value for path, value in held.items() if isinstance(value, torch.Tensor)}

    def written_back(self) -> dict[Node, int]:
        outputs = self.model.graph_signature.output_specs
        targets = {spec.target: at for at, spec in enumerate(outputs) if spec.kind in _MUTATIONS}
        known = (node for node in super().inputs() if node.name in self._specs)
        return {node: targets[key] for node in known if (key := self._specs[node.name].target or node.name) in targets}

    def results(self) -> list[int]:
        outputs = self.model.graph_signature.output_specs
        return [at for at, spec in enumerate(outputs) if spec.kind not in (*_MUTATIONS, OutputKind.TOKEN)]

    def range_constraints(self) -> dict[Any, Any]:
        return dict(self.model.range_constraints)

    def input_structure(self) -> Any:
        return self.model.call_spec.in_spec

    def update_signature(self) -> None:
        self._follow_renamed_inputs()
        self._lift_constants()
        signature = self.model.graph_signature
        inputs = [self._specs.get(node.name) or _new_input(node) for node in super().inputs()]
        results = self.graph.output_node().args[0]
        assert isinstance(results, tuple | list)
        if len(results) != len(signature.output_specs):
            raise ValueError(f"the graph has {len(results)} outputs, and its signature {len(signature.output_specs)}")
        outputs = [_output(spec, result) for spec, result in zip(signature.output_specs, results)]
        for path in {spec.target for spec in self._specs.values()} - {spec.target for spec in inputs}:
            self.model.state_dict.pop(path, None)
            self.model.constants.pop(path, None)
        set_fields(self.model, graph_signature=ExportGraphSignature(inputs, outputs))
        self._read_signature()
        names = {"", *(node.name for node in self.graph.nodes)}
        for entry in self.model.module_call_graph[1:]:
            if entry.signature and any(a.name not in names for a in entry.signature.inputs + entry.signature.outputs):
                entry.signature = None  # the boundary of that module is gone

    def check(self) -> None:
        self.model.validate()

    def _read_signature(self) -> None:
        self._specs: dict[str, InputSpec] = {spec.arg.name: spec for spec in self.model.graph_signature.input_specs}

    def _kind(self, node: Node) -> InputKind:
        return self._specs[node.name].kind if node.name in self._specs else InputKind.USER_INPUT

    def _has(self, name: str) -> bool:
        return super()._has(name) or name in self.model.constants or name in self.model.state_dict

    def _follow_renamed_inputs(self) -> None:
        """A pass that builds a new graph may name its inputs anew, but keeps their order."""
        placeholders, specs = super().inputs(), self.model.graph_signature.input_specs
        if len(placeholders) == len(specs) and any(node.name not in self._specs for node in placeholders):
            renamed = {spec.arg.name: node.name for node, spec in zip(placeholders, specs)}
            for spec in specs:
                spec.arg.name = renamed[spec.arg.name]
            for output in self.model.graph_signature.output_specs:
                if output.kind == OutputKind.USER_INPUT_MUTATION:
                    output.target = renamed[output.target]
            self._read_signature()

    def _lift_constants(self) -> None:
        """Turn tensors that passes put on the module into inputs, as export requires."""
        held = [node for node in self.graph.find_nodes(op="get_attr") if isinstance(attribute_of(node), torch.Tensor)]
        if not held:
            return
        weights = {node for node in super().inputs() if self._kind(node) != InputKind.USER_INPUT}
        first = next(node for node in self.graph.nodes if node not in weights)
        lifted: dict[str, Node] = {}
        for node in held:
            if (path := node.target) not in lifted:
                with self.graph.inserting_before(first):
                    placeholder = lifted[path] = self.graph.placeholder(f"c_{node.name}")
                placeholder.target, placeholder.meta["val"] = placeholder.name, value_of(node)
                if isinstance(weight := attribute_of(node), torch.nn.Parameter):
                    kind, self.model.state_dict[path] = InputKind.PARAMETER, weight
                else:
                    kind, self.model.constants[path] = InputKind.CONSTANT_TENSOR, weight.detach()
                self._specs[placeholder.name] = InputSpec(kind, TensorArgument(placeholder.name), path)
            node.replace_all_uses_with(lifted[path])
        for node in held:
            self.graph.erase_node(node)
        self.forget(set(lifted))


def _has_training_call(module: GraphModule) -> bool:
    """Whether it was exported in training mode, as far as a dropout or a batch norm tells."""
    inner = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    calls = (node for each in inner for node in each.nodes if node.op == "call_function" and op_of(node))
    return any(argument(node, "train", "training") is True for node in calls if "instance" not in str(node.target))


def _prefixes(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("."), "{}.{}".format))


def _new_input(node: Node) -> InputSpec:
    raise ValueError(f"the graph has a new input '{node.name}'; read a new weight with get_attr instead")


def _output(spec: OutputSpec, result: Any) -> OutputSpec:
    if not isinstance(result, Node):
        same = isinstance(spec.arg, ConstantArgument) and spec.arg.value == result
        return spec if same else dataclasses.replace(spec, arg=ConstantArgument("", result))
    if result.name == spec.arg.name:
        return spec
    is_token = spec.kind == OutputKind.TOKEN
    kind: Any = type(spec.arg) if is_token else _ARGUMENTS.get(type(value_of(result)), TensorArgument)
    return dataclasses.replace(spec, arg=kind(result.name))
