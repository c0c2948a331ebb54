"""Switching the cycle collector, or another library's logger, off for the length of a block."""

import contextlib
import gc
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Each full collection walks every live node, which makes linear work on a graph cost more than linear."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def logger_paused(name: str) -> Iterator[None]:
    """For a library that logs an error before it raises it, when we report that error ourselves."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
