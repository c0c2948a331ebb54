"""A model that its toolchain is given whole, and the plan that says where that put each node."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import name_nodes
from passwright.onnx.rules.control import inline_functions
from passwright.planning.support import Support, Verdict
from passwright.planning.view import Op


def is_precompiled(model: ir.Model) -> bool:
    return any(node.op_type == "EPContext" for node in model.graph)


def unfused(model: ir.Model) -> ir.Model:
    """A copy of a built model with its nodes as they were measured: in one graph, and each with a name."""
    inline_functions(copy := copy_model(model))
    name_nodes(copy.graph)
    return copy


class AsPlaced(Support):
    """Takes what the device's toolchain took. `cause` may know why a node was kept from it."""

    def __init__(
        self, device: Device, refusals: Mapping[str, str], cause: Callable[[Op], str | None] = lambda op: None
    ) -> None:
        self.name, self._device, self._refusals, self._cause = device.name, device, refusals, cause

    def check(self, op: Op) -> Verdict:
        if (reason := self._refusals.get(op.node.outputs[0].name)) is None:
            return Verdict(True, f"{self.name} takes {op.type}")
        if (cause := self._cause(op)) is not None:
            return Verdict(False, cause)
        said = (self._device.restriction & self._device).check(op)  # they may know more than that the node was left
        return Verdict(False, self._device.runtime.why_refused(op) or reason) if said else said
