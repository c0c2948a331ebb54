"""A number format of the device's own. passwright converts a node to it where the device refuses the node as it is."""

import onnx_ir as ir

import passwright as pw

_LARGEST = 3e38


class Single(pw.Format):
    """float32 in the place of float64, which the device lacks."""

    name = "single"
    wide, narrow = ir.DataType.DOUBLE, ir.DataType.FLOAT

    def watch(self, model):
        return {pw.Ranges(): [value.name for node in model.graph for value in node.outputs]}

    def limits(self, model, nodes, statistics):
        """A node stays in float64 if it reads or makes a number that float32 can't hold."""
        large = {name for name, seen in statistics[pw.Ranges()].items() if seen.peak > _LARGEST}
        return pw.Limits([node for node in nodes if any(v and v.name in large for v in (*node.inputs, *node.outputs))])
