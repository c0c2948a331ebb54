"""Probes as ONNX models."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

import onnx
from passwright.onnx.graph import weights
from passwright.onnx.rules.annotation import InferShapes
from passwright.testing.probes.probe import WEIGHT_SHAPES, Probe

_OPSET = 20
_UNARY = "Abs Atan Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log LogSoftmax Neg Not Reciprocal"
_MORE_UNARY = "Relu Round Sigmoid Sign Sin Softmax Softplus Sqrt Tanh Transpose GlobalAveragePool"
_BINARY = "Add And Div Equal Greater Less Max Min Mul Or Sub"
_WINDOW: dict[str, object] = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
_INTEGERS: dict[str, object] = {
    "axis": -1,
    "channel": 1,
    "flat": [-1, 2],
    "last": [-1],
    "margins": [1, 2],
    "minus_two": [-2],
    "one": [1],
    "picks": [3, -1, 0, 2],
    "three": [3],
}

OPS: dict[str, tuple[str, dict[str, object]]] = {
    **{op: ("x", {}) for op in (*_UNARY.split(), *_MORE_UNARY.split())},
    **{op: ("x y", {}) for op in _BINARY.split()},
    **{f"Reduce{op}": ("x last", {}) for op in ("L2", "Max", "Mean", "Min", "Sum")},
    "ArgMax": ("x", {"axis": -1}),
    "AveragePool": ("x", _WINDOW),
    "BatchNormalization": ("x vector vector vector vector", {}),
    "Cast": ("x", {"to": int(ir.DataType.FLOAT)}),
    "Clip": ("x low high", {}),
    "Concat": ("x y", {"axis": -1}),
    "Conv": ("x kernel vector", _WINDOW),
    "ConvTranspose": ("x kernel vector", _WINDOW),
    "CumSum": ("x axis", {}),
    "Gather": ("x picks", {"axis": -1}),
    "Gemm": ("x matrix vector", {}),
    "LayerNormalization": ("x vector vector", {}),
    "MatMul": ("x matrix", {}),
    "MaxPool": ("x", _WINDOW),
    "Mod": ("x y", {"fmod": 1}),
    "PRelu": ("x vector", {}),
    "Pad": ("x margins low last", {}),
    "Pow": ("x high", {}),
    "Reshape": ("x flat", {}),
    "Slice": ("x one three last", {}),
    "Unsqueeze": ("x last", {}),
    "Where": ("mask x y", {}),
}
"""The operands and the attributes of each op."""


def _with(operands: str = "", **attributes: object) -> tuple[str, tuple[str, dict[str, object]]]:
    """Name and describe a setting: other operands, if any, and the attributes that change. None removes one."""
    words = [f"{name}={value}" for name, value in attributes.items() if value is not None]
    return ", ".join(words) or f"the operands {operands}", (operands, attributes)


_WINDOWS = [
    _with(strides=[2, 1]),
    _with(strides=[1, 2]),
    _with(pads=[0, 1, 2, 0]),
    _with(dilations=[1, 2]),
    *(_with(auto_pad=side, pads=None, strides=[2, 2]) for side in ("SAME_UPPER", "SAME_LOWER")),
]
_POOLS = [*_WINDOWS, _with(kernel_shape=[2, 3]), _with(ceil_mode=1, strides=[2, 2])]
_REDUCING = [_with(keepdims=0), _with("x one"), _with("x")]
_SETTINGS = {
    **{op: [_with(axis=1), _with(axis=2)] for op in ("Concat", "LogSoftmax", "Softmax")},
    **{op: [_with(alpha=0.3)] for op in ("Elu", "LeakyRelu")},
    **{f"Reduce{op}": [*_REDUCING, _with("x", noop_with_empty_axes=1)] for op in ("Max", "Mean", "Min", "Sum")},
    "ArgMax": [_with(axis=1), _with(keepdims=0), _with(select_last_index=1)],
    "AveragePool": [*_POOLS, _with(count_include_pad=1)],
    "BatchNormalization": [_with(epsilon=0.5)],
    "Cast": [_with(to=int(ir.DataType.BOOL))],
    "Conv": [*_WINDOWS, _with("x halved vector", group=2), _with("x kernel")],
    "ConvTranspose": [
        *_WINDOWS,
        _with("x halved vector", group=2),
        _with(output_padding=[1, 0], strides=[2, 2]),
        _with(output_shape=[6, 8], pads=None, strides=[2, 2]),
    ],
    "CumSum": [_with(exclusive=1), _with(reverse=1), _with("x channel")],
    "Gather": [_with(axis=1)],
    "Gelu": [_with(approximate="tanh")],
    "Gemm": [_with(alpha=0.5), _with(beta=0.5), _with("x plane vector", transA=1), _with(transB=1)],
    "HardSigmoid": [_with(alpha=0.3), _with(beta=0.3)],
    "LayerNormalization": [_with("x plane plane", axis=-2), _with(epsilon=0.5)],
    "MaxPool": _POOLS,
    "Mod": [_with(fmod=0)],
    "Pad": [*(_with(mode=mode) for mode in ("edge", "reflect", "wrap")), _with("x margins high one")],
    "ReduceL2": _REDUCING,
    "Slice": [_with("x one three one"), _with("x three one last minus_two")],
    "Transpose": [_with(perm=[0, 2, 3, 1]), _with(perm=[0, 1, 3, 2])],
    "Unsqueeze": [_with("x one")],
}
SETTINGS = {op: dict(settings) for op, settings in _SETTINGS.items()}
"""For each op, by name, the settings that move each of its attributes off the default."""


def is_valid(probe: Probe) -> bool:
    if probe.setting == "fmod=0" and "float" in probe.dtype:  # the standard forbids it, but inference does not check
        return False
    try:
        onnx.shape_inference.infer_shapes(ir.to_proto(side_by_side([probe])), check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    return True


def side_by_side(probes: Sequence[Probe]) -> ir.Model:
    """Build one model of the probes, with inputs `x0`, `y0`, `mask0`, `x1` and so on, and an output each."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="probes")
    for number, probe in enumerate(probes):
        own = ir.DataType.from_numpy(np.dtype(probe.dtype))
        dtypes = {"x": own, "y": own, "mask": ir.DataType.BOOL}
        values = {name: ir.val(f"{name}{number}", dtype, probe.shape) for name, dtype in dtypes.items()}
        graph.inputs.extend(values.values())
        for step, op in enumerate(probe.ops):
            operands, attributes = _form(op, probe.setting)
            for name in set(operands.split()) - values.keys():
                values[name] = ir.val(f"{name}{number}", const_value=weights.from_array(_constant(name, probe)))
                graph.initializers.add(values[name])
            result = ir.val(f"result{number}_{step}")
            inputs = [values[name] for name in operands.split()]
            graph.append(ir.node(op, inputs, attributes, outputs=[result], name=f"{op}_{number}_{step}"))  # type: ignore[arg-type]
            values["x"] = result
        graph.outputs.append(values["x"])
    model = ir.Model(graph, ir_version=9)
    InferShapes().run(model)
    return model


def _form(op: str, setting: str) -> tuple[str, dict[str, object]]:
    operands, attributes = OPS[op]
    if not setting:
        return operands, attributes
    others, changes = SETTINGS[op][setting]
    return others or operands, {name: value for name, value in (attributes | changes).items() if value is not None}


def _constant(name: str, probe: Probe) -> np.ndarray:
    if name in WEIGHT_SHAPES:
        return probe.weight(name)
    if name in ("low", "high"):
        return np.array(2 if name == "high" else 0, probe.dtype)
    return np.array(_INTEGERS[name])
