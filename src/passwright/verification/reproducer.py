"""A reproducer: the smallest cut-out graph on which a step goes wrong, in a folder that one command replays."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from passwright.base.errors import PasswrightError
from passwright.base.file_formats import FileFormat
from passwright.base.files import StrPath, atomic_folder, read_text
from passwright.passes.pipeline import Pipeline
from passwright.passes.runner import PassRunner
from passwright.planning.scheduling.schedule import Edges, reverse
from passwright.verification.blame import Finding
from passwright.verification.executable import Values
from passwright.verification.harness import Members
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.inputs.sample_files import write_npz
from passwright.verification.tolerance import Tolerance
from passwright.verification.verifier import Verifier

FORMAT = FileFormat("passwright-reproducer", 1, "reproducer's manifest")
MANIFEST, PIPELINE, INPUTS = "reproducer.json", "pipeline.txt", "inputs.npz"

_SHRUNK_UP_TO = 48
"""Above this many nodes, trying to drop each one would take longer than it is worth."""


class Reproducer(NamedTuple):
    model: Path
    pipeline: str
    inputs: Path
    tolerance: Tolerance


def write_reproducer(folder: StrPath, finding: Finding, runner: PassRunner) -> None:
    pipeline, verifier, dialect = Pipeline([finding.owner]), finding.verifier, runner.dialect

    def rewritten(cut: Any) -> Any:
        copy = dialect.with_unequal_dimensions(dialect.clone(cut), verifier.baseline.unequal_dimensions)
        return runner.run(pipeline, copy).model

    model, feed = _smallest(finding, rewritten)
    manifest = {
        "model": f"model{verifier.harness.suffix}",
        "culprit": {"step": finding.culprit.step, "node": finding.culprit.node},
        "reason": finding.culprit.reason,
        "tolerance": {"rtol": verifier.tolerance.rtol, "atol": verifier.tolerance.atol},
        "replay": "passwright replay FOLDER, with --plugin FILE.py for a step that is not built in",
    }
    with reproducer_folder(folder, FORMAT, manifest, [feed]) as scratch:
        dialect.save(model, scratch / f"model{verifier.harness.suffix}")
        (scratch / PIPELINE).write_text(f"{pipeline}\n", encoding="utf-8")


@contextlib.contextmanager
def reproducer_folder(
    folder: StrPath, kind: FileFormat, manifest: Mapping[str, object], feeds: Sequence[Values]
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


def _smallest(finding: Finding, rewrite: Callable[[Any], Any]) -> tuple[Any, Values]:
    verifier = finding.verifier
    if not verifier.samples:
        return finding.before, {}
    harness, culprit = verifier.harness.rewritten(finding.before), finding.culprit
    feed = verifier.samples[finding.feed].feed
    named = (number for number, op in enumerate(harness.view.ops) if op.name == culprit.node)
    centre, values = next(named, harness.maker(culprit.value or "")), feed | harness.values(feed)

    def shows_fault(members: Members) -> bool:
        try:
            cut, cut_feed = harness.cut(sorted(members), values)
            alone = Verifier(type(harness)(cut), Feeds([cut_feed], "derived"), None, verifier.tolerance)
            return alone.judge(rewrite(cut)).outcome == "different"
        except PasswrightError:
            return False  # the step did not find what it expects in so small a graph

    if centre is None:
        return finding.before, feed
    for members in _neighbourhoods(harness.view.predecessors, centre):
        if shows_fault(members):
            if len(members) <= _SHRUNK_UP_TO:
                for member in members[:0:-1]:
                    if shows_fault(fewer := [each for each in members if each != member]):
                        members = fewer
            return harness.cut(sorted(members), values)
    return finding.before, feed


def _neighbourhoods(predecessors: Edges, centre: int) -> Iterator[list[int]]:
    """The nodes within 0, 1, 2, 4, ... edges of the centre, nearest first."""
    successors, frontier, radius = reverse(predecessors), [centre], 0
    found = dict.fromkeys(frontier)
    while frontier:
        around = (other for node in frontier for other in (*predecessors[node], *successors[node]))
        near = dict.fromkeys(other for other in around if other not in found)
        if radius & (radius - 1) == 0 or not near:
            yield list(found)
        frontier, found, radius = list(near), found | near, radius + 1
