"""The backend behind `torch.compile(model, backend="passwright")`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule

from passwright.errors import InputError
from passwright.fx.effects import Effects
from passwright.fx.program import program_of
from passwright.planning.assign import Target
from passwright.running.checking import Settings
from passwright.running.engine import Engine
from passwright.running.schedule import LOG
from passwright.running.torch_host import Exports, TorchHost
from passwright.running.watching import Watch
from passwright.targets import backends_from
from passwright.text import suggestion

_OPTIONS: dict[str, Any] = {
    "backend": "onnxruntime",
    "threads": None,
    "min_size": 1,
    "tune": False,
    "tolerance": None,
    "on_plan": None,
}
_BAKINGS, _BAKINGS_OF_ANY = 2, 5
"""After so many bakings a weight that changes again becomes an input, and in the end all do."""


def compile_graph(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """AOTAutograd turns writes and aliases into copies around the graph, which leaves a pure function to partition."""
    given = _OPTIONS | dict(options or {})
    if unknown := sorted(given.keys() - _OPTIONS.keys()):
        raise InputError(f"passwright has no option '{unknown[0]}'{suggestion(unknown[0], _OPTIONS)}")
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples):
        LOG.warning("a graph needs gradients, so it runs in eager PyTorch; for inference use torch.no_grad()")
        return module.forward
    target = Target(backends_from(given["backend"]), min_size=given["min_size"])
    threads = given["threads"] or torch.get_num_threads()
    settings = Settings(target, threads=threads, tune=given["tune"], tolerance=given["tolerance"])

    def eager(graph: GraphModule, _: object) -> Any:
        return make_boxed_func(graph.forward)

    def partitioned(graph: GraphModule, _: object) -> Any:
        return eager(graph, _) if Effects(program_of(graph)).has_writes else _Graph(graph, settings, given["on_plan"])

    compiled: Callable[..., Any] = aot_autograd(fw_compiler=eager, inference_compiler=partitioned)(module, examples)
    return compiled


class _Baking(NamedTuple):
    engine: Engine
    watches: dict[int, Watch]
    """By the position of each weight among the arguments."""
    fed: list[tuple[int, str]]


class _Graph:
    """One captured graph. Weights arrive as arguments on every call, so each call first asks if they are the same."""

    _boxed_call = True

    def __init__(self, module: GraphModule, settings: Settings, on_plan: Callable[[Any], None] | None) -> None:
        self._module, self._settings, self._on_plan = module, settings, on_plan
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._exports: Exports = {}
        self._lock = threading.Lock()
        self._baking: _Baking | None = None
        self._bakings = 0

    def __call__(self, arguments: list[Any]) -> Any:
        baking = self._baking
        if baking is None or not all(watch.still_holds(arguments[at]) for at, watch in baking.watches.items()):
            with self._lock:
                baking = self._baking = self._baked(arguments)
        return baking.engine({name: arguments[at] for at, name in baking.fed})

    def _baked(self, arguments: Sequence[Any]) -> _Baking:
        if (last := self._baking) is None:
            weights = [at for at, each in enumerate(arguments) if _is_weight(each)]
        else:
            same = [at for at, watch in last.watches.items() if watch.still_holds(arguments[at])]
            if len(same) == len(last.watches):
                return last  # another thread was first
            weights = (
                list(last.watches) if self._bakings < _BAKINGS else same if self._bakings < _BAKINGS_OF_ANY else []
            )
        self._bakings += 1
        baked = {self._placeholders[at]: arguments[at].detach() for at in weights}
        fed = [(at, node.name) for at, node in enumerate(self._placeholders) if node not in baked]
        engine = Engine(TorchHost(self._module, baked, self._exports), self._settings)
        engine.check([{name: arguments[at] for at, name in fed}])
        if self._on_plan:
            self._on_plan(engine.plan)
        return _Baking(engine, {at: Watch(arguments[at]) for at in weights}, fed)


def _is_weight(argument: Any) -> bool:
    """torch.compile marks the parameters and buffers of modules."""
    marked = isinstance(argument, torch.nn.Parameter) or hasattr(argument, "_dynamo_static_input_type")
    return marked and argument.is_cpu and argument.layout == torch.strided
