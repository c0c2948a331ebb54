"""Mending what exporters are known to write against the standard, where their meaning is plain."""

import onnx_ir as ir

from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.operators import attribute
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.conditions import inputs
from passwright.passes.base import Pass

_WITHOUT_SPATIAL = 9
"""The opset that dropped the attribute."""


def mislabelled_norms(model: ir.Model) -> list[ir.Node]:
    """The batch norms that claim a scale for each place, as MXNet wrote them all, and have one for each channel."""
    if model.opset_imports.get("", _WITHOUT_SPATIAL) >= _WITHOUT_SPATIAL:
        return []
    norms = (node for node in model.graph if is_standard(node, "BatchNormalization"))
    facts = facts_about(model)
    return [node for node in norms if not attribute(node, "spatial", 1) and len(facts[inputs(node)[1]].dims or ()) == 1]


class MendExport(Pass):
    """Correct the attributes of such nodes. The reference can't run them as they are, so nothing is compared."""

    changes_interface = True

    def run(self, model: ir.Model) -> bool:
        norms = mislabelled_norms(model)
        for node in norms:
            del node.attributes["spatial"]
        return bool(norms)
