"""A model that its toolchain is given whole, and the plan that says where that put each node."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from passwright.backends.device import Device
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import name_nodes
from passwright.onnx.graph.quantisation import CONVERSIONS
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


def refusal_of(node: ir.Node, refusals: Mapping[str, str]) -> str | None:
    """Why the node runs on the CPU, or None if the toolchain took it.

    A toolchain folds the conversion of a stored weight, and says nothing of it. That goes where its readers are.
    """
    if (reason := refusals.get(str(node.outputs[0].name))) is not None:
        return reason
    if node.op_type not in CONVERSIONS or not all(each.is_initializer() for each in node.inputs if each is not None):
        return None
    reasons = [refusals.get(str(reader.outputs[0].name)) for reader in node.outputs[0].consumers()]
    return reasons[0] if reasons and all(reasons) else None


class AsPlaced(Support):
    """Takes what the device's toolchain took. `cause` may know why a node was kept from it."""

    def __init__(
        self, device: Device, refusals: Mapping[str, str], cause: Callable[[Op], str | None] = lambda op: None
    ) -> None:
        self.name, self._device, self._refusals, self._cause = device.name, device, refusals, cause

    def check(self, op: Op) -> Verdict:
        if (reason := refusal_of(op.node, self._refusals)) is None:
            return Verdict(True, f"{self.name} takes {op.type}")
        if (cause := self._cause(op)) is not None:
            return Verdict(False, cause)
        said = (self._device.restriction & self._device).check(op)  # they may know more than that the node was left
        return Verdict(False, self._device.runtime.why_refused(op) or reason) if said else said
