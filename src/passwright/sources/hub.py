"""Models by name, as `hf:OWNER/NAME` or `hf:OWNER/NAME/FILE.onnx`, and folders that `transformers` has saved.

Only a name that starts with `hf:` uses the network, and no code of a repository ever runs.
"""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from passwright.base.errors import InputError
from passwright.sources.origins import CONFIG, Origin, library_errors

_NAME = re.compile(r"(?i)hf:(?://)?(?P<repository>[\w.-]+/[\w.-]+)(?:/(?P<file>.+\.onnx))?/?")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "tokenizer.json", "tokenizer_config.json")


class Source(NamedTuple):
    """What a user's `model` stands for."""

    graphs: dict[str, Any]
    """The model under the empty name. An encoder-decoder has its decoder there, and its encoder under `ENCODER`."""
    origin: Origin
    is_exported: bool = False

    @property
    def notes(self) -> list[str]:
        return ["it was exported to ONNX, which gives the results of eager PyTorch"] if self.is_exported else []

    def require_one_graph(self) -> None:
        if len(self.graphs) > 1:
            raise InputError(f"{self.origin.location} is an encoder and a decoder; optimize or compile writes the two")


def source_of(model: object) -> Source:
    """Download or export a model, if it is given by name or as a folder. Any other stands for itself."""
    origin = origin_of(model)
    if origin.is_remote and (file := _parsed(str(model))["file"]):
        return Source({"": _with_its_weights(origin, file)}, origin)
    if not origin.is_remote and not (origin.location and Path(str(model)).is_dir()):
        return Source({"": model}, origin)
    from passwright.sources.export_cache import exported

    return Source(dict(exported(origin)), origin, is_exported=True)


def model_file(model: Any) -> Any:
    """Like `source_of`, for where there must be one graph."""
    (source := source_of(model)).require_one_graph()
    return source.graphs[""]


def origin_of(model: object) -> Origin:
    """A file has a processor if one was saved beside it, or beside its folder `onnx`, as exporters do."""
    if not isinstance(model, str | os.PathLike):
        return Origin()
    if isinstance(model, str) and model.lower().startswith("hf:"):
        return Origin(_parsed(model)["repository"], is_remote=True)
    if (path := Path(model)).is_dir():
        return Origin(str(path)) if (path / CONFIG).is_file() else Origin()
    for folder in (path.parent, *([path.parent.parent] if path.parent.name == "onnx" else [])):
        if any((folder / name).is_file() for name in _PROCESSOR_FILES):
            return Origin(str(folder))
    return Origin()


def _parsed(name: str) -> re.Match[str]:
    if (found := _NAME.fullmatch(name.strip())) is None:
        raise InputError(f"write hf:OWNER/NAME or hf:OWNER/NAME/FILE.onnx, not {name!r}")
    return found


def _with_its_weights(origin: Origin, file: str) -> Path:
    """Fetch a published ONNX file, and those that it keeps its weights in."""
    import onnx

    path = origin.file(file)
    with library_errors(f"cannot read {file}"):
        weights = onnx.load(path, load_external_data=False).graph.initializer
    for location in {each.value for weight in weights for each in weight.external_data if each.key == "location"}:
        if ".." not in (relative := PurePosixPath(location)).parts and not relative.is_absolute():
            origin.file(str(PurePosixPath(file).parent / relative))
    return path
