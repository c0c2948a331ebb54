"""What was found out about a model on a runtime, kept between runs. Losing it costs only time."""

import contextlib
import hashlib
import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

from passwright.base.errors import InputError
from passwright.base.files import read_text, write_text

FORMAT, VERSION = "passwright-cache", 1


def folder() -> Path:
    return Path(os.environ.get("PASSWRIGHT_CACHE") or platformdirs.user_cache_dir("passwright")).absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def key(*parts: object) -> str:
    """Outcomes also depend on passwright, the reference runtime and the machine, which may share its home."""
    return digest(VERSION, metadata.version("passwright"), _reference_version(), platform.uname()[:5], *parts)


def load(name: str) -> Any:
    """None for an entry that is missing, damaged or of another version."""
    try:
        entry = json.loads(read_text(folder() / f"{name}.json"))
        return entry["content"] if entry == _entry(name, entry["content"]) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def store(name: str, content: object) -> None:
    """`content` must be what JSON gives back: lists, and dicts with text for keys."""
    with contextlib.suppress(OSError, InputError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        write_text(folder() / f"{name}.json", json.dumps(_entry(name, content)))


def _entry(name: str, content: object) -> dict[str, object]:
    return {"format": FORMAT, "version": VERSION, "checksum": digest(name, json.dumps(content)), "content": content}


def _reference_version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)
