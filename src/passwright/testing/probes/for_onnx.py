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
_INTEGERS = {"last": [-1], "flat": [-1, 2], "one": [1], "three": [3], "margins": [1, 2], "picks": [3, -1, 0, 2]}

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


def is_valid(probe: Probe) -> bool:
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
            operands, attributes = OPS[op]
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


def _constant(name: str, probe: Probe) -> np.ndarray:
    if name in WEIGHT_SHAPES:
        return probe.weight(name)
    if name in ("low", "high"):
        return np.array(2 if name == "high" else 0, probe.dtype)
    return np.array(-1 if name == "axis" else _INTEGERS[name])
