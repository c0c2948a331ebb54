"""Inferring from a graph which values its inputs may take."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from passwright.base.interval import EMPTY, Interval
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.flows import following_contents, upstream
from passwright.onnx.graph.operators import ARRAY_DTYPES, COMPARISONS, RESHAPES, attribute
from passwright.onnx.graph.walk import is_standard, label, op_name
from passwright.verification.fills import BEYOND_SCORES
from passwright.verification.harness import InputSpec, Threshold
from passwright.verification.inputs.landmarks import LARGEST_BOUND, Line, landmarks, line_with_constant

KEEP_VALUES = RESHAPES | {"Cast", "Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
_LOOKUPS_BY_TUPLES = ("GatherND", "ScatterND")
_LOOKUPS = ("Gather", "GatherBlockQuantized", "GatherElements", "Scatter", "ScatterElements", *_LOOKUPS_BY_TUPLES)
"""All the standard's ops whose second input holds places in their first."""
_KEEP_EXTREMES = frozenset(
    ("Abs", "Clip", "Gather", "LeakyRelu", "Max", "MaxPool", "Min", "Pad", "ReduceMax", "ReduceMin", "Relu")
)
_BOUND_ATTRIBUTES = {"Clip": ("min", "max"), "Shrink": ("lambd",), "ThresholdedRelu": ("alpha",)}
_SIZING = {"ConstantOfShape": 0, "Expand": 1, "Loop": 0, "Pad": 1, "Range": 0, "Resize": 1, "Tile": 1}
"""The first input from which on an op's inputs decide how much it makes."""
_SIZING_COUNT = {"Loop": 1, "Pad": 1}
_WIDEST_SEARCH = 2000
_UNKNOWN_TABLE = 2
"""How many rows a table of dynamic size is taken to have."""
_MOST_SPECIAL_VALUES = 8


def input_specs(facts: Facts) -> list[InputSpec]:
    model, specs, sizing = facts.model, [], _behind_sizes(facts.model.graph)
    takes_tokens = any(each.dtype is not None and each.dtype.is_integer() for each in model.graph.inputs)
    for value in model.graph.inputs:
        default = value.const_value if value.is_initializer() else None
        if default is not None and model.ir_version < 4:
            continue
        kind, dims, _ = facts[value]
        is_integer = kind and kind.is_integer() and default is None
        tables, is_mask = _roles(value, facts) if is_integer else ([], False)
        bounds = [_UNKNOWN_TABLE if size is None else size for axes in tables for size in axes]
        is_real = kind is not None and kind.is_floating_point()
        specs.append(
            InputSpec(
                value.name or "",
                kind.numpy() if kind else None,
                None if dims is None else tuple(dim if isinstance(dim, int) else dim.text for dim in dims),
                bound=min(bounds, default=None),
                is_mask=_multiplies_a_fill(value, facts) if is_real else is_mask and not bounds,
                limits=_quantised_range(value, facts) if is_real else _indices(tables) or _classes(value, facts),
                is_additive_mask=is_real and _is_additive_mask(value),
                sets_sizes=value in sizing,
                is_cache=is_real and takes_tokens and _is_given_back_longer(value),
                landmarks=_landmarks(value, facts) if kind and default is None else (),
                default=None if default is None else default.numpy,
            )
        )
    return specs


def _is_given_back_longer(value: ir.Value) -> bool:
    return any(
        is_standard(node, "Concat") and not position and node.outputs[0].is_graph_output()
        for node, position in value.uses()
    )


def _roles(start: ir.Value, facts: Facts) -> tuple[list[list[int | None]], bool]:
    """The sizes of the axes that an input indexes in each table, and whether it is used as truth values."""
    lookups, is_mask, seen = list[ir.Node](), False, {start}
    pending = [start]
    while pending and len(seen) < _WIDEST_SEARCH:
        for node, position in pending.pop().uses():
            onward = node.outputs if node.op_type in KEEP_VALUES and (position == 0 or node.op_type == "Concat") else ()
            if function := facts.model.functions.get(node.op_identifier()):
                onward = function.inputs[position : position + 1]
            elif node.op_type in _LOOKUPS and position == 0:
                onward = node.outputs
            elif node.op_type in _LOOKUPS and position == 1:
                lookups.append(node)
            elif node.op_type == "Cast" and (to := node.attributes.get("to")) and to.value == ir.DataType.BOOL:
                is_mask, onward = True, ()
            pending += [value for value in onward if value not in seen]
            seen.update(onward)
    return [_indexed_sizes(node, seen, facts) for node in lookups], is_mask


def _indexed_sizes(lookup: ir.Node, holders: set[ir.Value], facts: Facts) -> list[int | None]:
    """Find the sizes of the axes that a lookup indexes by an input, whose elements are in the `holders`."""
    table, indices = lookup.inputs[:2]
    assert table is not None and indices is not None
    dims, axes = facts[table].dims or table.shape or (), [attribute(lookup, "axis", 0)]
    if lookup.op_type in _LOOKUPS_BY_TUPLES:
        axes = [attribute(lookup, "batch_dims", 0) + column for column in _columns_from(indices, holders, facts)]
    found = [dims[axis] if -len(dims) <= axis < len(dims) else None for axis in axes]
    return [size if isinstance(size, int) else None for size in found] or [None]


def _columns_from(tuples: ir.Value, holders: set[ir.Value], facts: Facts) -> list[int]:
    """Find the places along the last axis that come from the holders. Empty if that axis has no fixed size."""
    parts, maker = [tuples], tuples.producer()
    last = len(facts[tuples].dims or ()) - 1
    if maker and is_standard(maker, "Concat") and attribute(maker, "axis") in (-1, last):
        parts = [part for part in maker.inputs if part is not None]
    is_held: list[bool] = []
    for part in parts:
        dims = facts[part].dims
        if not dims or not isinstance(dims[-1], int):
            return []
        is_held += [part in holders] * dims[-1]
    return [column for column, held in enumerate(is_held) if held]


def _indices(tables: list[list[int | None]]) -> Interval | None:
    """A negative index counts from the end. Of a tuple of them, each may reach the end of its own axis."""
    known = [[size for size in axes if size is not None] for axes in tables if None not in axes]
    return Interval(-min(map(min, known)), min(map(max, known)) - 1) if known else None


def _classes(start: ir.Value, facts: Facts) -> Interval | None:
    """For an input that is only made one-hot, by that op or by comparing it with a list of all its values."""
    found = EMPTY
    for node in _readers(start):
        constants = [tensor.numpy() for tensor in map(facts.tensor, node.inputs) if tensor is not None]
        if is_standard(node, "OneHot") and len(constants) == 2:
            found = found.hull(Interval(-int(constants[0].item()), int(constants[0].item()) - 1))
        elif is_standard(node, "Equal") and constants and len(np.unique(constants[0])) > _MOST_SPECIAL_VALUES:
            found = found.hull(Interval(constants[0].min().item(), constants[0].max().item()))
        else:
            return None
    return None if found == EMPTY else found


def with_copies(start: ir.Value) -> list[ir.Value]:
    """The value, and all that hold only its elements."""
    found = [start]
    for value in found:
        for node, position in value.uses():
            if op_name(node) in KEEP_VALUES and position == 0 and node.op_type != "Concat":
                found += node.outputs
    return found


def _readers(start: ir.Value) -> list[ir.Node]:
    """The nodes that compute something from the value's elements."""
    nodes = (node for value in with_copies(start) for node in value.consumers())
    return [node for node in nodes if node.op_type not in ("Shape", "Size", *KEEP_VALUES - {"Concat"})]


def _quantised_range(start: ir.Value, facts: Facts) -> Interval | None:
    found = EMPTY
    for node in _readers(start):
        if not is_standard(node, "QuantizeLinear") or not all(map(facts.tensor, node.inputs[1:])):
            return None
        dtype, scale = facts[node.outputs[0]].dtype, facts.array(node.inputs[1])
        if dtype is None or not dtype.is_integer():
            return None
        zero = facts.array(node.inputs[2]).astype(float) if len(node.inputs) > 2 else 0
        found = found.hull(
            Interval(np.min((dtype.min - zero) * scale).item(), np.max((dtype.max - zero) * scale).item())
        )
    return None if found == EMPTY else found


def is_added_before_softmax(value: ir.Value) -> bool:
    """Whether it reaches a Softmax through nothing but moves and sums."""
    return any(
        is_standard(node, "LogSoftmax", "Softmax")
        or (is_standard(node, "Add") and is_added_before_softmax(*node.outputs))
        for node in _readers(value)
    )


def _is_additive_mask(start: ir.Value) -> bool:
    """Whether it is only ever added to a product of queries and keys, on the way to a Softmax."""

    def adds_it_to_scores(node: ir.Node) -> bool:
        others = [value for value in node.inputs if value not in copies]
        if is_standard(node, "Gemm"):
            return others == list(node.inputs[:2])
        return is_standard(node, "Add") and any(map(_is_from_a_product, others))

    copies, readers = with_copies(start), _readers(start)
    return bool(readers) and all(
        adds_it_to_scores(node) and is_added_before_softmax(node.outputs[0]) for node in readers
    )


def _is_from_a_product(value: ir.Value | None, reach: int = 4) -> bool:
    if not reach or value is None or (maker := value.producer()) is None:
        return False
    return is_standard(maker, "Einsum", "Gemm", "MatMul") or any(_is_from_a_product(v, reach - 1) for v in maker.inputs)


def _multiplies_a_fill(start: ir.Value, facts: Facts) -> bool:
    """Whether floats are used as truth values: cast to bool, or made into a mask as `(1 - x) * fill`."""
    for node in _readers(start):
        if is_standard(node, "Sub") and _numbers(node.inputs[0], facts) == [1]:
            factors = (v for user in _readers(node.outputs[0]) if is_standard(user, "Mul") for v in user.inputs)
            if any(t and t.size == 1 and abs(t.numpy().item()) >= BEYOND_SCORES for t in map(facts.tensor, factors)):
                return True
    return any(value.producer() and facts[value].dtype == ir.DataType.BOOL for value in with_copies(start))


def _behind_sizes(graph: ir.Graph) -> set[ir.Value]:
    """The values whose contents decide how large some tensor is, or how long a loop runs."""
    sizing = (node for node in graph if node.op_type in _SIZING)
    operands = (node.inputs[_SIZING[node.op_type] :][: _SIZING_COUNT.get(node.op_type)] for node in sizing)
    return upstream(value for each in operands for value in each if value is not None)


def _landmarks(start: ir.Value, facts: Facts) -> tuple[float, ...]:
    def bounds_on(value: ir.Value) -> list[float]:
        return [bound for node, position in value.uses() for at, bound in _bounds(node, facts) if at == position]

    def lines_from(value: ir.Value) -> Iterator[tuple[ir.Value, Line]]:
        for node, position in value.uses():
            if (line := _line(node, position, facts)) is not None:
                yield from ((output, line) for output in node.outputs)

    return landmarks(start, bounds_on, lines_from, is_integer=facts.dtype(start).is_integer())


def _line(node: ir.Node, position: int, facts: Facts) -> Line | None:
    kind = op_name(node)
    if (kind in KEEP_VALUES or kind in _KEEP_EXTREMES) and (position == 0 or kind in ("Concat", "Max", "Min")):
        return Line()
    if kind == "Neg":
        return Line(-1)
    if kind not in ("Add", "Div", "Mul", "Sub") or len(numbers := _numbers(node.inputs[1 - position], facts)) != 1:
        return None
    return line_with_constant(kind.lower(), position, numbers[0])


def _numbers(value: ir.Value | None, facts: Facts) -> list[float]:
    tensor = facts.tensor(value)
    if tensor is None or tensor.size > 8 or tensor.dtype not in ARRAY_DTYPES or tensor.dtype == ir.DataType.STRING:
        return []
    return [number for number in dict.fromkeys(map(float, facts.array(value).flat)) if abs(number) < LARGEST_BOUND]


def _bounds(node: ir.Node, facts: Facts) -> list[tuple[int, float]]:
    """The constant numbers at which a node changes what it does, each with the input that is held against it."""
    kind = op_name(node)
    if kind in COMPARISONS or (kind in ("Max", "Min") and len(node.inputs) == 2):
        return [(at, number) for at in (0, 1) for number in _numbers(node.inputs[1 - at], facts)]
    if kind == "If":
        return [(0, 0.5)]
    held = [each.value for name in _BOUND_ATTRIBUTES.get(kind, ()) if (each := node.attributes.get(name))]
    given = [number for value in node.inputs[1:] for number in _numbers(value, facts)] if kind == "Clip" else []
    return [(0, number) for number in (*held, *given) if number is not None and abs(number) < LARGEST_BOUND]


def thresholds_in(facts: Facts) -> Iterator[Threshold]:
    """Those of the top-level nodes, on values that depend on what the inputs hold."""
    varying = following_contents(facts.model.graph)
    for node in facts.model.graph:
        for position, number in _bounds(node, facts):
            if (value := node.inputs[position]) is not None and value in varying:
                what = "a branch" if node.op_type == "If" else f"the bound {number:g}"
                yield Threshold(
                    value.name or "", number, f"{what} of the {node.op_type} '{label(node)}'", node.op_type == "Equal"
                )
