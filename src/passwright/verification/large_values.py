"""Trying a rewrite on values so large that a careless formula overflows.

Out there, right formulas round very differently, and the original may be the one that overflows. So only a gross error
counts, and only where the original keeps its own values finite.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from passwright.verification.executable import Values
from passwright.verification.harness import Harness
from passwright.verification.inputs import edges
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.tolerance import Tolerance, differences, is_float
from passwright.verification.verdict import Verification
from passwright.verification.verifier import Verifier

_MAGNITUDES = (100, 1000)
"""An exponential overflows from 89 on in float32, and from 710 on in float64."""
_GROSS = 0.05
"""The share of the largest output that an error must exceed. It is the tolerance of the coarsest float, bfloat16."""


def on_large_values(verifier: Verifier, model: Any) -> tuple[Verifier, Verification] | None:
    """Find large inputs on which a model is far from the original. Returns their verifier and its verdict, or None."""
    original = verifier.harness
    if original.sizes_follow_values():
        return None
    ordinary = max((feed for feed, _ in verifier.samples.ordinary), key=lambda feed: sum(map(np.size, feed.values())))
    for feed, tolerance in list(_suspects(verifier, model, ordinary)):
        if _overflows(original, feed, ordinary):
            continue
        strict = Verifier(original, Feeds([feed], "derived"), None, tolerance, original.timeout)
        if (verdict := strict.judge(model)).outcome == "different":
            return strict, Verification("different", f"{verdict.reason}, on large inputs")
    return None


def _suspects(verifier: Verifier, model: Any, ordinary: Values) -> Iterator[tuple[Values, Tolerance]]:
    """Yield the large feeds on which the model fails or differs grossly, each with the tolerance that it misses."""
    original = verifier.harness
    feeds = [feed for least in _MAGNITUDES for feed in edges.beyond(ordinary, original.inputs, least)]
    if not feeds:
        return
    with original.load() as run_original, original.rewritten(model).load() as run:
        for feed in feeds:
            try:
                expected = run_original(feed)
            except Exception:  # the original does not take such values
                continue
            tolerance, is_close = _gross(expected, verifier.tolerance), False
            with contextlib.suppress(Exception):  # the verifier reports a failure
                is_close = not any(differences(expected, run(feed), tolerance))
            if not is_close:
                yield feed, tolerance


def _gross(expected: Values, usual: Tolerance) -> Tolerance:
    """Make the tolerance for these outputs. Those that vanish are judged against 1, as they have no right digit."""
    peaks = [float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in _floats(expected).values()]
    share = max(_GROSS, usual.rtol or 0)
    return Tolerance(share, max(share * max([1.0, *peaks]), usual.atol or 0))


def _overflows(original: Harness, large: Values, ordinary: Values) -> bool:
    """Whether some value inside the original has more NaNs and infinities than it has on the ordinary feed."""

    def non_finite(feed: Values) -> dict[str, int]:
        return {name: int(np.sum(~np.isfinite(array))) for name, array in _floats(original.values(feed)).items()}

    usual = non_finite(ordinary)
    return any(count > usual.get(name, 0) for name, count in non_finite(large).items())


def _floats(values: Values) -> Values:
    return {name: each for name, each in values.items() if isinstance(each, np.ndarray) and is_float(each.dtype)}
