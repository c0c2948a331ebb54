"""The error budget: a metric and its limit."""

import math
from typing import NamedTuple

from passwright.base.errors import InputError
from passwright.measuring import policy
from passwright.measuring.metrics import ErrorFunction, cosine_distance, probability_shift, top_disagreement


class Budget(NamedTuple):
    limit: float = policy.DEFAULT_MAX_ERROR
    unit: str = "l2"
    """What the limit and the errors are in."""
    function: ErrorFunction | None = None
    """None for the L2 distance, by which the parts of an output are judged apart."""
    is_pooled: bool = False
    """Whether the mean over the samples counts, and not the worst."""

    @property
    def l2_limit(self) -> float:
        """The L2 error that it allows. A limit in a unit that says nothing of that error gets the default one."""
        if self.function is cosine_distance:
            return math.sqrt(2 * self.limit)
        return self.limit if self.function is None else policy.DEFAULT_MAX_ERROR

    @property
    def tie_width(self) -> float:
        """The share of their spread by which two scores may differ and be tied."""
        return min(self.l2_limit, policy.WIDEST_TIE)


def budget_from(metric: str | ErrorFunction | None, max_error: float | None) -> Budget:
    """Read the options of these names."""
    if max_error is not None and not max_error > 0:
        raise InputError(f"the error budget must be a positive number, such as 0.02, not {max_error}")
    if metric is None or callable(metric):
        unit = "l2" if metric is None else getattr(metric, "__name__", "your function")
        return Budget(max_error or policy.DEFAULT_MAX_ERROR, unit, metric)
    if max_error is not None:
        raise InputError(f"the metric '{metric}' is a budget already, so it takes no --max-error")
    name, _, number = (part.strip() for part in metric.lower().partition("="))
    try:
        least = float(number.removesuffix("db"))
    except ValueError:
        least = math.nan
    if name == "snr" and math.isfinite(least):
        return Budget(10 ** (-least / 20))
    if name == "cosine" and 0 < least < 1:
        return Budget(1 - least, "1 - cosine", cosine_distance)
    if name == "top1" and 0 < least <= 1:
        return Budget(1 - least, "changed top choices", top_disagreement, is_pooled=True)
    if name == "probability" and 0 < least < 1:
        return Budget(least, "in a probability", probability_shift)
    raise InputError(f"write the metric as cosine=0.999, snr=30, top1=0.95 or probability=0.02, not {metric!r}")
