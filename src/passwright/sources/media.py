"""Finding and decoding samples that are not yet arrays: lines of text, pictures and sound."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from passwright.base.errors import LOG, InputError, first_line, missing_extra
from passwright.base.files import open_binary, read_lines
from passwright.base.wording import counted, listed, printable
from passwright.verification.inputs.sample_files import ARRAY_SUFFIXES, DEEPEST, class_of, entries_in, is_input_list

PICTURES = (".avif", ".bmp", ".gif", ".heic", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
SOUNDS = (".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav")
_TEXTS = (".txt",)


class Item(NamedTuple):
    content: str | Path
    """A line of text, or a file."""
    where: Path
    label: str | None


def media_in(given: object, *, takes_any_file: bool) -> list[Item] | None:
    """The items at a path, or at each of a list. None if the `inputs` are arrays, or files of those."""
    paths: list[Any] = given if isinstance(given, list) else [given]
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        return None
    found = [(file, class_of(file, path)) for path in map(Path, paths) for file in _files_under(path)]
    files = [file for file, _ in found]
    if not takes_any_file and any(
        file.suffix.lower() in (*ARRAY_SUFFIXES, ".pb") or is_input_list(file) for file in files
    ):
        return None
    # Text beside pictures or sound holds their labels or their licence.
    kinds = (kind for kind in (PICTURES, SOUNDS, _TEXTS) if any(file.suffix.lower() in kind for file in files))
    if (kind := next(kinds, None)) is None and not takes_any_file:
        return None
    items = []
    for file, label in found:
        if kind is _TEXTS and file.suffix.lower() in kind:
            items += [Item(line, file, label) for line in read_lines(file)]
        elif kind is None or file.suffix.lower() in kind:
            items.append(Item(file, file, label))
    if others := [str(file) for file in files if kind is not None and file.suffix.lower() not in kind]:
        LOG.warning(printable(f"left out {counted(len(others), 'file')} of another kind: {listed(others, 3)}"))
    if not items:
        raise InputError(f"there is no sample in {listed(list(map(str, paths)), 3)}")
    return items


def _files_under(path: Path, depth: int = 0) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif depth <= DEEPEST:
        for entry in entries_in(path):
            yield from _files_under(entry, depth + 1)


def read_picture(path: Path) -> Any:
    """As RGB, and turned as its camera has noted."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise missing_extra(f"reading {path}", "samples") from None
    with open_binary(path) as file:
        try:
            return ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        except UnidentifiedImageError:
            raise InputError(f"cannot read {path}: it is no picture of a format that Pillow knows") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read the picture {path}: {first_line(error)}") from error


def read_sound(path: Path, rate: int) -> np.ndarray:
    """As one channel of so many numbers a second."""
    try:
        import soundfile
        import soxr
    except ImportError:
        raise missing_extra(f"reading {path}", "samples") from None
    with open_binary(path) as file:
        try:
            sound, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(f"cannot read the sound {path}: {error.error_string}") from error
    return np.asarray(soxr.resample(sound.mean(1), own_rate, rate))
