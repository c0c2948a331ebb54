"""Inferring from a graph which values its inputs may take."""

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import COMPARISONS, RESHAPES, attribute
from passwright.verification.harness import InputSpec

KEEP_VALUES = RESHAPES | {"Cast", "Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
_LOOKUPS = ("Gather", "GatherElements", "ScatterElements", "GatherBlockQuantized")
_WIDEST_SEARCH = 2000


def input_specs(facts: Facts) -> list[InputSpec]:
    model, specs = facts.model, []
    for value in model.graph.inputs:
        default = value.const_value if value.is_initializer() else None
        if default is not None and model.ir_version < 4:
            continue
        kind, dims, _ = facts[value]
        is_integer = kind and kind.is_integer() and default is None
        bounds, is_mask, landmarks = _roles(value, facts) if is_integer else ([], False, set())
        specs.append(
            InputSpec(
                value.name or "",
                kind.numpy() if kind else None,
                None if dims is None else tuple(dim if isinstance(dim, int) else dim.text for dim in dims),
                bound=min(bounds, default=None),
                is_mask=is_mask and not bounds,
                landmarks=tuple(sorted(landmarks)),
                default=None if default is None else default.numpy,
            )
        )
    return specs


def _roles(start: ir.Value, facts: Facts) -> tuple[list[int], bool, set[int]]:
    """The sizes of the tables that an input indexes, whether it is used as truth values, and what it is compared to."""
    bounds, is_mask, landmarks, seen = [], False, set[int](), {start}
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
            elif node.op_type in COMPARISONS and not node.domain and (other := node.inputs[1 - position]):
                landmarks.update(each for each in facts[other].elements or () if isinstance(each, int))
            pending += [value for value in onward if value not in seen]
            seen.update(onward)
    return bounds, is_mask, landmarks
