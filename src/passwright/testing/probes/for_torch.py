"""Probes as exported PyTorch programs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn import functional

from passwright.testing.probes.probe import WEIGHT_SHAPES, Probe

_UNARY = "abs atan ceil cos erf exp floor log logical_not neg reciprocal relu round rsqrt sigmoid sign sin sqrt tanh"
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu silu softplus"
_BINARY = "add div eq gt logical_and lt maximum minimum mul sub"


def _of_x(function: Callable[..., Any], *arguments: object) -> Callable[..., Any]:
    return lambda held, x, y, mask: function(x, *arguments)


def _of_both(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda held, x, y, mask: function(x, y)


OPS: dict[str, Callable[..., Any]] = {
    **{op: _of_x(getattr(torch, op)) for op in _UNARY.split()},
    **{op: _of_x(getattr(functional, op)) for op in _ACTIVATIONS.split()},
    **{op: _of_both(getattr(torch, op)) for op in _BINARY.split()},
    **{op: _of_x(getattr(torch, op), -1, True) for op in ("amax", "amin", "argmax", "mean", "sum")},
    **{op: _of_x(getattr(torch, op), -1) for op in ("cumsum", "log_softmax", "softmax", "unsqueeze")},
    **{op: _of_x(getattr(functional, op), 3, 1, 1) for op in ("avg_pool2d", "max_pool2d")},
    "batch_norm": lambda held, x, y, mask: functional.batch_norm(x, *[held.vector] * 4),
    "cat": lambda held, x, y, mask: torch.cat([x, y], -1),
    "clamp": _of_x(torch.clamp, 0, 2),
    "conv2d": lambda held, x, y, mask: functional.conv2d(x, held.kernel, held.vector, padding=1),
    "conv_transpose2d": lambda held, x, y, mask: functional.conv_transpose2d(x, held.kernel, held.vector, padding=1),
    "layer_norm": lambda held, x, y, mask: functional.layer_norm(x, [4], held.vector, held.vector),
    "linear": lambda held, x, y, mask: functional.linear(x, held.matrix, held.vector),
    "pad": _of_x(functional.pad, [1, 2]),
    "pow": _of_x(torch.pow, 2),
    "prelu": lambda held, x, y, mask: functional.prelu(x, held.vector),
    "reshape": _of_x(torch.reshape, [-1, 2]),
    "slice": lambda held, x, y, mask: x[..., 1:3],
    "transpose": _of_x(torch.transpose, 0, -1),
    "where": lambda held, x, y, mask: torch.where(mask, x, y),
}


def _with(function: Callable[..., Any], operands: str = "x", **usual: object) -> Callable[..., dict[str, Any]]:
    """Return a maker of settings. It takes a dict of keywords for each, and gives the calls by their names."""

    def call(keywords: dict[str, Any]) -> Callable[..., Any]:
        def run(held: nn.Module, x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> Any:
            known = {"x": x, "y": y, "both": [x, y], **dict(held.named_parameters())}
            return function(*(known[name] for name in operands.split()), **(usual | keywords))

        return run

    return lambda *settings: {", ".join(f"{k}={v}" for k, v in each.items()): call(each) for each in settings}


_STEPS = ({"stride": (2, 1)}, {"stride": (1, 2)}, {"padding": (0, 1)})
_DILATED = {"dilation": (1, 2)}
_POOLS = (*_STEPS, {"kernel_size": (2, 3)}, {"ceil_mode": True, "stride": 2})
_POOL: dict[str, Any] = {"kernel_size": 3, "stride": 1, "padding": 1}

SETTINGS: dict[str, dict[str, Callable[..., Any]]] = {
    **{op: _with(getattr(torch, op), "x y")({"alpha": 2}) for op in ("add", "sub")},
    **{
        op: _with(getattr(torch, op))({"dim": 1}, {"dim": 2})
        for op in ("cumsum", "log_softmax", "softmax", "unsqueeze")
    },
    **{
        op: _with(getattr(torch, op), dim=-1, keepdim=True)({"dim": 1}, {"keepdim": False})
        for op in ("amax", "amin", "argmax", "mean", "sum")
    },
    "avg_pool2d": _with(functional.avg_pool2d, **_POOL)(*_POOLS, {"count_include_pad": False}, {"divisor_override": 2}),
    "batch_norm": _with(functional.batch_norm, "x vector vector vector vector")({"eps": 0.5}),
    "cat": _with(torch.cat, "both")({"dim": 1}, {"dim": 2}),
    "clamp": _with(torch.clamp)({"min": -1}, {"max": 1}),
    "conv2d": _with(functional.conv2d, "x kernel vector", padding=1)(*_STEPS, _DILATED)
    | _with(functional.conv2d, "x halved vector")({"groups": 2}),
    "conv_transpose2d": _with(functional.conv_transpose2d, "x kernel vector", padding=1)(
        *_STEPS, _DILATED, {"output_padding": (1, 0), "stride": 2}
    )
    | _with(functional.conv_transpose2d, "x halved vector")({"groups": 2}),
    "div": _with(torch.div, "x y")({"rounding_mode": "floor"}, {"rounding_mode": "trunc"}),
    "elu": _with(functional.elu)({"alpha": 0.3}),
    "gelu": _with(functional.gelu)({"approximate": "tanh"}),
    "hardtanh": _with(functional.hardtanh)({"min_val": -2.0}, {"max_val": 2.0}),
    "layer_norm": _with(functional.layer_norm, normalized_shape=[4])({"normalized_shape": [3, 4]}, {"eps": 0.5}),
    "leaky_relu": _with(functional.leaky_relu)({"negative_slope": 0.3}),
    "max_pool2d": _with(functional.max_pool2d, **_POOL)(*_POOLS, _DILATED),
    "pad": _with(functional.pad, pad=[1, 2, 2, 1])(
        {"value": 2.0}, {"mode": "reflect"}, {"mode": "replicate"}, {"mode": "circular"}
    ),
    "pow": _with(torch.pow)({"exponent": 3}),
    "slice": _with(torch.ops.aten.slice, dim=-1, start=1, end=4)({"dim": 1}, {"step": 2}),
    "softplus": _with(functional.softplus)({"beta": 2.0}, {"threshold": 1.0}),
    "transpose": _with(torch.transpose)({"dim0": 1, "dim1": 3}),
}
"""For each op, by name, the calls that move each of its arguments off the default."""


def is_valid(probe: Probe) -> bool:
    try:
        _Probing(probe)(**_examples(probe))
    except (IndexError, NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def side_by_side(probes: Sequence[Probe]) -> ExportedProgram:
    """Export one program of the probes, with inputs `x0`, `y0`, `mask0`, `x1` and so on, and an output each."""
    inputs = {f"{name}{at}": each for at, probe in enumerate(probes) for name, each in _examples(probe).items()}
    return torch.export.export(_Together(map(_Probing, probes)), (), inputs)


class _Probing(nn.Module):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.calls = [SETTINGS[op][probe.setting] if probe.setting else OPS[op] for op in probe.ops]
        for name in WEIGHT_SHAPES:
            self.register_parameter(name, nn.Parameter(torch.from_numpy(probe.weight(name)), requires_grad=False))

    def forward(self, x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        for call in self.calls:
            x = call(self, x, y, mask)
        return x


class _Together(nn.ModuleList):
    def forward(self, **inputs: torch.Tensor) -> list[torch.Tensor]:
        return [each(*(inputs[f"{name}{at}"] for name in ("x", "y", "mask"))) for at, each in enumerate(self)]


def _examples(probe: Probe) -> dict[str, torch.Tensor]:
    arrays = probe.operands("ordinary", np.random.default_rng(0), largest=0)
    return {name: torch.from_numpy(each) for name, each in arrays.items()}
