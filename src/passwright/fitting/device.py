"""Running a model where it will really run: on its backends, or on the reference where they are only tables."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.piece import on_disk
from passwright.backends.targets import has_runtime, runtime_of
from passwright.base.child_process import Failure
from passwright.base.errors import InputError, first_line
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph.names import name_nodes, names_of
from passwright.planning.assign import Target
from passwright.planning.planner import make_plan
from passwright.planning.support import Support
from passwright.verification.harness import Values


class Outcome(NamedTuple):
    outputs: list[Values]
    """For each feed."""
    refusals: dict[str, str] | None = None
    """The nodes that the runtime left to the CPU, if it was given the whole model."""


class Device:
    def __init__(self, backends: Sequence[Support], original: OnnxHarness) -> None:
        self.backends, self._original = backends, original
        # onnxruntime's CPU provider skips float16's roundings, which the reference makes.
        real = [each for each in backends if has_runtime(each) and runtime_of(each).name != "onnxruntime"]
        self.is_real = bool(real)
        self.name = " and ".join(each.name for each in real) or "the reference"
        self.computes_in_float16 = any(runtime_of(each).precision == "float16" for each in real)
        only = real[0] if len(real) == len(backends) == 1 else None
        self.whole = only if isinstance(only, Backend) and only.offers("compile_whole") else None
        """The one backend, if it takes whole models and places their nodes itself."""

    def run(self, model: ir.Model, feeds: Sequence[Values]) -> Outcome:
        """Raises a `Failure` if the model can't be run there. Feeds may hold more than the model takes."""
        feeds = [_taken(feed, names_of(model.graph.inputs)) for feed in feeds]
        if self.whole is not None:
            name_nodes(model.graph)
            with on_disk(model) as piece:
                return Outcome(*self.whole.call_in_child(trials.run_whole, piece, feeds))
        with _as_failure():
            if self.is_real:
                return Outcome(self._in_stages(model, feeds))
            with self._original.rewritten(model).load() as run:
                return Outcome([run(feed) for feed in feeds])

    def _in_stages(self, model: ir.Model, feeds: Sequence[Values]) -> list[Values]:
        defaults = names_of(value for value in model.graph.inputs if value.is_initializer())
        harness = self._original.rewritten(model).in_groups([name for name in defaults if name in feeds[0]])
        known, by_name = [dict(feed) for feed in feeds], {each.name: each for each in self.backends}
        for backend, members in make_plan(harness.view, Target(self.backends)).placement.stages:
            piece = harness.piece(members, known[0])
            given = [_taken(values, names_of(piece.graph.inputs)) for values in known]
            if not piece.graph.outputs:
                continue
            if backend is not None and has_runtime(by_name[backend]):
                with on_disk(piece) as file:
                    made = runtime_of(by_name[backend]).call_in_child(trials.run, file, given)
            else:
                with harness.rewritten(piece).load() as run:
                    made = [run(feed) for feed in given]
            known = [values | results for values, results in zip(known, made)]
        return [harness.results(values) for values in known]


def _taken(feed: Values, names: Sequence[str]) -> Values:
    return {name: feed[name] for name in names if name in feed}


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except (Failure, InputError):
        raise
    except Exception as error:
        raise Failure("refused", first_line(error)) from error
