"""The JSON files that users keep. Each names its format and version, so that later releases can open it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from passwright.base.errors import InputError
from passwright.base.files import StrPath, read_text, write_text


class FileFormat(NamedTuple):
    name: str
    version: int
    noun: str
    """What a message calls such a file."""

    def stamped(self, content: Mapping[str, object]) -> dict[str, object]:
        return {"format": self.name, "version": self.version, **content}

    def write(self, path: StrPath, content: Mapping[str, object]) -> None:
        write_text(path, json.dumps(self.stamped(content), indent=1) + "\n")

    @contextlib.contextmanager
    def reading(self, path: StrPath) -> Iterator[Any]:
        """Yield the document. A missing key or a wrong value met in the block is reported as damage to the file."""
        text = read_text(path)
        try:
            document = json.loads(text)
            if document["format"] != self.name:
                raise InputError(f"{path} is not a {self.noun}")
            if (version := document["version"]) > self.version:
                raise InputError(f"{path} has format version {version}; this passwright reads up to {self.version}")
            yield document
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, OSError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not a whole {self.noun}: {cause}") from error
