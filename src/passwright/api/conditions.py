"""What a result was made for and checked on: the devices, and the inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from passwright.backends.device import Device
from passwright.base.wording import counted
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.samples import Samples


class DeviceUsed(NamedTuple):
    name: str
    chip: str | None
    is_emulated: bool
    has_runtime: bool
    needs_integers: bool
    """Whether it takes no floats."""

    def __str__(self) -> str:
        if not self.has_runtime:
            return f"{self.name}, judged by its rules and not run"
        chip = f" on {self.chip}" if self.chip else ""
        return f"{self.name}{chip}, emulated" if self.is_emulated else f"{self.name}{chip}"


class InputUsed(NamedTuple):
    name: str
    dtype: str | None
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name} {self.dtype or ''}{shape}".rstrip()


class Conditions(NamedTuple):
    devices: Sequence[DeviceUsed] = ()
    inputs: Sequence[InputUsed] = ()
    given_samples: int | None = None
    """How many samples the user gave. None if no model was run, or only on the steps of a sequence."""
    is_sequence: bool = False

    @property
    def samples_in_words(self) -> str | None:
        if self.is_sequence:
            return "steps of a sequence, which the original continued from the prompt"
        if self.given_samples is None:
            return None
        return f"{counted(self.given_samples, 'sample')} of yours" if self.given_samples else "generated inputs"

    def as_json(self) -> dict[str, Any]:
        devices, inputs = [each._asdict() for each in self.devices], [each._asdict() for each in self.inputs]
        return {"devices": devices, "inputs": inputs, "given_samples": self.given_samples}


def conditions_of(devices: Sequence[Device], specs: Sequence[InputSpec], samples: Samples | None) -> Conditions:
    fed = (spec for spec in specs if spec.default is None)
    inputs = [InputUsed(spec.name, None if spec.dtype is None else spec.dtype.name, spec.dims) for spec in fed]
    if not samples:
        return Conditions(list(map(_used, devices)), inputs)
    return Conditions(list(map(_used, devices)), inputs, len(samples.ordinary) if samples.are_given else 0)


def _used(device: Device) -> DeviceUsed:
    if not device.has_runtime:
        return DeviceUsed(device.name, None, False, False, device.needs_quantised)
    runtime = device.runtime
    needs_integers = device.needs_quantised or "int8" in (runtime.formats or ())
    return DeviceUsed(device.name, runtime.hardware, runtime.is_emulated, True, needs_integers)
