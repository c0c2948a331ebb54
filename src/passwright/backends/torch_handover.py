"""Handing groups of PyTorch nodes to a backend: as they are, or as exported ONNX with arrays for tensors."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx import GraphModule, Node

from passwright.backends.base import Backend
from passwright.backends.handover import Handover, taking_turns
from passwright.backends.torch_backend import TorchBackend
from passwright.backends.torch_export import export, simplified
from passwright.base.child_process import Failure
from passwright.base.errors import first_line, root_cause
from passwright.fx.frontend.harness import FxHarness
from passwright.fx.graph.nodes import value_of
from passwright.fx.graph.subgraph import bind_inputs
from passwright.fx.io import archives
from passwright.fx.io.arrays import laid_out_like, to_numpy
from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import copy_model
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled, Harness, Members
from passwright.verification.tolerance import Difference, Tolerance, differences

_EXPORTS: weakref.WeakKeyDictionary[GraphModule, dict[tuple[int, ...], ir.Model]] = weakref.WeakKeyDictionary()
"""Groups of nodes as ONNX with their weights as inputs, so that other weights need no new export."""


class TorchHandover(Handover):
    harness: FxHarness
    most_trials = 48  # each takes an export or a compilation
    is_exported = True

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self._modules: dict[tuple[str, tuple[int, ...]], Compiled] = {}

    def piece(self, members: Members, values: Values) -> ir.Model:
        return simplified(self.exported(members))  # it is checked against eager next

    def exported(self, members: Members) -> ir.Model:
        """The group as torch's exporter writes it, with its weights inside. Raises a `Failure`."""
        exports = _EXPORTS.setdefault(self.harness.program.module, {})
        if (key := tuple(members)) not in exports:
            exports[key] = export(*self.harness.subgraph(members))
        model, baked = copy_model(exports[key]), {node.name: each for node, each in self.harness.weights.items()}
        for value in [value for value in model.graph.inputs if value.name in baked]:
            model.graph.inputs.remove(value)
            value.const_value = weights.from_array(_array(baked[value.name or ""].detach().clone()))
            model.graph.initializers.add(value)
        return model

    def arrays(self, values: Values) -> Values:
        return {name: _array(value) if _is_plain(value) else to_numpy(value) for name, value in values.items()}

    def compile(self, members: Members, runtime: Backend, feed: Values, threads: int | None) -> Compiled:
        if not isinstance(runtime, TorchBackend):
            return self._on_tensors(members, super().compile(members, runtime, feed, threads))
        if (key := (runtime.cache_identity(), tuple(members))) not in self._modules:
            module, names = self._module(members)
            forward = runtime.compile_module(module, [feed[name] for name in names])

            def call(feed: Values) -> Sequence[Any]:
                return forward(*[feed[name] for name in names])

            self._modules[key] = call if runtime.reentrant else taking_turns(call, torch.clone)
        return self._modules[key]

    def compare(
        self,
        members: Members,
        runtime: Backend,
        feeds: Sequence[Values],
        expected: Sequence[Values],
        tolerance: Tolerance,
        threads: int | None,
    ) -> list[list[Difference]]:
        if not isinstance(runtime, TorchBackend):
            return super().compare(members, runtime, feeds, expected, tolerance, threads)
        try:
            compiled = self.compile(members, runtime, feeds[0], threads)
            results = [dict(zip(want, compiled(feed), strict=True)) for feed, want in zip(feeds, expected)]
        except Failure:
            raise
        except Exception as error:
            raise Failure("refused", first_line(root_cause(error))) from error
        return [list(differences(self.arrays(a), self.arrays(b), tolerance)) for a, b in zip(expected, results)]

    def write_piece(self, members: Members, runtime: Backend, feed: Values, folder: Path) -> None:
        """A backend that takes PyTorch's own nodes also gets them, as `model.pt2`."""
        if isinstance(runtime, TorchBackend):
            module, names = self._module(members)
            with contextlib.suppress(Exception):  # not every traced module can be exported
                program = torch.export.export(module, tuple(feed[name] for name in names))
                with archives.drafted(program, folder / "model.pt2") as draft:
                    draft.publish()
        try:
            super().write_piece(members, runtime, feed, folder)
        except Failure:
            if not (folder / "model.pt2").exists():
                raise

    def _module(self, members: Members) -> tuple[GraphModule, list[str]]:
        """The group with its weights inside, and the names of its inputs."""
        module, inputs, _ = self.harness.subgraph(members)
        bind_inputs(module, [self.harness.weights.get(node) for node in inputs])
        return module, [node.name for node in inputs if node not in self.harness.weights]

    def _on_tensors(self, members: Members, compiled: Compiled) -> Compiled:
        inputs, outputs = self.harness.edge_nodes(members)
        readers = {node.name: torch.Tensor.numpy if self._is_private(node) else _array for node in inputs}
        restorers = [_restorer(value_of(node)) for node in outputs]

        def call(feed: Values) -> Sequence[Any]:
            results = compiled({name: read(feed[name]) for name, read in readers.items()})
            return [restore(result) for restore, result in zip(restorers, results)]

        return call

    def _is_private(self, node: Node) -> bool:
        """Whether it is a tensor whose memory the caller never sees."""
        memory = self.harness.view.effects.memory(node)
        return isinstance(value_of(node), torch.Tensor) and not (memory.is_input or memory.is_state or memory.is_output)


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.float32, torch.int64)


def _array(value: Any) -> np.ndarray:
    """View a value as an array. `Tensor.numpy` is quicker, but this leaves the caller's tensor resizable."""
    return np.from_dlpack(value.detach()) if isinstance(value, torch.Tensor) else np.asarray(value)


def _restorer(recorded: Any) -> Callable[[np.ndarray], Any]:
    """Choose how an array becomes a node's value again, in eager's memory order, which later views rely on."""
    if not isinstance(recorded, torch.Tensor):
        return lambda array: array.item()
    strides = [each.node.hint if isinstance(each, torch.SymInt) else each for each in recorded.stride()]
    steps = [step for step, size in zip(strides, recorded.shape) if isinstance(size, torch.SymInt) or size != 1]
    if steps == sorted(steps, reverse=True):
        return torch.from_numpy
    return lambda array: laid_out_like(recorded, torch.from_numpy(array))
