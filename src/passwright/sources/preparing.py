"""Making feeds of text, pictures and sound: with the model's own processor, or with a function of the user's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from passwright.base.errors import InputError, PasswrightError, first_line
from passwright.base.progress import with_progress
from passwright.base.spool import Spool
from passwright.sources.media import Item
from passwright.sources.processors import Processor
from passwright.verification.executable import Values
from passwright.verification.harness import Harness
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.inputs.sample_files import SampleFile
from passwright.verification.sequences.state import Past


def by_processor(items: Sequence[Item], processor: Processor, harness: Harness) -> Feeds:
    """A decoder's texts get an empty cache. A model that has a fixed length gets texts of that length."""
    specs, state = {spec.name: spec for spec in harness.inputs}, harness.state({})
    decoder = state.decoder if state else None
    dims = specs["input_ids"].dims or () if "input_ids" in specs and decoder is None else ()
    length = dims[1] if len(dims) > 1 and isinstance(dims[1], int) else None

    def feed(content: Any) -> Values:
        made = processor.arrays(content, specs, length)
        if state is not None and decoder is not None and decoder.tokens[0].name in made:
            made = state.feed(Past(), made)
        if len(specs) == len(made) == 1:  # exporters name a single input as they like
            return dict(zip(specs, made.values()))
        return {name: array for name, array in made.items() if name in specs}

    return by_function(items, feed)


def by_function(items: Sequence[Item], function: Callable[[Any], Any]) -> Feeds:
    """It gets a line of text or a file's path, and gives an array, a tuple of them, or a mapping by name."""
    samples = Spool[SampleFile]()
    for item in with_progress("preparing the samples", items, len(items)):
        try:
            made = function(item.content)
            values = made.values() if isinstance(made, Mapping) else made if isinstance(made, tuple) else [made]
            arrays = tuple(np.asarray(each.detach() if hasattr(each, "detach") else each) for each in values)
        except PasswrightError:
            raise
        except Exception as error:
            what = f"{item.content[:40]!r} in {item.where}" if isinstance(item.content, str) else item.where
            raise InputError(f"cannot preprocess {what}: {type(error).__name__}: {first_line(error)}") from error
        names = tuple(made) if isinstance(made, Mapping) else ("",) * len(arrays)
        samples.append(SampleFile(item.where, names, arrays, is_ordered=not isinstance(made, Mapping)))
    labels = [item.label for item in items]
    return Feeds(samples, "given", [] if None in labels else list(map(str, labels)))
