"""Chips as data: the number formats that each has, and its limits on whole models."""

import tomllib
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec

from passwright.base.errors import InputError
from passwright.base.file_formats import checked
from passwright.base.files import StrPath, read_text
from passwright.base.wording import nearest

Count = Annotated[int, msgspec.Meta(ge=0)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Activations = Annotated[tuple[Literal["int8", "uint8", "int16", "uint16"], ...], msgspec.Meta(min_length=1)]
_Weight = Literal["int4", "int8", "int16"]


class IntScheme(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The integers that a chip computes in, and the quirks of its kernels. The defaults are those of ONNX itself."""

    activations: _Activations = ("uint8", "uint16")
    """The types of the values between nodes, one for each width."""
    symmetric: bool = False
    """Whether signed activations must have a zero point of 0."""
    avoids_zero_point_0: bool = False
    """Whether a signed zero point of 0 would be misread. Weights then have one of -1, which means the same numbers."""
    factors: _Activations | None = None
    """The types of a MatMul's second operand and of a norm's scale, if those differ. Signed ones are symmetric."""
    weights: Annotated[tuple[_Weight, ...], msgspec.Meta(min_length=1)] = ("int4", "int8", "int16")
    """The types of weights, which are symmetric."""
    per_channel: bool = True
    """Whether each channel of a weight may have its own scale."""
    block: Count = 32
    """How many 4-bit weights of a channel may share a scale of their own, or 0."""
    fixed_ranges: dict[str, tuple[float, float]] = {}
    """By op type, the range that the grid of its result must have."""
    keep_grids: tuple[str, ...] = ()
    """Op types whose results must be on the grid of their input, beside those that only move elements."""
    forms: tuple[str, ...] = ()
    """The quicker forms that a model always gets before it is quantised."""
    least_widths: dict[str, float] = {}
    """By op type, how wide the grid of its result must be at least."""
    largest_int16: Annotated[int, msgspec.Meta(ge=1, le=2**15 - 1)] = 2**15 - 1
    """The greatest magnitude that a symmetric 16-bit number may have."""
    saturates: bool = False
    """Whether pairs of 8-bit products may be summed in 16 bits. Weights then give up a bit."""
    dropped_bits: dict[_Weight, Count] = {}
    """By the weights' type, how many low bits a layer on 16-bit activations cuts off its sums."""
    bias_step: Annotated[int, msgspec.Meta(ge=1)] = 1
    """Such a layer's bias is cut to a multiple of this, and so is its input's zero point."""
    converts_on_cpu: bool = False
    """Whether the CPU converts the model's inputs and outputs, so that each part of one may have its own scale."""
    log_inputs: tuple[float, float] | None = None
    """The least and the greatest number that its Log takes, whatever the grid, if it has such limits."""
    noise: Annotated[float, msgspec.Meta(ge=1)] = 1
    """How many times as much as the rounding of its input a 16-bit kernel errs."""
    least_channel_scale: _Share = 0
    """The least scale of a weight's channel, as a share of the greatest."""
    least_multiplier: _Share = 0
    """The least factor by which a kernel can scale its sums to the grid of its result."""
    multiplier_bits: Annotated[int, msgspec.Meta(ge=0, le=24)] = 0
    """How many significant bits of that factor it keeps, if that is fewer than float32 has."""


class Chip(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is known of a device before its compiler is asked."""

    name: str
    floats: tuple[str, ...] = ("float32",)
    """The formats that it computes floats in. It rounds to the first by itself, and with none it has only integers."""
    integers: IntScheme | None = None
    """If this is not stated, a model is quantised so that it runs on any CPU."""
    opsets: tuple[Count, Count] | None = None
    """The first and the last opset that it takes."""
    static_shapes: bool = False
    """Whether it refuses every node with a dynamic shape."""
    coarse_ops: tuple[str, ...] = ()
    """Op types whose kernels err more than rounding does. Their other forms are the first to be tried."""
    skips_roundings: bool = False
    """Whether what runs here computes narrow floats in float32. The stand-in, which rounds, then judges those."""
    timed_as: str = ""
    """The nearest chip for which the compiler estimates a time, if it does not for this one."""
    options: dict[str, Any] = {}
    """What the vendor's compiler must be told of it."""

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name} ({options})" if options else self.name


class _ChipTable(msgspec.Struct, forbid_unknown_fields=True):
    chips: dict[str, dict[str, Any]]
    defaults: dict[str, Any] = {}
    integers: dict[str, dict[str, Any]] = {}


def read_chips(path: StrPath) -> list[Chip]:
    """Read a vendor's TOML file.

    Each row of `[chips]` has the keys of `[defaults]` too. Its `integers` may name a section `[integers.NAME]`, which
    states what differs from `[defaults.integers]`.
    """
    text = read_text(path)
    try:
        table, chips = checked(tomllib.loads(text), _ChipTable), []
        for name, row in table.chips.items():
            own = row.get("integers", {})
            scheme = table.integers[own] if isinstance(own, str) else own
            integers = table.defaults.get("integers", {}) | scheme
            chips.append(checked(table.defaults | row | {"name": name, "integers": integers}, Chip))
    except KeyError as error:
        raise InputError(f"the table {path} is broken: it has no [integers.{error.args[0]}]") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"the table {path} is broken: {error}") from error
    return chips


def chip_named(name: str, chips: Collection[Chip], vendor: str) -> Chip:
    """Find a chip by its name, in any letter case."""
    by_name = {chip.name.upper(): chip for chip in chips}
    if (wanted := name.strip().upper()) not in by_name:
        near = (by_name[each].name for each in nearest(wanted, list(by_name)))
        raise InputError(f"{vendor} knows no chip '{name}'; the nearest are {', '.join(near)}")
    return by_name[wanted]
