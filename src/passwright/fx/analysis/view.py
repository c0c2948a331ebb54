"""A PyTorch program as support rules and the planner see it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.passes.shape_prop import TensorMetadata

from passwright.base.errors import InputError
from passwright.base.wording import counted, listed, suggestion
from passwright.fx.analysis.call_effects import checks_inputs
from passwright.fx.analysis.effects import Effects
from passwright.fx.graph.bodies import bodies_at
from passwright.fx.graph.nodes import (
    CALLS,
    argument,
    bodies_of,
    description_of,
    is_arithmetic,
    names_of,
    nodes_in,
    op_of,
    scalars_behind,
    source_of,
    unpacks,
)
from passwright.fx.graph.program import Program, program_of
from passwright.fx.graph.torch_internals import all_op_names
from passwright.planning.support import op_key
from passwright.planning.view import NOMINAL_SIZE, OUTSIDE, Flow, GraphView, Op, Operand

_CONTRACTIONS = frozenset({"addmm", "baddbmm", "bmm", "linear", "matmul", "mm"})


class Scope:
    """What the ops of one graph share."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @functools.cached_property
    def submodules(self) -> dict[str, torch.nn.Module]:
        return dict(self.program.module.named_modules(remove_duplicate=False))


class FxOp(Op):
    __slots__ = ("_scope", "node")

    def __init__(self, node: Node, scope: Scope) -> None:
        self.node, self._scope = node, scope

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._scope.program.prefix + str(self.node.name)

    @property
    def type(self) -> str:  # type: ignore[override]
        return names_of(self.node)[0]

    @property
    def aliases(self) -> tuple[str, ...]:
        return names_of(self.node)[1]

    @property
    def inputs(self) -> Sequence[Operand | None]:
        """Arguments and then keyword arguments, with a list of tensors spread out in its place."""
        operands: list[Operand | None] = []
        for given in (*self.node.args, *self.node.kwargs.values()):
            found = [
                _operand(tensor, self.program.state_behind(node) is not None)
                for node in nodes_in(given)
                for tensor in self._tensors(node)
            ]
            operands += found or [None]
        return operands

    @property
    def outputs(self) -> Sequence[Operand]:
        return [_operand(tensor, False) for tensor in self._tensors(self.node)]

    @property
    def source(self) -> str | None:
        return source_of(self.node)

    @property
    def domain(self) -> str:
        namespace = overload.namespace if (overload := op_of(self.node)) else "aten"
        return "" if namespace == "aten" else str(namespace)

    def attribute(self, name: str) -> object:
        value = argument(self.node, name)
        return str(value).removeprefix("torch.") if isinstance(value, torch.dtype | torch.memory_format) else value

    def nested_ops(self) -> Iterable[Op]:
        node = self.node
        inner = [] if node.op == "call_module" or op_of(node) else list(_ops_inside(node, self._scope))
        if self.program.is_exported:
            inner += [FxOp(each, self._scope) for each in scalars_behind(node)]
        return inner

    def called_ops(self) -> Iterable[Op]:
        return _ops_inside(self.node, self._scope) if self.node.op == "call_module" else ()

    def barred(self) -> str | None:
        if self.program.is_exported:
            if self.node.target is torch.ops.higher_order.with_effects:
                return "an exported program keeps its effect tokens at the top level"
            reads_flag = type(self.node.meta.get("val")) is torch.SymBool and not is_arithmetic(self.node)
            if reads_flag or not all(map(is_arithmetic, scalars_behind(self.node))):
                return "a float or a bool that is read from a tensor can't cross a submodule of an exported program"
        elif checks_inputs(self.node):
            return "it checks the inputs of the whole program"
        return None

    @property
    def program(self) -> Program:
        """The program or the body that it is in."""
        return self._scope.program

    def ask_torch(self, support: Any) -> bool:
        return bool(support.is_node_supported(self._scope.submodules, self.node))

    def _tensors(self, node: Node) -> list[Any]:
        """None stands for a value of which nothing is known."""
        described = description_of(node)
        if described is None:
            described = self.program.state_behind(node)
        return [None] if described is None and "val" not in node.meta else list(_tensors_in(described))


class FxView(GraphView):
    ir = "fx"

    def __init__(self, model: Any) -> None:
        self.program = program_of(model)
        self.model = self.program.model
        self.effects = Effects(self.program)
        self.scope = Scope(self.program)
        self.ops, self.predecessors = [], []
        self.index: dict[Node, int] = {}
        """The number of each call. One that only unpacks a result has the number of its producer."""
        self._unpackers: dict[int, list[Node]] = {}
        index = self.index
        for node in self.effects.behaviours:
            if unpacks(node):
                index[node] = index[node.all_input_nodes[0]]
                self._unpackers.setdefault(index[node], []).append(node)
            else:
                index[node] = len(self.ops)
                self.ops.append(FxOp(node, self.scope))
                self.predecessors.append([index[each] for each in node.all_input_nodes if each in index])
        if self.effects.impure:
            for node, earlier in self.effects.constraints():
                self.predecessors[index[node]] += [index[each] for each in earlier]

    def nodes(self, index: int) -> Sequence[Node]:
        return (self.ops[index].node, *self._unpackers.get(index, ()))

    def bodies(self, index: int) -> dict[str, GraphView]:
        return {body.prefix[:-1]: FxView(body) for body in bodies_at(self.ops[index].node, self.program)}

    def flows(self) -> list[Flow]:
        flows, index = [], self.index
        for node in (*self.program.inputs(), *index):
            producer = index.get(node, OUTSIDE)
            consumers = [index.get(user, OUTSIDE) for user in node.users]
            if producer in self._unpackers:
                consumers = [each for each in consumers if each != producer]
            if consumers:
                flows.append(Flow(node, producer, consumers))
        return flows

    def nbytes(self, value: Node) -> int:
        if (described := description_of(value)) is None:
            return 4 * NOMINAL_SIZE
        return sum(_elements(tensor.shape) * tensor.dtype.itemsize for tensor in _tensors_in(described)) or 8

    def work(self, index: int) -> int:
        op = self.ops[index]
        made = sum(NOMINAL_SIZE if each.shape is None else _elements(each.shape) for each in op.outputs)
        shapes = [each.shape for each in op.inputs if each and each.shape]
        weight = argument(op.node, "weight")
        if isinstance(weight, Node):
            weight = description_of(weight)
        if hasattr(weight, "shape") and op.aliases[-1].startswith(("conv", "linear")):
            return 2 * made * _elements(weight.shape[1:])
        if op.aliases[-1] in _CONTRACTIONS and len(shapes) >= 2:
            return 2 * made * _elements(shapes[-2][-1:])
        return max(made, 1)

    def cautions(self) -> list[str]:
        if not (unknown := self.effects.unknown_calls()):
            return []
        kinds = listed(list(dict.fromkeys(names_of(node)[0] for node in unknown)), 3)
        return [f"nothing may move across {counted(len(unknown), 'call')} whose effects are not known: {kinds}"]

    def check_op_names(self, names: Iterable[str], table: str) -> None:
        present = {alias for op in self.ops for alias in op.aliases}
        for name in names:
            key = op_key(name)
            # Any function can be an op, and a library's ops exist only once it is imported; ATen's are all known.
            if key not in present and key.startswith("aten.") and (word := key.split(".")[1]) not in _aten_names():
                raise InputError(f"'{name}' in {table} is no PyTorch op{suggestion(word, _aten_names())}")


@functools.cache
def _aten_names() -> frozenset[str]:
    return frozenset(name.removeprefix("aten::").lower() for name in all_op_names() if name.startswith("aten::"))


def _ops_inside(node: Node, outer: Scope) -> Iterator[Op]:
    for body in bodies_at(node, outer.program) or map(program_of, bodies_of(node)):
        scope = Scope(body)
        for inner in body.graph.nodes:
            if inner.op in CALLS and not unpacks(inner):
                yield FxOp(inner, scope)
                yield from _ops_inside(inner, scope)


def _tensors_in(described: Any) -> Iterator[Any]:
    if isinstance(described, torch.Tensor | TensorMetadata):
        yield described
    elif isinstance(described, tuple | list):
        for each in described:
            yield from _tensors_in(each)


def _operand(tensor: Any, constant: bool) -> Operand:
    if tensor is None:
        return Operand(None, None, constant)
    shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
    return Operand(str(tensor.dtype).removeprefix("torch."), shape, constant)


def _elements(shape: Iterable[Any]) -> int:
    return math.prod(size if isinstance(size, int) else NOMINAL_SIZE for size in shape)
