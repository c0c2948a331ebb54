"""The settings under which the pipelines of one job run."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from passwright.passes.base import Pass
from passwright.passes.context import Context, Site
from passwright.passes.dialect import Dialect
from passwright.passes.instrument import Instrument, Step
from passwright.passes.pipeline import Pipeline, Result, run_pipeline
from passwright.passes.rules import Rule


@dataclass(frozen=True)
class PassRunner:
    """Gives each run a fresh `Context`, whose fields of the same names say what these mean."""

    dialect: Dialect
    instruments: tuple[Instrument, ...] = ()
    target: Any = None
    lowerings: Sequence[Rule] = ()
    skipped: frozenset[str] = frozenset()
    site_check: Callable[[Step, Site], bool] | None = None

    def run(self, passes: Pipeline | Sequence[Pass], model: Any, *, after: Pipeline | None = None) -> Result:
        """Run on the model itself. The rules of the pipeline that it ran `after` may tidy up what these passes make."""
        context = Context(self.dialect, self.instruments, self.target, self.lowerings)
        context.skipped, context.site_check = self.skipped, self.site_check
        if after is not None:
            context.passes = list(after.leaf_passes())
        return run_pipeline(passes if isinstance(passes, Pipeline) else Pipeline(passes), model, context)

    def for_trials(self, *instruments: Instrument) -> Self:
        """A runner under these instruments. The user's own may still veto a step, but are shown none."""
        return dataclasses.replace(self, instruments=(_Vetoes(self.instruments), *instruments))


class _Vetoes(Instrument):
    def __init__(self, instruments: Sequence[Instrument]) -> None:
        self._instruments = instruments

    def allow(self, step: Step) -> bool:
        return all(instrument.allow(step) for instrument in self._instruments)
