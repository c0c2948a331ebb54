"""Recurrent layers."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.rewriting.builder import Builder, Replacement

_MOST_STEPS = 128
_NARROW = 32
"""Up to this width, two directions run as one cell. That halves the nodes, and doubles the weights with zeros."""
_DEFAULT_ACTIVATIONS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}


def _directions(node: ir.Node) -> int:
    return 2 if attribute(node, "direction") == "bidirectional" else 1


def _activations(node: ir.Node) -> list[str]:
    named = attribute(node, "activations") or _DEFAULT_ACTIVATIONS[node.op_type] * _directions(node)
    return [name.capitalize() for name in named]


def _runs_to_the_end(node: ir.Node, op: Builder) -> bool:
    lengths = optional_input(node, 4)
    return lengths is None or set(op.facts.ints(lengths)) == {op.dims(node.inputs[0])[attribute(node, "layout", 0)]}


@lowering_rule(*_DEFAULT_ACTIVATIONS)
def recurrent_without_defaults(node: ir.Node, op: Builder) -> Replacement:
    """A recurrent layer that spells out its default activations, or lengths that are all full, is one that does not."""
    if _activations(node) != list(_DEFAULT_ACTIVATIONS[node.op_type]) * _directions(node):
        return None
    if not _runs_to_the_end(node, op) or not ("activations" in node.attributes or optional_input(node, 4)):
        return None
    given = [None if position == 4 else value for position, value in enumerate(node.inputs)]
    return op.copy(node, *given, activations=None, activation_alpha=None, activation_beta=None)


class _Cell:
    """Some directions of a recurrent layer, as one cell that is as wide as all of them together.

    Its state is a list that starts with the hidden values. All steps share its weights.
    """

    def __init__(self, node: ir.Node, directions: Sequence[int], op: Builder) -> None:
        self._node, self._op, self._directions = node, op, directions
        count = len(_DEFAULT_ACTIVATIONS[node.op_type])
        self._activations = [functools.partial(op.build, name) for name in _activations(node)[directions[0] * count :]]
        own = op.array(node.inputs[2])[list(directions)]
        self._gates, self._own_size = own.shape[1] // own.shape[2], own.shape[2]
        self._size, self._recurrence = len(directions) * self._own_size, self._joined(own)
        given = optional_input(node, 3)
        biases = op.array(given)[list(directions)] if given else np.zeros((len(own), 2 * own.shape[1]), np.float32)
        by_gate = biases.reshape(len(own), 2, self._gates, -1).transpose(1, 2, 0, 3)
        self._bias, self._recurrent_bias = by_gate[0].ravel(), by_gate[1].ravel()
        self._columns = functools.cache(self._stored_columns)

    def first_state(self, batch: int) -> list[ir.Value]:
        op, given = self._op, [optional_input(self._node, at) for at in ((5, 6) if self._is("LSTM") else (5,))]
        zeros = np.zeros((batch, self._size), np.float32)
        return [
            _side_by_side([op.Gather(each, op.constant(at)) for at in self._directions], 1, op)
            if each
            else op.constant(zeros)
            for each in given
        ]

    def projected(self, x: ir.Value) -> Iterator[Sequence[ir.Value]]:
        """Yield for each step the parts of the gates that don't depend on the state. All are computed at once."""
        op, (steps, batch, _) = self._op, static(self._op.dims(x))
        rows = _side_by_side([self._in_running_order(x, at) for at in self._directions], 2, op)
        weights = self._joined(op.array(self._node.inputs[1])[list(self._directions)])
        bias = self._bias if self._is("GRU") else self._bias + self._recurrent_bias
        whole = op.Gemm(op.Reshape(rows, [steps * batch, len(weights)]), weights, bias)
        parts = self._split(whole, 2, 1) if self._is("GRU") else [whole]
        return zip(
            *(op.Split(each, split=[batch] * steps, axis=0, outputs=steps) if steps > 1 else [each] for each in parts)
        )

    def step(self, projected: Sequence[ir.Value], state: Sequence[ir.Value]) -> list[ir.Value]:
        if self._is("GRU"):
            return [self._gru(*projected, hidden=state[0])]
        gates = self._op.Add(projected[0], self._op.MatMul(state[0], self._columns(0, self._gates)[0]))
        return self._lstm(gates, state[1]) if self._is("LSTM") else [self._activations[0](gates)]

    def results(self, hidden: Sequence[ir.Value], state: Sequence[ir.Value], batch: int) -> Iterator[list[ir.Value]]:
        """Yield the layer's outputs for each direction, from the hidden values of each step and the last state."""
        op = self._op
        sequence = op.Reshape(_side_by_side(hidden, 0, op), [len(hidden), 1, batch, self._size])
        outputs = [sequence, *(op.Unsqueeze(each, axes=[0]) for each in state)]
        for place, direction in enumerate(self._directions):
            ends = {"starts": [place * self._own_size], "ends": [(place + 1) * self._own_size], "axes": [-1]}
            own = outputs if len(self._directions) == 1 else [op.Slice(each, **ends) for each in outputs]
            yield [self._in_running_order(own[0], direction), *own[1:]]

    def _lstm(self, gates: ir.Value, cell: ir.Value) -> list[ir.Value]:
        op, (gate, squash, squash_cell, *_) = self._op, self._activations
        to_open, proposed = self._split(gates, 3, 1)
        let_in, let_out, keep = self._split(gate(to_open), 1, 1, 1)
        cell = op.Add(op.Mul(keep, cell), op.Mul(let_in, squash(proposed)))
        return [op.Mul(let_out, squash_cell(cell)), cell]

    def _gru(self, for_gates: ir.Value, for_proposal: ir.Value, *, hidden: ir.Value) -> Any:
        op, (gate, squash, *_) = self._op, self._activations
        if resets_late := attribute(self._node, "linear_before_reset", 0):
            recurrent, carried = self._split(op.Gemm(hidden, *self._columns(0, 3)), 2, 1)
        else:
            recurrent = op.Gemm(hidden, *self._columns(0, 2))
        update, reset = self._split(gate(op.Add(for_gates, recurrent)), 1, 1)
        carried = op.Mul(reset, carried) if resets_late else op.Gemm(op.Mul(reset, hidden), *self._columns(2, 3))
        proposed = squash(op.Add(for_proposal, carried))
        return op.Add(proposed, op.Mul(update, op.Sub(hidden, proposed)))

    def _joined(self, weights: np.ndarray) -> np.ndarray:
        """One matrix for the directions' weights. Its rows go by direction, and its columns by gate and direction."""
        count, width = len(weights), weights.shape[2]
        joined = np.zeros((count, width, self._gates, count, self._own_size), np.float32)
        for at, own in enumerate(weights):
            joined[at, :, :, at] = own.T.reshape(width, self._gates, -1)
        return joined.reshape(count * width, -1)

    def _stored_columns(self, first: int, end: int) -> tuple[ir.Value, ir.Value]:
        """The recurrent weights and biases of some gates."""
        columns = slice(first * self._size, end * self._size)
        weights = np.ascontiguousarray(self._recurrence[:, columns])
        return self._op.constant(weights), self._op.constant(self._recurrent_bias[columns])

    def _in_running_order(self, sequence: ir.Value, direction: int) -> Any:
        (steps,) = static(self._op.dims(self._node.inputs[0])[:1])
        runs_back = direction == 1 or attribute(self._node, "direction") == "reverse"
        return self._op.Gather(sequence, np.arange(steps)[::-1]) if runs_back and steps > 1 else sequence

    def _split(self, gates: ir.Value, *counts: int) -> Any:
        return self._op.Split(gates, split=[count * self._size for count in counts], axis=1, outputs=len(counts))

    def _is(self, op_type: str) -> bool:
        return self._node.op_type == op_type


def _side_by_side(parts: Sequence[ir.Value], axis: int, op: Builder) -> Any:
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


@lowering_rule(*_DEFAULT_ACTIVATIONS, rounds=True, spreads_nans=True)
def unroll_recurrent(node: ir.Node, op: Builder) -> Replacement:
    """A recurrent layer of up to 128 steps, with no clipping and no peepholes, is its cell that many times."""
    x = operands(node, op, FLOAT32)[0]
    steps, batch, _ = static(op.dims(x))
    is_plain = not any(attribute(node, name) for name in ("clip", "input_forget", "layout"))
    if not is_plain or optional_input(node, 7) or not set(_activations(node)) <= {"Relu", "Sigmoid", "Tanh"}:
        return None
    if not 0 < steps <= _MOST_STEPS or not _runs_to_the_end(node, op):
        return None
    groups, names = [[each] for each in range(_directions(node))], _activations(node)
    if len(groups) == 2 and op.dims(node.inputs[2])[2] in range(_NARROW + 1) and names == names[: len(names) // 2] * 2:
        groups = [[0, 1]]
    results: list[list[ir.Value]] = []
    for cell in (_Cell(node, directions, op) for directions in groups):
        state, hidden = cell.first_state(batch), []
        for projected in cell.projected(x):
            state = cell.step(projected, state)
            hidden.append(state[0])
        results += cell.results(hidden, state, batch)
    return [_side_by_side(parts, 0 if at else 1, op) for at, parts in enumerate(zip(*results))][: len(node.outputs)]
