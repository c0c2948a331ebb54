"""`pack`: a folder that checks and times a built model on its real device, with no passwright there."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from passwright.api.options import VerifyOptions
from passwright.api.shipping.built import Built, as_built, open_built, testbed_for_built
from passwright.backends.device import Device
from passwright.backends.runtimes.onnxruntime import OnnxRuntime
from passwright.base.errors import LOG, InputError
from passwright.base.files import StrPath, atomic_folder, check_folder, read_text
from passwright.base.progress import in_phase, report_progress
from passwright.base.wording import printable
from passwright.frontend.interface import frontend_of
from passwright.measuring.accuracy import Source
from passwright.measuring.inputs.case import Case
from passwright.measuring.inputs.cases import Cases
from passwright.measuring.inputs.runs import OutputRole
from passwright.measuring.output_parts import rms
from passwright.verification.executable import Values
from passwright.verification.inputs.sample_files import entries_in, read_sample

MODEL, _SETTINGS, _REPORT = "model.onnx", "check.json", "result.json"
_SCRIPTS = Path(__file__).with_name("kit")
_MOST_STEPS = 32
"""Each step of a sequence holds the whole state."""


@in_phase("packing")
def pack(
    model: Any,
    *,
    original: Any,
    inputs: object,
    output: StrPath,
    backend: object = None,
    max_error: float | None = None,
    metric: str | None = None,
    preprocess: Any = None,
) -> Path:
    """Write a folder with a built model, its inputs, the `original`'s outputs, and a script that compares the two.

    Run `python check.py` in it on the device, and then `verify` on the folder that comes back. The `backend` and the
    budget are those that the model was built for, unless others are given. The folder holds the `inputs`.
    """
    check_folder(output)
    if frontend_of(model).name != "onnx":
        raise InputError("only ONNX models can be packed")
    built = open_built(model)
    given = VerifyOptions(original, backend, inputs=inputs, max_error=max_error, metric=metric, preprocess=preprocess)
    build, testbed = testbed_for_built(options := as_built(given, built), built)
    if change := testbed.original.rewritten(built.model).interface_change():
        raise InputError(f"the model was not built from that original: {change}")
    device, *others = build.target.backends or [Device(OnnxRuntime())]
    if others or (loader := device.runtime.loader()) is None:
        names = " and ".join(each.name for each in build.target.backends)
        raise InputError(f"no script is known that loads a model on {names}; with -b onnxruntime it runs on the CPU")
    for note in (*build.notes, *testbed.cases.notes):
        LOG.warning(printable(note))
    cases, cost = testbed.cases, built.description and built.description.cost
    samples = list(itertools.islice((case for case in cases if case.is_sample), _MOST_STEPS if cases.state else None))
    settings = {
        "metric": options.budget.unit,
        "limit": options.budget.limit,
        "state": sorted(cases.state.outputs) if cases.state else [],
        "least_sizes": _least_sizes(cases, samples),
        "estimate": cost and cost.seconds and {"seconds": cost.seconds, "source": cost.source},
        "device": loader.settings,
    }
    report_progress(str(output))
    with atomic_folder(output) as folder:
        _write_model(built, device, folder)
        for number, case in enumerate(samples):
            (data := folder / f"test_data_set_{number}").mkdir()
            _write_tensors(data, "input", [spec.name for spec in built.harness.inputs if not spec.default], case.feed)
            _write_tensors(data, "output", built.harness.result_names(), case.expected)
        (folder / _SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
        shutil.copyfile(loader.script, folder / "device.py")
        shutil.copyfile(_SCRIPTS / "check.py", folder / "check.py")
        if cases.state and cases.state.decoder and cases.state.decoder.width == 1 and cases.state.decoder.vocabulary:
            shutil.copyfile(_SCRIPTS / "generate.py", folder / "generate.py")
    return Path(output)


def is_packed(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source, _SETTINGS).is_file()


def results_in(folder: Path, built: Built) -> Iterator[Values]:
    """What the model gave on the device for each data set."""
    names = built.harness.result_names()
    for data in (entry for entry in entries_in(folder) if entry.name.startswith("test_data_set_")):
        paths = [data / f"result_{number}.pb" for number in range(len(names))]
        if missing := next((path for path in paths if not path.is_file()), None):
            raise InputError(f"there is no {missing}; run check.py on the device, or write each output there yourself")
        yield {name: read_sample(path, ()).arrays[0] for name, path in zip(names, paths)}


def where_it_ran(folder: Path) -> tuple[Source, str]:
    """As `check.py` has noted it. Results that the user wrote are taken to be from the device."""
    if not (folder / _REPORT).exists():
        return "device", "the device"
    try:
        report = json.loads(read_text(folder / _REPORT))
        return "device" if report["is_device"] else "emulator", str(report["ran_on"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{folder / _REPORT} is damaged: {error}") from error


def _least_sizes(cases: Cases, samples: Sequence[Case]) -> dict[str, float]:
    """A stream's frame and a cache's entry are parts of a whole, and their errors are relative to that."""
    names = [
        name
        for name in samples[0].expected
        if cases.is_stream or cases.output_roles.get(name) is OutputRole.CACHE_ENTRIES
    ]
    return {
        name: rms(np.concatenate([np.ravel(case.expected[name]) for case in samples]).astype(float)) for name in names
    }


def _write_model(built: Built, device: Device, folder: Path) -> None:
    from passwright.fitting.precompiling import compiled_files
    from passwright.onnx.graph.operators import attribute

    frontend_of(built.model).save(built.model, folder / MODEL)
    for node in built.model.graph:
        if node.op_type == "EPContext" and not attribute(node, "embed_mode", 1) and built.file is not None:
            name = Path(attribute(node, "ep_cache_context", "")).name
            if name and (code := built.file.with_name(name)).is_file():
                shutil.copyfile(code, folder / name)
    if device.toolchain is not None and device.toolchain.suffix != ".onnx":
        with compiled_files([built.unfused], device.runtime, f"model{device.toolchain.suffix}") as (path,):
            shutil.copyfile(path, folder / path.name)


def _write_tensors(folder: Path, stem: str, names: Sequence[str], values: Mapping[str, Any]) -> None:
    import onnx

    for number, name in enumerate(names):
        if not isinstance(values[name], np.ndarray):
            raise InputError(f"'{name}' is no tensor, so it can't be packed")
        onnx.save_tensor(onnx.numpy_helper.from_array(values[name], name), folder / f"{stem}_{number}.pb")
