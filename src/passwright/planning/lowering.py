"""The search for chains of lowerings that turn refused nodes into ones that a backend takes. It serves both IRs."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar

from passwright.passes.context import Context
from passwright.passes.rules import Rule
from passwright.planning.assign import Target, assign
from passwright.planning.support import Support
from passwright.planning.view import GraphView

_MOST_NODES = 6000


class Trial(Protocol):
    """The nodes that a lowering would put in the place of one node. They are not yet part of the model."""

    def new_nodes(self) -> Iterator[Any]:
        """Each new node that needs a backend, in running order."""

    def adopt(self, node: Any, inner: Self) -> None:
        """Lower one of the new nodes in turn."""

    def sources(self) -> list[Any]:
        """The model's nodes whose outputs it reads."""

    def discard(self) -> None: ...


_T = TypeVar("_T", bound=Trial)


class ChainSearch(ABC, Generic[_T]):
    """Finds lowerings for one node, and for what those make in turn, depth first, until every new node is taken."""

    longest_chain: int

    def __init__(self) -> None:
        self._hopeless: set[Hashable] = set()

    @abstractmethod
    def lowerings_for(self, node: Any) -> Iterable[Rule]: ...

    @abstractmethod
    def try_rule(self, rule: Rule, node: Any) -> _T | None: ...

    @abstractmethod
    def takes(self, node: Any, lane: int) -> bool: ...

    @abstractmethod
    def signature(self, node: Any) -> tuple[Hashable, Hashable]:
        """The node's op, and a key that is equal for nodes whose searches must end alike."""

    def may_stay(self, node: Any) -> bool:
        """Whether a new node that is refused can run ahead on the fallback, where it cuts nothing."""
        return False

    def allows(self, rule: Rule, node: Any) -> bool:
        """Whether the lowering may be tried on the node."""
        return True

    def decline(self, rule: Rule, node: Any, reason: str) -> None:
        """Note why the lowering was not made, in case it is not made later either."""

    def chain(self, node: Any, lane: int, within: tuple[Hashable, ...] = ()) -> _T | None:
        """The first lowering of the node that the backend can have all of. `within` holds the ops being lowered."""
        op, key = self.signature(node)
        if len(within) >= self.longest_chain or op in within or (lane, within, key) in self._hopeless:
            return None
        for rule in self.lowerings_for(node):
            if (trial := self.follow(rule, node, lane, (*within, op))) is not None:
                return trial
        self._hopeless.add((lane, within, key))  # models repeat their layers
        return None

    def follow(self, rule: Rule, node: Any, lane: int, within: tuple[Hashable, ...]) -> _T | None:
        """Apply a lowering, and lower in turn each node of its result that is refused."""
        if not self.allows(rule, node) or (trial := self.try_rule(rule, node)) is None:
            return None
        for count, new in enumerate(trial.new_nodes()):
            if count < _MOST_NODES and self.takes(new, lane):
                continue
            inner = self.chain(new, lane, within) if count < _MOST_NODES else None
            if inner is not None:
                trial.adopt(new, inner)
            elif not self.may_stay(new):
                self.decline(rule, node, f"the backend refuses the {self.signature(new)[0]} that it makes")
                trial.discard()
                return None
        self.decline(rule, node, "no plan with fewer partitions needs it")
        return trial


class LoweringSearch(ChainSearch[_T]):
    """Lowers the nodes of a model that a target's backends refuse."""

    def __init__(self, view: GraphView, target: Target[Support], context: Context) -> None:
        """The target must be bound to the view."""
        super().__init__()
        self.view, self.target, self.context = view, target, context
        self._names = {op.node: op.name for op in view.ops}

    @abstractmethod
    def commit(self, trial: _T, node: Any, lane: int) -> bool:
        """Make for real the rewrites of a trial that was discarded. Return whether any was made."""

    def allows(self, rule: Rule, node: Any) -> bool:
        name = self._names.get(node)
        return rule.name not in self.context.skipped and not (name and self.context.forbids_call(rule.name, name))

    def decline(self, rule: Rule, node: Any, reason: str) -> None:
        if name := self._names.get(node):
            self.context.decline(rule.name, name, reason)

    def lower_needed(self) -> bool:
        """Of the refused nodes that could be lowered, lower those that a smaller plan needs."""
        assignment, ops = assign(self.view, self.target), self.view.ops
        current = len(assignment.scheduled(assignment.lanes)[1].partitions)
        if current <= 1:
            return False
        units, unit_of = assignment.units, {op.node: assignment.units.of[number] for number, op in enumerate(ops)}
        edges = [list(before) for before in units.predecessors]
        offers: dict[int, tuple[_T, int]] = {}
        for number in (number for number, objection in assignment.objections.items() if objection.missing):
            trial, lane = self._first_offer(ops[number].node)
            if trial is not None:
                # The replacement may read values that the node did not.
                sources = {unit_of[node] for node in trial.sources() if node in unit_of} - {units.of[number]}
                trial.discard()
                if all(source < units.of[number] for source in sources):
                    edges[units.of[number]] += sources
                    offers[number] = trial, lane
        hopeful = dataclasses.replace(assignment, units=units._replace(predecessors=edges))
        chosen = sorted(hopeful.worth_lowering({number: lane for number, (_, lane) in offers.items()}))
        lanes = list(assignment.lanes)
        for number in chosen:
            lanes[units.of[number]] = offers[number][1]
        if len(hopeful.scheduled(lanes)[1].partitions) >= current:
            return False
        return sum(self.commit(offers[number][0], ops[number].node, offers[number][1]) for number in chosen) > 0

    def lower_all(self) -> bool:
        """Lower every refused node that can be, whether or not that spares a partition."""
        changed = False
        for number, objection in assign(self.view, self.target).objections.items():
            node = self.view.ops[number].node
            trial, lane = self._first_offer(node) if objection.missing and node.graph is not None else (None, 0)
            if trial is not None:
                trial.discard()
                changed |= self.commit(trial, node, lane)
        return changed

    def _first_offer(self, node: Any) -> tuple[_T | None, int]:
        trials = ((self.chain(node, lane), lane) for lane in range(len(self.target.backends)))
        return next((pair for pair in trials if pair[0] is not None), (None, 0))
