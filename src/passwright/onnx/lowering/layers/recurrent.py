"""Recurrent layers."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.lowering.conditions import FLOAT32, lowering_rule, operands
from passwright.onnx.rewriting.builder import Builder, Replacement

_MOST_STEPS = 128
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
    """One direction of a recurrent layer. Its state is a list that starts with the hidden values."""

    def __init__(self, node: ir.Node, direction: int, op: Builder) -> None:
        self._node, self._op, self._direction = node, op, direction
        count = len(_DEFAULT_ACTIVATIONS[node.op_type])
        self._activations = [functools.partial(op.build, name) for name in _activations(node)[direction * count :]]
        self._recurrence = op.array(node.inputs[2])[direction].T
        self._size, width = self._recurrence.shape
        biases = op.array(given)[direction] if (given := optional_input(node, 3)) else np.zeros(2 * width, np.float32)
        self._bias, self._recurrent_bias = biases[:width], biases[width:]

    def first_state(self, batch: int) -> list[ir.Value]:
        op, given = self._op, [optional_input(self._node, at) for at in ((5, 6) if self._is("LSTM") else (5,))]
        zeros = np.zeros((batch, self._size), np.float32)
        return [op.Gather(each, op.constant(self._direction)) if each else op.constant(zeros) for each in given]

    def projected(self, x: ir.Value) -> Any:
        """The part of the gates that does not depend on the state, for all steps at once."""
        bias = self._bias if self._is("GRU") else self._bias + self._recurrent_bias
        return self._op.Add(self._op.MatMul(x, self._op.array(self._node.inputs[1])[self._direction].T), bias)

    def step(self, projected: ir.Value, state: Sequence[ir.Value]) -> list[ir.Value]:
        if self._is("GRU"):
            return [self._gru(projected, state[0])]
        gates = self._op.Add(projected, self._op.MatMul(state[0], self._recurrence))
        return self._lstm(gates, state[1]) if self._is("LSTM") else [self._activations[0](gates)]

    def _lstm(self, gates: ir.Value, cell: ir.Value) -> list[ir.Value]:
        op, (gate, squash, squash_cell, *_) = self._op, self._activations
        opened = gate(self._part(gates, 0, 3))
        let_in, let_out, keep = (self._part(opened, at, at + 1) for at in range(3))
        cell = op.Add(op.Mul(keep, cell), op.Mul(let_in, squash(self._part(gates, 3, 4))))
        return [op.Mul(let_out, squash_cell(cell)), cell]

    def _gru(self, projected: ir.Value, hidden: ir.Value) -> Any:
        op, (gate, squash, *_) = self._op, self._activations

        def recurrent(value: ir.Value, first: int, end: int) -> Any:
            columns = slice(first * self._size, end * self._size)
            return op.Add(op.MatMul(value, self._recurrence[:, columns]), self._recurrent_bias[columns])

        opened = gate(op.Add(self._part(projected, 0, 2), recurrent(hidden, 0, 2)))
        update, reset = self._part(opened, 0, 1), self._part(opened, 1, 2)
        if attribute(self._node, "linear_before_reset", 0):
            carried = op.Mul(reset, recurrent(hidden, 2, 3))
        else:
            carried = recurrent(op.Mul(reset, hidden), 2, 3)
        proposed = squash(op.Add(self._part(projected, 2, 3), carried))
        return op.Add(op.Mul(op.Sub(1, update), proposed), op.Mul(update, hidden))

    def _part(self, gates: ir.Value, first: int, end: int) -> Any:
        return self._op.Slice(gates, starts=[first * self._size], ends=[end * self._size], axes=[1])

    def _is(self, op_type: str) -> bool:
        return self._node.op_type == op_type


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
    directions = []
    for direction in range(_directions(node)):
        cell, hidden = _Cell(node, direction, op), {}
        projected, state = cell.projected(x), cell.first_state(batch)
        runs_back = direction == 1 or attribute(node, "direction") == "reverse"
        for step in reversed(range(steps)) if runs_back else range(steps):
            state = cell.step(op.Gather(projected, op.constant(step)), state)
            hidden[step] = state[0]
        sequence = op.Reshape(op.Concat(*map(hidden.get, range(steps)), axis=0), [steps, 1, *op.dims(state[0])])
        directions.append([sequence, *(op.Unsqueeze(each, axes=[0]) for each in state)])
    joined = [op.Concat(*parts, axis=0 if at else 1) for at, parts in enumerate(zip(*directions))]
    return joined[: len(node.outputs)]
