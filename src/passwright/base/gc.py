"""Keeping the garbage collector's cost linear in the size of a graph."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def full_collections_deferred() -> Iterator[None]:
    """Collect only young objects during the block, since a full collection walks every node of every model."""
    young, middle, full = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if full != _NEVER:  # or another thread or an outer block deferred them, and will restore them
            gc.set_threshold(young, middle, full)
