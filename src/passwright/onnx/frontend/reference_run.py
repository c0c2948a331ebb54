"""A model loaded in the reference runtime: in a child process, and stage by stage if it is large."""

import copy
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.frontend.narrow_floats import (
    NARROW_FLOATS,
    force_rounding,
    mentioned_dtypes,
    narrow_edges,
    narrowed,
    widen_edges,
    widened,
)
from passwright.onnx.frontend.seeding import plant_seeds, random_nodes, seeds_for
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.walk import all_graphs, is_standard, reads
from passwright.onnx.io import reader, reference_session
from passwright.onnx.io.child_session import (
    CUSTOM_OP_LIBRARIES,
    LOAD_SECONDS,
    ChildSession,
    Weights,
    call_reference,
    proto_in,
    proto_of,
)
from passwright.onnx.io.writer import large_weights
from passwright.onnx.rules.control import inline_functions
from passwright.verification.executable import Chain, Values
from passwright.verification.observers import Statistics, Watch

_WHOLE_UP_TO = 600 * 2**20
_STAGE_BYTES = 160 * 2**20
"""A model with more weights than the first runs in stages of about the second, with only one in memory."""

_LOOP_SECONDS, _SECONDS = 15, 600
"""What one run may take, beside a second for each 10 MB of weights. Only a model that loops can run for ever."""

Loadable = tuple[onnx.ModelProto, Weights]


class ReferenceRun(Chain):
    def __init__(
        self,
        model: ir.Model,
        original: ir.Model,
        files: Sequence[Path] = (),
        timeout: float | None = None,
        *,
        watched: Collection[str] = (),
        forced: Values | None = None,
    ) -> None:
        """With `forced`, every value is an output, and nodes read those that it holds from there."""
        self._narrow = narrow_edges(model)
        self._stand_ins: Values = {}
        size = _weight_bytes(model)
        self.timeout = timeout or (_LOOP_SECONDS if _may_loop(model) else _SECONDS) + size // 10**7
        self._sessions: list[ChildSession] = []
        libraries = original.meta.get(CUSTOM_OP_LIBRARIES, ())
        if random_nodes(model) and model.functions:  # or two calls would share a seed
            _check_loading(files, libraries)
            files = ()
            inline_functions(model := copy_model(model))
        seeds, fits = seeds_for(model, original), size <= _WHOLE_UP_TO
        for proto, weights in _stages(model, files, libraries, is_read_from_files=model is original):
            plant_seeds(proto, seeds)
            exposed = _expose(proto, watched if forced is None else None)
            self._stand_ins |= _force(proto, forced or {})
            self._sessions.append(ChildSession(proto, weights, self.timeout, libraries, resident=fits, exposed=exposed))
        super().__init__(self._sessions, names_of(model.graph.outputs) if forced is None else None)
        self._shows_all = forced is not None

    def observe(self, feed: Values, watch: Watch) -> tuple[Values, Statistics]:
        given = widened(feed, self._narrow) | self._stand_ins
        values, statistics = super().observe(given, watch)
        if self._shows_all:
            values = {name: value for name, value in values.items() if name not in given}
        return narrowed(values, self._narrow), statistics

    def close(self) -> None:
        for session in self._sessions:
            session.close()


def _weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in large_weights(model).values())


def _may_loop(model: ir.Model) -> bool:
    return any(is_standard(node, "Loop") for graph in all_graphs(model) for node in graph)


def _check_loading(files: Sequence[Path], libraries: Sequence[str]) -> None:
    """Load each file as it is, for a model that is then run in another form."""
    for file in files:
        if file.suffix.lower() != ".onnxtxt" and (direct := proto_in(file)) is not None:
            ChildSession(*direct, LOAD_SECONDS, libraries, resident=False).close()


def _stages(
    model: ir.Model, files: Sequence[Path], libraries: Sequence[str], *, is_read_from_files: bool
) -> Iterator[Loadable]:
    """Yield the parts to load: a file's own bytes, unless the model must be cut or edited first."""
    needs_edits = not mentioned_dtypes(model).isdisjoint(NARROW_FLOATS) or bool(narrow_edges(model))
    is_nested = any(value.graph is not model.graph for value in large_weights(model))
    for file in files:
        direct = None if file.suffix.lower() == ".onnxtxt" else proto_in(file)
        weights = direct[1].values() if direct else ()
        if any(each.path != file.absolute() for each in weights):  # type: ignore[union-attr]
            call_reference(reference_session.check_loads, str(file), libraries, timeout=LOAD_SECONDS)
        size = sum(each.nbytes for each in weights)
        if direct and size <= _WHOLE_UP_TO and not (needs_edits or is_nested):
            yield direct
        else:
            if direct and size <= _WHOLE_UP_TO and not is_nested:
                _check_loading([file], libraries)
            stored = model if is_read_from_files and len(files) == 1 else reader.read(file)
            yield from _edited_stages(stored, needs_edits)
    if not files:
        yield from _edited_stages(model, needs_edits)


def _edited_stages(model: ir.Model, needs_edits: bool) -> Iterator[Loadable]:
    is_large = _weight_bytes(model) > _WHOLE_UP_TO
    if needs_edits or (is_large and model.functions):
        inline_functions(model := copy_model(model))
    if needs_edits:
        force_rounding(model)
        widen_edges(model)
    return map(proto_of, _cut(model) if is_large else [model])


def _cut(model: ir.Model) -> Iterator[ir.Model]:
    cutter, large = Cutter(facts_about(model), folds_sizes=False), large_weights(model)
    nodes = cutter.running_order()
    last_read = {value: at for at, node in enumerate(nodes) for value in cutter.inputs([node])}
    returned, start, held, tied_until = set(model.graph.outputs), 0, dict[ir.Value, int](), 0
    for at, node in enumerate(nodes, 1):
        held |= {value: large[value].nbytes for value in reads(node) if value in large}
        tied = (value for value in node.outputs if value in last_read and not cutter.can_cross(value))
        tied_until = max([tied_until, *(last_read[value] for value in tied)])
        if at == len(nodes) or (sum(held.values()) >= _STAGE_BYTES and at > tied_until):
            made = (value for each in nodes[start:at] for value in each.outputs)
            outputs = [value for value in made if value in returned or last_read.get(value, 0) >= at]
            outputs += [value for value in model.graph.outputs if at == len(nodes) and not _is_computed(value)]
            stage = cutter.cut(nodes[start:at], outputs)
            for value in (*stage.graph.inputs, *stage.graph.outputs):
                value.shape = None  # the reference must not rest on our inference
            yield stage
            start, held = at, {}


def _is_computed(value: ir.Value) -> bool:
    return (maker := value.producer()) is not None and not is_standard(maker, "Constant")


def _expose(proto: onnx.ModelProto, names: Collection[str] | None) -> list[str]:
    """Make these values outputs, or with None all computed ones, in running order. Return the names of the new ones."""
    if names is not None and not names:
        return []
    graph = proto.graph
    declared = {value.name: value for value in graph.output}
    made = [name for node in graph.node if node.op_type != "Constant" for name in node.output if name]
    fed = [value.name for value in graph.input]
    shown = made if names is None else [name for name in (*fed, *made) if name in names]
    outputs = [declared.get(name) or onnx.ValueInfoProto(name=name) for name in dict.fromkeys([*shown, *declared])]
    copies = list(map(copy.deepcopy, outputs))
    graph.ClearField("output")
    graph.output.extend(copies)
    return [name for name in shown if name not in declared]


def _force(proto: onnx.ModelProto, forced: Values) -> Values:
    """Make nodes read these values from new inputs, and return what to feed those."""
    if not forced:
        return {}
    made = {name for node in proto.graph.node for name in node.output}
    stand_ins = {}
    for node in proto.graph.node:
        for position, name in enumerate(node.input):
            if name in made and isinstance(given := forced.get(name), np.ndarray) and given.dtype.kind in "biuf":
                node.input[position] = f"{name} (forced)"
                stand_ins[f"{name} (forced)"] = given
    for name, given in stand_ins.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(given.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    return stand_ins
