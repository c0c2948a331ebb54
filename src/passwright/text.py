"""Small helpers for the messages that people read."""

import difflib
from collections.abc import Iterable


def printable(text: object) -> str:
    """Escape control and bidi characters, so that a model's names can't drive a terminal, or forge or reorder text."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def first_line(error: BaseException, limit: int = 300) -> str:
    """What another library's exception says, short enough to quote in a sentence of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if len(line) <= limit else line[:limit] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    spelled = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), spelled, n=1)
    return f"; did you mean '{spelled[nearest[0]]}'?" if nearest else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
