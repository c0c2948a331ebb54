"""OpenVINO."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from passwright.backends.base import Backend
from passwright.backends.piece import Piece
from passwright.base.errors import InputError, missing_extra
from passwright.planning.chips import Chip
from passwright.planning.support import Verdict
from passwright.planning.view import Op
from passwright.verification.harness import Compiled

if TYPE_CHECKING:
    from passwright.onnx.analysis.view import OnnxOp

_PRECISIONS = {"f32": None, "f16": 1e-2, "bf16": 5e-2}
"""The relative tolerance of each."""
_DRAWING = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_UNCONVERTED = ("ONNXFrameworkNode", "ONNXSubgraphFrameworkNode", "NotSupportedONNXNode")


class OpenVino(Backend):
    """It computes in float32 unless `precision` is "f16" or "bf16". Left alone, it would choose less by itself."""

    name = "openvino"
    reentrant = loses_nans = True
    exact_integers = 2**24  # it keeps them in 32 bits, and divides and reduces them in float32

    def __init__(self, device: str = "CPU", *, precision: str = "f32") -> None:
        from importlib import metadata

        try:
            self.version = metadata.version("openvino")
        except metadata.PackageNotFoundError:
            raise missing_extra("the backend 'openvino'", "openvino") from None
        self.device, self.hint = device.upper(), precision.lower()
        if self.hint not in _PRECISIONS:
            raise InputError(f"OpenVINO's precision must be one of {', '.join(_PRECISIONS)}, not '{precision}'")
        if self.device != "CPU" and self.device.partition(".")[0] not in (known := _devices()):
            raise InputError(f"OpenVINO finds no device '{device}'; it has {', '.join(known)}")
        self.chip = Chip(name=self.device)
        self.precision = {"f16": "float16", "bf16": "bfloat16"}.get(self.hint)
        if rtol := _PRECISIONS[self.hint]:
            from passwright.verification.tolerance import Tolerance

            self.tolerance = Tolerance(rtol)

    def check(self, op: Op) -> Verdict:
        from passwright.onnx.analysis.view import OnnxOp

        if op.type in _DRAWING:
            return Verdict(False, f"{op.type} would draw other numbers than the reference, so it can't be checked")
        if any(each and each.dtype == "float64" for each in op.inputs):
            return Verdict(False, f"{op.type} would be computed in float32, not float64")
        if isinstance(op, OnnxOp) and (cause := _unguarded_integers(op)):
            return Verdict(False, f"{op.type} {cause}, and OpenVINO keeps integers in 32 bits")
        return super().check(op)

    def refusals(self, piece: Piece) -> Mapping[str, str]:
        with _plain_errors():
            frontend = _runtime().frontend.FrontEndManager().load_by_framework("onnx")
            model = frontend.convert_partially(frontend.load(piece.path))  # read_model would fail on one such op
            refused = [op for op in model.get_ops() if op.get_type_name() in _UNCONVERTED]
            reason = "OpenVINO can't convert it"
            if not refused:
                taken = _core().query_model(model, self.device, self._config(piece))
                refused = [op for op in model.get_ops() if op.get_friendly_name() not in taken]
                reason = f"OpenVINO's {self.device} device does not run it"
        # It renames nodes, but keeps the names of tensors.
        return {name: reason for op in refused for output in op.outputs() for name in output.get_names()}

    def compile(self, piece: Piece) -> Compiled:
        with _plain_errors():
            model = _core().read_model(piece.path, config={"ENABLE_MMAP": False})
            return _Requests(_core().compile_model(model, self.device, self._config(piece)), piece)

    def _config(self, piece: Piece) -> dict[str, object]:
        config: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": self.hint}
        if self.hint == "f32":
            config["EXECUTION_MODE_HINT"] = "ACCURACY"  # or it would quantise activations on the fly
        if self.device == "CPU":
            config["ENABLE_CPU_PINNING"] = False  # every piece would pin itself to the same cores
            if piece.threads:
                config["INFERENCE_NUM_THREADS"] = piece.threads
        return config


def _unguarded_integers(op: OnnxOp) -> str | None:
    """How the node may come by a large integer that no guard would see."""
    from passwright.backends.guards import is_data_integer
    from passwright.onnx.graph.walk import inner_nodes

    node, facts = op.node, op.facts
    if op.type != "Slice" and facts[node.outputs[0]].elements is None:  # a Slice's large bounds mean "to the end"
        for tensor in filter(None, map(facts.tensor, node.inputs)):
            if tensor.dtype.is_integer() and tensor.dtype.bitwidth == 64 and tensor.size:
                if tensor.numpy().min() < -(2**31) or tensor.numpy().max() >= 2**31:
                    return "reads a larger constant"
    if any(each.op_type in ("Mul", "Pow") and is_data_integer(each.outputs[0], facts) for each in inner_nodes(node)):
        return "multiplies integers in its body"
    return None


class _Requests:
    """A compiled model with a pool of requests, as one request serves one call at a time."""

    def __init__(self, compiled: Any, piece: Piece) -> None:
        self._compiled = compiled
        self._inputs = _port_names(compiled.inputs, piece.inputs)
        ports = _port_names(compiled.outputs, piece.outputs)
        self._outputs = [ports.index(name) for name in piece.outputs]
        self._idle = [compiled.create_infer_request()]

    def __call__(self, feed: dict[str, Any]) -> Sequence[Any]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        # Only these keep alive the arrays that had to be copied. The request holds just their addresses.
        tensors = [_tensor(name, feed[name]) for name in self._inputs]
        for port, tensor in enumerate(tensors):
            request.set_input_tensor(port, tensor)
        request.infer(share_outputs=True)
        results = [request.get_output_tensor(port).data.copy() for port in self._outputs]  # the next call reuses them
        self._idle.append(request)
        return results


def _tensor(name: str, array: Any) -> Any:
    """The array as OpenVINO takes it, if possible without a copy."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        if array.size and not (array.min() >= -(2**31) and array.max() < 2**31):
            raise OverflowError(f"'{name}' holds values beyond the 32 bits in which OpenVINO computes integers")
        array = array.view(array.dtype.name)  # onnxruntime's are `long long`, a type that it does not know
    if not (array.flags.c_contiguous and array.flags.writeable):
        array = array.copy()
    return _runtime().Tensor(array, shared_memory=True)


def _port_names(ports: Sequence[Any], names: Sequence[str]) -> list[str]:
    """Ports are in the file's order. Names are a last resort, as merged tensors share theirs."""
    if len(ports) == len(names):
        return list(names)
    return [next(name for name in names if name in port.get_names()) for port in ports]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Its messages start with a trail of source lines, and end with the cause."""
    try:
        yield
    except Exception as error:
        lines = [line.strip(" -") for line in str(error).splitlines()]
        causes = [line for line in lines if line and not re.search(r"\.[ch]pp:\d+:$", line)]
        raise RuntimeError(causes[-1] if causes else str(error)) from error


def _devices() -> list[str]:
    return sorted({device.partition(".")[0] for device in _core().available_devices})


@functools.cache
def _runtime() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # merely importing it would send an event
    import openvino

    return openvino


@functools.cache
def _core() -> Any:
    return _runtime().Core()
