"""The integer formats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError
from passwright.base.interval import EMPTY, Interval
from passwright.base.wording import suggestion
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.quantisation import has_grids, quantised_node
from passwright.onnx.graph.walk import is_standard, label, subgraphs
from passwright.onnx.io.runtime_traits import loads_opset
from passwright.onnx.precision.choices import IN_FLOATS, Choices
from passwright.onnx.precision.floats import RoundingFormat
from passwright.onnx.precision.formats import Format
from passwright.onnx.precision.integers.calibration import Calibration, watch_for_calibration
from passwright.onnx.precision.integers.conversion import Quantise
from passwright.onnx.precision.integers.evening.decades import (
    ScaleLogs,
    SplitDecades,
    watch_logs,
    watch_sums_of_squares,
)
from passwright.onnx.precision.integers.evening.equalising import EqualiseChannels, watch_channels
from passwright.onnx.precision.integers.evening.packed_edges import ScaleParts, watch_parts
from passwright.onnx.precision.integers.evening.preparing import (
    ScaleRows,
    SplitNormScales,
    TransposeWeights,
    is_uncentred_mean_square,
)
from passwright.onnx.precision.integers.evening.streams import TameStreams, watch_streams
from passwright.onnx.precision.integers.islands import between_layers, may_join_layers
from passwright.onnx.precision.integers.layers import Layer, layers_inside, layers_of, weight_position
from passwright.onnx.precision.integers.observers import OpenScores
from passwright.onnx.precision.integers.operands import Role, is_quantisable, roles
from passwright.onnx.precision.integers.twins import between_dq_and_q
from passwright.onnx.precision.integers.widths import Widths, types_by_width
from passwright.onnx.precision.mask_shifts import ShiftMasks, SplitFedMasks, UnfoldMasks
from passwright.onnx.precision.masks import SOFTMAXES
from passwright.onnx.precision.narrowing import HALF_FLOATS, Widen
from passwright.onnx.precision.repairs.angles import TabulateAngles
from passwright.onnx.precision.repairs.fills import RepairMasks
from passwright.passes.base import Pass
from passwright.planning.chips import Chip
from passwright.verification.fills import BEYOND_SCORES
from passwright.verification.observers import Ranges, Statistics, Watch, joined

_CLOSED = 12
"""A score this far below another gets less than one 16-bit step of the Softmax."""
_WITH_CHANNEL_SCALES, _WITH_INT16, _WITH_RMS_NORM = 13, 21, 23
"""The first opsets that have these. That of int16 brought int4 and blocks too."""
_USED_OF_16_BITS = 11
"""What is left of them for typical numbers, once a grid has its headroom."""


@dataclass(frozen=True)
class Integers(Widths, RoundingFormat):  # type: ignore[override]
    """Quantised weights and activations, in Q/DQ form, in the integers of a chip's `scheme`.

    With no `activation_bits`, only layers have the format, and each is computed as `layer_in_floats` says.
    """

    kernels: Sequence[Format] = field(default=(), compare=False, repr=False)
    """A runtime's own formats for single layers. If there are any, the search chooses among those."""
    calibration: Calibration | None = field(default=None, compare=False, repr=False)
    """The grids and the rounded weights for one model, once it is `calibrated`."""
    choices: Choices = field(default=Choices(), compare=False, repr=False)
    is_beside_floats: bool = False
    """Whether its chip has nothing between 8 bits and floats, so that a layer which needs more stays in those."""

    approximations = ("erf_by_quintic",)
    hidden_by = ("fuse_attention", "fuse_rotary_embedding")
    is_fixed_point = True
    largest = math.inf

    def for_chip(self, chip: Chip) -> Self:
        if (scheme := chip.integers) is None:
            return self
        weights, activations = types_by_width(scheme.weights), types_by_width(scheme.activations)
        if self.adapts:
            bits, mixes = self.activation_bits and max(activations), bool(chip.floats) and max(activations) == 8
            return dataclasses.replace(self, scheme=scheme, activation_bits=bits, is_beside_floats=mixes)
        if self.weight_bits not in weights or (self.activation_bits or min(activations)) not in activations:
            raise InputError(
                f"{chip.name} has no {self.name}: its weights are {' or '.join(scheme.weights)}, and its activations "
                f"{' or '.join(scheme.activations)}; --precision int8 chooses among those"
            )
        return dataclasses.replace(self, scheme=scheme)

    def with_kernels(self, kernels: Sequence[Format]) -> Self:
        return dataclasses.replace(self, activation_bits=None, kernels=kernels) if self.adapts and kernels else self

    @property
    def layers(self) -> Mapping[str, Layer]:
        """Those of the model that it is calibrated for, by name."""
        return {} if self.calibration is None else self.calibration.layers

    @property
    def can_narrow_activations(self) -> bool:
        return self.adapts and self.activation_bits == 16 and 8 in types_by_width(self.scheme.activations)

    def remedies(self, *, fits_samples: bool) -> Iterator[str]:
        if not self.adapts:
            yield f"--precision int{min(self.weight_bits, 8)} gives more bits to the layers that need them"
        if not fits_samples:
            yield "with four samples or more, weights are rounded to suit them, which errs less"

    def ladder(self) -> list[Integers]:
        """The formats that the search may give a layer, from the smallest up."""
        if not self.adapts:
            return [self]
        if self.kernels:
            own = (each for each in self.kernels if isinstance(each, Integers))
            return [each for each in own if each.weight_bits > 4 or self.weight_bits == 4]
        widths = sorted(types_by_width(self.scheme.weights))
        rungs = [(bits, 0) for bits in widths if bits >= min(self.weight_bits, widths[-1])]
        if rungs[0] == (4, 0) and self.scheme.block:
            rungs.insert(1, (4, self.scheme.block))
        ladder = [self.with_bits(bits, self.activation_bits, block) for bits, block in rungs]
        if self.can_narrow_activations:
            ladder.append(dataclasses.replace(self.with_bits(16, 16), in_two_bytes=True))
        return ladder

    def is_finer_than(self, other: Integers) -> bool:
        """Whether it is a kernel that is known to err less than the other, so that no measurement need show it."""
        return False

    def named_rungs(self) -> dict[str, Integers | None]:
        """The formats that a recipe may name for a layer. None stands for floats."""
        is_one_kernel = self.activation_bits is None and not self.kernels
        rungs = (
            [self]
            if is_one_kernel
            else [*dataclasses.replace(self, weight_bits=4, adapts=True).ladder(), *self.ladder()]
        )
        return {IN_FLOATS: None, **{each.name: each for each in rungs}}

    def suits(self, model: ir.Model) -> bool:
        """Whether it is not quantised yet, and computes in floats."""
        facts = facts_about(model)
        return not has_grids(model) and any(is_quantisable(node, facts) for node in model.graph)

    def obstacle(self, model: ir.Model) -> str | None:
        if (node := quantised_node(model)) is None:
            return None
        return f"the model is quantised already, as '{label(node)}' shows; give the one in floats, or no precision"

    def opsets(self, model: ir.Model) -> tuple[int, int]:
        """No grid holds the squares inside a norm, so each should be one op."""
        if has_grids(model):
            return super().opsets(model)
        is_all_bytes = self.activation_bits == 8 and all(each.weight_bits == 8 for each in self.ladder())
        has_rms_norm = onnx.defs.has("RMSNormalization") and any(map(is_uncentred_mean_square, model.graph))
        has_rms_norm = has_rms_norm and loads_opset(_WITH_RMS_NORM)
        return _WITH_CHANNEL_SCALES if is_all_bytes else _WITH_INT16, _WITH_RMS_NORM if has_rms_norm else _WITH_INT16

    def rounded_inputs(self, node: ir.Node, facts: Facts) -> Collection[int]:
        return roles(node, facts) if is_quantisable(node, facts) else ()

    def changes(self, op: OnnxOp) -> bool:
        if subgraphs(op.node):
            return bool(layers_inside(op.node, op.facts))
        takes_others = self.activation_bits and (not self.is_beside_floats or may_join_layers(op.node))
        return is_quantisable(op.node, op.facts) and bool(takes_others or weight_position(op.node, op.facts))

    def twin(self, op: OnnxOp) -> OnnxOp | None:
        if not self.changes(op):
            return None
        return op if self.activation_bits is None or subgraphs(op.node) else between_dq_and_q(op, self)

    def preparations(self, model: ir.Model) -> Sequence[Pass]:
        values = (*model.graph.inputs, *model.graph.initializers.values())
        return [Widen()] if any(value.dtype in HALF_FLOATS for value in values) and not has_grids(model) else []

    def repairs(self) -> Sequence[Pass]:
        if self.activation_bits is None:
            return [TransposeWeights()]
        repairs = [TransposeWeights(), UnfoldMasks(), SplitFedMasks()]
        if self.type_for(Role.GAIN).dtype.bitwidth < self.activation_bits:
            repairs.append(SplitNormScales())
        return repairs

    def watch(self, model: ir.Model) -> Watch:
        scores = (node.inputs[0] for node in model.graph if is_standard(node, *SOFTMAXES))
        facts = facts_about(model)
        watches = [watch(facts) for watch in (watch_streams, watch_parts, watch_sums_of_squares, watch_logs)]
        return joined([{OpenScores(): names_of(filter(None, scores))}, watch_channels(layers_of(facts)), *watches])

    def scalings(self, statistics: Statistics) -> Sequence[Pass]:
        weight_bits = 8 if self.adapts else self.weight_bits  # the layers that matter get wider weights
        equalising = EqualiseChannels(statistics, weight_bits, _USED_OF_16_BITS if self.activation_bits == 16 else 8)
        if self.activation_bits is None:
            return [equalising]
        scores = EMPTY
        for each in statistics.get(OpenScores(), {}).values():
            scores = scores.hull(each)
        # The repair levels all that lies below half of the fill, which no open score may reach.
        fill = -2 * (_CLOSED + 2 * scores.hull(Interval(0, 0)).peak)
        passes = [
            ShiftMasks(fill),
            RepairMasks(fill, BEYOND_SCORES, bounds_scores=True),
            TabulateAngles(statistics[Ranges()]),
            ScaleRows(),
        ]
        if self.scheme.converts_on_cpu:
            passes.append(ScaleParts(statistics))
        passes.append(SplitDecades(statistics))
        if self.scheme.log_inputs is not None:
            passes.append(ScaleLogs(statistics, *self.scheme.log_inputs))
        return [*passes, equalising, TameStreams(statistics)]

    def watch_scaled(self, model: ir.Model) -> Watch:
        return watch_for_calibration(facts_about(model))

    def calibrated(self, model: ir.Model, statistics: Statistics, *, fits_samples: bool) -> Self:
        calibration = Calibration(facts_about(model), statistics, self, fits_samples=fits_samples)
        return dataclasses.replace(self, calibration=calibration)

    def choosing(self, choices: Choices) -> Self:
        rungs = self.named_rungs()
        if name := next((name for name in choices.layers.values() if name not in rungs), None):
            raise InputError(f"the recipe names the format '{name}', which is not on offer{suggestion(name, rungs)}")
        return dataclasses.replace(self, choices=choices)

    def conversion(self, nodes: Collection[str]) -> Pass:
        """Neighbours share their grids, so the layers with formats of their own are converted in the same pass."""
        assert self.calibration is not None
        formats: dict[str, Widths | None] = dict.fromkeys(nodes, self)
        layers, rungs = self.layers, self.named_rungs()
        for name in layers.keys() & self.choices.layers.keys():
            formats |= {str(node.name): rungs[self.choices.layers[name]] for node in layers[name].nodes}
        chosen = {name: each for name in nodes if (each := formats[name]) is not None}
        if self.is_beside_floats:
            own = chosen.keys() & {node.name for layer in layers.values() for node in layer.nodes}
            wanted = own | between_layers(self.calibration.facts, own, chosen.keys() - own)
            chosen = {name: each for name, each in chosen.items() if name in wanted}
        if (bits := self.choices.activation_bits) is not None:
            chosen = {name: dataclasses.replace(each, activation_bits=bits) for name, each in chosen.items()}
        if (bits := self.choices.factor_bits) is not None:
            chosen = {name: dataclasses.replace(each, factor_bits=bits) for name, each in chosen.items()}
        return Quantise(chosen, self.calibration)


def integers_among(formats: Iterable[Format]) -> Integers | None:
    return next((each for each in formats if isinstance(each, Integers)), None)
