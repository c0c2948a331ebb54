"""The files that users keep and edit. A JSON one names its format and version, so that later releases can open it."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from passwright.base.errors import InputError
from passwright.base.files import StrPath, read_text, write_text
from passwright.base.wording import suggestion

_T = TypeVar("_T")
_TYPES_IN_WORDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "object": "a section",
    "str": "quoted text",
}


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


def checked(document: object, schema: type[_T] | UnionType) -> _T:
    """Convert a parsed document to its schema, or raise a `ValueError` that names the key and the cause."""
    try:
        return cast(_T, msgspec.convert(document, schema))
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        where = f"'{path.strip('`$.')}'" if path else "it"
        if unknown := re.fullmatch("Object contains unknown field `(.*)`", problem, re.DOTALL):
            sections = msgspec.json.schema_components([schema])[1].values()
            known = {key for section in sections for key in section.get("properties", ())} - {unknown[1]}
            raise ValueError(f"{where} has the unknown key '{unknown[1]}'{suggestion(unknown[1], known)}") from None
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            raise ValueError(f"{where} has no '{missing[1]}'") from None
        problem = re.sub(r"`(\w+)(?: \| null)?`", lambda kind: _TYPES_IN_WORDS.get(kind[1], kind[1]), problem)
        raise ValueError(f"for {where}, {problem[0].lower()}{problem[1:]}") from None
