"""A repository on Hugging Face, or a folder like one, which holds a model's configuration and its processor."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from passwright.base.errors import InputError, PasswrightError, first_line, missing_extra
from passwright.base.files import read_text
from passwright.base.progress import report_progress

CONFIG, ENCODER = "config.json", "encoder"
START_TOKEN = "passwright.start_token"
"""The key, in an exported encoder's metadata, of the token that its decoder starts from."""


class Origin(NamedTuple):
    """Where a model's configuration and its processor are."""

    location: str | None = None
    """A repository or a folder. None if the model has neither."""
    is_remote: bool = False

    def file(self, name: str) -> Path:
        """One of its files, which is downloaded if need be."""
        if not self.is_remote:
            return Path(str(self.location), name)
        with library_errors(f"cannot fetch {name} from {self.location}"):
            import huggingface_hub

            report_progress(f"fetching {name}")
            return Path(huggingface_hub.hf_hub_download(str(self.location), name))

    def loaded(self, kind: Any, **options: Any) -> Any:
        """What a class of `transformers` makes of it."""
        return kind.from_pretrained(
            self.location, trust_remote_code=False, local_files_only=not self.is_remote, **options
        )

    def classes(self) -> list[str]:
        """The names of a classifier's classes, in order, if it has any."""
        with contextlib.suppress(InputError, AttributeError, LookupError, TypeError, ValueError):
            config = json.loads(read_text(self.file(CONFIG))) if self.location else {}
            if not config["architectures"][0].endswith("Classification"):
                return []
            names = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})  # the default is not saved
            return [str(names[str(number)]) for number in range(len(names))]
        return []


@contextlib.contextmanager
def library_errors(doing: str) -> Iterator[None]:
    """Report what Hugging Face's libraries raise in the block as bad input. Their telemetry stays off."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        yield
    except PasswrightError:
        raise
    except Exception as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if absent in ("huggingface_hub", "transformers", "torch", "onnxscript"):
            raise missing_extra(f"{doing}: that", "torch" if absent in ("torch", "onnxscript") else "hf") from None
        cause = "it needs code from the repository, which is never run" if "trust_remote_code" in str(error) else None
        raise InputError(f"{doing}: {cause or first_line(error)}") from error
