"""What passwright needs from a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from passwright.backends.piece import Piece
from passwright.backends.toolchains.interface import Loader, Toolchain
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
    toolchain: Toolchain | None = None
    """The compiler that it gives whole models to, if it places their nodes itself."""
    on_host = False
    """Whether it computes on this CPU, so that a race can go by CPU time, which other programs disturb less."""
    exact_integers: int | None = None
    """The greatest integer that it computes exactly, if that is less than int64 holds. The runner guards each call."""
    loses_nans = False
    """Whether a maximum or an activation may turn a NaN into a number. The runner guards each call."""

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

    def native_formats(self) -> Sequence[Format]:
        """Integer formats for single layers, which use the backend's own ops. `native_ops` times them on each layer."""
        return ()

    def why_refused(self, op: Op) -> str | None:
        """The cause, if it is known, of the runtime's refusal of a node. Few runtimes give one themselves."""
        return None

    def native_fusions(self) -> Mapping[str, Sequence[Rule]]:
        """ONNX rules that may make the backend's own ops, by kind. `native_ops` uses the kinds that are faster."""
        return {}

    def loader(self) -> Loader | None:
        """What `pack` needs to run a model on the real device. None if it has no such script."""
        return None if self.toolchain is None else self.toolchain.loader(self.chip)

    def for_model(self, view: GraphView) -> Support:
        """The backend, limited to what can be handed to it and to what its `refusals` leave."""
        answers = vars(self).setdefault("_answers", {})
        if view.ir == "fx":
            from passwright.backends.asking.torch_support import AskedThroughOnnx, Exportable

            if view.will_be_tried and self.toolchain is None:  # a trial would not show what a toolchain refuses
                return self & Exportable(view)
            return self & Exportable(view) & AskedThroughOnnx(self, answers)
        from passwright.backends.asking.runtime_support import RuntimeSupport

        return self & RuntimeSupport(self, view, answers)

    def call_in_child(self, job: Callable[..., Any], *arguments: object) -> Any:
        """Return `job(self, *arguments)` from the child process, or raise if it fails, crashes or hangs there."""
        from passwright.base.child_process import CHILD

        return CHILD.call(job, self, *arguments, timeout=self.timeout, subject=f"the backend '{self.name}'")

    def cache_identity(self) -> str:
        """Equal for backends that behave alike, whatever a plan calls them."""
        return options_of(self)


def options_of(owner: Backend | Toolchain) -> str:
    """Its class, its version and its public attributes, as text."""
    ignored = ("name", "toolchain")
    options = {key: value for key, value in sorted(vars(owner).items()) if key not in ignored and key[0] != "_"}
    return f"{type(owner).__module__}.{type(owner).__qualname__} {owner.version} {options}"
