"""Making fixed dimensions dynamic, by repairing the nodes into which an exporter wrote their sizes."""

import contextlib
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import slices
from passwright.onnx.analysis.constraints import equalities
from passwright.onnx.analysis.facts import Fact
from passwright.onnx.analysis.inference import broadcast_dims, facts_about
from passwright.onnx.analysis.sizes import Dim, Size
from passwright.onnx.graph.operators import BROADCASTING, INT64_MAX, attribute, optional_input
from passwright.onnx.graph.walk import all_graphs, defined, label
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rewriting.size_builder import SizeBuilder, reshape_target
from passwright.onnx.rules.control import inline_functions
from passwright.onnx.rules.slicing import gather_all_as_reshape
from passwright.passes.errors import Unknown

_NOMINAL = 1009
"""Stands for the dimensions that were dynamic already. It is a prime, so it divides nothing by chance."""


def unpin(model: ir.Model, names: Mapping[tuple[ir.Value, int], str]) -> None:
    """Give these axes of inputs these names. Raises an `InputError` that names a node which can't follow."""
    inline_functions(model)
    apply_rules(model, [gather_all_as_reshape])  # its indices would go on picking from the first row
    old_sizes: dict[str, int] = {}
    before = facts_about(model)
    old = {value: before[value] for value in defined(model.graph)}
    for (value, axis), name in names.items():
        assert value.shape is not None
        if value.is_initializer():
            raise InputError(f"'{value.name}' has a default of its old size")
        size = int(str(value.shape[axis]))
        if old_sizes.setdefault(sizes.named(name).text, size) != size:
            raise InputError(f"'{name}' is given to dimensions of different sizes")
        value.shape = ir.Shape([name if at == axis else dim for at, dim in enumerate(value.shape)])
    for graph in all_graphs(model):
        for value in defined(graph):
            if not value.is_initializer() and value not in model.graph.inputs and value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))
    _Repairs(model, old, old_sizes).run()


class _Repairs:
    """Goes through the graph in order, so that each node sees the repaired sizes of its inputs."""

    def __init__(self, model: ir.Model, old: Mapping[ir.Value, Fact], old_sizes: Mapping[str, int]) -> None:
        self._editor, self._old, self._old_sizes = Editor(model), old, old_sizes
        self._op, self._facts = self._editor.op, self._editor.facts
        self._op.precedes = lambda value, node: value.graph is model.graph

    def run(self) -> None:
        repairs = {"Concat": self._concat, "Expand": self._expand, "Resize": self._resize, "Slice": self._slice}
        repairs |= dict.fromkeys(("Reshape", "Squeeze"), self._reshape) | dict.fromkeys(BROADCASTING, self._broadcast)
        repairs |= dict.fromkeys(("GRU", "LSTM", "RNN"), self._recurrence)
        repairs |= {"GatherElements": self._gather_elements, "MatMul": self._matmul}
        for node in self._editor.nodes:
            is_reached = any(self._is_freed(d) for v in node.inputs if v for d in self._facts[v].dims or ())
            if is_reached and not node.domain and node.op_type in repairs:
                with contextlib.suppress(Unknown):
                    repairs[node.op_type](node)
                self._op.discard()
        self._editor.finish()
        for node, left, right, _ in equalities(self._facts):
            for free, fixed in ((left, right), (right, left)):
                if isinstance(fixed, int) and self._is_freed(free):
                    where = f"the {node.op_type} '{label(node)}'"
                    raise InputError(f"{where} needs a size of {fixed} where it would get {free}")

    def _is_freed(self, dim: Dim) -> bool:
        return any(atom.text in self._old_sizes for atom in sizes.symbols(dim))

    def _was(self, dim: Dim) -> int:
        return sizes.estimate(dim, _NOMINAL, self._old_sizes)

    def _set(self, node: ir.Node, position: int, value: ir.Value) -> None:
        if value.graph is None and value.producer() is None:
            self._editor.store(value, f"{node.outputs[0].name}_sizes")
        self._editor.insert_built(node, node.outputs[0].name)
        self._editor.set_input(node, position, value)
        self._facts.forget(node)

    def _reshape(self, node: ir.Node) -> None:
        source, old_dims = self._op.dims(node.inputs[0]), self._old[node.outputs[0]].dims
        if node.op_type == "Squeeze":
            axes = self._facts.argument(node, "axes")
            if axes and not any(self._is_freed(source[axis]) for axis in axes):
                return
        elif any(map(self._is_freed, self._facts.elements(node.inputs[1]))) and self._keeps_count(node):
            return  # the target is computed, and follows by itself
        if not old_dims or (wanted := self._regrouped(source, old_dims)) == self._facts[node.outputs[0]].dims:
            return
        constant = reshape_target(source, wanted)
        target = SizeBuilder(node, self._op).vector(wanted) if constant is None else self._op.constant(constant)
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(2)
        self._set(node, 1, target)

    def _keeps_count(self, node: ir.Node) -> bool:
        counts = [sizes.product(self._op.dims(value)) for value in (node.inputs[0], node.outputs[0])]
        larger = {name: 2 * size for name, size in self._old_sizes.items()}
        return len({sizes.estimate(count, _NOMINAL, larger) for count in counts}) == 1

    def _regrouped(self, source: Sequence[Dim], old_target: Sequence[Dim]) -> tuple[Dim, ...]:
        """Each freed size goes to the axis of the target that holds the same elements.

        An axis is placed by the product of the sizes before it, which a Reshape keeps.
        """
        target, old = list(old_target), [self._was(dim) for dim in old_target]
        starts = [1, *itertools.accumulate(old, operator.mul)]
        for axis, dim in enumerate(source):
            low = math.prod(map(self._was, source[:axis]))
            high = low * self._was(dim)
            touching = [at for at in range(len(old)) if starts[at] <= high and starts[at + 1] >= low]
            inside = [at for at in touching if starts[at] < high and starts[at + 1] > low]
            for factor in self._freed_factors(dim):
                was = self._was(factor)
                if was > 1:
                    chosen = next((at for at in inside if target[at] == was), inside[0])
                elif ones := [at for at in touching if old[at] == 1]:
                    chosen = ones[min(self._ones_before(factor, source, axis), len(ones) - 1)]
                else:  # between two axes it joins the later one, unless that holds the features
                    chosen = next((at for at in touching if starts[at] == low and at < len(old) - 1), touching[0])
                target[chosen] = sizes.floordiv(target[chosen] * factor, was)
        return tuple(target)

    def _ones_before(self, factor: Dim, source: Sequence[Dim], axis: int) -> int:
        """Its place among neighbours that had a size of 1 too: in the source if it has any there, else in the input."""
        neighbours = {axis - 1, axis + 1} & {*range(len(source))}
        if source[axis] != factor or not any(self._was(source[at]) == 1 for at in neighbours):
            value, axis = self._facts.origins.get(factor, (None, 0))
            source = self._op.dims(value) if value else ()
        return len(list(itertools.takewhile(lambda dim: self._was(dim) == 1, reversed(source[:axis]))))

    def _freed_factors(self, dim: Dim) -> list[Dim]:
        if not isinstance(dim, Size) or len(dim.terms) > 1:
            return [dim] if self._is_freed(dim) else []
        return [factor for atom in dim.atoms() if self._is_freed(factor := sizes.of_atom(atom))]

    def _expand(self, node: ir.Node) -> None:
        target, source = list(self._facts.elements(node.inputs[1])), self._op.dims(node.inputs[0])
        pairs = zip(range(-1, -len(target) - 1, -1), reversed(source))
        if pinned := [at for at, dim in pairs if self._is_freed(dim) and target[at] == self._was(dim) != 1]:
            for at in pinned:
                target[at] = 1
            self._set(node, 1, SizeBuilder(node, self._op).vector(target))

    def _slice(self, node: ir.Node) -> None:
        dims, cuts = self._op.dims(node.inputs[0]), slices(node, self._facts)
        ends = [
            INT64_MAX if step > 0 and self._is_freed(dims[axis]) and end == self._was(dims[axis]) else end
            for axis, (_, end, step) in cuts.items()
        ]
        if self._op.opset >= 10 and ends != [end for _, end, _ in cuts.values()]:
            self._set(node, 2, SizeBuilder(node, self._op).vector(ends))

    def _resize(self, node: ir.Node) -> None:
        """A whole multiple of the old size is taken for a scale. Any other size is taken to be meant."""
        source, target = self._op.dims(node.inputs[0]), self._facts.elements(optional_input(node, 3))
        dims = [source[axis] for axis in attribute(node, "axes") or range(len(source))]
        wanted = []
        for dim, size in zip(dims, target):
            is_scaled = self._is_freed(dim) and isinstance(size, int) and size % self._was(dim) == 0
            wanted.append(dim * sizes.floordiv(size, self._was(dim)) if is_scaled else size)
        self._set(node, 3, SizeBuilder(node, self._op).vector(wanted))

    def _broadcast(self, node: ir.Node) -> None:
        freed = broadcast_dims(*([d if self._is_freed(d) else 1 for d in self._op.dims(v)] for v in node.inputs))
        for position, value in enumerate(inputs(node)):
            if (single := self._with_one_row(value, freed[len(freed) - len(self._op.dims(value)) :])) is not value:
                self._set(node, position, single)
        self._tile_operands(node, range(-len(freed), 0))

    def _matmul(self, node: ir.Node) -> None:
        self._tile_operands(node, range(-min(len(self._op.dims(value)) for value in node.inputs), -2))

    def _gather_elements(self, node: ir.Node) -> None:
        rank = len(self._op.dims(node.inputs[0]))
        others = [axis for axis in range(-rank, 0) if axis % rank != attribute(node, "axis", 0) % rank]
        self._tile_operands(node, others, broadcasts=False)

    def _tile_operands(self, node: ir.Node, axes: Sequence[int], *, broadcasts: bool = True) -> None:
        """Repeat an operand along an axis in which another has a freed size first, such as a batch before its heads.

        The `axes` count from the end. A size of 1 stays if the node `broadcasts`.
        """
        shapes = [self._op.dims(value) for value in node.inputs]
        for position, dims in enumerate(shapes):
            repeats: list[Dim] = [1] * len(dims)
            for axis in (axis for axis in axes if -axis <= len(dims) and (dims[axis] != 1 or not broadcasts)):
                for size in (shape[axis] for shape in shapes if -axis <= len(shape)):
                    if dims[axis] == self._was(size) and all(self._was(n) == 1 for n in self._freed_factors(size)):
                        repeats[axis] = sizes.floordiv(size, dims[axis]) if self._is_freed(size) else repeats[axis]
            if any(map(self._is_freed, repeats)):
                tiled = self._op.Tile(node.inputs[position], SizeBuilder(node, self._op).vector(repeats))
                self._set(node, position, tiled)

    def _concat(self, node: ir.Node) -> None:
        shapes = [self._op.dims(value) for value in node.inputs]
        freed = [next(filter(self._is_freed, column), 1) for column in zip(*shapes)]
        freed[attribute(node, "axis")] = 1
        for position in range(len(shapes)):
            self._spread(node, position, freed)

    def _recurrence(self, node: ir.Node) -> None:
        batch_first, dims = attribute(node, "layout", 0), self._op.dims(node.inputs[0])
        for position in (5, 6):  # the initial states
            if optional_input(node, position):
                self._spread(node, position, [dims[0], 1, 1] if batch_first else [1, dims[1], 1])

    def _spread(self, node: ir.Node, position: int, freed: Sequence[Dim]) -> None:
        """Repeat an input along the freed axes, for a node that does not broadcast."""
        single = self._with_one_row(inputs(node)[position], freed)
        wanted = [size if dim == 1 else 1 for dim, size in zip(self._op.dims(single), freed)]
        if any(map(self._is_freed, wanted)):
            self._set(node, position, self._op.Expand(single, SizeBuilder(node, self._op).vector(wanted)))

    def _with_one_row(self, value: ir.Value, freed: Sequence[Dim]) -> ir.Value:
        """The value with a size of 1 on those freed axes where it has the old size, and its rows are all equal."""
        for axis, (dim, size) in enumerate(zip(self._op.dims(value), freed)):
            if self._is_freed(size) and dim == self._was(size) != 1 and self._has_equal_rows(value, axis - len(freed)):
                value = self._op.Slice(value, starts=[0], ends=[1], axes=[axis])
        return value

    def _has_equal_rows(self, value: ir.Value, axis: int) -> bool:
        """`axis` counts from the end."""
        if -axis > len(self._op.dims(value)) or self._op.dims(value)[axis] == 1 or made_by(value, "ConstantOfShape"):
            return True
        if self._op.is_constant(value):
            return bool((self._op.array(value) == np.take(self._op.array(value), [0], axis)).all())
        maker = made_by(value, "Cast", "Expand", "Slice")
        return maker is not None and self._has_equal_rows(inputs(maker)[0], axis)
