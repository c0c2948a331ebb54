"""Inferring from a graph which values its inputs may take."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import ARRAY_DTYPES, COMPARISONS, RESHAPES, attribute
from passwright.onnx.graph.walk import label, op_name, reads
from passwright.verification.harness import InputSpec, Threshold
from passwright.verification.inputs.landmarks import LARGEST_BOUND, Line, landmarks, line_with_constant

KEEP_VALUES = RESHAPES | {"Cast", "Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
_LOOKUPS = ("Gather", "GatherElements", "ScatterElements", "GatherBlockQuantized")
_KEEP_EXTREMES = frozenset(
    ("Abs", "Clip", "Gather", "LeakyRelu", "Max", "MaxPool", "Min", "Pad", "ReduceMax", "ReduceMin", "Relu")
)
_BOUND_ATTRIBUTES = {"Clip": ("min", "max"), "Shrink": ("lambd",), "ThresholdedRelu": ("alpha",)}
_SIZING = {"ConstantOfShape": 0, "Expand": 1, "Loop": 0, "Pad": 1, "Range": 0, "Resize": 1, "Tile": 1}
"""The first input from which on an op's inputs decide how much it makes."""
_WIDEST_SEARCH = 2000


def input_specs(facts: Facts) -> list[InputSpec]:
    model, specs = facts.model, []
    for value in model.graph.inputs:
        default = value.const_value if value.is_initializer() else None
        if default is not None and model.ir_version < 4:
            continue
        kind, dims, _ = facts[value]
        is_integer = kind and kind.is_integer() and default is None
        bounds, is_mask = _roles(value, facts) if is_integer else ([], False)
        specs.append(
            InputSpec(
                value.name or "",
                kind.numpy() if kind else None,
                None if dims is None else tuple(dim if isinstance(dim, int) else dim.text for dim in dims),
                bound=min(bounds, default=None),
                is_mask=is_mask and not bounds,
                landmarks=_landmarks(value, facts) if kind and default is None else (),
                default=None if default is None else default.numpy,
            )
        )
    return specs


def _roles(start: ir.Value, facts: Facts) -> tuple[list[int], bool]:
    """The sizes of the tables that an input indexes, and whether it is used as truth values."""
    bounds, is_mask, seen = [], False, {start}
    pending = [start]
    while pending and len(seen) < _WIDEST_SEARCH:
        for node, position in pending.pop().uses():
            onward = node.outputs if node.op_type in KEEP_VALUES and (position == 0 or node.op_type == "Concat") else ()
            if function := facts.model.functions.get(node.op_identifier()):
                onward = function.inputs[position : position + 1]
            elif node.op_type in _LOOKUPS and position == 0:
                onward = node.outputs
            elif node.op_type in _LOOKUPS and position == 1 and (table := node.inputs[0]) is not None:
                dims, axis = facts[table].dims or table.shape or (), attribute(node, "axis", 0)
                size = dims[axis] if -len(dims) <= axis < len(dims) else None
                bounds.append(size if isinstance(size, int) else 2)
            elif node.op_type == "Cast" and (to := node.attributes.get("to")) and to.value == ir.DataType.BOOL:
                is_mask, onward = True, ()
            pending += [value for value in onward if value not in seen]
            seen.update(onward)
    return bounds, is_mask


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
    varying = _following(facts.model.graph, lambda value: True)
    for node in facts.model.graph:
        for position, number in _bounds(node, facts):
            if (value := node.inputs[position]) is not None and value in varying:
                what = "a branch" if node.op_type == "If" else f"the bound {number:g}"
                yield Threshold(
                    value.name or "", number, f"{what} of the {node.op_type} '{label(node)}'", node.op_type == "Equal"
                )


def sizes_follow_values(graph: ir.Graph) -> bool:
    """Whether larger floats in the inputs could make some tensor larger, or a loop longer."""
    varying = _following(graph, lambda value: value.dtype is not None and value.dtype.is_floating_point())
    return any(
        not varying.isdisjoint(node.inputs[_SIZING[node.op_type] :]) for node in graph if node.op_type in _SIZING
    )


def _following(graph: ir.Graph, is_source: Callable[[ir.Value], bool]) -> set[ir.Value]:
    """The values that depend on the contents of some inputs, and not just on their sizes."""
    varying = {value for value in graph.inputs if not value.is_initializer() and is_source(value)}
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
    return varying
