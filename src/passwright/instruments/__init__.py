"""Instruments that watch the steps of a run. Pass them to a pipeline or to `optimize`."""

from passwright.instruments.checks import Audit, Checks
from passwright.instruments.measures import Diffs, NodeCounts, Timing
from passwright.instruments.why import Why
from passwright.passes.instrument import Instrument, Step

__all__ = ["Audit", "Checks", "Diffs", "Instrument", "NodeCounts", "Step", "Timing", "Why"]
