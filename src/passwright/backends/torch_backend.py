"""Backends that take a piece of a PyTorch program as it is, and `inductor`, which is one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from passwright.backends.base import Backend
from passwright.base.errors import InputError, missing_extra
from passwright.planning.support import Support
from passwright.planning.view import GraphView

if TYPE_CHECKING:
    from torch.fx import GraphModule


class TorchBackend(Backend):
    """A backend that gets each piece as a `GraphModule`. Tensors cross without a copy, and stay on their device.

    Only `compile_module` must be written. Its pieces are checked in the caller's process, so a crash is not contained.
    """

    reentrant = True

    def compile_module(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        """Make a piece callable, or raise. It holds its weights, has no effects, and returns a tuple.

        `examples` are the arguments of its first call. Later ones may have other sizes, where those are dynamic.
        """
        raise NotImplementedError

    def for_model(self, view: GraphView) -> Support:
        """The backend, limited to the nodes that have no effects."""
        if view.ir != "fx":
            raise InputError(f"the backend '{self.name}' runs PyTorch programs, not ONNX models")
        from passwright.backends.asking.torch_support import EffectFree

        return self & EffectFree(view)


class Inductor(TorchBackend):
    """torch's own compiler. The `options` are its own, such as `max_autotune=True`."""

    name = "inductor"

    def __init__(self, **options: Any) -> None:
        try:
            import torch
        except ImportError:
            raise missing_extra("the backend 'inductor'", "torch") from None
        self.options, self.version = options, str(torch.__version__)

    def compile_module(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        import torch

        return torch.compile(module.forward, backend="inductor", options=self.options or None)
