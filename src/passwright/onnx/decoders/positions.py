"""The values that follow a token's position, as tables that an input indexes.

A static cache is padded on the left, so a token's slot is not its position. What has an axis over the keys, such as a
causal mask or a relative bias, depends on distances between slots, which padding leaves alone. What has none and still
follows the length of the cache, such as rotary angles, is a function of the position. It is computed here for each one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError, first_line
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.flows import downstream, reads_only_sizes
from passwright.onnx.graph.operators import BROADCASTING, COMPARISONS
from passwright.onnx.graph.walk import defined, label, op_name
from passwright.onnx.io.reference_session import session_from
from passwright.onnx.io.writer import to_proto
from passwright.onnx.rewriting.editor import Editor
from passwright.verification.sequences.state import Port, positions_for

_TAKE_SLOTS = frozenset(
    """Expand Gather GatherElements GatherND Pad Reshape Resize ScatterElements ScatterND Slice Split Tile TopK
    Trilu""".split()  # noqa: SIM905
)
"""Their inputs after the first are sizes of that one, or places in it."""
_PROBED = 2
"""Lengths are probed from here on, as 0 and 1 mean something else to a Reshape and to broadcasting."""

FactsAt = Callable[[int, int], Facts]
"""The facts when the cache has so many entries, and so many tokens are new."""


class PositionTable(NamedTuple):
    value: ir.Value
    uses: list[tuple[ir.Node, int]]
    rows: np.ndarray
    """What the value is for one token, at each position."""
    shape: tuple[int, ...]
    """The value's, for all the new tokens."""


def position_tables(
    facts_at: FactsAt, ports: Sequence[Port], capacity: int, width: int, batch: int
) -> list[PositionTable]:
    """For a cache that takes `width` tokens at a time. The `ports` are the model's own inputs for positions."""
    first, second = facts_at(_PROBED, 1), facts_at(_PROBED + 1, 1)
    graph, given = first.model.graph, {port.name: port for port in ports}
    contents = downstream((v for v in graph.inputs if v.name not in given and not v.is_initializer()), graph)
    sizes = [node.outputs[0] for node in graph if reads_only_sizes(node)]
    lengths = [value for value in sizes if first[value].elements != second[value].elements]
    following = downstream([*lengths, *(value for value in graph.inputs if value.name in given)], graph) - contents
    if not (values := [value for value in defined(graph) if value in following and any(_uses(value, contents))]):
        return []
    computation = _FromSizes(first, values, contents, given, batch)
    probes = [computation.at(past, 1, facts) for past, facts in enumerate((first, second), _PROBED)]
    chosen = [value for value in computation.values if probes[0][value].shape == probes[1][value].shape]
    if not chosen:
        return []
    computation = _FromSizes(first, chosen, contents, given, batch)
    rows = [computation.extrapolated(position, first, second) for position in range(capacity)]
    whole = computation.at(capacity - width, width, facts_at(capacity - width, width))
    if any(each[value].shape != probes[0][value].shape for each in rows for value in chosen):
        raise InputError(f"the model has fewer than {capacity} positions; ask for a smaller cache")
    tables = (
        PositionTable(value, list(_uses(value, contents)), np.stack([each[value] for each in rows]), whole[value].shape)
        for value in chosen
    )
    return [table for table in tables if (table.rows != table.rows[:1]).any()]


def look_up(
    tables: Sequence[PositionTable], positions: ir.Value, sizes: tuple[int, int], editor: Editor, facts: Facts
) -> None:
    """Make the readers of each value read its table at the `positions`. Those have the `sizes` of the `facts`."""
    for table in tables:
        made: dict[int, ir.Value] = {}
        for node, position in table.uses:
            rank = len(table.shape)
            if sizes[0] > 1 and op_name(node) in BROADCASTING:
                rank = len(facts[node.outputs[0]].dims or table.shape)
            if rank not in made:
                made[rank] = _looked_up(table, rank, positions, sizes, editor)
            editor.set_input(node, position, made[rank])


def _uses(value: ir.Value, contents: set[ir.Value]) -> Iterator[tuple[ir.Node, int]]:
    """Those that combine it with the inputs' contents, other than as a slot."""
    for node, position in value.uses():
        is_slot = op_name(node) in COMPARISONS or (op_name(node) in _TAKE_SLOTS and position > 0)
        if not is_slot and not contents.isdisjoint(node.outputs):
            yield node, position


def _looked_up(
    table: PositionTable, rank: int, positions: ir.Value, sizes: tuple[int, int], editor: Editor
) -> ir.Value:
    (batch, width), op, ones = sizes, editor.op, (1,) * (rank - len(table.shape))
    single, shape = (*ones, *table.rows.shape[1:]), (*ones, *table.shape)
    axes = [axis for axis, (one, all_) in enumerate(zip(single, shape)) if one != all_]
    changes = [(single[axis], shape[axis]) for axis in axes]
    has_rows = changes == [(1, width)] if width > 1 else not changes
    if not has_rows or (batch > 1 and (not rank or single[0] not in (1, batch) or axes == [0])):
        maker = table.value.producer()
        what = f"the {maker.op_type} '{label(maker)}'" if maker else f"the input '{table.value.name}'"
        tokens = f"{batch} by {width} tokens"
        raise InputError(f"{what} follows the length of the cache, and has no row for each of {tokens}")
    rows = table.rows.reshape(-1, *single)
    if batch > 1:
        rows, shape = rows[:, :1], (batch, *shape[1:])
    result = op.Gather(op.constant(rows.reshape(len(rows), -1)), positions)
    if axes and (before := int(np.prod(rows.shape[1 : axes[0] + 1]))) > 1:
        result = op.Transpose(op.Reshape(result, [batch, width, before, -1]), perm=[0, 2, 1, 3])
    result = op.Reshape(result, op.constant(shape, ir.DataType.INT64))
    editor.insert_built(editor.graph[0], table.value.name)
    return result  # type: ignore[no-any-return]


class _FromSizes:
    """The part of a model that computes some values from sizes and positions alone."""

    def __init__(
        self, facts: Facts, values: list[ir.Value], contents: set[ir.Value], ports: Mapping[str, Port], batch: int
    ) -> None:
        graph = facts.model.graph
        nodes = [node for node in graph if contents.isdisjoint(node.outputs) and not reads_only_sizes(node)]
        piece = Cutter(facts, folds_sizes=False).cut(nodes, values)
        read = {value.name for value in piece.graph.inputs if value.uses() or value.is_graph_output()}
        piece.graph.inputs[:] = [value for value in piece.graph.inputs if value.name in read]
        for value in (*piece.graph.inputs, *(each for node in piece.graph for each in node.outputs)):
            value.shape = None
        self.values, self._batch = values, batch
        self._ports = [port for name, port in ports.items() if name in read]
        self._sizes = [node.outputs[0] for node in graph if reads_only_sizes(node) and node.outputs[0].name in read]
        self._session = session_from(to_proto(piece).SerializeToString(), threads=1)

    def at(self, past: int, width: int, facts: Facts) -> dict[ir.Value, np.ndarray]:
        return self._run(past, width, {value: _known(value, facts) for value in self._sizes})

    def extrapolated(self, past: int, first: Facts, second: Facts) -> dict[ir.Value, np.ndarray]:
        """For one new token. Each size is taken to be linear in the length of the cache."""
        starts = {value: _known(value, first) for value in self._sizes}
        return self._run(past, 1, {v: a + (_known(v, second) - a) * (past - _PROBED) for v, a in starts.items()})

    def _run(self, past: int, width: int, sizes: Mapping[ir.Value, np.ndarray]) -> dict[ir.Value, np.ndarray]:
        is_open = np.ones((self._batch, past + width), bool)
        feed = {value.name: np.asarray(array) for value, array in sizes.items()}
        feed |= {port.name: positions_for(port, is_open, width) for port in self._ports}
        try:
            return dict(zip(self.values, self._session.run(None, feed)))
        except Exception as error:
            raise InputError(f"the model has no position {past + width - 1}: {first_line(error)}") from error


def _known(size: ir.Value, facts: Facts) -> np.ndarray:
    _, dims, elements = facts[size]
    if elements is None or not all(isinstance(each, int) for each in elements):
        maker = size.producer()
        raise InputError(f"only running tells the sizes that '{maker and label(maker)}' reads, so they can't be fixed")
    return np.array(elements, np.int64).reshape(dims)  # type: ignore[arg-type]
