"""The backend behind `torch.compile(model, backend="passwright")`."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from passwright.backends.targets import devices_from
from passwright.base.errors import LOG, InputError
from passwright.base.wording import suggestion
from passwright.fx.analysis.effects import Effects
from passwright.fx.frontend.harness import FxHarness
from passwright.fx.graph.program import program_of
from passwright.fx.graph.torch_internals import inference_backend, is_compile_weight
from passwright.integrations.weight_changes import WeightWatch, watched
from passwright.planning.assign import Target
from passwright.running.checking import Settings
from passwright.running.engine import Engine
from passwright.verification.executable import Values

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
    """Partition a captured graph, once AOTAutograd has made it pure by turning writes into copies around it."""
    given = _OPTIONS | dict(options or {})
    if unknown := sorted(given.keys() - _OPTIONS.keys()):
        raise InputError(f"passwright has no option '{unknown[0]}'{suggestion(unknown[0], _OPTIONS)}")
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples):
        LOG.warning("a graph needs gradients, so it runs in eager PyTorch; for inference use torch.no_grad()")
        return module.forward
    target = Target(devices_from(given["backend"]), min_size=given["min_size"])
    threads = given["threads"] or torch.get_num_threads()
    settings = Settings(target, threads=threads, tune=given["tune"], tolerance=given["tolerance"])

    def partitioned(graph: GraphModule) -> Any:
        return graph.forward if Effects(program_of(graph)).has_writes else _Graph(graph, settings, given["on_plan"])

    compiled: Callable[..., Any] = inference_backend(partitioned)(module, examples)
    return compiled


class _CapturedHarness(FxHarness):
    """Runs a captured graph, which takes and gives tensors as they are. Some arguments are weights."""

    def __init__(self, module: GraphModule, baked: Mapping[Node, Any]) -> None:
        super().__init__(module)
        self.inputs, self.weights = [], self.weights | dict(baked)

    def in_groups(self, overridden: Collection[str]) -> Self:
        return self

    def feed(self, given: Values) -> Values:
        return given

    arguments = feed  # type: ignore[assignment]

    def refusal(self, error: Exception) -> Exception:
        return error

    def results(self, values: Values) -> Any:
        outputs = self.program.graph.output_node().args[0]
        return map_arg(outputs, lambda node: self.weights[node] if node in self.weights else values[node.name])


class _Baking(NamedTuple):
    engine: Engine
    watches: dict[int, WeightWatch]
    """By the position of each weight among the arguments."""
    fed: list[tuple[int, str]]


class _Graph:
    """One captured graph. Weights arrive as arguments on every call, so each call first asks if they are the same."""

    def __init__(self, module: GraphModule, settings: Settings, on_plan: Callable[[Any], None] | None) -> None:
        self._module, self._settings, self._on_plan = module, settings, on_plan
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._lock = threading.Lock()
        self._baking: _Baking | None = None
        self._bakings = 0

    def __call__(self, *arguments: Any) -> Any:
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
            if self._bakings < _BAKINGS:
                weights = list(last.watches)
            else:
                weights = same if self._bakings < _BAKINGS_OF_ANY else []
        self._bakings += 1
        weights = [at for at in weights if watched(arguments[at])]  # the others are fed on each call
        baked = {self._placeholders[at]: arguments[at] for at in weights}
        fed = [(at, node.name) for at, node in enumerate(self._placeholders) if node not in baked]
        engine = Engine(_CapturedHarness(self._module, baked), self._settings)
        engine.check([{name: arguments[at] for at, name in fed}])
        if self._on_plan:
            self._on_plan(engine.plan)
        return _Baking(engine, {at: WeightWatch(arguments[at]) for at in weights}, fed)


def _is_weight(argument: Any) -> bool:
    return is_compile_weight(argument) and argument.is_cpu and argument.layout == torch.strided
