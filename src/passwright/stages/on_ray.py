"""Running the stages of a split model as Ray actors, which Ray places, connects and restarts."""

import contextlib
import copy
import functools
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.base.progress import report_progress
from passwright.base.wording import byte_size
from passwright.onnx.io.reader import DATA_FILES
from passwright.running.checking import Settings
from passwright.running.engine import harness_for
from passwright.running.faults import Fault
from passwright.running.sequence import Stepper
from passwright.running.streaming import Pending
from passwright.stages.held_sequences import HeldSequence, LostState
from passwright.stages.ray_cluster import connection, ray_module
from passwright.stages.split_model import Checked, Link, SplitModel, Stage
from passwright.verification.executable import Chain, Values
from passwright.verification.sequences.state import Past, State

_CHUNK_BYTES = 64 * 2**20
_MEMORY_PER_BYTE = 1.5
"""What a stage reserves, for each byte of its files: a runtime repacks weights while it loads them."""
_RESTARTS = 8
_PLACING_SECONDS = 60


class _StageActor:
    def __init__(self, link: Link, files: Mapping[str, Sequence[Any]], settings: Settings) -> None:
        """Load a stage whose files come in chunks through the object store, so nodes need share no disk."""
        with tempfile.TemporaryDirectory(prefix="passwright-", ignore_cleanup_errors=True) as folder:
            for name, chunks in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                with Path(folder, name).open("wb") as file:
                    file.writelines(map(ray_module().get, chunks))
            # The model keeps its files open, so nothing is left on disk if the actor is killed.
            self._stage = Stage(link.stage, harness_for(Path(folder, link.stage.file)), settings)
        self._handed_on = link.handed_on
        self._sequences: dict[int, tuple[int, Past]] = {}
        """For each sequence, how many of its steps this actor has made, and what it holds after them."""

    def run(self, values: Values, check: bool) -> Values:
        return Chain([Checked(self._stage) if check else self._stage], self._handed_on)(values)

    def step(self, values: Values, own: State, sequence: int, number: int) -> Values:
        """Like `run`, with the stage's `own` state fed from here and kept here."""
        done, past = self._sequences.get(sequence, (0, Past())) if number else (0, Past())
        if done != number:
            raise LostState
        made = Chain([self._stage], None)(own.feed(past, values))
        self._sequences[sequence] = number + 1, own.after(past, values, made)
        staying = own.outputs.union(each.input.name for each in own.carried)
        return {name: made[name] for name in self._handed_on - staying if name in made}

    def forget(self, sequence: int) -> None:
        self._sequences.pop(sequence, None)

    def faults(self) -> list[Fault]:
        return list(self._stage.faults)


class RayStages(SplitModel):
    """Runs each stage in an actor. Ray may repeat the call that one died in; a sequence then replays."""

    def __init__(self, path: Path, settings: Settings, address: str | None) -> None:
        super().__init__(path)
        self._ray = ray_module()
        with contextlib.ExitStack() as stack:
            report_progress("connecting to Ray")
            stack.enter_context(connection(address))
            group = self._placement_group(stack)
            self._files = [self._stored(number) for number in range(len(self.links))]
            """Kept, for an actor that starts again."""
            self.actors = [self._actor(number, group, settings) for number in range(len(self.links))]
            self.close = weakref.finalize(self, stack.pop_all().close)

    @property
    def faults(self) -> list[Fault]:
        return [fault for actor in self.actors for fault in self._result(actor.faults.remote())]

    def __call__(self, given: object) -> Values:
        return self.submit(given)()

    def check(self, given: Sequence[object]) -> None:
        for each in given:
            self._result(self._chained(each, check=True))

    def submit(self, given: object) -> Pending:
        last = self._chained(given, check=False)
        return lambda: copy.deepcopy(self.results(self._result(last)))  # arrays in the object store are read-only

    def stepper(self, state: State) -> Stepper:
        """Make the steps of one sequence, whose state stays in the stages as far as it can."""
        owned = self.owned_by_stages(state)

        def call(values: Values, sequence: int, number: int) -> Pending:
            self._check_is_open()
            for actor, own in zip(self.actors, owned):
                values = actor.step.remote(values, own, sequence, number)
            return lambda: copy.deepcopy(self._result(values))

        def forget(sequence: int) -> None:
            if self.close.alive:
                for actor in self.actors:
                    actor.forget.remote(sequence)

        held = {each.input.name for own in owned for each in own.carried}
        return Stepper(state, HeldSequence(state, held, self.feed, call, forget), self.manifest.inputs)

    def _check_is_open(self) -> None:
        if not self.close.alive:
            raise InputError("the runner is closed")

    def _chained(self, given: object, *, check: bool) -> Any:
        """Pass a feed through the actors by reference, so that inner values never come back here."""
        self._check_is_open()
        return functools.reduce(lambda values, actor: actor.run.remote(values, check), self.actors, self.feed(given))

    def _result(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause: BaseException = error
            while isinstance(cause, self._ray.exceptions.RayTaskError):
                cause = cause.cause
            if isinstance(cause, LostState):
                raise LostState from error
            if isinstance(cause, InputError):
                raise InputError(str(cause)) from error
            raise PasswrightError(f"a stage failed on Ray: {first_line(cause)}") from error

    def _placement_group(self, stack: contextlib.ExitStack) -> Any:
        """Reserve memory for the stages. The `stack` removes the group, which ends its actors."""
        needs = [int(_MEMORY_PER_BYTE * link.stage.bytes) + 1 for link in self.links]
        group = self._ray.util.placement_group([{"memory": each} for each in needs], strategy="SPREAD")
        stack.callback(lambda: self._ray.is_initialized() and self._ray.util.remove_placement_group(group))
        if not group.wait(_PLACING_SECONDS):
            free = byte_size(int(self._ray.available_resources().get("memory", 0)))
            raise InputError(
                f"Ray finds no room for the stages, which need {byte_size(sum(needs))}, and {byte_size(max(needs))} "
                f"on one node. It has {free} free; add nodes, or split into more stages"
            )
        return group

    def _stored(self, number: int) -> dict[str, list[Any]]:
        model = self.folder / self.links[number].stage.file
        report_progress(f"sending {model.name}")
        stored = {}
        for path in (model, *(each.path for each in self.harnesses[number].model.meta.get(DATA_FILES, ()))):
            with path.open("rb") as file:
                chunks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
                stored[str(path.absolute().relative_to(self.folder.absolute()))] = list(map(self._ray.put, chunks))
        return stored

    def _actor(self, number: int, group: Any, settings: Settings) -> Any:
        place = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, number)
        remote = self._ray.remote(
            num_cpus=0, max_restarts=_RESTARTS, max_task_retries=_RESTARTS, scheduling_strategy=place
        )
        return remote(_StageActor).remote(self.links[number], self._files[number], settings)
