"""The instrument behind `--why`."""

from typing import Any

from passwright.passes.instrument import Instrument, Step


class Why(Instrument):
    """Why a rule did not fire: `reasons` holds one for each node that its last run left alone, by the node's name."""

    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.reasons: dict[str, str] = {}
        self._outdated = False

    def wants_reasons(self, rule: str) -> bool:
        return rule == self.rule

    def declined(self, rule: str, node: str, reason: str) -> None:
        if self._outdated:
            self.reasons, self._outdated = {}, False
        self.reasons[node] = reason

    def after(self, step: Step, model: Any) -> None:
        if step.node is None:
            self._outdated = True
        else:
            self.reasons.pop(step.node, None)
