"""Exports that are imported on first use, which keeps the child process small and quick to start."""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any


def lazy_exports(
    package: str, names_by_module: Mapping[str, str], packages: Collection[str] = ()
) -> Callable[[str], Any]:
    """The `__getattr__` of a package that offers these names of its modules, and these subpackages."""
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def find(name: str) -> Any:
        if name in packages:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
