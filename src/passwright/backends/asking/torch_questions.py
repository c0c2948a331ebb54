"""Small exported programs on which a vendor's partitioner shows what it would do with the calls of a large one."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from passwright.fx.analysis.inference import Inference
from passwright.fx.graph.nodes import (
    CALLS,
    SYMBOLS,
    bodies_of,
    layout,
    op_of,
    quantises,
    unpacks,
    value_of,
    with_unpackers,
)
from passwright.fx.graph.program import Program
from passwright.fx.graph.torch_internals import pytree

_REACH = 2
"""Partitioners take some ops only in a pattern, such as a batch norm after a convolution."""


def signature_of(node: Node, program: Program) -> Hashable:
    """Equal for calls that a partitioner treats alike by themselves. The scale of a quantiser does not count."""

    def described(argument: Any) -> str:
        if isinstance(argument, Node):
            return repr((program.state_behind(argument) is not None, layout(value_of(argument), strides=False)))
        return "scale" if quantises(node) and isinstance(argument, float) else repr(argument)

    return node.target, repr(map_aggregate((node.args, node.kwargs), described))


def signature_in_place(node: Node, program: Program) -> Hashable:
    """Like `signature_of`, but equal only for calls whose neighbours are alike too."""
    sources = tuple(each.op in CALLS and each.target for each in node.all_input_nodes)
    return signature_of(node, program), sources, frozenset(user.target for user in node.users)


class Question(NamedTuple):
    """Some calls out of their graph."""

    graph: Graph
    weights: Mapping[Node, torch.Tensor]
    """By placeholder. The other placeholders are inputs."""
    asked: Mapping[Node, Hashable]
    """The calls that it is about, with their signatures. The others are their neighbours."""

    def one_by_one(self) -> list["Question"]:
        return [question_about({node: key}, self.weights.get, in_place=False) for node, key in self.asked.items()]


def question_about(asked: Mapping[Node, Hashable], weight_of: Callable[[Node], object], *, in_place: bool) -> Question:
    members = set(asked)
    if in_place:
        members |= _around(asked, lambda node: node.all_input_nodes) | _around(asked, lambda node: node.users)
    members |= _around(members, lambda node: node.all_input_nodes, reach=0, is_free=_is_scalar_or_tuple)
    members = {each for node in members for each in with_unpackers(node)}
    graph, copies, weights = Graph(), dict[Node, Node](), dict[Node, torch.Tensor]()
    for node in sorted(members):
        for source in (each for each in node.all_input_nodes if each not in copies):
            copies[source] = graph.placeholder(source.name)
            copies[source].meta["val"] = value_of(source)
            if isinstance(held := weight_of(source), torch.Tensor):
                weights[copies[source]] = held
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].target = op_of(node) or node.target
    leaving = (node for node in sorted(members) if not node.users or not members.issuperset(node.users))
    graph.output([copies[node] for node in leaving if isinstance(value_of(node), torch.Tensor | torch.SymInt)])
    return Question(graph, weights, {copies[node]: key for node, key in asked.items()})


def side_by_side(
    questions: Sequence[Question], ranges: Mapping[Any, Any]
) -> tuple[ExportedProgram, dict[str, Hashable]]:
    """One program of them all, with the signatures by the names of its nodes. It is built, and not traced."""
    graph, copies = Graph(), dict[Node, Node]()
    weights = {node: weight for each in questions for node, weight in each.weights.items()}
    fed = [node for each in questions for node in each.graph.find_nodes(op="placeholder") if node not in weights]
    for number, node in enumerate([*weights, *fed]):
        copies[node] = graph.placeholder(f"operand_{number}")
        copies[node].meta["val"] = _fresh(node)
    results = [node for each in questions for node in graph.graph_copy(each.graph, copies)]  # type: ignore[union-attr]
    graph.output(tuple(results))

    def argument(node: Any) -> Any:
        return (SymIntArgument if isinstance(value_of(node), torch.SymInt) else TensorArgument)(node.name)

    inputs = [InputSpec(InputKind.PARAMETER, argument(copies[node]), copies[node].name) for node in weights]
    inputs += [InputSpec(InputKind.USER_INPUT, argument(copies[node]), None) for node in fed]
    signature = ExportGraphSignature(inputs, [OutputSpec(OutputKind.USER_OUTPUT, argument(n), None) for n in results])
    parameters = (torch.nn.Parameter(each.detach(), requires_grad=False) for each in weights.values())
    state = {copies[node].name: each for node, each in zip(weights, parameters)}
    taken, given = pytree.tree_structure(((0,) * len(fed), {})), pytree.tree_structure((0,) * len(results))
    calls = [ModuleCallEntry("", ModuleCallSignature([], [], taken, given))]
    program = ExportedProgram(GraphModule({}, graph), graph, signature, state, dict(ranges), calls)  # type: ignore[arg-type]
    return program, {copies[node].name: key for each in questions for node, key in each.asked.items()}


def can_be_asked(node: Node) -> bool:
    return node.op in CALLS and not bodies_of(node)


def _around(
    starts: Collection[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    reach: int = _REACH,
    is_free: Callable[[Node], bool] = lambda node: quantises(node) or unpacks(node),
) -> set[Node]:
    """The calls within reach. A step onto one that `is_free` does not count."""
    left = dict.fromkeys(starts, reach)
    pending = list(starts)
    while pending:
        node = pending.pop()
        for other in filter(can_be_asked, neighbours(node)):
            if (remaining := left[node] - (not is_free(other))) > left.get(other, -1):
                left[other] = remaining
                pending.append(other)
    return set(left)


def _is_scalar_or_tuple(node: Node) -> bool:
    """Whether a node gives a value that can't well be an input."""
    return isinstance(value_of(node), (*SYMBOLS, tuple, list))


def _fresh(placeholder: Node) -> Any:
    """A value like its own. Inputs that share memory would be merged."""
    value = value_of(placeholder)
    if not isinstance(value, torch.Tensor):
        return value
    with Inference(placeholder.graph).faking():
        return torch.empty(value.shape, dtype=value.dtype, device=value.device)
