"""One input on which an inexact model is judged, with what the original makes of it."""

import hashlib
import pickle
from typing import Literal, NamedTuple

import numpy as np

from passwright.verification.executable import Values

HELD_OUT = "held out"
"""The name of the group of the samples that calibration does not see."""


class Case(NamedTuple):
    feed: Values
    expected: Values
    """What the original makes of the feed."""
    description: str
    kind: Literal["sample", "step", "run", "variation", "made up", "edge"] = "sample"
    """A "step" is one of a sequence, from the original's own state. In a "run", the state is the inexact model's.
    What is "made up" may be unlike the user's inputs, so it only counts toward the bound on the next error."""
    is_faint: bool = False
    """Whether its outputs may be much smaller than a sample's."""
    is_held_out: bool = False
    """Whether it is kept from calibration, so that some error is measured on inputs that no choice has seen."""
    slack: float = 1
    """For an input that no user brings, how many budgets it may err by before it counts as overflowed or clipped."""
    variation: str = ""
    gain: float = 1
    """For a quieter variation, how loud it is beside the samples."""
    is_for_ranking: bool = False
    """Whether it is the sample that choices are compared on, from which calibration derives no more inputs."""

    @property
    def is_edge(self) -> bool:
        """Whether its outputs may be unlike any sample's."""
        return self.kind in ("run", "edge")

    @property
    def is_sample(self) -> bool:
        return self.kind in ("sample", "step")

    @property
    def group(self) -> str:
        """The name that it shares with the cases that are drawn alike. An edge case has none."""
        if self.is_sample:
            return HELD_OUT if self.is_held_out else "sample"
        return self.variation if self.kind in ("edge", "variation") else self.variation or self.kind


def step_description(number: int) -> str:
    return f"step {number + 1} of a sequence"


def feed_digest(feed: Values) -> bytes:
    """Equal for equal feeds, however they were read."""
    digest = hashlib.sha256()
    for name, value in sorted(feed.items()):
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind != "O"
        digest.update(f"{name} {value.shape}".encode() + value.tobytes() if is_plain else pickle.dumps((name, value)))
    return digest.digest()
