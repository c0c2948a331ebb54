"""Timing a model for the public functions that plan or split by time."""

import dataclasses
from typing import Any

from passwright.backends.device import Device
from passwright.base.errors import InputError
from passwright.planning.assign import Target
from passwright.planning.view import GraphView
from passwright.running.checking import Checker, Settings
from passwright.running.costs import fallback_seconds, measured_costs
from passwright.running.engine import Engine, harness_for
from passwright.verification.executable import Values
from passwright.verification.inputs.feeds import read_feeds
from passwright.verification.verifier import Verifier


def with_costs(target: Target[Device], view: GraphView, inputs: object) -> Target[Device]:
    """The target, with the costs of the view's nodes on the first of the given or generated inputs."""
    checker, feed = _prepared(view, Settings(target), inputs)
    return dataclasses.replace(target, costs=measured_costs(checker, [feed]))


def node_seconds(view: GraphView, inputs: object) -> dict[Any, float]:
    """The time of each of the view's nodes, on one thread of the fallback."""
    checker, feed = _prepared(view, Settings(Target([]), threads=1, check=False), inputs)
    return dict(zip((op.node for op in view.ops), fallback_seconds(checker, feed)))


def _prepared(view: GraphView, settings: Settings, inputs: object) -> tuple[Checker, Values]:
    harness = harness_for(view.model)
    if not (verifier := Verifier(harness, read_feeds(inputs, harness))).samples:
        raise InputError(f"the model can't be timed: {verifier.baseline.doubt}")
    checker = Engine(harness, settings).checker(verifier.samples[0].feed)
    if [op.type for op in checker.handover.view.ops] != [op.type for op in view.ops]:
        raise InputError("a model that is fused, writes in place or takes bfloat16 can't be timed node by node")
    return checker, checker.handover.harness.arguments(verifier.samples[0].feed)
