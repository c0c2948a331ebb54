"""A backend that is made of a vendor's compiler and one of its chips."""

from collections.abc import Mapping

from passwright.backends.base import Backend, options_of
from passwright.backends.piece import Piece
from passwright.backends.toolchains.interface import Toolchain
from passwright.base.errors import InputError
from passwright.planning.chips import Chip, chip_named, read_chips
from passwright.planning.support import Verdict
from passwright.planning.tables.table import Constraints
from passwright.planning.view import Op
from passwright.verification.harness import Compiled
from passwright.verification.tolerance import DEFAULT_RTOL, Tolerance


class Accelerator(Backend):
    """Compiles with a toolchain, for a `chip` or for the one of that name in the toolchain's table."""

    toolchain: Toolchain

    def __init__(self, toolchain: Toolchain, chip: Chip | str | None = None) -> None:
        self.toolchain, self.name, self.version = toolchain, toolchain.name, toolchain.version
        self.chip = chip if isinstance(chip, Chip) else _listed_chip(toolchain, chip)
        self.needs_static_shapes = self.chip.static_shapes
        self.formats = ("int32", *(name for name in self.chip.floats or ["int8"] if name != "float32"))
        if self.chip.floats and self.chip.floats[0] != "float32":
            self.precision = self.chip.floats[0]
        if self.chip.floats[:1] != ("float32",):
            self.tolerance = Tolerance(DEFAULT_RTOL.get(str(self.precision), DEFAULT_RTOL["float16"]))

    def compile(self, piece: Piece) -> Compiled:
        return self.toolchain.load(self.toolchain.compile(piece, self.chip))

    def check(self, op: Op) -> Verdict:
        problem = Constraints(static_shapes=self.chip.static_shapes).broken_by(op)
        return Verdict(False, f"{op.type}: {problem}") if problem else super().check(op)

    def goes_by_signature(self) -> bool:
        return True

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        return self.toolchain.compile(piece, self.chip).refusals

    def cache_identity(self) -> str:
        return f"{super().cache_identity()} {options_of(self.toolchain)}"


def _listed_chip(toolchain: Toolchain, name: str | None) -> Chip:
    if toolchain.chips is None:
        raise InputError(f"{toolchain.name} has no table of chips; set its `chips`, or give a Chip")
    chips = read_chips(toolchain.chips)
    if name is None and len(chips) != 1:
        raise InputError(f"name the chip after '{toolchain.name}:'; it has {', '.join(each.name for each in chips)}")
    return chips[0] if name is None else chip_named(str(name), chips, toolchain.name)
