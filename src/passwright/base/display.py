"""Lets results display in a notebook without importing the report, which imports them."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayable:
    render_html: ClassVar[Callable[[Any], str]]
    """Set when passwright is imported."""

    def _repr_html_(self) -> str:
        return self.render_html()
