"""The formats that each layer may have, with what it costs in each: its size or, with a runtime's own ops, its time."""

import contextlib
from collections.abc import Hashable, Sequence

import numpy as np

from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.piece import Piece, on_disk
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.measuring.timer import timed
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.precision.integers.calibration import Calibration
from passwright.onnx.precision.integers.conversion import Quantise
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.precision.integers.layers import Layer
from passwright.onnx.rewriting.conditions import inputs

LayerCosts = dict[Integers | None, float]
"""None stands for floats."""

_SECONDS = 0.15
"""For each kernel on each shape of layer, of which a model has dozens."""
_SECONDS_A_BYTE = 1e-15
"""Too little to outweigh any difference in time, so that of two formats that are as quick the smaller comes first."""
_BYTES_OF_A_FLOAT = 2
"""On a chip that mixes them with integers."""
_BEYOND_CACHES = 2**26
"""More bytes than one core keeps in its caches. Reading more between two calls would only take longer."""
_WORTH_IT = 0.95
"""A kernel must take less than this share of the time of a more exact way. A smaller gain may be noise."""


def costs_of_layers(fitter: Fitter, prepared: Candidate, general: Integers) -> dict[str, LayerCosts]:
    """Find the formats and the costs of each layer that is to be quantised, by its name."""
    view = OnnxView(prepared.prepared.model)
    calibration, wanted = general.calibration, set(fitter.wanted(view).get(general, ()))
    assert calibration is not None
    layers = [layer for layer in calibration.layers.values() if wanted.issuperset(layer.nodes)]
    if not general.kernels:
        devices = [each.for_model(view) for each in fitter.target.backends]

        def is_taken(layer: Layer, rung: Integers) -> bool:
            twin = rung.twin(OnnxOp(layer.nodes[0], view.facts)) if rung.fits(layer) else None
            return twin is not None and (not devices or not general.adapts or any(each.check(twin) for each in devices))

        ladder, asked = general.ladder(), dict[Hashable, float]()

        def cost(layer: Layer, rung: Integers | None) -> float:
            size = layer.weight.size * _BYTES_OF_A_FLOAT if rung is None else rung.size_of(layer)
            if fitter.minimizes == "size":
                return size
            if (key := (*_signature(layer), rung)) not in asked:
                asked[key] = _seconds_on_accelerator(layer, rung, calibration, fitter.target.backends[0].runtime)
            return asked[key] * len(layer.nodes) + _SECONDS_A_BYTE * size

        def costs_of(layer: Layer) -> LayerCosts:
            own: LayerCosts = {rung: cost(layer, rung) for rung in ladder if is_taken(layer, rung)}
            return own | {None: cost(layer, None)} if own and general.is_beside_floats else own or {None: 0}

        return {layer.name: costs_of(layer) for layer in layers}
    runtime, by_key = fitter.target.backends[0].runtime, dict[Hashable, LayerCosts]()
    costs: dict[str, LayerCosts] = {}
    for layer in layers:
        if layer.rows is None or layer.facts.tensor(layer.nodes[0].inputs[0]) is not None:
            costs[layer.name] = {None: 0}
            continue
        key = layer.op_type, layer.shape, calibration.shape_read_by(layer), attribute_key(layer.nodes[0])
        if key not in by_key:
            by_key[key] = _times(layer, [each for each in general.ladder() if each.fits(layer)], calibration, runtime)
        costs[layer.name] = {each: seconds * len(layer.nodes) for each, seconds in by_key[key].items()}
    return costs


def _signature(layer: Layer) -> tuple[Hashable, ...]:
    node = layer.nodes[0]
    return layer.op_type, tuple(value and layer.facts[value][:2] for value in node.inputs), attribute_key(node)


def _seconds_on_accelerator(layer: Layer, rung: Integers | None, calibration: Calibration, runtime: Backend) -> float:
    """Time a layer that is cut out by itself. That adds a constant, which the differences between formats lack."""
    report_progress(f"timing '{layer.name}' in {rung.name if rung else 'floats'}")
    model = Cutter(layer.facts).cut(layer.nodes[:1], layer.nodes[0].outputs)
    if rung is not None:
        Quantise({layer.name: rung}, calibration).run(model)
    fixed = (value for value in model.graph.inputs if value.shape is not None and value.shape.is_static())
    feed = {str(value.name): np.zeros(value.shape.numpy(), value.dtype.numpy()) for value in fixed}  # type: ignore[union-attr]
    cost = timed(runtime, model, feed).cost
    return 0 if cost is None else cost.seconds or 0


def _times(layer: Layer, kernels: Sequence[Integers], calibration: Calibration, runtime: Backend) -> LayerCosts:
    """Time a layer on one thread, in floats and in each kernel. Those that are no faster are left out."""
    report_progress(f"timing the kernels for '{layer.name}'")
    node, shape = layer.nodes[0], calibration.shape_read_by(layer)
    feed = {str(inputs(node)[0].name): np.random.default_rng(0).standard_normal(shape, np.float32)}
    others = sum(each.weight.nbytes for each in calibration.layers.values() if each is not layer and not each.is_table)
    with contextlib.ExitStack() as files:
        pieces: dict[Integers | None, Piece] = {}
        for kernel in (None, *kernels):
            model = Cutter(layer.facts).cut([node], node.outputs)
            if kernel is not None:
                Quantise({layer.name: kernel}, calibration).run(model)
            piece = files.enter_context(on_disk(model, threads=1))
            with contextlib.suppress(Failure):  # an older version lacks some kernels
                runtime.call_in_child(trials.run_once, piece, feed)
                pieces[kernel] = piece
        if None not in pieces or len(pieces) == 1:
            return {None: 0}
        seconds, between = _SECONDS * len(pieces), min(others, _BEYOND_CACHES)
        times = dict(zip(pieces, runtime.call_in_child(trials.least_times, [*pieces.values()], feed, seconds, between)))
    return _worth_measuring(times)


def _worth_measuring(times: LayerCosts) -> LayerCosts:
    """Leave out the kernels that are hardly faster than floats, or than a kernel that is known to err less."""
    kernels = {each: seconds for each, seconds in times.items() if each is not None}
    kept = LayerCosts({None: times[None]})
    for kernel, seconds in kernels.items():
        finer = [time for other, time in kernels.items() if other.is_finer_than(kernel)]
        if seconds < _WORTH_IT * min([times[None], *finer]):
            kept[kernel] = seconds
    return kept
