"""A reproducer: the smallest cut-out graph on which a step goes wrong, in a folder that one command replays."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from passwright.base.errors import PasswrightError
from passwright.base.files import StrPath, atomic_folder, read_text
from passwright.base.formats import Format
from passwright.passes.pipeline import Pipeline
from passwright.planning.schedule import Edges, reverse
from passwright.verification.blame import Finding
from passwright.verification.feeds import write_npz
from passwright.verification.harness import Members, Values
from passwright.verification.tolerance import Tolerance
from passwright.verification.verifier import Verifier

FORMAT = Format("passwright-reproducer", 1, "reproducer's manifest")
MANIFEST, PIPELINE, INPUTS = "reproducer.json", "pipeline.txt", "inputs.npz"

_SHRUNK_UP_TO = 48
"""Above this many nodes, trying to drop each one would take longer than it is worth."""

Replay = Callable[[Pipeline, Any], Any]
"""Runs a pipeline on a copy of a model, and returns the result."""


class Reproducer(NamedTuple):
    model: Path
    pipeline: str
    inputs: Path
    tolerance: Tolerance


def write_reproducer(folder: StrPath, finding: Finding, replay: Replay, save: Callable[[Any, Path], None]) -> None:
    pipeline, verifier = Pipeline([finding.owner]), finding.verifier
    model, feed = _smallest(finding, verifier, lambda cut: replay(pipeline, cut))
    manifest = {
        "model": f"model{verifier.harness.suffix}",
        "culprit": {"step": finding.culprit.step, "node": finding.culprit.node},
        "reason": finding.culprit.reason,
        "tolerance": {"rtol": verifier.tolerance.rtol, "atol": verifier.tolerance.atol},
        "replay": "passwright replay FOLDER, with --plugin FILE.py for a step that is not built in",
    }
    with reproducer_folder(folder, FORMAT, manifest, [feed]) as scratch:
        save(model, scratch / f"model{verifier.harness.suffix}")
        (scratch / PIPELINE).write_text(f"{pipeline}\n", encoding="utf-8")


@contextlib.contextmanager
def reproducer_folder(
    folder: StrPath, kind: Format, manifest: Mapping[str, object], feeds: Sequence[Values]
) -> Iterator[Path]:
    """Write the manifest and the inputs of a pass's or a runtime's fault, and yield the folder for its model."""
    names = [f"inputs{number or ''}.npz" for number in range(len(feeds))]
    with atomic_folder(folder) as scratch:
        for name, feed in zip(names, feeds):
            write_npz(scratch / name, feed)
        kind.write(scratch / f"{kind.name.removeprefix('passwright-')}.json", {**manifest, "inputs": names})
        yield scratch


def read_reproducer(folder: StrPath) -> Reproducer:
    path = Path(folder)
    with FORMAT.reading(path / MANIFEST) as manifest:
        model, tolerance = path / Path(manifest["model"]).name, Tolerance(**manifest["tolerance"])
    return Reproducer(model, read_text(path / PIPELINE), path / INPUTS, tolerance)


def _smallest(finding: Finding, verifier: Verifier, rewrite: Callable[[Any], Any]) -> tuple[Any, Values]:
    if not verifier.feeds:
        return finding.before, {}
    harness, feed, culprit = verifier.harness.rewritten(finding.before), verifier.feeds[finding.feed], finding.culprit
    named = (number for number, op in enumerate(harness.view.ops) if op.name == culprit.node)
    centre, values = next(named, harness.maker(culprit.value or "")), feed | harness.values(feed)

    def shows_fault(members: Members) -> bool:
        try:
            cut, cut_feed = harness.cut(sorted(members), values)
            return (
                Verifier(type(harness)(cut), cut_feed, None, verifier.tolerance).judge(rewrite(cut)).outcome
                == "different"
            )
        except PasswrightError:
            return False  # the step did not find what it expects in so small a graph

    for members in () if centre is None else _neighbourhoods(harness.view.predecessors, centre):
        if shows_fault(members):
            for member in members[:0:-1] if len(members) <= _SHRUNK_UP_TO else ():
                if shows_fault(fewer := [each for each in members if each != member]):
                    members = fewer
            return harness.cut(sorted(members), values)
    return finding.before, feed


def _neighbourhoods(predecessors: Edges, centre: int) -> Iterator[list[int]]:
    """The nodes within 0, 1, 2, 4, ... edges of the centre, nearest first."""
    successors, frontier, radius = reverse(predecessors), [centre], 0
    found = dict.fromkeys(frontier)
    while frontier:
        near = {
            other: None for node in frontier for other in (*predecessors[node], *successors[node]) if other not in found
        }
        if radius & (radius - 1) == 0 or not near:
            yield list(found)
        frontier, found, radius = list(near), found | near, radius + 1
