"""Number formats: what one must say about itself, so that a model can be fitted to it."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

import onnx_ir as ir

from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.precision.choices import Choices
from passwright.onnx.precision.narrowing import Narrow
from passwright.onnx.precision.signatures import Narrower, narrow_signature, narrow_twin
from passwright.passes.base import Pass
from passwright.planning.chips import Chip
from passwright.verification.observers import Statistics, Watch


class Limits(NamedTuple):
    """What a format can't do for one model."""

    unfit: Collection[ir.Node] = ()
    """The nodes that must stay in the wider dtype."""
    notes: Sequence[str] = ()
    """What the user should know about the others."""


class Format:
    """A narrower dtype in which the nodes of an ONNX model can compute. A subclass must set `name` and `narrow`.

    A model is fitted in this order: `preparations`, `repairs`, lowerings, one run over the samples
    for `watch`, `scalings`, another run for `watch_scaled`, `calibrated`, `limits`, `adjustments` and `conversion`.
    """

    name: str
    """What `--precision` and a backend's `formats` call it."""
    narrow: ir.DataType
    wide = ir.DataType.FLOAT
    """The dtype that it stands in for."""
    is_exact = False
    """Whether the nodes within its limits give the same results as before."""
    is_fixed_point = False
    """Whether its numbers are evenly spaced in a range that the samples set. It then errs alike on faint and on loud
    values, and clips those beyond the range."""
    adapts = True
    """Whether the search may make exceptions to it, such as nodes that stay in the wide dtype."""
    hidden_by: Collection[str] = ()
    """The names of the exact rules whose fused ops would hide values that it must see. They are left out."""
    approximations: Collection[str] = ()
    """The names of the inexact lowerings that err less than its own rounding. They are made without being asked for."""

    @property
    def narrower(self) -> Narrower:
        return {self.wide: self.narrow}

    @property
    def largest(self) -> float:
        """The greatest number that it holds."""
        return float(self.narrow.max)

    def for_chip(self, chip: Chip) -> Self:
        """The format as this chip has it. Raise an `InputError` if the chip lacks it."""
        return self

    def with_kernels(self, kernels: Sequence["Format"]) -> Self:
        """The format that gives each layer one of a runtime's own kernels, if it can choose among them."""
        return self

    def opsets(self, model: ir.Model) -> tuple[int, int]:
        """The opset that it needs, and the one that a model had better be raised to."""
        return 1, 1

    def obstacle(self, model: ir.Model) -> str | None:
        """Why a user can't ask for this model in the format, and what to do instead."""
        return None

    def remedies(self, *, fits_samples: bool) -> Iterable[str]:
        """What a user can do if a model in the format misses its budget. `fits_samples` is as for `calibrated`."""
        return ()

    def twin(self, op: OnnxOp) -> OnnxOp | None:
        """A loose node like this one in the format, for a backend to look at. None if nothing would change."""
        signature = narrow_signature(op.node, op.facts, self.narrower)
        return narrow_twin(op.node, op.facts, signature) if any(signature) else None

    def changes(self, op: OnnxOp) -> bool:
        """Whether the node has a twin."""
        return self.twin(op) is not None

    def suits(self, model: ir.Model) -> bool:
        """Whether to repair and scale this model. It is asked where a device computes in this format alone."""
        return True

    def preparations(self, model: ir.Model) -> Sequence[Pass]:
        """Passes that must run first, so that the format can reach the model's nodes."""
        return ()

    def repairs(self) -> Sequence[Pass]:
        """Passes that replace constants which the format can't hold. They need no statistics."""
        return ()

    def watch(self, model: ir.Model) -> Watch:
        """The statistics that `scalings` and `limits` need, beyond the `Ranges` that are stated for the inputs."""
        return {}

    def scalings(self, statistics: Statistics) -> Sequence[Pass]:
        """Passes that bring values into the format's range. They leave the model in the wide dtype."""
        return ()

    def watch_scaled(self, model: ir.Model) -> Watch:
        """The statistics of the scaled model that `calibrated` needs."""
        return {}

    def calibrated(self, model: ir.Model, statistics: Statistics, *, fits_samples: bool) -> Self:
        """The format with what it has learnt of the scaled model.

        With `fits_samples`, it may suit them closely, since others are held out to judge it by.
        """
        return self

    def choosing(self, choices: Choices) -> Self:
        """The format with the search's choices for single layers."""
        return self

    def limits(self, model: ir.Model, nodes: Collection[ir.Node], statistics: Statistics) -> Limits:
        """Which of the nodes that are wanted in this format can't have it."""
        return Limits()

    def adjustments(self, wide: Collection[str]) -> Sequence[Pass]:
        """Passes that make small changes for the sake of the format, to all nodes but the `wide` ones."""
        return ()

    def conversion(self, nodes: Collection[str]) -> Pass:
        """The pass that makes the nodes of these names compute in the format."""
        return Narrow(frozenset(nodes), self.wide, self.narrow)
