"""Taking a PyTorch model to ONNX, for `compile`, and verifying that against eager PyTorch."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from passwright.api.options import CompileOptions
from passwright.backends.targets import devices_from
from passwright.base.child_process import Failure
from passwright.base.errors import InputError, first_line
from passwright.base.progress import report_progress
from passwright.frontend.interface import frontend_of
from passwright.passes.dialect import dialect_of
from passwright.verification.inputs.feeds import Feeds, read_feeds
from passwright.verification.tolerance import differences
from passwright.verification.verdict import MismatchError, Verification
from passwright.verification.verifier import Verifier

if TYPE_CHECKING:
    import onnx_ir as ir

    from passwright.fx.frontend.harness import FxHarness


def goes_through_onnx(options: CompileOptions) -> bool:
    """Whether a PyTorch model is to become an ONNX one: by the output's name or, with none, for an NPU."""
    if dialect_of(options.model).name != "fx" and not _is_plain_module(options.model):
        return False
    if options.output is not None:
        return Path(options.output).suffix.lower() != ".pt2"
    return _is_plain_module(options.model) or any(device.toolchain for device in devices_from(options.backend))


def exported(options: CompileOptions) -> tuple[CompileOptions, str]:
    """The same job on the exported model, with a note for the user. A stored example stands in for missing inputs."""
    from passwright.fx.frontend.harness import FxHarness

    report_progress("exporting to ONNX")
    harness = FxHarness(_program(options))
    model = _as_onnx(harness)
    given = read_feeds(options.inputs, harness)
    feeds = list(given.for_model(harness)) or harness.examples()
    note = "it was exported to ONNX, which was not compared with PyTorch"
    if options.verify:
        verifier = Verifier(harness, given, options.shapes, options.tolerance)
        note = f"it was exported to ONNX, which {_agreement(model, harness.output_names, verifier)}"
    fed = {value.name for value in model.graph.inputs}
    inputs = [{name: array for name, array in feed.items() if name in fed} for feed in feeds]
    samples = Feeds(inputs, "stored" if options.inputs is None else "given") if inputs else None
    return dataclasses.replace(options, model=model, inputs=samples, in_place=False), note


def _is_plain_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module) and not isinstance(model, torch.fx.GraphModule)


def _program(options: CompileOptions) -> Any:
    import torch

    if not isinstance(options.model, torch.nn.Module):
        return frontend_of(options.model).open(options.model, private=False, trust=options.trust)
    example = options.inputs
    if isinstance(example, list) and example and not all(hasattr(each, "shape") for each in example):
        example = example[0]
    if example is None or isinstance(example, str | os.PathLike):
        raise InputError("a module is exported on example inputs; give `inputs` as tensors, in a tuple or by name")
    if any(each.training for each in options.model.modules()):
        raise InputError("the module is in training mode; call its `eval()` first")

    def as_tensor(value: Any) -> Any:
        return torch.as_tensor(value) if hasattr(value, "shape") else value

    named = {name: as_tensor(value) for name, value in example.items()} if isinstance(example, dict) else {}
    positional = () if named else example if isinstance(example, tuple | list) else (example,)
    try:
        return torch.export.export(options.model, tuple(map(as_tensor, positional)), named)
    except Exception as error:
        raise InputError(f"PyTorch can't export the module: {first_line(error)}") from error


def _as_onnx(harness: FxHarness) -> ir.Model:
    """Its inputs have the names of the arguments, and its outputs those of the harness."""
    import onnx_ir as ir

    from passwright.backends.torch_handover import TorchHandover
    from passwright.fx.frontend.interpreter import results_of

    pure = harness.in_groups(())
    if pure.program.written_back():
        raise InputError("the program writes to its inputs or buffers, which an ONNX model can't; return them instead")
    try:
        model = TorchHandover(pure).exported(range(len(pure.view.ops)))
    except Failure as failure:
        raise InputError(failure.detail) from failure
    graph, outputs = model.graph, []
    edges = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for name, node in pure.signature.nodes.items():
        if node.name in edges:
            edges[node.name].name = name
    for name, result in zip(harness.output_names, results_of(pure.program)):
        if (value := edges.get(getattr(result, "name", None))) is not None:
            graph.append(ir.node("Identity", [value], outputs=[ir.val(name.replace(" ", "_"), value.dtype)]))
            outputs.append(graph[-1].outputs[0])
        elif result is not None:
            raise InputError(f"the program's {name} is not computed from its inputs, so it can't be exported")
    graph.outputs[:] = outputs
    return model


def _agreement(model: ir.Model, names: Sequence[str], verifier: Verifier) -> str:
    """Raise a `MismatchError` unless the model gives what the program does. Else say how far that was seen."""
    if not verifier.samples:
        raise InputError(f"the export can't be compared with PyTorch: {verifier.baseline.doubt}")
    report_progress("comparing the export with PyTorch")
    fed = {value.name for value in model.graph.inputs}
    with frontend_of(model).harness(model).load() as run:
        for number, (feed, expected) in enumerate(verifier.samples.ordinary):
            results = run({name: array for name, array in feed.items() if name in fed})
            actual = {name: results[name.replace(" ", "_")] for name in names if name.replace(" ", "_") in results}
            found = list(differences({name: expected[name] for name in actual}, actual, verifier.tolerance))
            if found and not verifier.within_noise(found, number):
                reason = f"after PyTorch's export to ONNX, the output {found[0]}"
                raise MismatchError(Verification("different", reason), [], [])
    return "gives the results of eager PyTorch"
