"""Helpers for names, and for the messages that people read."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """Escape control and bidi characters, so that a model's names can't drive a terminal, or forge or reorder text."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def nearest(word: str, known: Iterable[str]) -> list[str]:
    """The three names that are most like the word, however unlike it they are."""
    return difflib.get_close_matches(word, list(known), 3, cutoff=0)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    spelled = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spelled, n=1)
    return f"; did you mean '{spelled[close[0]]}'?" if close else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def percent(share: float) -> str:
    """Rounded, but never to all or nothing."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def listed(items: Sequence[str], limit: int | None) -> str:
    if limit is None or len(items) <= limit:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit:,} more"


def error_figure(error: float) -> str:
    """Format an error for a table. One that was not measured is blank."""
    if math.isnan(error):
        return ""
    return "infinite" if math.isinf(error) else f"{error:.2g}"
