"""Keeping a convolution's result without the mean of each channel, on which a narrow float would spend its digits.

The mean leaves through the bias, passes a Relu and a MaxPool, and comes back in the biases of the next convolutions.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts, is_static, static
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.repairs.two_parts import can_be_split
from passwright.onnx.rewriting.conditions import inputs, only_reader
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.verification.observers import Observer, Statistics, Watch


@dataclass(frozen=True)
class ChannelMeans(Observer):
    """The means along the second axis, summed over the runs, with the number of runs after them."""

    sees_edge_cases = False

    def measure(self, array: np.ndarray) -> np.ndarray:
        return np.append(array.mean((0, *range(2, array.ndim)), np.float64), 1)

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(first + second)


def watch_means(facts: Facts, layers: Collection[str]) -> Watch:
    ends = names_of(chain[-1].outputs[0] for chain in _chains(facts, layers))
    return {ChannelMeans(): ends} if ends else {}


@dataclass(frozen=True)
class Centre(Pass):
    """Centre the result of each convolution of these names, where only convolutions read it."""

    layers: Collection[str] = field(repr=False)
    statistics: Statistics = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        sums: Mapping[str, np.ndarray] = self.statistics.get(ChannelMeans(), {})
        chains = [(chain, sums[str(chain[-1].outputs[0].name)]) for chain in _chains(editor.facts, self.layers)]
        # From the last on, as restoring a mean may put a node after a reader.
        for (layer, *others), seen in reversed(chains):
            means = np.nan_to_num((seen[:-1] / seen[-1]).astype(np.float16), posinf=0, neginf=0).astype(np.float32)
            for reader in (others or [layer])[-1].outputs[0].consumers():
                _restore(reader, means, editor)
            _add_to_bias(layer, -means, editor)
            for relu in (each for each in others if each.op_type == "Relu"):
                floors = -means.reshape(-1, *[1] * (len(editor.facts.dims(relu.inputs[0])) - 2))
                editor.replace(relu.outputs[0], editor.op.Max(relu.inputs[0], floors))
        editor.finish()
        return bool(chains)


def _chains(facts: Facts, layers: Collection[str]) -> list[list[ir.Node]]:
    """Each of the layers that can be centred, with the Relu and the MaxPool after it."""
    chains = [[node] for node in facts.model.graph if node.name in layers and _is_plain(node, facts)]
    for chain in chains:
        for op_type in ("Relu", "MaxPool"):
            if (
                (reader := only_reader(chain[-1].outputs[0]))
                and is_standard(reader, op_type)
                and len(reader.outputs) == 1
            ):
                chain.append(reader)
    ends = [chain[-1].outputs[0] for chain in chains]
    return [
        chain
        for chain, end in zip(chains, ends)
        if not end.is_graph_output()
        and all(each.graph is end.graph and _is_plain(each, facts) for each in end.consumers())
    ]


def _is_plain(node: ir.Node, facts: Facts) -> bool:
    is_conv = is_standard(node, "Conv") and attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return is_conv and can_be_split(node, facts) and is_static(node, facts)


def _restore(reader: ir.Node, means: np.ndarray, editor: Editor) -> None:
    """Add to a convolution what the means of its input would have given. Its padding gives nothing."""
    weight = editor.facts.array(reader.inputs[1]).astype(np.float64)
    groups, rank = attribute(reader, "group", 1), weight.ndim - 2
    own_means = means.reshape(groups, -1).repeat(len(weight) // groups, 0)
    given = by_tap = np.einsum("oi...,oi->o...", weight, own_means)
    _add_to_bias(reader, whole := by_tap.reshape(len(weight), -1).sum(1), editor)
    if not any(pads := attribute(reader, "pads", ())):
        return
    before, after = (static(editor.facts.dims(each)[2:]) for each in (inputs(reader)[0], reader.outputs[0]))
    strides, dilations = (attribute(reader, name, [1] * rank) for name in ("strides", "dilations"))
    for axis in range(rank):
        taps = np.arange(weight.shape[2 + axis])[:, None] * dilations[axis]
        places = taps + np.arange(after[axis]) * strides[axis] - pads[axis]
        given = np.tensordot(given, (places >= 0) & (places < before[axis]), (1, 0))
    at_borders = (given - whole.reshape(-1, *[1] * rank)).astype(np.float32)
    editor.insert_after(reader.outputs[0], "Add", np.where(np.abs(at_borders) < 1e-12, np.float32(0), at_borders))


def _add_to_bias(layer: ir.Node, amounts: np.ndarray, editor: Editor) -> None:
    bias = amounts if (given := optional_input(layer, 2)) is None else editor.facts.array(given) + amounts
    layer.resize_inputs(3)
    editor.set_input(layer, 2, editor.store(editor.op.constant(bias.astype(np.float32)), f"{layer.name}_bias"))
