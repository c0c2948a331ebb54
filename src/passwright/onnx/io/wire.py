"""Just enough of protobuf's wire format to step over the weights in a file, and to stream them into one."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import onnx
from passwright.onnx.graph.weights import SMALL

IN_MODEL_FILE = "\0"
"""The external data location of a weight that `skim` left in the model's own file. No path can spell it."""

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
MODEL_START = b"\x08"
"""The key of `ir_version`, which is the first field of a model."""

_DELIMITED, _FIXED_WIDTHS = 2, {1: 8, 5: 4}
_MAX_DEPTH = 100
# The fields of onnx.proto that lead to tensors.
_CHILDREN = {
    "model": {MODEL_GRAPH: "graph", 25: "function"},
    "shallow model": {MODEL_GRAPH: "shallow graph"},
    "shallow graph": {GRAPH_INITIALIZER: "tensor"},
    "function": {7: "node"},
    "graph": {1: "node", GRAPH_INITIALIZER: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_PACKED_FLOATS, _PACKED_DOUBLES = 4, 10


class WireError(Exception):
    """The bytes are not a whole protobuf message."""


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int
    delimited: bool


def header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a field."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def skim(file: BinaryIO, size: int, *, nested: bool = True) -> bytes:
    """A ModelProto's bytes, in which each large tensor refers to its place in the file as external data.

    Unless `nested`, that is done for the main graph's initializers only.
    """
    return _skim(file, 0, size, "model" if nested else "shallow model", 0)


def _skim(file: BinaryIO, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise WireError(f"its graphs nest more than {_MAX_DEPTH // 3} deep")
    pieces, copied = [], start
    for field in list(_fields(file, start, end)):
        child = _CHILDREN[kind].get(field.number)
        if child and field.delimited and field.end - field.payload > 4 * SMALL:
            span = file, field.payload, field.end
            inner = _skim_tensor(*span) if child == "tensor" else _skim(*span, child, depth + 1)
            pieces += [_read(file, copied, field.start), header(field.number, len(inner)), inner]
            copied = field.end
    return b"".join([*pieces, _read(file, copied, end)])


def _skim_tensor(file: BinaryIO, start: int, end: int) -> bytes:
    # Packed floats and doubles are laid out just as raw data is.
    data = [f for f in _fields(file, start, end) if f.number in (TENSOR_RAW_DATA, _PACKED_FLOATS, _PACKED_DOUBLES)]
    if len(data) != 1 or not data[0].delimited:
        return _read(file, start, end)
    reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    place = {"location": IN_MODEL_FILE, "offset": data[0].payload, "length": data[0].end - data[0].payload}
    for key, value in place.items():
        reference.external_data.add(key=key, value=str(value))
    return _read(file, start, data[0].start) + _read(file, data[0].end, end) + bytes(reference.SerializeToString())


def _fields(file: BinaryIO, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        head = _read(file, at, min(at + 20, end))
        key, key_end = _take_varint(head, 0)
        kind = key & 7
        if kind in _FIXED_WIDTHS:
            payload, length = key_end, _FIXED_WIDTHS[kind]
        elif kind in (0, _DELIMITED):
            number, payload = _take_varint(head, key_end)
            length = number if kind == _DELIMITED else 0
        else:
            raise WireError("it is not an ONNX model")
        if at + payload + length > end:
            raise WireError("it is truncated, or not an ONNX model")
        yield _Field(key >> 3, at, at + payload, at + payload + length, kind == _DELIMITED)
        at += payload + length


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _take_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for at in range(start, len(data)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise WireError("it is truncated, or not an ONNX model")


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
