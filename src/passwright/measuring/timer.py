"""What a call of a model costs on an accelerator: by its compiler's estimate, or as measured on the device."""

import msgspec
import onnx_ir as ir

from passwright.backends import cache, trials
from passwright.backends.base import Backend
from passwright.backends.piece import on_disk
from passwright.backends.toolchains.interface import Artifact
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.onnx.io.writer import model_digest
from passwright.verification.executable import Values

_SECONDS = 0.5
"""On a device, enough for a steady median."""


def timed(backend: Backend, model: ir.Model, feed: Values) -> Artifact:
    """Compile a model for its cost and its placement. It has no cost if the compiler gives none, or fails on it.

    Estimates are cached by the graph, whatever its large weights hold.
    """
    assert backend.toolchain is not None
    is_cached = backend.version is not None and backend.toolchain.runs_on != "device"
    key = cache.key("cost", backend.cache_identity(), model_digest(model, with_weights=False))
    if is_cached and (stored := cache.load(key)) is not None:
        return msgspec.convert(stored, Artifact)
    report_progress(f"asking {backend.name} for the time of a call")
    try:
        with on_disk(model) as piece:
            taken = {name: feed[name] for name in piece.inputs if name in feed}
            artifact: Artifact = backend.call_in_child(trials.estimate, piece, taken, _SECONDS)
    except Failure:
        return Artifact()
    if is_cached:
        cache.store(key, msgspec.to_builtins(artifact))
    return artifact
