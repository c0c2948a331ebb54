"""Noticing, without reading it, that a weight has changed since it was baked into a piece."""

import contextlib
import weakref
from collections.abc import Hashable

import numpy as np
import torch

from passwright.fx.graph.nodes import tensor_digest
from passwright.fx.graph.torch_internals import data_address, is_copy_on_write, mark_copy_on_write, write_count

_SAMPLES = 64
_markings: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()
"""How often each storage was marked, so that one watch can't hide a write from another by marking it again."""


class WeightWatch:
    """A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write instead.

    With no second owner nothing is ever copied, but any write by PyTorch takes the mark away. Memory that PyTorch
    does not own alone, as from NumPy or a mapped file, can't be marked. There the counter and a sample must do.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._content = tensor, tensor_digest(tensor)
        self._arm()

    def still_holds(self, tensor: torch.Tensor) -> bool:
        if tensor is not self.tensor:
            return False
        if self._stamp() != self._stamped:
            if tensor_digest(tensor) != self._content:
                return False
            self._arm()  # something only asked for its address
        return True

    def _arm(self) -> None:
        tensor, storage = self.tensor, self.tensor.untyped_storage()
        self._markings, self._sample = _markings.setdefault(storage, [0]), None
        if storage.resizable() and not is_copy_on_write(tensor):
            with contextlib.suppress(RuntimeError):
                mark_copy_on_write(tensor)
                self._markings[0] += 1
        if not (storage.resizable() and is_copy_on_write(tensor)):
            raw = np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
            start, span = int(tensor.storage_offset()) * tensor.itemsize, tensor.numel() * tensor.itemsize
            self._sample = raw[start : start + span : span // _SAMPLES | 1]
        self._stamped = self._stamp()

    def _stamp(self) -> Hashable:
        tensor = self.tensor
        if self._sample is None:
            return data_address(tensor), is_copy_on_write(tensor), self._markings[0]
        return data_address(tensor), write_count(tensor), self._sample.tobytes()
