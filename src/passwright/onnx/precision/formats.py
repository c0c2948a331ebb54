"""Number formats: what one must say about itself, so that a model can be fitted to it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.precision.narrowing import Narrow
from passwright.onnx.precision.signatures import Narrower, narrow_signature, narrow_twin
from passwright.passes.base import Pass
from passwright.verification.observers import Statistics, Watch


class Limits(NamedTuple):
    """What a format can't do for one model."""

    unfit: Collection[ir.Node] = ()
    """The nodes that must stay in the wider dtype."""
    notes: Sequence[str] = ()
    """What the user should know about the others."""


class Format:
    """A narrower dtype in which the nodes of an ONNX model can compute. A subclass must set `name` and `narrow`.

    A model is fitted in this order: `repairs`, lowerings, one run over the samples for `watch`, `scalings`,
    `limits`, `adjustments` and `conversion`.
    """

    name: str
    """What `--precision` and a backend's `formats` call it."""
    narrow: ir.DataType
    wide = ir.DataType.FLOAT
    """The dtype that it stands in for."""
    is_exact = False
    """Whether the nodes within its limits give the same results as before."""
    approximations: Collection[str] = ()
    """The names of the inexact lowerings that err less than its own rounding. They are made without being asked for."""

    @property
    def narrower(self) -> Narrower:
        return {self.wide: self.narrow}

    @property
    def largest(self) -> float:
        """The greatest number that it holds."""
        return float(self.narrow.max)

    def twin(self, op: OnnxOp) -> OnnxOp | None:
        """A loose node like this one in the format, for a backend to look at. None if nothing would change."""
        signature = narrow_signature(op.node, op.facts, self.narrower)
        return narrow_twin(op.node, op.facts, signature) if any(signature) else None

    def suits(self, model: ir.Model) -> bool:
        """Whether to repair and scale this model. It is asked only for a backend whose `precision` is this format."""
        return True

    def repairs(self) -> Sequence[Pass]:
        """Passes that replace constants which the format can't hold. They need no statistics."""
        return ()

    def watch(self, model: ir.Model) -> Watch:
        """The statistics that `scalings` and `limits` need, beyond the `Ranges` that are stated for the inputs."""
        return {}

    def scalings(self, statistics: Statistics) -> Sequence[Pass]:
        """Passes that bring values into the format's range. They leave the model in the wide dtype."""
        return ()

    def limits(self, model: ir.Model, nodes: Collection[ir.Node], statistics: Statistics) -> Limits:
        """Which of the nodes that are wanted in this format can't have it."""
        return Limits()

    def adjustments(self, wide: Collection[str]) -> Sequence[Pass]:
        """Passes that make small changes for the sake of the format, to all nodes but the `wide` ones."""
        return ()

    def conversion(self, nodes: Collection[str]) -> Pass:
        """The pass that makes the nodes of these names compute in the format."""
        return Narrow(frozenset(nodes), self.wide, self.narrow)
