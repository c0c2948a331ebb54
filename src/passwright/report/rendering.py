"""Fill in the templates, so that whatever comes from a model stays text."""

import functools
import math
import re
from collections.abc import Iterable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from passwright.base.wording import byte_size, counted, error_figure, percent, printable
from passwright.report.scatter import scatter


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def packaged(*path: str) -> str:
    return resources.files("passwright.report").joinpath(*path).read_text(encoding="utf-8")


def _breakable(name: str) -> Markup:
    """A long name breaks after a separator, and not within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[/._:])(?=[^/._:])", printable(name)))


def _format_in_words(name: str) -> str:
    if not (found := re.fullmatch(r"w([\d+]+)a(\d+)(?:b(\d+))?", name)):
        return "not quantised" if "float" in name else "a kernel of the runtime's own"
    weights, activations, block = found.groups()
    stored = "16-bit weights in two tables of bytes" if "+" in weights else f"{weights}-bit weights"
    stored += f" with a scale for each {block}" if block else ""
    return f"{stored}, and {'float' if activations == '32' else f'{activations}-bit'} activations"


def duration(seconds: float) -> str:
    return "<1 ms" if seconds < 0.001 else f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def _greatest_error(rows: Iterable[Any]) -> float:
    """What the bars of a table are drawn against. An infinite error fills its bar."""
    return max((row.error for row in rows if 0 < row.error < math.inf), default=1)


def _finalized(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: packaged("templates", name)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalized,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=byte_size, counted=counted, duration=duration, percent=percent, scatter=scatter)
    environment.filters.update(figure="{:,}".format, error=error_figure, greatest_error=_greatest_error)
    environment.filters.update(breakable=_breakable, format_in_words=_format_in_words)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
