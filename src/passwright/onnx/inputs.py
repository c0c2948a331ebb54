"""What a graph reveals about the values that its inputs take."""

import onnx_ir as ir

from passwright.onnx.facts import Facts
from passwright.onnx.operators import RESHAPES, attribute
from passwright.verification.harness import InputSpec

_KEEP_VALUES = RESHAPES | {"Cast", "Concat", "Expand", "Identity", "Slice", "Split", "Tile", "Transpose"}
_LOOKUPS = ("Gather", "GatherElements", "ScatterElements", "GatherBlockQuantized")
_WIDEST_SEARCH = 2000


def input_specs(model: ir.Model) -> list[InputSpec]:
    facts, specs = Facts(model), []
    for value in model.graph.inputs:
        default = value.const_value if value.is_initializer() else None
        if default is not None and model.ir_version < 4:
            continue
        kind, dims, _ = facts[value]
        bounds, is_mask = _roles(value, facts) if kind and kind.is_integer() and default is None else ([], False)
        specs.append(
            InputSpec(
                value.name or "",
                kind.numpy() if kind else None,
                None if dims is None else tuple(dim if isinstance(dim, int) else dim.text for dim in dims),
                bound=min(bounds, default=None),
                is_mask=is_mask and not bounds,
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
            onward = (
                node.outputs if node.op_type in _KEEP_VALUES and (position == 0 or node.op_type == "Concat") else ()
            )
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
