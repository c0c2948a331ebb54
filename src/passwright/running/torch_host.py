"""PyTorch programs for the runner, with eager PyTorch as the fallback and the reference."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from passwright.backends import cache
from passwright.backends.base import Compiled
from passwright.backends.child import Failure
from passwright.backends.exporting import export
from passwright.errors import InputError, PasswrightError
from passwright.fx import fusion
from passwright.fx.arrays import to_numpy
from passwright.fx.dialect import _digest
from passwright.fx.effects import Effects
from passwright.fx.harness import FxHarness, _results
from passwright.fx.inputs import _laid_out_like
from passwright.fx.nodes import attribute_of, layout, value_of
from passwright.fx.program import Program, program_of
from passwright.fx.view import FxView
from passwright.onnx import weights
from passwright.onnx.copying import copy_model
from passwright.optimizer import optimize
from passwright.running.host import Host, Members
from passwright.text import first_line
from passwright.verification.harness import Values

Exports = dict[tuple[int, ...], ir.Model]
"""Groups of nodes as ONNX with their weights as inputs, so that other weights need no new export."""


class TorchHost(Host):
    """A graph of ATen ops that writes to nothing. It is fed, and gives, values by the names of nodes."""

    view: FxView
    trials = 48  # each takes an export

    def __init__(self, model: Any, baked: Mapping[Node, Any], exports: Exports | None = None) -> None:
        """`baked` holds the placeholders whose values go into the pieces as weights."""
        self.view, self._exports = FxView(model), {} if exports is None else exports
        module = self.view.program.module
        self._program = Program(module, module)
        self._baked = {**baked, **{node: attribute_of(node) for node in module.graph.find_nodes(op="get_attr")}}
        self._output = module.graph.output_node()
        self.results = [node.name for node in self._output.all_input_nodes]

    @functools.cached_property
    def digest(self) -> str:
        module = self._program.module
        code = [part.code for part in module.modules() if isinstance(part, GraphModule)]
        layouts = [layout(value_of(node)) for node in module.graph.find_nodes(op="placeholder")]
        tensors = [(node.name, _digest(each)) for node, each in self._baked.items() if isinstance(each, torch.Tensor)]
        return cache.digest(torch.__version__, code, layouts, tensors)

    def feed(self, given: Any) -> Values:
        return dict(given)

    def outputs(self, values: Values) -> Any:
        return map_arg(self._output.args[0], lambda node: self._value(node, values))

    def bars(self) -> dict[int, str]:
        """A runtime gives copies, but the caller and `as_strided` can tell a view from a copy."""
        behaviours, index = self.view.effects.behaviours, self.view.index
        strided = [node for node in behaviours if "as_strided" in str(node.target)]
        views, pending = set(), [*self._output.all_input_nodes, *(each for n in strided for each in n.all_input_nodes)]
        while pending:
            if (node := pending.pop()) not in views and node in behaviours and behaviours[node].views:
                views.add(node)
                pending += behaviours[node].views
        # Picking one of several results is a view only of what the call itself made.
        own = [node for node in (*views, *strided) if self.view.ops[index[node]].node is node]
        return {index[node]: "its result must share memory with its input" for node in own}

    def has_effects(self, members: Members) -> bool:
        return any(node in self.view.effects.impure for node in self._nodes(members))

    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        inputs, outputs = self._edges(members)
        return tuple(node.name for node in inputs), tuple(node.name for node in outputs)

    def piece(self, members: Members, values: Values) -> ir.Model:
        if (key := tuple(members)) not in self._exports:
            self._exports[key] = export(*self._extracted(members))
        model, baked = copy_model(self._exports[key]), {node.name: each for node, each in self._baked.items()}
        for value in [value for value in model.graph.inputs if value.name in baked]:
            model.graph.inputs.remove(value)
            value.const_value = weights.from_array(_array(baked[value.name or ""].detach().clone()))
            model.graph.initializers.add(value)
        try:
            piece: ir.Model = optimize(model, verify=False, in_place=True).model  # it is checked against eager next
        except PasswrightError as error:
            raise Failure("refused", f"its ONNX form is not valid: {first_line(error)}") from error
        return piece

    def arrays(self, values: Values) -> Values:
        return {name: _array(value) if _is_plain(value) else to_numpy(value) for name, value in values.items()}

    def adapted(self, members: Members, compiled: Compiled) -> Compiled:
        inputs, outputs = self._edges(members)
        readers = {node.name: torch.Tensor.numpy if self._is_private(node) else _array for node in inputs}
        restorers = [_restorer(value_of(node)) for node in outputs]

        def call(feed: Values) -> Sequence[Any]:
            results = compiled({name: read(feed[name]) for name, read in readers.items()})
            return [restore(result) for restore, result in zip(restorers, results)]

        return call

    def on_fallback(self, members: Members, threads: int | None, *, optimize: bool) -> Compiled:
        module, inputs, _ = self._extracted(members)
        forward, baked = module.forward, self._baked
        return lambda feed: forward(*[baked[node] if node in baked else feed[node.name] for node in inputs])

    def reference(self, members: Members, feeds: Sequence[Values]) -> list[Values]:
        run, names = self.on_fallback(members, None, optimize=False), self.edges(members)[1]
        try:
            with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):  # type: ignore[no-untyped-call]
                return [dict(zip(names, run(feed))) for feed in feeds]
        except Exception as error:
            raise self.refusal(error) from error.__cause__

    def _is_private(self, node: Node) -> bool:
        """Whether it is a tensor whose memory the caller never sees."""
        memory = self.view.effects.memory(node)
        return isinstance(value_of(node), torch.Tensor) and not (memory.is_input or memory.is_state or memory.is_output)

    def _value(self, node: Node, values: Values) -> Any:
        return self._baked[node] if node in self._baked else values[node.name]

    def _nodes(self, members: Members) -> list[Node]:
        return [node for member in members for node in self.view.nodes(member)]

    def _edges(self, members: Members) -> tuple[list[Node], list[Node]]:
        inside = dict.fromkeys(self._nodes(members))
        read = dict.fromkeys(each for node in inside for each in node.all_input_nodes)
        inputs = [node for node in read if node not in inside and node not in self._baked]
        return inputs, [node for node in inside if any(user not in inside for user in node.users)]

    def _extracted(self, members: Members) -> fusion.Piece:
        return fusion.extract(self._program, self._nodes(members), "piece", always_tuple=True)


class ExportedHost(TorchHost):
    """An exported program, which takes and gives arrays under the names that the verifier uses."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, ExportedProgram):
            raise InputError('a GraphModule must be exported first, or run by torch.compile(backend="passwright")')
        if Effects(program_of(model)).has_writes:
            with warnings.catch_warnings(action="ignore"):
                model = model.run_decompositions({})  # with no decompositions, this only removes the writes
        self._exported, self._harness = program_of(model), FxHarness(model)
        self._written_back = self._exported.written_back()
        placeholders = model.graph.find_nodes(op="placeholder")
        state = {
            node: _detached(each) for node in placeholders if (each := self._exported.state_behind(node)) is not None
        }
        self._changing = {node.name: each for node, each in state.items() if node in self._written_back}
        super().__init__(model, {node: each for node, each in state.items() if node not in self._written_back})

    def feed(self, given: Any) -> Values:
        inputs = self._harness._inputs
        return (
            dict(zip((node.name for node in inputs.nodes.values()), inputs.arguments(inputs.feed(given))))
            | self._changing
        )

    def outputs(self, values: Values) -> Values:
        results = _results(self._exported, lambda node: _copied(self._value(node, values)))
        everything = super().outputs(values)
        updates = {n.name: _copied(everything[at]) for n, at in self._written_back.items() if n.name in self._changing}
        for name, update in updates.items():
            self._changing[name].copy_(update)
        return dict(zip(self._harness._output_names, map(to_numpy, results)))

    def refusal(self, error: Exception) -> Exception:
        return InputError(f"PyTorch can't run the program on these inputs: {first_line(error)}")


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.float32, torch.int64)


def _array(value: Any) -> np.ndarray:
    """Without a copy. `Tensor.numpy` is quicker, but this leaves the caller's tensor resizable."""
    return np.from_dlpack(value.detach()) if isinstance(value, torch.Tensor) else np.asarray(value)


def _restorer(recorded: Any) -> Callable[[np.ndarray], Any]:
    """Later views rely on the order of axes in memory that eager PyTorch would have given."""
    if not isinstance(recorded, torch.Tensor):
        return lambda array: array.item()
    strides = [each.node.hint if isinstance(each, torch.SymInt) else each for each in recorded.stride()]
    steps = [step for step, size in zip(strides, recorded.shape) if isinstance(size, torch.SymInt) or size != 1]
    if steps == sorted(steps, reverse=True):
        return torch.from_numpy
    return lambda array: _laid_out_like(recorded, torch.from_numpy(array))


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _copied(value: Any) -> Any:
    """A result may be a view of a weight, or of a buffer that is about to be written."""
    return value.clone() if isinstance(value, torch.Tensor) else value
