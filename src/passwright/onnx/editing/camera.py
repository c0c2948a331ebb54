"""The edit after which a model takes pictures as a camera gives them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard, set_input, use_count
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.verification.edits import Comparison, Edit, EditTrial
from passwright.verification.harness import InputSpec

_CHANNELS, _BRIGHTEST = (1, 3), 255


def channel_axis(dtype: np.dtype | None, dims: object) -> int | None:
    """Where an input has its channels, if it is a picture in floats."""
    if dtype != np.float32 or not isinstance(dims, tuple) or len(dims) != 4:
        return None
    return next((axis for axis in (1, 3) if dims[axis] in _CHANNELS), None)


@dataclass(frozen=True)
class CameraInput(Edit):
    """Make each picture an input of uint8 pixels in NHWC. The model so far took `(pixel * scale - mean) / std`.

    With `swap`, the camera's channels are in the reverse order of the model's.
    """

    scale: float = 1 / _BRIGHTEST
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    swap: bool = False

    def __post_init__(self) -> None:
        if not np.isfinite([self.scale, *self.mean, *self.std]).all() or not (self.scale and all(self.std)):
            raise InputError("a pixel's scale, mean and deviation must be finite, and only the mean may be 0")

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        fed = [value for value in model.graph.inputs if value.dtype and value.shape and not value.is_initializer()]
        axes = {value: channel_axis(value.dtype.numpy(), tuple(value.shape)) for value in fed}  # type: ignore[union-attr, arg-type]
        if not any(axes.values()):
            raise InputError("no input is a picture: float32, with four axes and 1 or 3 channels")
        for value, axis in axes.items():
            if axis is not None:
                self._convert(value, axis, editor)
        editor.finish()
        return True

    def _convert(self, value: ir.Value, axis: int, editor: Editor) -> None:
        """The model gets `(pixel - level) * gain`. Its first layers take in as much of that as leaves them exact."""
        dims, uses, first = list(value.shape or ()), value.uses(), editor.graph[0]
        if use_count(value) > len(uses) or value.is_graph_output():
            raise InputError(f"'{value.name}' is an output too, so it can't become pixels")
        level, gain = self._level_and_gain(int(dims[axis]))  # type: ignore[arg-type]
        layers = [user for user, _ in uses if not is_standard(user, "Shape")]
        folds = axis == 1 and all(_is_plain_conv(layer, value, editor) for layer in layers)
        # Padding stands for a pixel at the mean, so there the level must be taken off before the layer.
        folds_level = folds and not any(map(_is_padded, layers))
        order, along = slice(None, None, -1 if self.swap else 1), [-1 if at == axis else 1 for at in range(4)]

        numbers = editor.insert(first, "Cast", value, to=ir.DataType.FLOAT)
        if axis == 1:
            numbers = editor.insert(first, "Transpose", numbers, perm=[0, 3, 1, 2])
        if level.any() and not folds_level:
            numbers = editor.insert(first, "Sub", numbers, np.float32(level[order]).reshape(along))
        if not folds:
            numbers = editor.insert(first, "Mul", numbers, np.float32(gain[order]).reshape(along))
            if self.swap:
                numbers = editor.insert(first, "Gather", numbers, np.arange(len(gain))[::-1].copy(), axis=axis)
        for layer in layers if folds else ():
            _fold_into(layer, level if folds_level else 0 * level, gain, order, editor)
        for user, position in uses:
            set_input(user, position, numbers)
        value.type = ir.TensorType(ir.DataType.UINT8)
        value.shape = ir.Shape([dims[at] for at in (0, 2, 3, 1)] if axis == 1 else dims)

    def _level_and_gain(self, channels: int) -> tuple[np.ndarray, np.ndarray]:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise InputError(f"give one mean and one deviation, or one for each of the picture's {channels} channels")
        mean, std = np.resize(self.mean, channels), np.resize(self.std, channels)
        return mean / self.scale, self.scale / std

    def as_numbers(self, pixels: np.ndarray, axis: int) -> np.ndarray:
        """What the model took before the edit, with its channels at the `axis`."""
        level, gain = self._level_and_gain(pixels.shape[3])
        numbers = ((pixels[..., ::-1] if self.swap else pixels) - level) * gain
        return np.ascontiguousarray(np.moveaxis(numbers, 3, axis), np.float32)

    def as_pixels(self, numbers: np.ndarray, spec: InputSpec) -> np.ndarray:
        """The pixels that a sample for the model before the edit was made of."""
        if (axis := channel_axis(spec.dtype, spec.dims)) is None:
            return numbers
        level, gain = self._level_and_gain(numbers.shape[axis])
        pixels = np.rint(np.moveaxis(numbers, axis, 3) / gain + level)
        if 0 <= pixels.min() <= pixels.max() <= _BRIGHTEST:
            return np.ascontiguousarray(pixels[..., ::-1] if self.swap else pixels, np.uint8)
        if axis == 3 and np.array_equal(numbers, np.clip(np.rint(numbers), 0, _BRIGHTEST)):
            return numbers.astype(np.uint8)  # they are pixels already
        raise InputError(
            f"with that scale, mean and deviation, a sample for '{spec.name}' has pixels from {pixels.min():g} to "
            f"{pixels.max():g}; give the figures that the samples were made with"
        )

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        axes = {spec.name: axis for spec in trial.before.inputs if (axis := channel_axis(spec.dtype, spec.dims))}
        for feed, _ in trial.samples(1):
            shapes = {name: np.moveaxis(feed[name], axes[name], 3).shape for name in axes.keys() & feed.keys()}
            pixels = {
                name: np.random.default_rng(0).integers(256, size=each, dtype=np.uint8) for name, each in shapes.items()
            }
            numbers = {name: self.as_numbers(each, axes[name]) for name, each in pixels.items()}
            yield Comparison(trial.run_before(feed | numbers), trial.run_after(feed | pixels))


def _is_plain_conv(node: ir.Node, picture: ir.Value, editor: Editor) -> bool:
    if not is_standard(node, "Conv") or node.inputs[0] is not picture or node.graph is not editor.graph:
        return False
    return attribute(node, "group", 1) == 1 and all(
        editor.facts.tensor(each) is not None for each in node.inputs[1:] if each
    )


def _is_padded(conv: ir.Node) -> bool:
    return any(attribute(conv, "pads", ())) or attribute(conv, "auto_pad", "NOTSET").startswith("SAME")


def _fold_into(conv: ir.Node, level: np.ndarray, gain: np.ndarray, order: slice, editor: Editor) -> None:
    weight, bias = editor.facts.array(inputs(conv)[1]) * gain[:, None, None], optional_input(conv, 2)

    def stored(array: np.ndarray, name: str) -> ir.Value:
        return editor.store(editor.op.constant(np.ascontiguousarray(array, np.float32)), f"{conv.name}_{name}")

    editor.set_input(conv, 1, stored(weight[:, order], "weight"))
    if level.any():
        offset = (0 if bias is None else editor.facts.array(bias)) - (weight * level[:, None, None]).sum((1, 2, 3))
        conv.resize_inputs(3)
        editor.set_input(conv, 2, stored(offset, "bias"))
