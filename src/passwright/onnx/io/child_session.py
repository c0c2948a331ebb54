"""A session of the reference runtime that lives in a child process, and is fed its large weights as inputs.

So a crash or an endless Loop ends in an error, and weights that lie in a file are mapped there, never copied.
"""

from __future__ import annotations

import functools
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

import onnx
from passwright.base.child_process import ChildProcess
from passwright.base.errors import InputError, first_line
from passwright.base.files import writing_to
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import ARRAY_DTYPES
from passwright.onnx.io import reference_session, wire, writer
from passwright.onnx.io.reference_session import InFile
from passwright.verification.executable import Executable, Values
from passwright.verification.observers import Statistics, Watch

REFERENCE = ChildProcess()

LOAD_SECONDS = 600

CUSTOM_OP_LIBRARIES = "passwright.custom_op_libraries"
"""The key, in `Model.meta`, of the paths of the libraries that the reference must load for the model."""

_ONE_THREAD = 2**22
"""For a model with fewer bytes of weights, starting threads costs more than they save."""

_keys = itertools.count()
_abandoned: list[int] = []

Weights = Mapping[str, InFile | ir.TensorProtocol]


def proto_of(model: ir.Model) -> tuple[onnx.ModelProto, Weights]:
    """The model with its large weights as inputs, and where to find those."""
    fed = {v: t for v, t in writer.large_weights(model).items() if v.graph is model.graph and t.dtype in ARRAY_DTYPES}
    found = {value.name or "": _located(value, tensor) for value, tensor in fed.items()}
    return writer.weights_as_inputs(writer.skeleton(model, "", dict.fromkeys(fed, 0)), found), found


def proto_in(path: Path) -> tuple[onnx.ModelProto, Weights] | None:
    """Like `proto_of`, from the very bytes of a file. None if it has a large weight that can't be fed."""
    with path.open("rb") as file:
        proto = onnx.ModelProto.FromString(wire.skim(file, path.stat().st_size, nested=False))
    found = {}
    for tensor in proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if (dtype := ir.DataType(tensor.data_type)) not in ARRAY_DTYPES:
                return None
            entries = {entry.key: entry.value for entry in tensor.external_data}
            file_name = path.name if entries["location"] == wire.IN_MODEL_FILE else entries["location"]
            place = path.absolute().parent / file_name, int(entries.get("offset", 0))
            found[tensor.name] = InFile(*place, dtype.numpy(), tuple(tensor.dims))
    return writer.weights_as_inputs(proto, found), found


def call_reference(job: Any, *arguments: object, timeout: float) -> Any:
    return REFERENCE.call(job, *arguments, timeout=timeout, subject="the model")


def check_library(path: Path) -> str:
    """The absolute path of a library of custom ops, once the reference has loaded it."""
    if not path.is_file():
        raise InputError(f"there is no library of custom ops at {path}")
    library = str(path.absolute())
    probe = onnx.parser.parse_model('<ir_version: 7, opset_import: ["": 13]> g (float x) => (float y) { y = Neg(x) }')
    try:
        call_reference(reference_session.check_loads, probe.SerializeToString(), [library], timeout=LOAD_SECONDS)
    except Exception as error:
        raise InputError(f"onnxruntime can't load custom ops from {path}: {first_line(error)}") from error
    return library


class ChildSession(Executable):
    def __init__(
        self,
        proto: onnx.ModelProto,
        fed: Weights,
        timeout: float,
        libraries: Sequence[str],
        *,
        resident: bool = True,
        exposed: Collection[str] = (),
    ) -> None:
        """Unless they are `resident`, the weights are in memory only during a call.

        The `exposed` outputs are inner values, which are left out of the results if they are no arrays.
        """
        self._key, self._proto, self._fed = next(_keys), proto.SerializeToString(), fed
        self.inputs = {value.name for value in proto.graph.input}
        self._outputs = {value.name for value in proto.graph.output}.difference(exposed)
        self._timeout, self._libraries, self._resident = timeout, libraries, resident
        self._process: int | None = None
        weakref.finalize(self, _abandoned.append, self._key)
        with REFERENCE.lock:
            self._open()

    def __call__(self, feed: Values) -> Values:
        return self.observe(feed, {})[0]

    def observe(self, feed: Values, watch: Watch) -> tuple[Values, Statistics]:
        given = {} if self._resident else self._on_disk
        with REFERENCE.lock:
            self._open()
            outputs, statistics = call_reference(
                reference_session.run_session, self._key, given | feed, self._outputs, watch, timeout=self._timeout
            )
        return outputs, statistics

    def close(self) -> None:
        """Free its weights now. A session with none goes when the next one opens."""
        if not self._fed:
            _abandoned.append(self._key)
            return
        with REFERENCE.lock:
            if self._process is not None and REFERENCE.is_running(self._process):
                self._call(reference_session.close_sessions, [self._key])

    @functools.cached_property
    def _on_disk(self) -> dict[str, InFile]:
        """A weight that a rule made is computed and written once, and not sent again for each call."""
        folder = Path(tempfile.mkdtemp(prefix="passwright-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

        def written(tensor: ir.TensorProtocol, path: Path) -> InFile:
            with writing_to(path):
                (array := tensor.numpy()).tofile(path)
            return InFile(path, 0, array.dtype, array.shape)

        return {
            name: each if isinstance(each, InFile) else written(each, folder / str(number))
            for number, (name, each) in enumerate(self._fed.items())
        }

    def _open(self) -> None:
        """Open the session in the child process, unless it is open. It opens again if the process died."""
        if (process := REFERENCE.start()) == self._process:
            return
        threads = int(sum(each.nbytes for each in self._fed.values()) < _ONE_THREAD)
        abandoned = [_abandoned.pop() for _ in list(_abandoned)]
        self._call(reference_session.open_session, self._key, self._proto, threads, self._libraries, abandoned)
        if self._resident and self._fed:
            mapped = {name: each for name, each in self._fed.items() if isinstance(each, InFile)}
            self._call(reference_session.keep_weights, self._key, mapped)
            for name, each in self._fed.items():
                if not isinstance(each, InFile):
                    self._call(reference_session.keep_weights, self._key, {name: each.numpy()})
        self._process = process

    def _call(self, job: Any, *arguments: object) -> None:
        call_reference(job, *arguments, timeout=max(self._timeout, LOAD_SECONDS))


def _located(value: ir.Value, tensor: ir.TensorProtocol) -> InFile | ir.TensorProtocol:
    if not weights.is_readable(tensor):
        raise InputError(f"the external data of '{value.name}' was not loaded; give the model's path instead")
    source = getattr(tensor, "source", None)
    if isinstance(source, weights.Stored) and source.file.is_at_its_path():
        return InFile(source.file.path, source.offset, tensor.dtype.numpy(), tuple(tensor.shape.numpy()))
    return tensor
