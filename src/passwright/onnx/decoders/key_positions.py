"""The masks and biases that follow positions, and not just distances, as tables that an input indexes.

Padding on the left keeps the distance between a query and a key, so a causal mask, a window or a relative bias may go
on counting slots. Chunks, sinks and global tokens may not. Each value with an axis over the keys is computed at every
position, which tells the two kinds apart.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.wording import byte_size
from passwright.onnx.decoders.from_sizes import PROBED, FromSizes, LengthFollowers, Use, described
from passwright.onnx.decoders.positions import replace_uses
from passwright.onnx.rewriting.editor import Editor

_LARGEST_TABLE = 2**30
"""In bytes. A table over queries and keys grows with the square of the capacity: this is a mask for 32,768 tokens."""
_ROUNDING = 1e-5
"""A bias that is the difference of two rounded products still follows the distance alone."""


class KeyTable(NamedTuple):
    value: ir.Value
    uses: list[Use]
    rows: np.ndarray
    """For each position of the query, the value for one token, with its keys in their slots."""
    axis: int
    """The value's axis over the keys."""
    whole: np.ndarray
    """The value for all the new tokens, when the cache is full."""

    @property
    def follows_keys_alone(self) -> bool:
        """Whether it is the same for every query. Then only the last row is kept."""
        return len(self.rows) == 1


def key_tables(followers: LengthFollowers, capacity: int, width: int) -> list[KeyTable]:
    """Compute the tables of the values that slots would get wrong, for a cache that takes `width` tokens at a time."""
    axes = {value: axis for value in followers.values if (axis := _key_axis(value, followers)) is not None}
    if not axes:
        return []
    computation = FromSizes(followers, list(axes))
    try:
        last, whole = computation.extrapolated(capacity - 1), computation.at(capacity - width, width)
        by_distance, by_key = set(axes), {value for value in axes if whole[value].shape == last[value].shape}
        for position in range(capacity):
            for value, row in computation.extrapolated(position).items():
                keys, all_keys = (np.moveaxis(each, axes[value], 0) for each in (row, last[value]))
                if len(keys) != position + 1:
                    return []  # it stops growing, so the comparison with the original must decide
                if value in by_distance and not _are_alike(keys, all_keys[-len(keys) :]):
                    by_distance.remove(value)
                if value in by_key and not _are_alike(keys, all_keys[: len(keys)]):
                    by_key.remove(value)
    except InputError:
        return []  # the sizes are not linear in the length; the same holds
    tables = []
    for value, axis in axes.items():
        if value not in by_distance:
            rows = last[value][None] if value in by_key else _all_rows(value, axis, last[value], followers)
            tables.append(KeyTable(value, followers.uses(value), rows, axis, whole[value]))
    return tables


def look_up_keys(
    tables: Sequence[KeyTable], positions: ir.Value, mask: ir.Value, sizes: tuple[int, int], editor: Editor
) -> None:
    """Make the readers of each value read its table at the `positions`, which have these `sizes`."""
    for table in tables:
        build = functools.partial(_looked_up, table, positions, mask, sizes, editor)
        replace_uses(table.uses, table.whole.ndim, sizes[0], build, editor)


def _key_axis(value: ir.Value, followers: LengthFollowers) -> int | None:
    first, second = (probe[value].shape for probe in followers.probes)
    growing = {axis: sizes for axis, sizes in enumerate(zip(first, second)) if sizes[0] != sizes[1]}
    return min(growing) if list(growing.values()) == [(PROBED + 1, PROBED + 2)] else None


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    if np.array_equal(first, second):
        return True
    return first.dtype.kind == "f" and np.allclose(first, second, _ROUNDING, _ROUNDING)


def _all_rows(value: ir.Value, axis: int, last: np.ndarray, followers: LengthFollowers) -> np.ndarray:
    """Compute a value at each position. The unused slots, which the mask closes, repeat the first key."""
    capacity, computation = last.shape[axis], FromSizes(followers, [value])
    if (size := capacity * last.nbytes) > _LARGEST_TABLE:
        raise InputError(
            f"{described(value)} follows the positions of both queries and keys, and a table of it would take "
            f"{byte_size(size)}; ask for a smaller cache"
        )
    rows = np.empty((capacity, *last.shape), last.dtype)
    for position in range(capacity):
        keys = np.maximum(np.arange(position + 1 - capacity, position + 1), 0)
        rows[position] = computation.extrapolated(position)[value].take(keys, axis)
    return rows


def _looked_up(
    table: KeyTable, positions: ir.Value, mask: ir.Value, sizes: tuple[int, int], editor: Editor, rank: int
) -> ir.Value:
    (batch, width), op, ones = sizes, editor.op, (1,) * (rank - table.whole.ndim)
    whole, rows = table.whole.reshape(*ones, *table.whole.shape), table.rows
    rows = rows.reshape(len(rows), *ones, *rows.shape[1:])
    key_axis, capacity = table.axis + len(ones), table.whole.shape[table.axis]
    query_axes = [axis for axis in range(rank) if whole.shape[axis] != rows.shape[axis + 1]]
    own_axes = [*query_axes, key_axis]
    has_rows = [whole.shape[axis] for axis in query_axes] in ([], [width])
    if not has_rows or (batch > 1 and (0 in own_axes or len(whole) not in (1, batch))):
        what, tokens = described(table.value), f"{batch} by {width} tokens"
        raise InputError(f"{what} follows the positions of the keys, and has no row for each of {tokens}")
    shape = list(whole.shape)
    if batch > 1:
        whole, rows, shape[0] = whole[:1], rows[:, :1], batch

    # From here on the queries and the keys come first, and all other axes are one.
    order = [*own_axes, *(axis for axis in range(rank) if axis not in own_axes)]
    rows = rows.transpose(0, *(axis + 1 for axis in order)).reshape(len(rows), capacity, -1)
    if table.follows_keys_alone:
        keys = op.Sub(_last_position(positions, mask, width, op), np.arange(capacity)[::-1].copy())
        result = op.Gather(op.constant(rows[0]), op.Max(keys, 0))
    elif query_axes:
        found = op.Gather(op.constant(rows), positions)
        result = _staggered(found, whole.transpose(order).reshape(width, capacity, -1), batch, op)
    else:
        result = op.Gather(op.constant(rows), _last_position(positions, mask, width, op))
    result = op.Reshape(result, [batch, *(whole.shape[axis] for axis in order)])
    result = op.Transpose(result, perm=[0, *(order.index(axis) + 1 for axis in range(rank))])
    result = op.Reshape(result, shape)
    editor.insert_built(editor.graph[0], table.value.name)
    return result  # type: ignore[no-any-return]


def _last_position(positions: ir.Value, mask: ir.Value, width: int, op: Any) -> Any:
    """Build the position of the last slot in each row. It is counted on from a new token that is no padding."""
    if width == 1:
        return positions
    is_open = op.Cast(op.Slice(mask, starts=[-width], ends=[2**62], axes=[1]), to=ir.DataType.INT64)
    counted_on = op.Add(op.Cast(positions, to=ir.DataType.INT64), np.arange(width)[::-1].copy())
    return op.ReduceMax(op.Mul(counted_on, is_open), axes=[1], keepdims=1)


def _staggered(found: Any, whole: np.ndarray, batch: int, op: Any) -> Any:
    """Move each query's row so that it ends at the query's own slot. What later tokens get is taken from `whole`."""
    width, capacity, _ = whole.shape
    later = np.tile(whole[:, -width:].reshape(1, width * width, -1), (batch, 1, 1))
    joined = op.Concat(op.Reshape(found, [batch, width * capacity, -1]), op.constant(later), axis=1)
    query, slot = np.indices((width, capacity))
    moved = slot + width - 1 - query
    in_later = width * capacity + query * width + slot - (capacity - width)
    return op.Gather(joined, np.where(moved < capacity, query * capacity + moved, in_later), axis=1)
