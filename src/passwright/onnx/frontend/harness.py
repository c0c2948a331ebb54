"""Running ONNX models on the reference runtime, whole or a group of nodes at a time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.interval import Interval
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.constraints import SizeCheck, SizeSolver
from passwright.onnx.analysis.facts import INFERRED_DIMENSIONS, UNEQUAL_DIMENSIONS
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.inputs import KEEP_VALUES, input_specs, thresholds_in
from passwright.onnx.analysis.quantised import zero_point_of
from passwright.onnx.analysis.view import PARTITION_DOMAIN, OnnxView
from passwright.onnx.frontend.body_counts import counting_entries, has_control_flow
from passwright.onnx.frontend.narrow_floats import (
    NARROW_FLOATS,
    mentioned_dtypes,
    narrow_edges,
    narrowed,
    widen_edges,
    widened,
)
from passwright.onnx.frontend.reference_run import ReferenceRun
from passwright.onnx.frontend.seeding import random_nodes
from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import name_nodes, names_of
from passwright.onnx.graph.validity import first_fault
from passwright.onnx.graph.walk import (
    all_graphs,
    is_standard,
    nested_graphs,
    reads,
    use_count,
)
from passwright.onnx.io.child_session import LOAD_SECONDS, REFERENCE, call_reference
from passwright.onnx.io.reference_session import fill_new_memory
from passwright.onnx.io.writer import model_digest
from passwright.onnx.rules.control import inline_functions
from passwright.planning.scheduling.groups import reachable
from passwright.verification.executable import Executable, Values
from passwright.verification.harness import Compiled, Harness, InputSpec, Members, Place, Threshold
from passwright.verification.inputs import stated_ranges
from passwright.verification.inputs.feeds import conformed
from passwright.verification.inputs.generated import is_mask
from passwright.verification.sequences.state import State
from passwright.verification.tolerance import is_float


class OnnxHarness(Harness):
    suffix = ".onnx"

    def __init__(self, model: ir.Model, original: Self | None = None, files: Sequence[Path] = ()) -> None:
        super().__init__(model, original, files)
        self._size_checks: dict[frozenset[str], SizeCheck] = {}
        REFERENCE.start()  # it gets ready while we do

    @functools.cached_property
    def view(self) -> OnnxView:
        return OnnxView(self.model)

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.view.facts)

    @functools.cached_property
    def inputs(self) -> list[InputSpec]:
        return input_specs(self.view.facts)

    def feed(self, given: Any) -> Values:
        return conformed(given, self.inputs)

    def sizes(self, wanted: dict[str, int], fixed: Collection[str]) -> Iterable[dict[str, int]]:
        """Solving takes inference over the whole graph, so where any sizes may well do, those are tried first."""
        if not any(self._dimensions.values()) and all(map(str.isidentifier, self._dimensions)):
            yield wanted
        yield from self._solver.solutions(wanted, fixed)

    def unless_refused(self, feeds: Sequence[Values], unequal: Collection[str]) -> Sequence[Values]:
        check = self._size_check(frozenset(unequal))
        return [feed for feed in feeds if not check.refuses({name: np.shape(each) for name, each in feed.items()})]

    def tied_dimensions(self, unequal: Collection[str]) -> Sequence[Collection[Place]]:
        return self._size_check(frozenset(unequal)).tied()

    def thresholds(self) -> list[Threshold]:
        return list(thresholds_in(self.view.facts))

    def unentered_bodies(self, feeds: Iterable[Values]) -> list[str]:
        if not has_control_flow(self.model):
            return []
        counting, left = counting_entries(self.model)
        if not left:
            return []
        # If the counting fails, the bodies that are left are not known to be entered.
        with contextlib.suppress(Exception), self.rewritten(counting).load() as run:
            for counts in map(run, feeds):
                left = {name: body for name, body in left.items() if not counts[name]}
                if not left:
                    break
        return list(left.values())

    def sizes_follow_values(self) -> bool:
        return any(spec.sets_sizes and spec.dtype and is_float(spec.dtype) for spec in self.inputs)

    def stated_ranges(self) -> dict[str, Interval]:
        return stated_ranges.from_text(self.model.metadata_props.get(stated_ranges.METADATA_KEY, "{}"))

    def state(self, pairs: Mapping[str, str], sample: Values | None = None) -> State | None:
        from passwright.onnx.decoders.metadata import state_of

        return state_of(self.model, pairs, sample)

    def quantised_outputs(self) -> dict[str, float]:
        zero_points = {str(value.name): zero_point_of(value, self.view.facts) for value in self.model.graph.outputs}
        return {name: zero for name, zero in zero_points.items() if zero is not None}

    def dimension_names_hold(self) -> bool:
        return INFERRED_DIMENSIONS in self.model.meta

    def keeps_random_state(self) -> bool:
        return bool(random_nodes(self.model))

    def narrowest_float(self) -> str | None:
        """Even an exact rewrite moves the results of a model that rounds to one of these on the way."""
        if mentioned_dtypes(self.model).isdisjoint(NARROW_FLOATS):
            return None
        facts, exact = self.view.facts, {*KEEP_VALUES, "Constant", "Gather"}
        computing = (node for graph in nested_graphs(self.model.graph) for node in graph if node.op_type not in exact)
        dtypes = {facts[value].dtype for node in computing for value in node.outputs}
        return next((each.name.lower() for each in NARROW_FLOATS if each in dtypes), None)

    def interface_change(self) -> str | None:
        for side, want, got in zip(("inputs", "outputs"), _interface(self.original.model), _interface(self.model)):
            # An output may be declared by its name alone.
            if len(want) != len(got) or any(a != b and (a[0] != b[0] or (a[1] and b[1])) for a, b in zip(want, got)):
                was, now = (", ".join(": ".join(filter(None, each)) for each in values) for values in (want, got))
                return f"the {side} are {now}, not {was}"
        return None

    @contextlib.contextmanager
    def load(self, watched: Collection[str] = (), fill: int = 0) -> Iterator[Executable]:
        with contextlib.ExitStack() as stack:
            if fill:
                call_reference(fill_new_memory, fill, timeout=LOAD_SECONDS)
                stack.callback(call_reference, fill_new_memory, 0, timeout=LOAD_SECONDS)
            yield stack.enter_context(contextlib.closing(self._loaded(watched=watched)))

    def values(self, feed: Values, forced: Values | None = None) -> Values:
        with contextlib.closing(self._loaded(forced=forced or {})) as run:
            return run(feed)

    def nudged(self, nudge: Callable[[np.ndarray], np.ndarray]) -> ir.Model:
        def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if not tensor.dtype.is_floating_point():
                return tensor
            return weights.derived(nudge, [tensor], tensor.dtype, tensor.shape.numpy())

        copy = copy_model(self.model)
        for graph in all_graphs(copy):
            for value in graph.initializers.values():
                value.const_value = moved(value.const_value) if value.const_value is not None else None
            for node in graph:
                if is_standard(node, "Constant") and (held := node.attributes.get("value")) and not held.is_ref():
                    node.attributes["value"] = ir.AttrTensor("value", moved(held.value))
        return copy

    def maker(self, value: str) -> int | None:
        return next((number for number, op in enumerate(self.view.ops) if value in names_of(op.node.outputs)), None)

    def cut(self, members: Members, values: Values) -> tuple[ir.Model, Values]:
        cutter = Cutter(self.view.facts, folds_sizes=False)

        def makers_of_unfed(node: ir.Node) -> list[ir.Node]:
            unfed = (each for each in cutter.inputs([node]) if not isinstance(values.get(each.name or ""), np.ndarray))
            return [maker for value in unfed if (maker := value.producer())]

        kept = set(reachable(self._nodes(members), makers_of_unfed))
        nodes = [node for node in self.model.graph if node in kept]
        unused = [value for node in nodes for value in node.outputs if value.name and not use_count(value)]
        cut = cutter.cut(nodes, cutter.outputs(nodes) + unused, values)
        return cut, {name: values[name] for name in names_of(cut.graph.inputs) if name in values}

    def in_groups(self, overridden: Collection[str]) -> OnnxHarness:
        """On a copy, in which earlier partitions are undone and the names of nodes are unique."""
        model = copy_model(self.model)
        graph = model.graph
        if any(domain.startswith(PARTITION_DOMAIN) for domain, _, _ in model.functions):
            inline_functions(model)
        for value in graph.inputs:
            if value.name and value.name in overridden:
                del graph.initializers[value.name]
                value.const_value = None
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        widen_edges(model)
        name_nodes(graph)
        return OnnxHarness(model, self)

    def digest(self) -> str:
        return model_digest(self.model, with_weights=True)

    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        nodes = self._nodes(members)
        return names_of(self.cutter.inputs(nodes)), names_of(self.cutter.outputs(nodes))

    def piece(self, members: Members, values: Values) -> ir.Model:
        """The group as a model, with the inputs and outputs that `edges` names."""
        nodes = self._nodes(members)
        return self.cutter.cut(nodes, self.cutter.outputs(nodes), values)

    def load_group(self, members: Members) -> Compiled | None:
        try:
            run = ReferenceRun(piece := self.piece(members, {}), piece, timeout=math.inf)
        except InputError:
            raise
        except Exception:
            return None
        return lambda feed: list(run(feed).values())

    def arguments(self, feed: Values) -> Values:
        return widened(feed, self._narrow_edges) if self._narrow_edges else feed

    def result_names(self) -> Sequence[str]:
        return names_of(self.model.graph.outputs)

    def results(self, values: Values) -> Values:
        def result(value: ir.Value) -> Any:
            """What no node computes is copied, or the caller would hold the model's own weight or input."""
            if (tensor := self.view.facts.tensor(value)) is not None:
                return tensor.numpy().copy()
            return values[value.name or ""].copy() if value.is_graph_input() else values[value.name or ""]

        return narrowed({value.name: result(value) for value in self.model.graph.outputs}, self._narrow_edges)

    def ties(self) -> list[list[str]]:
        made = {value: op.name for op in self.view.ops for value in op.node.outputs}
        pairs = ((value, op.name) for op in self.view.ops for value in reads(op.node) if value in made)
        return [[made[value], reader] for value, reader in pairs if not self.cutter.can_cross(value)]

    @functools.cached_property
    def _dimensions(self) -> dict[str, bool]:
        """For each dynamic dimension of the inputs, whether it is just the length of a mask."""
        axes = ((spec, axis, dim) for spec in self.inputs for axis, dim in enumerate(spec.dims or ()))
        dynamic = [(spec, axis, dim) for spec, axis, dim in axes if isinstance(dim, str)]
        lengths = {dim for spec, axis, dim in dynamic if is_mask(spec) and 0 < axis == len(spec.dims or ()) - 1}
        others = {dim for spec, _, dim in dynamic if not is_mask(spec)}
        return {dim: dim in lengths - others for _, _, dim in dynamic}

    @functools.cached_property
    def _narrow_edges(self) -> dict[str | None, np.dtype[Any]]:
        return narrow_edges(self.original.model)

    @functools.cached_property
    def _solver(self) -> SizeSolver:
        return SizeSolver(self.view.facts, self._dimensions)

    def _size_check(self, unequal: frozenset[str]) -> SizeCheck:
        if unequal not in self._size_checks:
            apart = copy_model(self.model)
            apart.meta[UNEQUAL_DIMENSIONS] = unequal
            self._size_checks[unequal] = SizeCheck(facts_about(apart))
        return self._size_checks[unequal]

    def _loaded(self, **options: Any) -> ReferenceRun:
        if fault := first_fault(self.model):
            raise ValueError(fault)
        return ReferenceRun(self.model, self.original.model, self.files, self.original.timeout, **options)

    def _nodes(self, members: Members) -> list[ir.Node]:
        return [self.view.ops[member].node for member in members]


def _interface(model: ir.Model) -> list[list[tuple[str | None, str | None]]]:
    """Required inputs and outputs. An input with a default is missed only when a feed overrides it."""
    required = [value for value in model.graph.inputs if not value.is_initializer()]
    sides = required, model.graph.outputs
    return [[(value.name, value.dtype.name.lower() if value.dtype else None) for value in side] for side in sides]
