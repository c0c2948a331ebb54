"""Finding the passes, lowerings, tables and backends that installed packages offer."""

from typing import Any

from passwright.base.errors import InputError, first_line


def installed(group: str) -> dict[str, Any]:
    """The entry points in the group `passwright.<group>`, by name."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=f"passwright.{group}")}


def load_installed(point: Any, noun: str) -> Any:
    try:
        return point.load()
    except Exception as error:
        raise InputError(f"the installed {noun} '{point.name}' does not load: {first_line(error)}") from error
