"""Plans as versioned JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from passwright.base.errors import InputError
from passwright.base.file_formats import FileFormat, checked
from passwright.base.files import StrPath
from passwright.planning.assign import Assignment, Objection
from passwright.planning.placement import Placement
from passwright.planning.ranking import Gain
from passwright.planning.scheduling.groups import contract
from passwright.planning.scheduling.schedule import FALLBACK
from passwright.planning.support import Support
from passwright.planning.view import GraphView

FORMAT = FileFormat("passwright-plan", 1, "plan")


class Placements(NamedTuple):
    """That of a graph, and by name those of its bodies."""

    own: Placement
    inner: Mapping[str, "Placements"]


def save_plan(placements: Placements, path: StrPath) -> None:
    FORMAT.write(path, _document(placements))


def _document(placements: Placements) -> dict[str, Any]:
    plan = placements.own

    def entry(node: int) -> dict[str, Any]:
        found = plan.objections.get(node)
        why = {"reason": found.reason, "missing": sorted(found.missing)} if found else {}
        return {"index": node, "name": plan.view.ops[node].name, **why}

    segments = [{"backend": segment.backend, "nodes": list(map(entry, segment.members))} for segment in plan.segments]
    document: dict[str, Any] = {"graph": plan.view.signature, "stages": segments}
    if len(set(plan.backends)) > 1 or plan.assignment.minimize:  # only the backends could tell these again
        document |= {"ranking": plan.ranking, "much_fewer": plan.much_fewer}
    if placements.inner:
        document["bodies"] = {name: _document(each) for name, each in placements.inner.items()}
    return document


def read_plan(path: StrPath, view: GraphView) -> Placements:
    def read(document: dict[str, Any], view: GraphView) -> Placements:
        if document["graph"] != view.signature:
            raise InputError(f"the plan {path} was made for another graph; partition this model to get one that fits")
        plan = _rebuilt(document["stages"], view)
        if "ranking" in document:
            plan.ranking = checked(document["ranking"], list[Gain])
            plan.much_fewer = checked(document["much_fewer"], tuple[int, int] | None)
        bodies = {name: body for node in plan.objections for name, body in view.bodies(node).items()}
        return Placements(plan, {name: read(each, bodies[name]) for name, each in document.get("bodies", {}).items()})

    with FORMAT.reading(path) as document:
        return read(document, view)


def _rebuilt(segments: list[dict[str, Any]], view: GraphView) -> Placement:
    placed: list[tuple[int, int]] = []
    backends: list[str] = []
    objections: dict[int, Objection] = {}
    for segment in segments:
        if segment["backend"] is not None:
            backends.append(Support().named(segment["backend"]).name)
        for entry in segment["nodes"]:
            placed.append((entry["index"], 2 * len(backends) - (segment["backend"] is not None)))
            if segment["backend"] is None:
                objections[int(entry["index"])] = Objection(str(entry["reason"]), frozenset(map(str, entry["missing"])))
    if [node for node, _ in sorted(placed)] != list(range(len(view.ops))):
        raise ValueError("it must place each node once")
    slots = [slot for _, slot in sorted(placed)]
    for node, before in enumerate(view.predecessors):
        if any(slots[other] > slots[node] for other in before):
            raise ValueError(f"it runs '{view.ops[node].name}' before a node that it depends on")
    lanes = [backends.index(backends[slot // 2]) if slot % 2 else FALLBACK for slot in slots]
    objections = dict(sorted(objections.items()))
    return Placement(view, slots, backends, objections, Assignment(contract(view.predecessors, ()), lanes, objections))
