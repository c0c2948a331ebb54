"""Cutting an ONNX model into standalone stages that each fit in memory."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.base.wording import byte_size, counted
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph import weights
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.walk import label, reads
from passwright.onnx.io import writer
from passwright.onnx.rules.cleanup import DeadCode
from passwright.onnx.rules.control import inline_functions
from passwright.stages import balancing
from passwright.stages.manifest import Manifest, StageFile

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_FRAMING, _REFERENCE = 16, 192
"""At most, the bytes that protobuf puts around a message, and those of a reference to external data."""
_UNKNOWN_RANK = 2**44
"""The cost of a cut through a value of unknown rank, which only some runtimes take as an input."""

Timer = Callable[[OnnxView], Mapping[ir.Node, float]]
"""Gives the seconds that each node takes."""


def write_stages(
    model: ir.Model, folder: Path, limit: int | None, count: int | None, timer: Timer | None = None
) -> None:
    """Write a private model as `count` stages, or as the fewest within `limit` bytes, with their manifest.

    With a `timer` the stages take about equal times, and otherwise about equal bytes.
    """
    splitter = _Splitter(model)
    groups = splitter.groups(limit, count, timer)
    files = [splitter.write(nodes, folder / f"stage{at}.onnx") for at, nodes in enumerate(groups)]
    read = {name for file in files for name in file.inputs}
    inputs = [value for value in model.graph.inputs if not value.is_initializer() or value.name in read]
    Manifest(list(names_of(inputs)), list(names_of(model.graph.outputs)), files).save(folder)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*([kmgt]i?|)b?\s*", text.lower(), re.ASCII)
    if not found:
        raise InputError(f"write a size as 200MB, 1.5GiB or a number of bytes, not {text!r}")
    return int(float(found[1]) * _UNITS[found[2]])


class _Splitter:
    def __init__(self, model: ir.Model) -> None:
        inline_functions(model)  # a call could not be cut
        DeadCode().run(model)
        self.model, self._view = model, OnnxView(model)
        self._cutter = Cutter(self._view.facts)
        self._nodes = self._cutter.running_order()
        made = {value for node in self._nodes for value in node.outputs}
        self._passed_on = [value for value in dict.fromkeys(model.graph.outputs) if value not in made]
        read = {*self._cutter.inputs(self._nodes), *self._passed_on}
        self._unread = [value for value in model.graph.inputs if value not in read and not value.is_initializer()]
        """The first stage declares these inputs, or nothing would tell their types, which a sequence needs."""

    def groups(self, limit: int | None, count: int | None, timer: Timer | None) -> list[list[ir.Node]]:
        if not self._nodes:
            raise InputError("the model has no nodes to split")
        loads, costs = self._loads(), self._cut_costs()
        most = sum(cost < math.inf for cost in costs) - 1
        if count is not None and count > most:
            raise InputError(f"the model can be cut into {counted(most, 'stage')} at most, not {count:,}")
        if limit is not None:
            fewest = balancing.fewest_stages(loads, costs, limit)
            if fewest == math.inf:
                heaviest = self._nodes[max(range(len(loads)), key=lambda at: sum(loads[at].values()))]
                raise InputError(
                    f"no split keeps stages within {byte_size(limit)}: the least is "
                    f"{balancing.least_limit(loads, costs, most):,} bytes, and the heaviest node is '{label(heaviest)}'"
                )
            if count is not None and count < fewest:
                raise InputError(f"stages within {byte_size(limit)} must be {fewest:,} or more, not {count:,}")
            count = count or int(fewest)
        if timer is None:
            cuts = balancing.balanced_cuts(loads, costs, count or 1, limit or math.inf)
        else:
            seconds = timer(self._view)
            times: list[balancing.Load] = [{node: round(seconds.get(node, 0) * 1e9) + 1} for node in self._nodes]
            cuts = balancing.balanced_cuts_by_time(times, loads, costs, count or 1, limit)
        return [self._nodes[start:end] for start, end in itertools.pairwise(cuts)]

    def write(self, nodes: Sequence[ir.Node], path: Path) -> StageFile:
        passed_on = self._passed_on if nodes[-1] is self._nodes[-1] else []
        inside = set(nodes)
        wanted = {*self.model.graph.outputs, *self._cutter.inputs([n for n in self._nodes if n not in inside])}
        stage = self._cutter.cut(nodes, [*(v for node in nodes for v in node.outputs if v in wanted), *passed_on])
        if nodes[0] is self._nodes[0]:
            stage.graph.inputs.extend(ir.Value(name=v.name, type=v.type, shape=v.shape) for v in self._unread)
        report_progress(f"writing {path.name}")
        writer.write(stage, path)
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        return StageFile(path.name, list(names_of(stage.graph.inputs)), list(names_of(stage.graph.outputs)), size)

    def _loads(self) -> list[balancing.Load]:
        """Estimate the bytes that each node adds to a file, erring upward so that no stage exceeds its limit."""
        empty = self._cutter.cut([], [])
        empty.functions.update(self.model.functions)
        empty.opset_imports.update(self.model.opset_imports)
        header = writer.to_proto(empty).ByteSize() + _FRAMING
        loads: list[balancing.Load] = []
        for node in self._nodes:
            values = [*reads(node), *node.outputs]
            if node is self._nodes[0]:
                values += self._unread
            if node is self._nodes[-1]:
                values += self._passed_on
            load: dict[Hashable, int] = {None: header, node: ir.serde.serialize_node(node).ByteSize() + _FRAMING}
            loads.append(load | {value: self._stored_size(value) for value in values})
        return loads

    def _stored_size(self, value: ir.Value) -> int:
        dims = self._view.facts[value].dims or ()
        declared: int = ir.serde.serialize_value(value).ByteSize() + _FRAMING
        declared += sum(_FRAMING // 2 + len(str(dim if isinstance(dim, int) else dim.text)) for dim in dims)
        tensor = value.const_value if value.is_initializer() else self._cutter.constant(value)
        if tensor is None:
            return declared
        # In case the weights go to external data, each must be named there, and large ones are aligned.
        padding = writer.ALIGNMENT if tensor.nbytes >= 16 * writer.ALIGNMENT else 0
        return 2 * declared + tensor.nbytes + (_REFERENCE + padding if tensor.nbytes > weights.SMALL else 0)

    def _cut_costs(self) -> list[float]:
        """The bytes that cross a cut before each node, and after the last."""
        made = {value: at for at, node in enumerate(self._nodes) for value in node.outputs}
        last_read = {value: at for at, node in enumerate(self._nodes) for value in self._cutter.inputs([node])}
        changes, barriers = [0] * (len(self._nodes) + 1), [0] * (len(self._nodes) + 1)
        for value in made.keys() & last_read.keys():
            size = self._view.nbytes(value)
            if self._view.facts[value].dims is None:
                size += _UNKNOWN_RANK
            for counts, amount in ((changes, size), (barriers, not self._cutter.can_cross(value))):
                counts[made[value] + 1] += amount
                counts[last_read[value] + 1] -= amount
        totals = zip(itertools.accumulate(changes), itertools.accumulate(barriers))
        return [math.inf if barred else size for size, barred in totals]
