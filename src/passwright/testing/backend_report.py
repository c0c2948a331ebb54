"""What `check_backend` found, and the support table that follows from it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.base.files import StrPath, write_text
from passwright.base.wording import counted, printable
from passwright.planning.tables.reader import VERSION
from passwright.running.faults import Fault
from passwright.testing.probes.probe import Probe, ValueKind


class FailedProbe(NamedTuple):
    """A probe that the backend claims, and then refuses, crashes on or miscomputes."""

    probe: Probe
    """Its `ops`, `dtype`, `rank` and `setting`."""
    values: ValueKind
    """The first kind of input on which it failed: "ordinary", "edge" or "non-finite"."""
    fault: Fault

    def __str__(self) -> str:
        shown = f"; see {self.fault.reproducer}" if self.fault.reproducer else ""
        return printable(f"{self.probe}, on {self.values} values: {self.fault.reason}{shown}")


class NodeKind(NamedTuple):
    """One node, as a support table sees it."""

    op: str
    dtypes: tuple[str, ...]
    ranks: frozenset[int]


@dataclass(frozen=True, repr=False)
class BackendReport:
    """True if there are no findings, so a test can assert it."""

    backend: str
    tried: int
    """How many probes the backend was asked about."""
    findings: Sequence[FailedProbe]
    passed: Mapping[Probe, Sequence[NodeKind]]
    """The probes that it claims and gets right, with their nodes."""

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        claimed, wrong = len(self.passed) + len(self.findings), len(self.findings)
        headline = f"{self.backend} claims {claimed} of {counted(self.tried, 'probe')}, and fails on {wrong}"
        return "\n  ".join([headline, *map(str, self.findings)])

    def write_table(self, path: StrPath) -> None:
        """Write a TOML support table of the single ops that passed. Each dtype gets the ranks that float32 has.

        An op that fails only once an attribute is changed is left out, as the table would allow every attribute.
        """
        failed = [each.probe for each in self.findings if each.probe.setting]
        unsound = {probe.ops for probe in failed if probe._replace(setting="") in self.passed}
        usual = {probe: nodes for probe, nodes in self.passed.items() if not probe.setting and probe.ops not in unsound}
        singles = [(probe, nodes[0]) for probe, nodes in usual.items() if len(probe.ops) == len(nodes) == 1]
        if not singles:
            raise InputError(f"{self.backend} got no op right, so there is nothing to put in a table")
        ranks: dict[tuple[str, tuple[str, ...]], set[int]] = {}
        for _, form in singles:
            in_float32 = [each.ranks for probe, each in singles if each.op == form.op and probe.dtype == "float32"]
            ranks.setdefault((form.op, form.dtypes), set()).update(form.ranks, *in_float32)
        ops = sorted({op for op, _ in ranks})
        sections = [f"version = {VERSION}\nname = {json.dumps(self.backend)}\nops = {json.dumps(ops)}\n"]
        for (op, dtypes), allowed in sorted(ranks.items()):
            sections.append(f"[[op.{json.dumps(op)}]]\ndtypes = {json.dumps(dtypes)}\nranks = {sorted(allowed)}\n")
        write_text(path, "\n".join(sections))
