"""Reading users' files with clear errors, and writing ours so that none is ever half there."""

import contextlib
import functools
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from passwright.base.errors import InputError
from passwright.base.files_in_use import note_input

StrPath = str | os.PathLike[str]


def as_paths(paths: StrPath | Iterable[StrPath]) -> tuple[str, ...]:
    """One path or several, as text."""
    return tuple(map(str, [paths] if isinstance(paths, str | os.PathLike) else paths))


def open_binary(path: StrPath) -> BinaryIO:
    """Open a model or an archive, refusing what only stands in for one."""
    with _reading(path):
        file = Path(path).open("rb")  # noqa: SIM115
    start = file.read(40)
    if not start or start.startswith(b"version https://git-lfs"):
        file.close()
        cause = "a Git LFS pointer, not the file itself; fetch it with 'git lfs pull'" if start else "empty"
        raise InputError(f"{path} is {cause}")
    file.seek(0)
    return file


def read_text(path: StrPath) -> str:
    with _reading(path):
        return Path(path).read_text(encoding="utf-8-sig")


def read_lines(path: StrPath) -> list[str]:
    """The lines of a text that are not blank, without the space around them."""
    return list(filter(None, map(str.strip, read_text(path).split("\n"))))


@contextlib.contextmanager
def _reading(path: StrPath) -> Iterator[None]:
    note_input(path)
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def contents_digest(paths: Iterable[Path]) -> str:
    """The SHA-256 of the files, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


def is_same_file(first: object, second: StrPath) -> bool:
    """Whether two paths name one file that exists. False if the first is no path."""
    try:
        return isinstance(first, str | os.PathLike) and Path(first).samefile(second)
    except OSError:
        return False


def check_writable(path: StrPath) -> None:
    """Refuse an output before the work is done for it."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: Permission denied")


def check_folder(folder: StrPath) -> None:
    """Refuse, before the work is done for it, what `atomic_folder` could not write."""
    path = Path(folder)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {folder}: there is no folder {path.parent}")
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"cannot write {folder}: it exists and is not an empty folder")


def scratch_name(path: Path) -> Path:
    """An unused name in the same folder, from where a rename to `path` is atomic."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp{path.suffix[:16]}")


def is_scratch(path: Path) -> bool:
    return path.name.startswith(".") and ".tmp" in path.suffixes


class DraftFile:
    """A file under a scratch name, which can be checked before `publish` renames it to its target.

    Use it in a `with` block. At the end of the block, a draft that was not published is deleted.
    """

    def __init__(self, target: StrPath, sources: Iterable[Path] = ()) -> None:
        """Choose the scratch name. The file will be no more open to other users than its `sources`."""
        check_writable(target)
        self.target = Path(target)
        self.path = scratch_name(self.target)
        self._mode = 0o666
        for each in (self.target, *sources):
            with contextlib.suppress(OSError):
                self._mode &= each.stat().st_mode | 0o600

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Create the scratch file. Its contents are on disk once the block ends."""
        create = functools.partial(os.open, mode=self._mode)
        with writing_to(self.target), open(self.path, "xb", opener=create) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def publish(self) -> None:
        """Replace the target in one step, keeping its permissions."""
        with writing_to(self.target):
            if self.target.exists():
                shutil.copymode(self.target, self.path)
            self.path.replace(self.target)


@contextlib.contextmanager
def writing_to(path: StrPath) -> Iterator[None]:
    """Report an error of the operating system in the block as a failure to write this path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def atomic_write(path: StrPath, sources: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is complete and on disk."""
    with DraftFile(path, sources) as draft:
        with draft.opened() as file:
            yield file
        draft.publish()


@contextlib.contextmanager
def atomic_folder(path: StrPath) -> Iterator[Path]:
    """Yield a folder that becomes `path`, which must be absent or empty, only once it is complete."""
    scratch = scratch_name(Path(path).absolute())
    try:
        with writing_to(path):
            scratch.mkdir()
            yield scratch
            if Path(path).is_dir():
                Path(path).rmdir()  # Windows renames nothing onto a folder, even an empty one
            scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: StrPath, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes that lock the same path waiting."""
    import filelock

    lock = path.with_name(f".{path.name[:40]}.lock")
    with filelock.FileLock(lock):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()  # filelock notices a lock file that went while it waited, and tries again
