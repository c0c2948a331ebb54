"""Qualcomm's chips, with the number formats that the compiler of onnxruntime-qnn 2.7 takes for each."""

from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.base.wording import nearest


class Chip(NamedTuple):
    name: str
    soc_model: int
    """Qualcomm's number for it."""
    has_float16: bool
    has_16_bit_weights: bool
    emulator_rounds: bool = True
    """False if the emulator computes its float16 in float32."""


CHIPS = (
    Chip("SM8350", 30, True, False, emulator_rounds=False),
    Chip("SM7325", 35, False, False),
    Chip("SM8450", 36, True, False),
    Chip("SC8280X", 37, False, False),
    Chip("SA8295", 39, True, False),
    Chip("SM7450", 41, True, False),
    Chip("SM8475", 42, True, False),
    Chip("SM8550", 43, True, True),
    Chip("SM6450", 50, False, True),
    Chip("SA8255", 52, True, True),
    Chip("SXR2230P", 53, True, False),
    Chip("SM7475", 54, False, False),
    Chip("SM8650", 57, True, True),
    Chip("SC8380XP", 60, True, True),
    Chip("SM7435", 61, False, True),
    Chip("SM7550", 64, False, True),
    Chip("QCS8550", 66, True, True),
    Chip("SM8635", 68, False, True),
    Chip("SM8750", 69, True, True),
    Chip("SM7675", 70, False, True),
    Chip("SA8797", 72, True, True),
    Chip("SM7635", 73, False, True),
    Chip("SM6650", 74, False, True),
    Chip("SXR2330P", 75, True, True),
    Chip("QCS9100", 77, True, True),
    Chip("QCS8300", 82, True, True),
    Chip("SM8735", 85, False, True),
    Chip("SM7750", 86, False, True),
    Chip("SM8850", 87, True, True),
    Chip("SC8480XP", 88, True, True),
)


def chip_called(given: object) -> Chip:
    """By its name, in any letter case, or by its number."""
    text = str(given).strip().upper()
    for chip in CHIPS:
        if text in (chip.name, str(chip.soc_model)):
            return chip
    if text.isdecimal():
        near = sorted(CHIPS, key=lambda chip: abs(chip.soc_model - int(text)))[:3]
        names = [f"{chip.name} (soc_model={chip.soc_model})" for chip in near]
    else:
        names = nearest(text, [chip.name for chip in CHIPS])
    raise InputError(f"qnn knows no chip '{given}'; the nearest are {', '.join(names)}")


def chip_names(*, has_float16: bool) -> str:
    return ", ".join(sorted(chip.name for chip in CHIPS if chip.has_float16 == has_float16))
