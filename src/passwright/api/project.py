"""`build`: each target of a project file, unless it is up to date."""

import dataclasses
import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from passwright.api import jobs, sourcing
from passwright.api.models import files_of
from passwright.api.options import CompileOptions, OptimizeOptions, path_beside
from passwright.api.outcome import MISSES, Outcome, outcome_of
from passwright.backends import cache
from passwright.backends.targets import devices_from
from passwright.base.errors import InputError
from passwright.base.file_formats import checked
from passwright.base.files import StrPath, contents_digest, read_text, writing_to
from passwright.base.files_in_use import inputs_protected, note_input, note_output
from passwright.base.progress import in_phase
from passwright.base.wording import as_names, suggestion
from passwright.sources.hub import Source, source_of

_VERSION = 1
_NAMES = str | list[str]
_TYPES: dict[str, object] = {
    **dict.fromkeys(("B", "FILE.py", "LIBRARY", "NAME", "NAMES", "PATH", "PATTERN", "VALUE"), _NAMES),
    **dict.fromkeys(("E", "SECONDS", "X"), float),
    **dict.fromkeys(("OLD=NEW", "OUT=IN", "PATTERN=B"), dict[str, str]),
    "A,B": list[list[str]],
    "N": int,
    "NAME=1,3,224,224": dict[str, list[int]],
    "NAME=LOW,HIGH": dict[str, tuple[float, float]],
    "NAME=N,3,224,224": dict[str, list[int | str]],
    "NAME=SIZE": dict[str, int | list[int]],
    "NAME=VALUE": dict[str, Any],
    "X,Y,Z": list[float],
}
"""By the placeholder in an option's usage, its type in the file. Any other placeholder stands for text."""
_READ, _WRITTEN = (
    ("model", "inputs", "plugins", "preprocess", "custom_ops", "recipe"),
    ("output", "save_recipe", "reproducer"),
)
"""The options that are paths."""
_Settings = dict[str, Any]


class BuiltTarget(msgspec.Struct, frozen=True, kw_only=True):
    """How one target of a project went."""

    name: str
    level: Literal["pass", "warning", "fail"]
    verdict: str
    facts: list[tuple[str, str]]
    next_step: str | None
    notes: list[str]
    exit_status: int
    files: list[str]
    """Those that were written. A target that failed has none."""
    error: float | None = None
    seconds: float | None = None
    """The time of a call, as its compiler estimates it or as it was measured on the device."""
    size: int | None = None
    """The bytes of its files."""
    was_up_to_date: bool = False


def build(
    file: StrPath = "passwright.toml", targets: str | Sequence[str] = (), *, force: bool = False
) -> list[BuiltTarget]:
    """Make the `targets` of a project file, or all. One that misses its budget does not stop the others.

    A target is skipped, unless `force` is given, if its files, its options and all that it reads are as they were.
    """
    found = _read_project(Path(file))
    if unknown := next((name for name in as_names(targets) if name not in found), None):
        raise InputError(f"{file} has no target '{unknown}'{suggestion(unknown, found)}")
    with inputs_protected(anew=True):
        for name, settings in found.items():
            for key in settings.keys() & _WRITTEN:
                note_output(settings[key], f"the {key} of '{name}'")
        note_input(file)
    results, shared = [], dict[str, Any]()
    for name in as_names(targets) or found:
        try:
            results.append(in_phase(name)(_made)(name, found[name], shared, force))
        except InputError as error:
            raise InputError(f"for the target '{name}', {error}") from error
    return results


def _schema() -> Any:
    """A target's keys are the options of `compile`. The file has the same, for all targets."""
    keys: list[Any] = [("model", str | None, None)]
    for each in dataclasses.fields(CompileOptions):
        if usage := each.metadata["flag"]:
            placeholder = usage.split()[-1]
            kind: Any = bool if placeholder.startswith("-") else _TYPES.get(placeholder, str)
            keys.append((each.name, kind | None, None))
    target: Any = msgspec.defstruct("Target", keys, forbid_unknown_fields=True, kw_only=True)
    own = [("targets", dict[str, target]), ("version", int, _VERSION)]
    return msgspec.defstruct("Project", own, bases=(target,), forbid_unknown_fields=True, kw_only=True)  # type: ignore[arg-type]


def _read_project(path: Path) -> dict[str, _Settings]:
    """The options of each target, with their paths resolved."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
        if isinstance(version := document.pop("version", _VERSION), int) and version > _VERSION:
            raise ValueError(f"it has version {version}, and this passwright reads up to {_VERSION}")
        checked(document, _schema())
    except ValueError as error:
        raise InputError(f"{path} is no valid project file: {error}") from error
    targets, found = document.pop("targets"), {}
    for name, own in targets.items():
        inherited = {key: each for key, each in document.items() if not _is_replaced(key, own)}
        if missing := next((key for key in ("model", "output") if key not in inherited | own), None):
            raise InputError(f"the target '{name}' in {path} has no '{missing}'")
        found[name] = {key: _resolved(key, each, path.parent) for key, each in (inherited | own).items()}
    if not found:
        raise InputError(f"{path} has no target; add a section such as [targets.phone]")
    return found


def _is_replaced(key: str, own: _Settings) -> bool:
    """A target's own budget replaces the file's, in whichever way each is given."""
    return key in ("max_error", "metric") and not own.keys().isdisjoint(("max_error", "metric"))


def _resolved(key: str, value: Any, folder: Path) -> Any:
    if key not in (*_READ, *_WRITTEN, "backend"):
        return value
    if isinstance(value, list):
        return [_resolved(key, each, folder) for each in value]
    is_name = not (folder / value.partition("@")[0]).is_file() if key == "backend" else value.lower().startswith("hf:")
    return value if is_name else str(folder / value)


def _made(name: str, settings: _Settings, shared: dict[str, Any], force: bool) -> BuiltTarget:
    """`shared` holds the samples that earlier targets have prepared."""
    with writing_to(settings["output"]):
        Path(settings["output"]).parent.mkdir(parents=True, exist_ok=True)
    kind, job = (CompileOptions, jobs.compile) if "backend" in settings else (OptimizeOptions, jobs.optimize)
    if lacking := sorted(settings.keys() - {each.name for each in dataclasses.fields(kind)}):
        raise InputError(f"'{lacking[0]}' needs a 'backend'")
    options, source = kind(**settings), source_of(settings["model"])
    key, state = cache.key("target", str(Path(settings["output"]).absolute())), _state_of(settings, source)
    if not force and (stored := cache.load(key)) is not None and stored["state"] == state:
        target = msgspec.convert(stored["target"], BuiltTarget)
        if all(map(os.path.isfile, stored["files"])) and stored["digest"] == contents_digest(
            map(Path, stored["files"])
        ):
            return msgspec.structs.replace(target, name=name, was_up_to_date=True)
    samples = cache.digest(settings["model"], settings.get("inputs"), settings.get("preprocess"))
    if samples not in shared:
        shared[samples] = sourcing.prepared_inputs(options, source)
    try:
        with inputs_protected(anew=True):  # a later target may read what this one writes
            result = job(**{**settings, "inputs": shared[samples], "preprocess": None})
    except MISSES as error:
        return _summary(name, [outcome_of(error)], [])
    graphs = [path_beside(settings["output"], graph) for graph in ("", *result.others)]
    files = list(dict.fromkeys(each for graph in graphs for each in files_of(graph)))
    target = _summary(name, [result.outcome, *(each.outcome for each in result.others.values())], files)
    kept = [str(Path(each).absolute()) for each in (*files, *filter(None, [settings.get("save_recipe")]))]
    record = {"state": state, "files": kept, "digest": contents_digest(map(Path, kept)), "target": target}
    cache.store(key, msgspec.json.decode(msgspec.json.encode(record)))
    return target


def _summary(name: str, outcomes: Sequence[Outcome], files: Sequence[Path]) -> BuiltTarget:
    """Of several graphs, one with a warning speaks for the target."""
    outcome = next((each for each in outcomes if each.level != "pass"), outcomes[0])
    accuracies = [each.accuracy for each in outcomes if each.accuracy is not None]
    cost = accuracies[0].cost if accuracies else None
    return BuiltTarget(
        name=name,
        level=outcome.level,
        verdict=outcome.verdict,
        facts=outcome.facts,
        next_step=outcome.next_step,
        notes=list(outcome.notes),
        exit_status=outcome.exit_status,
        files=list(map(str, files)),
        error=max((each.error for each in accuracies), default=None),
        seconds=cost.seconds if cost else None,
        size=sum(each.stat().st_size for each in files) or None,
    )


def _state_of(settings: _Settings, source: Source) -> str:
    """A digest of all that decides a target's result."""
    paths = [file for model in source.graphs.values() for file in files_of(Path(model))]
    for key in (key for key in (*_READ[1:], "backend") if key in settings):
        for given in as_names(settings[key]):
            path = (
                given.rpartition(":")[0]
                if key == "preprocess"
                else given.partition("@")[0]
                if key == "backend"
                else given
            )
            paths += _files_under(Path(path))
    if source.origin.location and not source.origin.is_remote:
        paths += sorted(Path(source.origin.location).glob("*config.json"))
    runtimes = (
        [each.runtime.cache_identity() for each in devices_from(settings["backend"])] if "backend" in settings else []
    )
    return cache.digest(sorted(settings.items()), runtimes, list(map(str, paths)), contents_digest(paths))


def _files_under(path: Path) -> Iterator[Path]:
    return filter(Path.is_file, [path, *sorted(path.rglob("*"))])
