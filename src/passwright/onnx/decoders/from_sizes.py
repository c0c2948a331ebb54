"""The values that a decoder computes from sizes and positions alone, and running the part of it that does so."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError, first_line
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.flows import downstream, reads_only_sizes
from passwright.onnx.graph.operators import COMPARISONS
from passwright.onnx.graph.walk import defined, is_standard, label, op_name
from passwright.onnx.io.reference_session import session_from
from passwright.onnx.io.writer import to_proto
from passwright.verification.sequences.state import Decoder, positions_for

_TAKE_SLOTS = frozenset(
    """Expand Gather GatherElements GatherND Pad Reshape Resize ScatterElements ScatterND Slice Split Tile TopK
    Trilu""".split()  # noqa: SIM905
)
"""Their inputs after the first are sizes of that one, or places in it."""
PROBED = 2
"""Lengths are probed from here on, as 0 and 1 mean something else to a Reshape and to broadcasting."""

FactsAt = Callable[[int, int], Facts]
"""The facts when the cache has so many entries, and so many tokens are new."""

Arrays = dict[ir.Value, np.ndarray]
Use = tuple[ir.Node, int]


class LengthFollowers:
    """Finds the values that follow the length of the cache, where they meet the contents of the inputs."""

    def __init__(self, facts_at: FactsAt, decoder: Decoder, batch: int) -> None:
        self.facts_at, self.batch = facts_at, batch
        self.takes_any_width = decoder.width is None
        self.ports = {port.name: port for port in decoder.positions}
        first, second = facts_at(PROBED, 1), facts_at(PROBED + 1, 1)
        graph = first.model.graph
        fed = [value for value in graph.inputs if value.name not in self.ports and not value.is_initializer()]
        self.contents = downstream(fed, graph)
        beside_mask = [value for value in fed if decoder.mask is None or value.name != decoder.mask.name]
        self._from_mask = self.contents - downstream(beside_mask, graph)
        sizes = [node.outputs[0] for node in graph if reads_only_sizes(node)]
        lengths = [value for value in sizes if first[value].elements != second[value].elements]
        given = [value for value in graph.inputs if value.name in self.ports]
        following = downstream([*lengths, *given], graph) - self.contents
        self.values = [value for value in defined(graph) if value in following and self.uses(value)]
        self.probes: list[Arrays] = []
        """Each value for one new token, at two lengths in a row."""
        if self.values:
            computation = FromSizes(self, self.values)
            self.probes = [computation.at(past, 1) for past in (PROBED, PROBED + 1)]

    def uses(self, value: ir.Value) -> list[Use]:
        """List the uses that combine a value with the inputs' contents, other than as a slot."""
        combining = (use for use in value.uses() if not self.contents.isdisjoint(use.node.outputs))
        return [(node, position) for node, position in combining if not self._is_slot(node, position)]

    def _is_slot(self, node: ir.Node, position: int) -> bool:
        if is_standard(node, "Sub") and position == 0 and node.inputs[1] in self._from_mask:
            # The model takes off the padding by itself, and unused slots look like padding.
            dtype = self.facts_at(PROBED, 1)[node.outputs[0]].dtype
            return dtype is not None and dtype.is_integer()
        return op_name(node) in COMPARISONS or (op_name(node) in _TAKE_SLOTS and position > 0)


class FromSizes:
    """The part of a model that computes some values from sizes and positions alone."""

    def __init__(self, followers: LengthFollowers, values: list[ir.Value]) -> None:
        facts = followers.facts_at(PROBED, 1)
        graph = facts.model.graph
        nodes = [node for node in graph if followers.contents.isdisjoint(node.outputs) and not reads_only_sizes(node)]
        piece = Cutter(facts, folds_sizes=False).cut(nodes, values)
        read = {value.name for value in piece.graph.inputs if value.uses() or value.is_graph_output()}
        piece.graph.inputs[:] = [value for value in piece.graph.inputs if value.name in read]
        for value in (*piece.graph.inputs, *(each for node in piece.graph for each in node.outputs)):
            value.shape = None
        self._values, self._batch, self._facts_at = values, followers.batch, followers.facts_at
        self._ports = [port for name, port in followers.ports.items() if name in read]
        self._sizes = [node.outputs[0] for node in graph if reads_only_sizes(node) and node.outputs[0].name in read]
        self._probed = self._sizes_at(PROBED, 1), self._sizes_at(PROBED + 1, 1)
        self._session = session_from(to_proto(piece).SerializeToString(), threads=1)

    def at(self, past: int, width: int) -> Arrays:
        return self._run(past, width, self._sizes_at(past, width))

    def extrapolated(self, past: int) -> Arrays:
        """Compute the values for one new token. Each size is taken to be linear in the length of the cache."""
        first, second = self._probed
        return self._run(past, 1, {v: start + (second[v] - start) * (past - PROBED) for v, start in first.items()})

    def _sizes_at(self, past: int, width: int) -> Arrays:
        return {value: _known(value, self._facts_at(past, width)) for value in self._sizes}

    def _run(self, past: int, width: int, sizes: Mapping[ir.Value, np.ndarray]) -> Arrays:
        is_open = np.ones((self._batch, past + width), bool)
        feed = {value.name: np.asarray(array) for value, array in sizes.items()}
        feed |= {port.name: positions_for(port, is_open, width) for port in self._ports}
        try:
            return dict(zip(self._values, self._session.run(None, feed)))
        except Exception as error:
            raise InputError(f"the model has no position {past + width - 1}: {first_line(error)}") from error


def described(value: ir.Value) -> str:
    """Name a value in a message, by the node that makes it."""
    maker = value.producer()
    return f"the {maker.op_type} '{label(maker)}'" if maker else f"the input '{value.name}'"


def _known(size: ir.Value, facts: Facts) -> np.ndarray:
    _, dims, elements = facts[size]
    if elements is None or not all(isinstance(each, int) for each in elements):
        maker = size.producer()
        raise InputError(f"only running tells the sizes that '{maker and label(maker)}' reads, so they can't be fixed")
    return np.array(elements, np.int64).reshape(dims)  # type: ignore[arg-type]
