"""A vendor's compiler, and what it makes of a model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from passwright.backends.piece import Piece
from passwright.base.files import StrPath
from passwright.base.wording import byte_size
from passwright.passes.base import Pass
from passwright.passes.rules import Rule
from passwright.planning.chips import Chip
from passwright.verification.harness import Compiled


@dataclass(frozen=True)
class Cost:
    """What one call of a model takes. A figure that is not known is None."""

    source: str
    """Where the figures come from, as in "the compiler's estimate"."""
    seconds: float | None = None
    memory: int | None = None
    """The bytes that it needs while it runs."""
    size: int | None = None
    """The bytes of the compiled code, with its weights."""

    def __str__(self) -> str:
        figures = [
            None if self.seconds is None else f"{self.seconds * 1e6:,.0f} microseconds a call",
            None if self.memory is None else f"{byte_size(self.memory)} of memory",
            None if self.size is None else f"{byte_size(self.size)} of code",
        ]
        return f"{', '.join(filter(None, figures))}, by {self.source}"


@dataclass(frozen=True)
class Artifact:
    """A compiled model."""

    refusals: Mapping[str, str] = field(default_factory=dict)
    """Why each node that runs on the CPU does so, by the name of the node's first output."""
    cost: Cost | None = None
    handle: Any = None
    """Whatever `load` needs. It stays in the process that compiled the model."""


@dataclass(frozen=True)
class Loader:
    """How a packed folder loads its model on the device.

    The `script` defines `Model(folder, **settings)`, which is called with a feed and gives the outputs in order. It
    has `ran_on` and `placement` in words, and says whether it `is_device`, and whether it `is_placed` there.
    """

    script: StrPath
    settings: Mapping[str, Any] = field(default_factory=dict)
    """They are stored as JSON."""


class Toolchain:
    """A vendor's compiler. It is given whole models, and leaves the nodes that its chip lacks to the CPU.

    Only `compile` must be written. It is copied to a child process, so its attributes should be its options.
    """

    name = "toolchain"
    version: str | None = None
    """Its answers are cached under this and the attributes. With None, nothing is cached."""
    chips: StrPath | None = None
    """The TOML file that lists its chips."""
    runs_on: Literal["device", "emulator"] | None = None
    """What `load` runs a model on. With None it can't run here, and errors are measured on the stand-in."""
    runs_compiled_code = True
    """False for a simulator that runs the compiler's own graph, so that only a device can confirm a result."""
    emulated_work = 4e7
    """How many operations its emulator does in a few seconds. It gets as many cases, and the stand-in all."""
    fuses_patterns = False
    """Whether it takes many nodes only as parts of patterns. It is then asked about a whole model first."""
    suffix = ".onnx"
    """That of the file which it compiles a model to."""
    takes_functions = False
    """Whether it reads ONNX's local functions. If not, the partitions of a model are left unfused."""

    def compile(self, piece: Piece, chip: Chip) -> Artifact:
        """Compile a model, or raise. If the piece has an `output`, write the compiled file there."""
        raise NotImplementedError

    def estimate(self, piece: Piece, chip: Chip) -> Artifact:
        """Compile a model for its `cost` alone. Write this if that takes other settings, or another chip."""
        return self.compile(piece, chip)

    def compile_together(self, pieces: Sequence[Piece], chip: Chip) -> None:
        """Write the compiled files of models with the same weights. A file that they share goes beside them."""
        for piece in pieces:
            self.compile(piece, chip)

    def load(self, artifact: Artifact) -> Compiled:
        """Make a compiled model callable. It is needed only with `runs_on`."""
        raise NotImplementedError

    def loader(self, chip: Chip) -> Loader | None:
        """What `pack` needs to run a model on the real device. None if it has no such script."""
        return None

    def keeping_off(self, nodes: Collection[str]) -> Pass | None:
        """A pass after which the compiler leaves the nodes of these names to the CPU. None if it has no such means."""
        return None

    def corrections(self, *, quantised: bool) -> Sequence[Rule]:
        """ONNX rules that make up for what its kernels do against the standard. Each is applied once to each node.

        With `quantised`, they are for a model that is about to be quantised.
        """
        return ()
