"""Running pieces of a program as ExecuTorch does, to check a partitioner against its own backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.runtime import Runtime
from torch.fx import GraphModule

from passwright.backends.runtimes.executorch_lowering import serialised
from passwright.backends.torch_backend import TorchBackend
from passwright.base.child_process import CHILD


class ExecuTorchRuntime(TorchBackend):
    """Each call loads the piece in the child process, so it is slow, and a crash is contained."""

    def __init__(self, partitioner: Any, name: str) -> None:
        self._partitioner, self.name = partitioner, name

    def compile_module(self, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        program = serialised(torch.export.export(module, tuple(examples)), self._partitioner)

        def run(*inputs: torch.Tensor) -> Sequence[Any]:
            arrays = [each.contiguous().numpy() for each in inputs]
            results = CHILD.call(_execute, program, arrays, timeout=self.timeout, subject="the program")
            return list(map(torch.from_numpy, results))

        return run


def _execute(program: bytes, arrays: Sequence[Any]) -> list[Any]:
    loaded = Runtime.get().load_program(program)
    results = loaded.load_method("forward").execute([torch.from_numpy(each.copy()) for each in arrays])
    return [each.numpy().copy() for each in results]
