"""What a result was made for and checked on: the devices, and the inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from passwright.backends.device import Device
from passwright.base.wording import counted
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.feeds import Origin
from passwright.verification.inputs.samples import Samples


class DeviceUsed(NamedTuple):
    name: str
    chip: str | None
    is_emulated: bool
    has_runtime: bool
    needs_integers: bool
    """Whether it takes no floats."""
    can_run: bool
    is_simulated: bool = False
    """Whether what runs here is not the compiled code."""

    def __str__(self) -> str:
        if not self.has_runtime:
            return f"{self.name}, judged by its rules and not run"
        chip = f" on {self.chip}" if self.chip else ""
        if not self.can_run:
            return f"{self.name}{chip}, compiled and not run"
        if self.is_simulated:
            return f"{self.name}{chip}, simulated"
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
    origin: Origin | None = None
    """Where the samples came from. None if no model was run."""
    sample_count: int = 0

    @property
    def given_samples(self) -> int | None:
        """How many samples the user gave. None if no model was run, or only on steps that were derived from them."""
        if self.origin in (None, "derived"):
            return None
        return self.sample_count if self.origin == "given" else 0

    @property
    def samples_in_words(self) -> str | None:
        return {
            None: None,
            "given": f"{counted(self.sample_count, 'sample')} of yours",
            "stored": "the example that is stored with the program",
            "derived": "steps of a sequence, which the original continued from the prompt",
            "made up": "steps of a sequence, which the original continued from a made-up prompt",
            "generated": "generated inputs",
        }[self.origin]

    def as_json(self) -> dict[str, Any]:
        devices, inputs = [each._asdict() for each in self.devices], [each._asdict() for each in self.inputs]
        return {"devices": devices, "inputs": inputs, "given_samples": self.given_samples, "samples": self.origin}


def conditions_of(devices: Sequence[Device], specs: Sequence[InputSpec], samples: Samples | None) -> Conditions:
    fed = (spec for spec in specs if spec.default is None)
    inputs = [InputUsed(spec.name, None if spec.dtype is None else spec.dtype.name, spec.dims) for spec in fed]
    if not samples:
        return Conditions(list(map(_used, devices)), inputs)
    return Conditions(list(map(_used, devices)), inputs, samples.origin, len(samples.ordinary))


def _used(device: Device) -> DeviceUsed:
    is_emulated = device.toolchain is not None and device.toolchain.runs_on == "emulator"
    chip = str(device.chip) if device.has_runtime and device.chip.name else None
    needs_integers = device.needs_quantised or not device.chip.floats
    is_simulated = is_emulated and device.toolchain is not None and not device.toolchain.runs_compiled_code
    return DeviceUsed(device.name, chip, is_emulated, device.has_runtime, needs_integers, device.can_run, is_simulated)
