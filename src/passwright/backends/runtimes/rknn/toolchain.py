"""Rockchip's rknn-toolkit2, which lives in a Python of its own, with its simulator."""

import functools
import io
import itertools
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from passwright.backends.piece import Piece
from passwright.backends.runtimes.rknn import toolkit_calls
from passwright.backends.toolchains.interface import Artifact, Cost, Loader, Toolchain
from passwright.backends.toolchains.interpreter import call_in
from passwright.base.errors import InputError
from passwright.planning.chips import Chip
from passwright.verification.executable import Values
from passwright.verification.harness import Compiled

PYTHON = "PASSWRIGHT_RKNN_PYTHON"
_HOW = (
    "In a clone, `make rknn` installs it and prints the line to export. Elsewhere: "
    "python3 -m venv rknn && rknn/bin/pip install torch==2.13.0 numpy==1.26.4 protobuf==4.25.4 onnx==1.18.0 "
    "onnxruntime psutil ruamel.yaml scipy tqdm 'opencv-python-headless<4.12' fast-histogram 'setuptools<81' && "
    f"rknn/bin/pip install --no-deps rknn-toolkit2==2.5.0 && export {PYTHON}=$PWD/rknn/bin/python"
)
_ROW = re.compile(
    r"\] \d+ +(?P<op>\w+) +(?P<dtype>\w+) +(?P<place>CPU|NPU|GPU) .* \d+/\d+/(?P<cycles>\d+) .*? \w+:(?P<name>.*)"
)
"""Of the table of layers in its log."""
_NO_KERNEL = re.compile(r"No lowering found for: (.*), node type = (\w+)")
_UNCOUNTED = ("InputOperator", "OutputOperator", "Reshape")
"""It has these on the CPU in nearly every model, where values enter and leave the NPU's layout."""
_LEAST_SECONDS, _SECONDS_A_NODE, _SECONDS_A_BYTE = 20, 0.1, 1e-6
"""A build that takes longer is taken to have hung. This is about ten times what it needs."""

_numbers, _released = itertools.count(), list[int]()


class Rknn(Toolchain):
    name, suffix, runs_on = "rknn", ".rknn", "emulator"
    chips = Path(__file__).with_name("chips.toml")
    runs_compiled_code, fuses_patterns, emulated_work = False, True, 4e11

    def __init__(self) -> None:
        self._python = os.environ.get(PYTHON, "")
        self.version = _version_in(self._python)

    def compile(self, piece: Piece, chip: Chip) -> Artifact:
        import onnx

        graph = onnx.load(piece.path, load_external_data=False).graph
        if op := next((node.op_type for node in graph.node if node.op_type.startswith("QLinear")), None):
            raise RuntimeError(f"it takes {op} by itself, but fails on it beside Q and DQ nodes")
        size = sum(4 * int(np.prod(each.dims)) for each in graph.initializer)
        seconds = round(_LEAST_SECONDS + _SECONDS_A_NODE * len(graph.node) + _SECONDS_A_BYTE * size)
        released = [_released.pop() for _ in range(len(_released))]
        arguments = str(piece.path), chip.name.lower(), piece.output and str(piece.output), seconds, released
        log, problem = call_in(self._python, toolkit_calls.build, number := next(_numbers), *arguments)
        log = re.sub(r"\x1b\[[0-9;]*m", "", log)
        if problem is not None:
            raise RuntimeError(problem or next(iter(re.findall(r"(?m)^E (?!RKNN).*?: (.*)", log)), "the build fails"))
        weakref.finalize(session := _Session(self._python, number, graph), _released.append, number)
        # The simulator has such an op, and the board does not.
        if lacking := _NO_KERNEL.search(log):
            raise RuntimeError(f"the board has no kernel for {lacking[2]}, as in '{lacking[1]}'")
        rows = [_Row(**found.groupdict()) for found in _ROW.finditer(log)]
        cost = Cost("the toolkit's count of cycles at 1 GHz", sum(int(row.cycles) for row in rows) / 1e9)
        return Artifact(dict(_refusals(rows, graph.node, chip)), cost, session)

    def load(self, artifact: Artifact) -> Compiled:
        session: Compiled = artifact.handle
        return session

    def loader(self, chip: Chip) -> Loader:
        return Loader(Path(__file__).with_name("loader.py"), {"platform": chip.name.lower()})


class _Row(NamedTuple):
    op: str
    dtype: str
    place: str
    cycles: str
    name: str


class _Session:
    def __init__(self, python: str, number: int, graph: Any) -> None:
        self._python, self._number = python, number
        self._inputs, self._outputs = (
            [each.name for each in graph.input],
            [each.type.tensor_type for each in graph.output],
        )

    def __call__(self, feed: Values) -> list[np.ndarray]:
        from passwright.backends.runtimes.rknn.loader import as_declared

        def stored(array: np.ndarray) -> bytes:
            np.save(file := io.BytesIO(), array)
            return file.getvalue()

        results = call_in(self._python, toolkit_calls.simulate, self._number, [stored(feed[n]) for n in self._inputs])
        return [as_declared(np.load(io.BytesIO(each)), own) for each, own in zip(results, self._outputs, strict=True)]


def _refusals(rows: Sequence[_Row], nodes: Sequence[Any], chip: Chip) -> Iterator[tuple[str, str]]:
    """The toolkit names a layer after a node or a value, and adds a suffix each time that it rewrites it."""
    stems = {name: node for node in reversed(nodes) for name in node.input}
    stems |= {name: node for node in nodes for name in (*node.output, node.name)}
    for row in rows:
        is_in_floats = not chip.floats and row.dtype.startswith("FLOAT")
        if row.op in _UNCOUNTED or (row.place == "NPU" and not is_in_floats):
            continue
        prefixes = (row.name[:end] for end in range(len(row.name), 0, -1))
        alike = (node for node in nodes if node.op_type == row.op)
        node = next((stems[each] for each in prefixes if each in stems), None) or next(alike, nodes[0])
        reason = f"{chip.name} has no floats" if is_in_floats else f"the toolkit leaves {row.op} to the {row.place}"
        yield node.output[0], reason


@functools.cache
def _version_in(python: str) -> str:
    if not python:
        raise InputError(f"rknn needs Rockchip's toolkit in a Python of its own, which {PYTHON} names. {_HOW}")
    try:
        return str(call_in(python, toolkit_calls.version))
    except RuntimeError:
        raise InputError(f"{python}, which {PYTHON} names, lacks Rockchip's toolkit. {_HOW}") from None
