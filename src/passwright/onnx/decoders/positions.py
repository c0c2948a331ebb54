"""The values that follow a token's position, as tables that an input indexes.

A static cache is padded on the left, so a token's slot is not its position. What has no axis over the keys and still
follows the length of the cache, such as rotary angles, is a function of the position. It is computed here for each one.
`key_positions.py` has the values with such an axis.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.decoders.from_sizes import PROBED, FromSizes, LengthFollowers, Use, described
from passwright.onnx.graph.operators import BROADCASTING
from passwright.onnx.graph.walk import op_name
from passwright.onnx.rewriting.editor import Editor
from passwright.verification.tolerance import Tolerance, differences


class PositionTable(NamedTuple):
    value: ir.Value
    uses: list[Use]
    rows: np.ndarray
    """What the value is for one token, at each position."""
    shape: tuple[int, ...]
    """The value's, for all the new tokens."""


def position_tables(followers: LengthFollowers, capacity: int, width: int) -> list[PositionTable]:
    """Compute the tables for a cache that takes `width` tokens at a time."""
    probes = followers.probes
    chosen = [value for value in followers.values if probes[0][value].shape == probes[1][value].shape]
    if not chosen:
        return []
    computation = FromSizes(followers, chosen)
    rows = [computation.extrapolated(position) for position in range(capacity)]
    whole = computation.at(capacity - width, width)
    if any(each[value].shape != probes[0][value].shape for each in rows for value in chosen):
        raise InputError(f"the model has fewer than {capacity} positions; ask for a smaller cache")
    tables = (
        PositionTable(value, followers.uses(value), np.stack([each[value] for each in rows]), whole[value].shape)
        for value in chosen
    )
    varying = [table for table in tables if (table.rows != table.rows[:1]).any()]
    if followers.takes_any_width:
        _require_same_rows_in_any_call(varying, computation, capacity)
    return varying


def _require_same_rows_in_any_call(tables: Sequence[PositionTable], computation: FromSizes, capacity: int) -> None:
    """Refuse a value whose row for a token changes with the tokens that follow it in the call.

    LongRoPE turns a whole prompt by other angles once it is long. A table would match single steps, but not that.
    """

    def changed_at(length: int) -> PositionTable | None:
        try:
            in_one_call = computation.at(PROBED, length - PROBED)
        except InputError:
            return None  # the original takes no such call
        return next((each for each in tables if _differ(each.rows[PROBED:length], in_one_call[each.value])), None)

    lengths = range(PROBED + 2, capacity + 1)
    if not tables or not lengths or (table := changed_at(capacity)) is None:
        return
    limit = lengths[bisect.bisect_left(lengths, True, key=lambda length: changed_at(length) is not None)] - 1
    raise InputError(
        f"{described(table.value)} gives the same positions other values once there are over {limit} tokens, as the "
        f"long rotary tables of LongRoPE do, and a static cache can't recompute its entries; ask for a cache of at "
        f"most {limit}, or export the model with one set of tables"
    )


def _differ(rows: np.ndarray, whole: np.ndarray) -> bool:
    """Whether the values for single tokens are not those for all of them at once, where that has a row for each."""
    axes = [axis for axis, (one, all_) in enumerate(zip(rows.shape[1:], whole.shape)) if one != all_]
    if len(axes) != 1 or (joined := np.concatenate(list(rows), axes[0])).shape != whole.shape:
        return False
    return any(differences({"rows": whole}, {"rows": joined}, Tolerance()))


def look_up(tables: Sequence[PositionTable], positions: ir.Value, sizes: tuple[int, int], editor: Editor) -> None:
    """Make the readers of each value read its table at the `positions`, which have these `sizes`."""
    for table in tables:
        build = functools.partial(_looked_up, table, positions, sizes, editor)
        replace_uses(table.uses, len(table.shape), sizes[0], build, editor)


def replace_uses(uses: Sequence[Use], rank: int, batch: int, build: Callable[[int], ir.Value], editor: Editor) -> None:
    """Give each use what `build` makes for a rank. With several rows, broadcasting must find the batch first."""
    built = functools.cache(build)
    for node, position in uses:
        wanted = rank
        if batch > 1 and op_name(node) in BROADCASTING:
            wanted = len(editor.facts[node.outputs[0]].dims or ()) or rank
        editor.set_input(node, position, built(wanted))


def _looked_up(
    table: PositionTable, positions: ir.Value, sizes: tuple[int, int], editor: Editor, rank: int
) -> ir.Value:
    (batch, width), op, ones = sizes, editor.op, (1,) * (rank - len(table.shape))
    single, shape = (*ones, *table.rows.shape[1:]), (*ones, *table.shape)
    axes = [axis for axis, (one, all_) in enumerate(zip(single, shape)) if one != all_]
    changes = [(single[axis], shape[axis]) for axis in axes]
    has_rows = changes == [(1, width)] if width > 1 else not changes
    if not has_rows or (batch > 1 and (not rank or single[0] not in (1, batch) or axes == [0])):
        what, tokens = described(table.value), f"{batch} by {width} tokens"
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
