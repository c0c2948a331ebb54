"""The names that pipeline text may use: built in, from installed packages, and from plugins."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from passwright.base.entry_points import installed, load_installed
from passwright.base.errors import InputError, first_line
from passwright.base.files import StrPath, read_text
from passwright.base.wording import snake_case, suggestion
from passwright.passes.base import Pass, adopter_of, as_pass
from passwright.passes.dialect import dialect_named
from passwright.passes.rules import Rule


class Catalog:
    """Maps names to passes, pass classes and functions. A plugin's name hides a built-in one."""

    def __init__(self, ir: str, plugins: Iterable[object] = ()) -> None:
        self._ir = ir
        self._known = dict(dialect_named(ir).builtins())
        for plugin in plugins:
            self._known.update(_offered(load_plugin(plugin) if isinstance(plugin, str | os.PathLike) else plugin))

    def find(self, name: str) -> object:
        if name in self._known:
            return self._known[name]
        known = self.entries()
        if name not in known:
            hint = suggestion(name, known) or "; `passwright passes` lists them, and --plugin adds your own"
            raise InputError(f"unknown pass '{name}'{hint}")
        return known[name]

    def entries(self) -> dict[str, object]:
        installed = self._installed("lowerings", "lowering") | self._installed("passes", "pass")
        return self._known | installed | dict(dialect_named(self._ir).lowerings()) | self._known

    def lowerings(self) -> list[Rule]:
        """Those that plugins and installed packages add."""
        built_in = [entry for _, entry in dialect_named(self._ir).builtins()]
        offered = (self._installed("lowerings", "lowering") | self._known).values()
        rules = [each for each in offered if isinstance(each, Rule) and each not in built_in]
        return [each for each in rules if each.is_lowering and each.ir == self._ir]

    def _installed(self, group: str, noun: str) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, point in installed(group).items():
            loaded = load_installed(point, noun)
            found.update(_offered(loaded) if isinstance(loaded, ModuleType) else [(name, loaded)])
        return {name: entry for name, entry in found.items() if getattr(entry, "ir", self._ir) == self._ir}


def members(module: ModuleType) -> Iterator[tuple[str, object]]:
    """The passes and rules that a module holds, and the pass classes that it defines, in order."""
    for variable, member in vars(module).items():
        if variable.startswith("_"):
            continue
        if isinstance(member, Pass):
            yield variable if hasattr(member, "passes") else member.name, member
        elif isinstance(member, type) and issubclass(member, Pass) and member.__module__ == module.__name__:
            yield snake_case(variable), member


def load_plugin(path: StrPath) -> ModuleType:
    """Run a Python file as a module."""
    module = ModuleType(f"passwright_plugin_{Path(path).stem}")
    module.__file__ = os.fspath(path)
    source = read_text(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up by name
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"the plugin {path} does not load: {type(error).__name__}: {first_line(error)}") from error
    return module


def function_named(text: str) -> Callable[..., Any]:
    """Load the function that `FILE.py:FUNCTION` names."""
    path, _, name = text.rpartition(":")
    if not path or not name.isidentifier():
        raise InputError(f"name a function as FILE.py:FUNCTION, not as {text!r}")
    functions: dict[str, Callable[..., Any]] = {
        k: each for k, each in vars(load_plugin(path)).items() if callable(each)
    }
    if name not in functions:
        raise InputError(f"{path} has no function '{name}'{suggestion(name, functions)}")
    return functions[name]


def _offered(plugin: object) -> Iterator[tuple[str, object]]:
    if isinstance(plugin, ModuleType):
        for variable, member in vars(plugin).items():
            if variable.startswith("_"):
                continue
            own_function = inspect.isfunction(member) and member.__module__ == plugin.__name__
            foreign_pass = callable(member) and not isinstance(member, type) and hasattr(member, "ensures")
            if own_function or foreign_pass:
                yield variable, member
            elif adopt := adopter_of(member):
                yield from dict.fromkeys((variable, (adopted := adopt(member)).name), adopted).items()
        yield from members(plugin)
    elif isinstance(plugin, type):
        yield snake_case(plugin.__name__), plugin
    else:
        yield as_pass(plugin).name, plugin


def rules_in(topics: Iterable[ModuleType]) -> list[Rule]:
    """The rules of these modules, in order, with their default options."""
    found = (member for topic in topics for _, member in members(topic))
    return [rule for each in found if isinstance(rule := each() if isinstance(each, type) else each, Rule)]
