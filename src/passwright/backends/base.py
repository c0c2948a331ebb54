"""What passwright needs from a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.backends.piece import Piece
from passwright.passes.rules import Rule
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op
from passwright.verification.harness import Compiled

if TYPE_CHECKING:
    from passwright.onnx.precision.formats import Format
    from passwright.verification.tolerance import Tolerance


class Backend(Support):
    """A support rule that can also run what it takes. Only `compile` must be written.

    A backend is copied to a child process to be tried, so its attributes should be its options and no more.
    """

    version: str | None = None
    """Outcomes are cached under this and the attributes. With None, nothing is cached."""
    tolerance: Tolerance | None = None
    """How far from the reference it may be, if it computes in less precision than the model's."""
    reentrant = False
    """Whether compiled pieces take calls from several threads, and return arrays that they never touch again.
    If not, the runner takes turns and copies the results."""
    timeout = 600.0
    """The seconds after which a trial counts as hung."""
    precision: Format | str | None = None
    """The format that it rounds to by itself, such as "float16" for an NPU that is given float32 tensors."""
    formats: Sequence[Format | str] | None = None
    """The formats that a node may be converted to, if it refuses the node as it is. By default, all that are known."""
    skips_roundings = False
    """Whether it computes float16 nodes in float32. Their error is then measured on the reference, which rounds."""
    is_emulated = False
    """Whether a slow emulator stands in for the device. A large model then runs on it for few of the samples."""
    emulator_rounds = True
    """False if that emulator does not round to `precision`. The error on the reference, which does, then counts too."""
    on_host = False
    """Whether it computes on this CPU, so that a race can go by CPU time, which other programs disturb less."""
    exact_integers: int | None = None
    """The greatest integer that it computes exactly, if that is less than int64 holds. The runner guards each call."""
    loses_nans = False
    """Whether a maximum or an activation may turn a NaN into a number. The runner guards each call."""
    coarse_ops: Sequence[str] = ()
    """Op types whose kernels are known to err more than rounding does. Their other forms are the first to be tried."""
    compiles_to_answer = False
    """Whether `refusals` costs a compilation. One node of each kind is then asked about, not the whole model.
    If it also places nodes, those of the less common kinds are run too, and count as refused if it miscomputes them."""

    def compile(self, piece: Piece) -> Compiled:
        """Make the piece callable, or raise."""
        raise NotImplementedError

    def check(self, op: Op) -> Verdict:
        """What can be told from one node, without the runtime."""
        return Verdict(True, f"{op.type} is accepted")

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        """Ask the runtime which nodes it refuses: a reason by the name of each one's first output.

        Raising refuses the piece as a whole, and its nodes are then asked about one by one.
        """
        return {}

    def compile_whole(self, piece: Piece) -> tuple[Compiled, Mapping[str, str]]:
        """For a runtime that runs what it refuses on the CPU: compile a whole model, and give its `refusals` too."""
        raise NotImplementedError

    def precompile(self, piece: Piece, path: Path) -> None:
        """Write an ONNX model that holds the compiled form of a whole model."""
        raise NotImplementedError

    def precompile_together(self, pieces: Sequence[Piece], paths: Sequence[Path]) -> None:
        """The same for models with the same weights. A file that they share goes into the folder of the paths."""
        for piece, path in zip(pieces, paths):
            self.precompile(piece, path)

    def tuned(self, general: Format) -> Format:
        """A number format with the settings that suit this runtime."""
        return general

    def native_formats(self) -> Sequence[Format]:
        """Integer formats for single layers, which use the backend's own ops. `native_ops` times them on each layer."""
        return ()

    def why_refused(self, op: Op) -> str | None:
        """The cause, if it is known, of the runtime's refusal of a node. Few runtimes give one themselves."""
        return None

    def corrections(self, *, quantised: bool) -> Sequence[Rule]:
        """ONNX rules that make up for what a runtime that places nodes does against the standard.

        They may differ for a model that is to be `quantised`. Fitting applies each once to each node.
        """
        return ()

    def native_fusions(self) -> Mapping[str, Sequence[Rule]]:
        """ONNX rules that may make the backend's own ops, by kind. `native_ops` uses the kinds that are faster."""
        return {}

    @property
    def hardware(self) -> str | None:
        """The chip or the device that it compiles for."""
        return None

    @property
    def places_nodes(self) -> bool:
        """Whether it takes whole models, and runs what it refuses on the CPU. True if it has `compile_whole`."""
        return type(self).compile_whole is not Backend.compile_whole

    @property
    def can_precompile(self) -> bool:
        """Whether it can write its compiled code into a model. True if it has `precompile`."""
        return type(self).precompile is not Backend.precompile

    def for_model(self, view: GraphView) -> Support:
        """The backend, limited to what can be handed to it and to what its `refusals` leave."""
        answers = vars(self).setdefault("_answers", {})
        if view.ir == "fx":
            from passwright.backends.asking.torch_support import AskedThroughOnnx, Exportable

            hides_refusals = self.places_nodes and not self.on_host
            if view.will_be_tried and not hides_refusals:
                return self & Exportable(view)
            return self & Exportable(view) & AskedThroughOnnx(self, answers)
        if type(self).refusals is Backend.refusals:
            return self
        from passwright.backends.asking.runtime_support import RuntimeSupport

        return self & RuntimeSupport(self, view, answers)

    def call_in_child(self, job: Callable[..., Any], *arguments: object) -> Any:
        """Return `job(self, *arguments)` from the child process, or raise if it fails, crashes or hangs there."""
        from passwright.base.child_process import CHILD

        return CHILD.call(job, self, *arguments, timeout=self.timeout, subject=f"the backend '{self.name}'")

    def cache_identity(self) -> str:
        """Equal for backends that behave alike, whatever a plan calls them."""
        options = {key: value for key, value in sorted(vars(self).items()) if key != "name" and key[0] != "_"}
        return f"{type(self).__module__}.{type(self).__qualname__} {self.version} {options}"
