"""A plan in words."""

import itertools
from collections import Counter
from collections.abc import Iterator

from passwright.base.wording import byte_size, counted, listed, percent, printable
from passwright.planning.placement import Placement
from passwright.planning.ranking import Gain
from passwright.planning.scheduling import transfer_cost
from passwright.planning.view import OUTSIDE, Op

HELPS_TO_KEEP_OFF = "it was added to keep another node off the device"


def headline(plan: Placement) -> str:
    count, backends = len(plan.partition_segments), dict.fromkeys(plan.backends)
    where = f" on {', '.join(backends)}" if backends else ""
    bound = f" (lower bound {plan.lower_bound})" if len(backends) > 1 else ""
    covered = len(plan.slots) - len(plan.objections)
    time = "" if plan.predicted_seconds is None else f", predicted to take {plan.predicted_seconds * 1000:,.3f} ms"
    return f"{counted(count, 'partition')}{where}{bound}, with {covered:,} of {counted(len(plan.slots), 'node')}{time}"


def remedies(plan: Placement) -> list[str]:
    """What the user can do about the nodes on the fallback."""
    refused = [(plan.view.ops[node], reason) for node, (reason, _) in plan.objections.items()]
    if plan.backends:
        refused = [(op, reason) for op, reason in refused if "dynamic shape" in reason]
    names = list(dict.fromkeys(name for op, _ in refused for name in op.dynamic_dimensions()))
    return [f"the model has dynamic sizes; set {listed(names, 6)} with --dim or --fix-shape"] if names else []


def notes(plan: Placement) -> list[str]:
    return [*plan.view.cautions(), *remedies(plan), *([] if plan.much_fewer is None else [toward_fewer(plan)])]


def toward_fewer(plan: Placement) -> str:
    assert plan.much_fewer is not None
    count, left = plan.much_fewer
    better = f"{counted(count, 'partition')}, with {counted(left, 'node')} on the fallback"
    return f"nodes were placed by priority; --minimize partitions would give {better}"


def shares_of_work(plan: Placement) -> str:
    work = Counter[str]()
    for backend, members in plan.segments:
        work[backend or "the CPU"] += sum(map(plan.view.work, members))
    return ", ".join(f"{percent(amount / (work.total() or 1))} on {name}" for name, amount in work.most_common())


def largest_transfer(plan: Placement) -> str | None:
    """In words, the largest value that enters or leaves a partition."""
    crossing = [flow for flow in plan.view.flows() if len(set(transfer_cost.places(flow, plan.slots))) > 1]
    if not crossing:
        return None
    flow = max(crossing, key=lambda each: plan.view.nbytes(each.value))
    maker = "an input" if flow.producer == OUTSIDE else f"the result of '{plan.view.ops[flow.producer].name}'"
    total, largest = byte_size(plan.boundary_bytes), byte_size(plan.view.nbytes(flow.value))
    return f"about {total} a run; the largest is {largest}, {maker}"


def describe(plan: Placement, limit: int | None) -> str:
    parts = [f"{headline(plan)}; about {byte_size(plan.boundary_bytes)} cross boundaries", *lists(plan, limit)]
    return "\n\n".join([*parts, *(printable(f"Note: {note}") for note in notes(plan))])


def lists(plan: Placement, limit: int | None) -> Iterator[str]:
    """The partitions, the refusals and the ops to support next, each as a paragraph."""
    reasons: dict[str, list[Op]] = {}
    for node, (reason, _) in plan.objections.items():
        reasons.setdefault(reason, []).append(plan.view.ops[node])
    refused = sorted(reasons.items(), key=lambda item: -len(item[1]))

    def paragraph(title: str, rows: Iterator[str], count: int) -> str:
        more = [f"... and {count - limit:,} more"] if limit is not None and count > limit else []
        return "\n  ".join(map(printable, [f"{title}:", *itertools.islice(rows, limit), *more]))

    if partitions := len(plan.partition_segments):
        yield paragraph("Partitions", _partition_rows(plan), partitions)
    if refused:
        yield paragraph("On the fallback", (_refusal_row(reason, ops, limit) for reason, ops in refused), len(refused))
    if gains := plan.ranking:
        title = "Support next, on the first backend" if plan.assignment.minimize else "Support next"
        yield paragraph(title, (advice(gain, partitions) for gain in gains), len(gains))


def _refusal_row(reason: str, ops: list[Op], limit: int | None) -> str:
    """Describe the nodes that share a reason, which is given once however many op types it holds for."""
    types = [each for each in dict.fromkeys(op.type for op in ops) if each not in reason]
    nodes = listed([op.name for op in ops], limit and 2)
    return f"{listed(types, limit and 4)}: {reason}: {nodes}" if types else f"{reason}: {nodes}"


def advice(gain: Gain, current: int) -> str:
    return f"support {' and '.join(gain.ops)} and {current:,} partitions become {gain.partitions:,}"


def _partition_rows(plan: Placement) -> Iterator[str]:
    ops = plan.view.ops
    for number, (backend, members) in enumerate(plan.segments[at] for at in plan.partition_segments):
        row = f"{number}: {counted(sum(len(plan.view.nodes(member)) for member in members), 'node')} on {backend}"
        if number + 1 < len(plan.partition_segments) and (path := plan.path_between(number, number + 1)):
            between = [f"{ops[node].type} '{ops[node].name}'" for node in path[1:-1]]
            row += f", kept from the next by {listed(between, 3)}"
        yield row
