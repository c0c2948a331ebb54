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
        self.ops = probe.ops
        for name in WEIGHT_SHAPES:
            self.register_parameter(name, nn.Parameter(torch.from_numpy(probe.weight(name)), requires_grad=False))

    def forward(self, x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        for op in self.ops:
            x = OPS[op](self, x, y, mask)
        return x


class _Together(nn.ModuleList):
    def forward(self, **inputs: torch.Tensor) -> list[torch.Tensor]:
        return [each(*(inputs[f"{name}{at}"] for name in ("x", "y", "mask"))) for at, each in enumerate(self)]


def _examples(probe: Probe) -> dict[str, torch.Tensor]:
    arrays = probe.operands("ordinary", np.random.default_rng(0), largest=0)
    return {name: torch.from_numpy(each) for name, each in arrays.items()}
