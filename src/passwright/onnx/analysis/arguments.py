"""The axes, bounds and amounts that a node is given, whatever the opset."""

from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts, axes_in, static
from passwright.onnx.analysis.sizes import Dim
from passwright.onnx.graph.operators import attribute
from passwright.passes.errors import Unknown


def slices(node: ir.Node, facts: Facts) -> dict[int, tuple[Dim, Dim, int]]:
    """A Slice's start, end and step for each axis that it names."""
    starts, ends = (facts.argument(node, name, symbolic=True) for name in ("starts", "ends"))
    axes = axes_in(facts.argument(node, "axes") or range(len(starts)), len(facts.dims(node.inputs[0])))
    return dict(zip(axes, zip(starts, ends, facts.argument(node, "steps") or [1] * len(axes)), strict=True))


def static_slice(start: int, end: int, step: int, dim: int) -> range:
    """ONNX clamps a backward slice's start into the axis, where Python would give nothing."""
    if step < 0 and end >= 2**31 - 1:
        raise Unknown  # onnxruntime reads this as "to the front", and the standard as "nothing"
    return range(dim)[max(start, -dim) if step < 0 else start : end : step]


def kept_by_slice(node: ir.Node, facts: Facts) -> dict[int, range]:
    """Find the indices that a Slice keeps on each axis that it names. Its bounds and those axes must be fixed."""
    dims = facts.dims(node.inputs[0])
    return {axis: static_slice(*static([*cut, dims[axis]])) for axis, cut in slices(node, facts).items()}


def axis_of(node: ir.Node, facts: Facts, default: int = 0) -> int:
    """The node's `axis`, counted from the front of its first input."""
    return axes_in([attribute(node, "axis", default)], len(facts.dims(node.inputs[0])))[0]


def permutation(node: ir.Node, facts: Facts) -> list[int]:
    perm = attribute(node, "perm")
    return list(reversed(range(len(facts.dims(node.inputs[0]))))) if perm is None else axes_in(perm, len(perm))


def reduced_axes(node: ir.Node, facts: Facts) -> list[int]:
    rank = len(facts.dims(node.inputs[0]))
    axes = facts.argument(node, "axes") or ([] if attribute(node, "noop_with_empty_axes", 0) else range(rank))
    return sorted(set(axes_in(axes, rank)))


def pad_amounts(node: ir.Node, facts: Facts, *, symbolic: bool = False) -> list[tuple[Any, Any]]:
    """What a Pad adds before and after each axis."""
    rank, pads = len(facts.dims(node.inputs[0])), facts.argument(node, "pads", symbolic=symbolic)
    axes = axes_in(facts.argument(node, "axes") or range(rank), rank)
    amounts = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :])))
    return [amounts.get(axis, (0, 0)) for axis in range(rank)]


class PoolWindow(NamedTuple):
    """How a pool's window moves along one axis of a fixed size."""

    size: int
    kernel: int
    dilation: int
    stride: int
    before: int
    after: int
    """The padding at each end."""
    rounds_up: bool

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def drops_last(self) -> bool:
        """Whether rounding up would give a window that starts in the padding, which runtimes leave out."""
        return self.rounds_up and self._steps * self.stride >= self.size + self.before

    @property
    def results(self) -> int:
        return self._steps + 1 - self.drops_last

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the padding."""
        return max((self.results - 1) * self.stride + self.reach - self.before - self.size - self.after, 0)

    @property
    def _steps(self) -> int:
        span = self.before + self.size + self.after - self.reach
        return -(-span // self.stride) if self.rounds_up else span // self.stride


def pool_windows(node: ir.Node, facts: Facts) -> list[PoolWindow]:
    """For each spatial axis of a MaxPool, an AveragePool or an LpPool."""
    space, kernel = static(facts.dims(node.inputs[0])[2:]), attribute(node, "kernel_shape")
    rank, padding = len(space), attribute(node, "auto_pad", "NOTSET")
    pads, ones = attribute(node, "pads", [0] * 2 * rank), [1] * rank
    steps = zip(space, kernel, attribute(node, "dilations", ones), attribute(node, "strides", ones))
    windows = []
    for axis, step in enumerate(steps):
        window = PoolWindow(*step, pads[axis], pads[rank + axis], bool(attribute(node, "ceil_mode")))
        if padding.startswith("SAME"):
            total = max((window.size - 1) // window.stride * window.stride + window.reach - window.size, 0)
            before = total // 2 if padding == "SAME_UPPER" else total - total // 2
            window = window._replace(before=before, after=total - before, rounds_up=False)
        windows.append(window)
    return windows


def slice_index(node: ir.Node, facts: Facts) -> tuple[slice, ...]:
    """A Slice of a fixed shape, as an index for NumPy."""
    index = [slice(None)] * len(static(facts.dims(node.inputs[0])))
    for axis, kept in kept_by_slice(node, facts).items():
        index[axis] = slice(kept.start, None if kept.stop < 0 else kept.stop, kept.step) if kept else slice(0)
    return tuple(index)
