"""A reproducer: the smallest cut-out graph on which a step goes wrong, in a folder that one command replays."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from passwright.errors import PasswrightError
from passwright.files import StrPath, atomic_folder, read_text
from passwright.formats import Format
from passwright.passes.pipeline import Pipeline
from passwright.verification.blame import Conviction
from passwright.verification.compare import Tolerance
from passwright.verification.feeds import write_npz
from passwright.verification.harness import Harness, Link, Values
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


def write_reproducer(
    folder: StrPath, conviction: Conviction, verifier: Verifier, replay: Replay, save: Callable[[Any, Path], None]
) -> None:
    pipeline = Pipeline([conviction.owner])
    model, feed = _smallest(conviction, verifier, lambda cut: replay(pipeline, cut))
    manifest = {
        "model": f"model{verifier.harness.suffix}",
        "culprit": {"step": conviction.culprit.step, "node": conviction.culprit.node},
        "reason": conviction.culprit.reason,
        "tolerance": {"rtol": verifier.tolerance.rtol, "atol": verifier.tolerance.atol},
        "replay": "passwright replay FOLDER, with --plugin FILE.py for a step that is not built in",
    }
    with atomic_folder(folder) as scratch:
        save(model, scratch / f"model{verifier.harness.suffix}")
        write_npz(scratch / INPUTS, feed)
        (scratch / PIPELINE).write_text(f"{pipeline}\n", encoding="utf-8")
        FORMAT.write(scratch / MANIFEST, manifest)


def read_reproducer(folder: StrPath) -> Reproducer:
    path = Path(folder)
    with FORMAT.reading(path / MANIFEST) as manifest:
        model, tolerance = path / Path(manifest["model"]).name, Tolerance(**manifest["tolerance"])
    return Reproducer(model, read_text(path / PIPELINE), path / INPUTS, tolerance)


def _smallest(conviction: Conviction, verifier: Verifier, rewrite: Callable[[Any], Any]) -> tuple[Any, Values]:
    harness, whole = verifier.harness, conviction.before
    if not verifier.feeds:
        return whole, {}
    feed = verifier.feeds[conviction.feed]
    links, culprit = harness.links(whole), conviction.culprit
    centre = [link for link in links if link.name == culprit.node] or [x for x in links if culprit.value in x.makes]
    values = feed | harness.values(whole, feed)

    def shows_fault(nodes: Collection[str]) -> bool:
        kind: Callable[[Any], Harness] = type(harness)
        try:
            cut, cut_feed = harness.cut(whole, nodes, values)
            return Verifier(kind(cut), cut_feed, None, verifier.tolerance).judge(rewrite(cut)).outcome == "different"
        except PasswrightError:
            return False  # the step did not find what it expects in so small a graph

    for nodes in _neighbourhoods(links, centre):
        if shows_fault(nodes):
            for name in nodes[:0:-1] if len(nodes) <= _SHRUNK_UP_TO else ():
                if shows_fault(fewer := [each for each in nodes if each != name]):
                    nodes = fewer
            return harness.cut(whole, nodes, values)
    return whole, feed


def _neighbourhoods(links: Sequence[Link], centre: Sequence[Link]) -> Iterator[list[str]]:
    """The nodes within 0, 1, 2, 4, ... edges of the centre, nearest first."""
    makers = {value: link.name for link in links for value in link.makes}
    neighbours: dict[str, list[str]] = {link.name: [] for link in links}
    for link in links:
        for maker in (makers[value] for value in link.reads if value in makers):
            neighbours[link.name].append(maker)
            neighbours[maker].append(link.name)
    frontier = [link.name for link in centre[:1]]
    found, radius = dict.fromkeys(frontier), 0
    while frontier:
        near = dict.fromkeys(other for name in frontier for other in neighbours[name] if other not in found)
        if radius & (radius - 1) == 0 or not near:
            yield list(found)
        frontier, found, radius = list(near), found | near, radius + 1
