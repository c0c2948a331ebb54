"""Running PyTorch programs in eager mode, whole or a group of nodes at a time."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from passwright.base.errors import InputError, first_line
from passwright.base.interval import Interval
from passwright.base.wording import counted
from passwright.fx.analysis.effects import Effects
from passwright.fx.analysis.inputs import Inputs
from passwright.fx.analysis.thresholds import thresholds_in
from passwright.fx.analysis.view import FxView
from passwright.fx.frontend.branches import Choices, branches_of, taking, unforced_branches
from passwright.fx.frontend.entered_bodies import unentered_bodies
from passwright.fx.frontend.interpreter import (
    Interceptor,
    interpret,
    isolated,
    random_state_kept,
    results_of,
    written_state,
)
from passwright.fx.graph.nodes import (
    layout,
    tensor_digest,
    value_of,
)
from passwright.fx.graph.program import Program, program_of
from passwright.fx.graph.subgraph import Subgraph, bind_inputs, subgraph
from passwright.fx.graph.torch_internals import FakeTensor, pytree
from passwright.fx.io import archives
from passwright.fx.io.arrays import to_numpy, to_tensor
from passwright.planning.scheduling.groups import reachable
from passwright.verification.executable import Executable, Values
from passwright.verification.harness import Compiled, Harness, InputSpec, Members, Threshold
from passwright.verification.inputs import stated_ranges
from passwright.verification.observers import Statistics, Watch, merged, statistics_of, watched_names

_CALLS_WITH_STATE = 4


class FxHarness(Harness):
    """What a call does to its inputs and buffers counts among its results."""

    suffix = ".pt2"

    @functools.cached_property
    def view(self) -> FxView:
        return FxView(self.model)

    @functools.cached_property
    def program(self) -> Program:
        return program_of(self.model)

    @functools.cached_property
    def signature(self) -> Inputs:
        return Inputs(self.original.program)

    @functools.cached_property
    def inputs(self) -> list[InputSpec]:
        return self.signature.specs()

    @functools.cached_property
    def weights(self) -> dict[Node, Any]:
        """The state that no call changes, and which goes with each group that reads it."""
        nodes = (node for node in self.program.graph.nodes if node not in self._written_back)
        return {node: _detached(held) for node in nodes if (held := self.program.state_behind(node)) is not None}

    def feed(self, given: Any) -> Values:
        return self.signature.feed(given)

    def examples(self) -> list[Values]:
        stored = getattr(self.model, "example_inputs", None)
        if not stored or any(isinstance(each, FakeTensor) for each in pytree.tree_leaves(stored)):
            return []
        return [self.signature.feed(tuple(stored))]

    def sizes(self, wanted: dict[str, int], fixed: Collection[str]) -> Iterable[dict[str, int]]:
        return [self.signature.nearest_sizes(wanted)]

    def thresholds(self) -> list[Threshold]:
        conditions = (body.call for body in unforced_branches(self.program, self.branches) if not body.outer.prefix)
        on_inputs = [call for call in dict.fromkeys(conditions) if isinstance(call.args[0], Node)]
        branches = [Threshold(str(call.args[0]), 0.5, f"a branch of the cond '{call.name}'") for call in on_inputs]
        return [*thresholds_in(self.program), *branches]

    @functools.cached_property
    def branches(self) -> dict[str, Choices]:
        """Those of the original that each run also takes by force."""
        found = branches_of(self.original.program)
        effects = Effects(self.original.program) if found else None
        return {} if effects is None or effects.has_writes or effects.program.written_back() else found

    def unentered_bodies(self, feeds: Iterable[Values]) -> list[str]:
        return unentered_bodies(self.program, map(self.signature.arguments, feeds), self.branches.values())

    def sizes_follow_values(self) -> bool:
        sizes = (value_of(node) for node in self.program.graph.nodes)
        return any(isinstance(each, torch.SymInt) and free_unbacked_symbols(each) for each in sizes)

    def stated_ranges(self) -> dict[str, Interval]:
        return stated_ranges.from_text(self.program.module.meta.get("custom", {}).get(stated_ranges.METADATA_KEY, "{}"))

    def interface_change(self) -> str | None:
        before, after = self.original.program, self.program
        sides = {"input": (before.inputs(), after.inputs()), "output": (results_of(before), results_of(after))}
        for side, (had, has) in sides.items():
            if len(has) != len(had):
                return f"the model has {counted(len(has), side)}, not {len(had)}"
        return None

    def load(self, watched: Collection[str] = (), fill: int = 0) -> contextlib.AbstractContextManager[Executable]:
        is_written = self.files and self.original is not self
        program = program_of(archives.load(self.files[0], is_draft=True)) if is_written else self.program
        program.check()
        return contextlib.nullcontext(_Eager(program, self))

    def values(self, feed: Values, forced: Values | None = None) -> Values:
        program = isolated(Effects(self.program))
        effects, seen = Effects(program), {}

        def intercept(node: Node, value: Any) -> Any:
            written = effects.has_writes and effects.memory(node).written()
            snapshot = pytree.tree_map_only(torch.Tensor, torch.clone, value) if written else value
            array = seen[node.name] = to_numpy(snapshot)
            wanted = forced.get(node.name) if forced else None
            if not isinstance(value, torch.Tensor) or not isinstance(wanted, np.ndarray):
                return value
            if (wanted.shape, wanted.dtype) != (array.shape, array.dtype) or np.array_equal(wanted, array):
                return value
            if written and effects.behaviours[node].views:  # a copy would no longer see the writes
                return value.copy_(to_tensor(wanted)) if effects.behaviours[node].writes else value
            return torch.empty_like(value).copy_(to_tensor(wanted))

        interpret(program, self.signature.arguments(feed), intercept)
        return seen

    def nudged(self, nudge: Callable[[np.ndarray], np.ndarray]) -> Any:
        twin = self.program.clone()
        for tensor in {id(each): each for each in program_of(twin).tensors().values()}.values():
            if tensor.is_floating_point() and tensor.layout == torch.strided and all(tensor.stride()):
                tensor.detach().copy_(to_tensor(np.asarray(nudge(to_numpy(tensor)))))
        return twin

    def maker(self, value: str) -> int | None:
        return next((number for node, number in self.view.index.items() if node.name == value), None)

    def cut(self, members: Members, values: Values) -> tuple[Any, Values]:
        """The cut is exported, as that is what a `.pt2` file holds. Sizes and other scalars are baked in."""
        module, inputs, _ = self.subgraph(members)
        known = dict(zip(self.program.inputs(), self.signature.arguments(values)))
        flowing = [node for node in inputs if self.program.state_behind(node) is None]
        fed = {node: known[node] if node in known else _restored(node, values[node.name]) for node in flowing}
        tensors = [value for value in fed.values() if isinstance(value, torch.Tensor)]
        literals = {node: value for node, value in fed.items() if not isinstance(value, torch.Tensor)}
        bind_inputs(module, [literals.get(node, self.program.state_behind(node)) for node in inputs])
        try:
            with warnings.catch_warnings(action="ignore"):
                exported = torch.export.export(program_of(module).clone(), tuple(each.clone() for each in tensors))
        except Exception as error:
            raise InputError(f"these nodes can't be exported on their own: {first_line(error)}") from error
        return exported, dict(zip(Inputs(program_of(exported)).nodes, map(to_numpy, tensors)))

    def in_groups(self, overridden: Collection[str]) -> Self:
        """With writes turned into copies, which are written back once every group has run."""
        if not isinstance(self.model, ExportedProgram):
            raise InputError('a GraphModule must be exported first, or run by torch.compile(backend="passwright")')
        with warnings.catch_warnings(action="ignore"):
            return type(self)(self.model.run_decompositions({})) if self.view.effects.has_writes else self

    def digest(self) -> str:
        code = [part.code for part in self.program.module.modules() if isinstance(part, GraphModule)]
        layouts = [layout(value_of(node)) for node in self.program.graph.find_nodes(op="placeholder")]
        tensors = [(n.name, tensor_digest(held)) for n, held in self.weights.items() if isinstance(held, torch.Tensor)]
        return repr((torch.__version__, code, layouts, tensors))

    def edge_nodes(self, members: Members) -> tuple[list[Node], list[Node]]:
        inside = dict.fromkeys(self._nodes(members))
        read = dict.fromkeys(each for node in inside for each in node.all_input_nodes)
        inputs = [node for node in read if node not in inside and node not in self.weights]
        return inputs, [node for node in inside if any(user not in inside for user in node.users)]

    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        inputs, outputs = self.edge_nodes(members)
        return tuple(node.name for node in inputs), tuple(node.name for node in outputs)

    def subgraph(self, members: Members) -> Subgraph:
        return subgraph(program_of(self.program.module), self._nodes(members), "piece", always_tuple=True)

    def load_group(self, members: Members) -> Compiled:
        module, inputs, _ = self.subgraph(members)
        forward, weights = module.forward, self.weights
        return lambda feed: forward(*[weights[node] if node in weights else feed[node.name] for node in inputs])

    def isolation(self) -> contextlib.AbstractContextManager[None]:
        return random_state_kept()

    def arguments(self, feed: Values) -> Values:
        names = (node.name for node in self.signature.nodes.values())
        return dict(zip(names, self.signature.arguments(feed))) | self._changing

    def result_names(self) -> Sequence[str]:
        return [node.name for node in self.program.graph.output_node().all_input_nodes]

    def results(self, values: Values) -> Values:
        def copied(node: Any) -> Any:
            """A result may be a view of a weight, or of a buffer that is about to be written."""
            value = self.weights[node] if node in self.weights else values[node.name]
            return value.clone() if isinstance(value, torch.Tensor) else value

        results, flat = results_of(self.program, copied), self.program.graph.output_node().args[0]
        updates = {n.name: copied(flat[at]) for n, at in self._written_back.items() if n.name in self._changing}  # type: ignore[index]
        for name, update in updates.items():
            self._changing[name].copy_(update)
        return dict(zip(self.output_names, map(to_numpy, results)))

    def fallback_only(self) -> dict[int, str]:
        """A runtime gives copies, but the caller and `as_strided` can tell a view from a copy."""
        behaviours, index = self.view.effects.behaviours, self.view.index
        strided = [node for node in behaviours if "as_strided" in str(node.target)]
        viewed = {node: each.views for node, each in behaviours.items() if each.views}
        exposed = [each for node in (self.program.graph.output_node(), *strided) for each in node.all_input_nodes]
        views = viewed.keys() & reachable(exposed, lambda node: viewed.get(node, ()))
        # Picking one of several results is a view only of what the call itself made.
        own = [node for node in (*views, *strided) if self.view.ops[index[node]].node is node]
        return {index[node]: "its result must share memory with its input" for node in own}

    def has_effects(self, members: Members) -> bool:
        return any(node in self.view.effects.impure for node in self._nodes(members))

    def _nodes(self, members: Members) -> list[Node]:
        return [node for member in members for node in self.view.nodes(member)]

    @functools.cached_property
    def _written_back(self) -> dict[Node, int]:
        return self.program.written_back()

    @functools.cached_property
    def _changing(self) -> Values:
        states = {node.name: self.program.state_behind(node) for node in self._written_back}
        return {name: _detached(held) for name, held in states.items() if held is not None}

    @functools.cached_property
    def output_names(self) -> list[str]:
        count = len(results_of(self.original.program))
        return ["output"] if count == 1 else [f"output {number}" for number in range(count)]


class _Eager(Executable):
    def __init__(self, program: Program, harness: FxHarness) -> None:
        self._program, self._harness, self._effects = program, harness, Effects(program)
        self._state = written_state(Effects(harness.original.program))
        self._unexpected = [path for path in written_state(self._effects) if path not in self._state]

    def __call__(self, feed: Values) -> Values:
        return self.observe(feed, {})[0]

    def observe(self, feed: Values, watch: Watch) -> tuple[Values, Statistics]:
        """A program that holds state is called several times, as what it does with that shows only later."""
        private, names, statistics = isolated(self._effects), watched_names(watch), Statistics()

        def intercept(node: Node, value: Any) -> Any:
            nonlocal statistics
            if node.name in names:
                statistics = merged(statistics, statistics_of({node.name: to_numpy(value)}, watch))
            return value

        outputs = self._call(private, feed, intercept)
        calls = _CALLS_WITH_STATE if self._state else 1
        for number in range(2, calls + 1):
            feed = pytree.tree_map_only(np.ndarray, lambda array: np.roll(array, 1), feed)
            try:
                outputs |= {f"{k}, in call {number}": v for k, v in self._call(private, feed, intercept).items()}
            except Exception:  # as when its cache is full. The other program must then fail at the same call
                return outputs | {"the call that fails": np.asarray(number)}, statistics
        for name, (original, own) in self._forced.items():
            outputs |= self._in_branch(name, original, own, feed)
        return outputs | {"the call that fails": np.asarray(0)}, statistics

    @functools.cached_property
    def _forced(self) -> dict[str, tuple[Program | None, Program | None]]:
        """For each branch, the original and this program as they take it."""
        original, branches = self._harness.original.program, self._harness.branches
        return {name: (taking(each, original), taking(each, self._program)) for name, each in branches.items()}

    def _in_branch(self, name: str, original: Program | None, own: Program | None, feed: Values) -> Values:
        """The branch may not be meant for these inputs, so it counts only if the original can take it."""

        def results(program: Program | None) -> Values | None:
            try:
                made = program and interpret(program, self._harness.signature.arguments(feed), lambda _, value: value)
            except Exception:
                return None
            leaves = (to_numpy(torch.nan_to_num(each)) for each in pytree.tree_leaves(made) if torch.is_tensor(each))
            named = {f"output {at}, if {name} is taken": each for at, each in enumerate(leaves)}
            return None if made is None else named

        expected = results(original)
        if expected is None or own is None or self._program is self._harness.original.program:
            return expected or {}
        return results(own) or dict.fromkeys(expected, np.asarray("an error"))

    def _call(self, private: Program, feed: Values, intercept: Interceptor) -> Values:
        signature = self._harness.signature
        arguments = signature.arguments(feed)
        results = interpret(private, arguments, intercept)
        outputs: Values = {}
        for name, result in zip(self._harness.output_names, results):
            outputs[name] = to_numpy(result if pytree.tree_is_leaf(result) else pytree.tree_leaves(result))
        for name, value in zip(signature.nodes, arguments):
            if isinstance(value, torch.Tensor):
                outputs[f"the input {name} after the call"] = to_numpy(value)
        before, after = self._program.tensors(), private.tensors()
        outputs |= {f"{path} after the call": to_numpy(after.get(path)) for path in self._state}
        changed = sum(not torch.allclose(before[p], after[p], 0, 0, equal_nan=True) for p in self._unexpected)
        outputs["count of other weights that the call changed"] = np.asarray(changed)
        return copy.deepcopy(outputs) if self._state else outputs  # the next call may write to their memory


def _restored(node: Node, value: Any) -> Any:
    """A value as torch had it. An array of no dimensions is a tensor, unless the node gives a number."""
    if isinstance(value, list):
        return [each.item() if np.ndim(each) == 0 else to_tensor(each) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    recorded = value_of(node)
    is_number = value.dtype in (np.int64, np.bool_) if recorded is None else not isinstance(recorded, torch.Tensor)
    return value.item() if value.ndim == 0 and is_number else to_tensor(value)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
