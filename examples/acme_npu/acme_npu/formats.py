"""A number format of the device's own. passwright converts a node to it where the device refuses float32."""

import onnx_ir as ir

import passwright as pw

_LARGEST_WHOLE_NUMBER = 256
"""Above it, bfloat16 skips some."""


class BFloat16(pw.Format):
    """It has the range of float32, so nothing needs scaling. But it has only eight bits of precision."""

    name = "bfloat16"
    narrow = ir.DataType.BFLOAT16

    def watch(self, model):
        return {pw.Ranges(): [node.outputs[0].name for node in model.graph if node.op_type == "Cast"]}

    def limits(self, model, nodes, statistics):
        """A Cast of large integers, such as positions, stays in float32."""
        ranges = statistics[pw.Ranges()]
        casts = [node for node in nodes if node.op_type == "Cast"]
        return pw.Limits([node for node in casts if ranges[node.outputs[0].name].peak > _LARGEST_WHOLE_NUMBER])
