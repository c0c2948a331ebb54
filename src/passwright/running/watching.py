"""Noticing, without reading it, that a weight has changed since it was baked into a piece."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from passwright.fx.dialect import _digest

_SAMPLES = 64
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_markings: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()
"""How often each storage was marked, so that one watch can't hide a write from another by marking it again."""


class Watch:
    """A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write instead.

    With no second owner nothing is ever copied, but any write by PyTorch takes the mark away. Memory that PyTorch
    does not own alone, as from NumPy or a mapped file, can't be marked. There the counter and a sample must do.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._content = tensor, _digest(tensor)
        self._arm()

    def still_holds(self, tensor: torch.Tensor) -> bool:
        if tensor is not self.tensor:
            return False
        if self._stamp() != self._stamped:
            if _digest(tensor) != self._content:
                return False
            self._arm()  # something only asked for its address
        return True

    def _arm(self) -> None:
        tensor, storage = self.tensor, self.tensor.untyped_storage()
        self._markings, self._sample = _markings.setdefault(storage, [0]), None
        if storage.resizable() and not _is_marked(tensor):
            with contextlib.suppress(RuntimeError):
                tensor.detach()._lazy_clone()
                self._markings[0] += 1
        if not (storage.resizable() and _is_marked(tensor)):
            raw = np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
            start, span = int(tensor.storage_offset()) * tensor.itemsize, tensor.numel() * tensor.itemsize
            self._sample = raw[start : start + span : span // _SAMPLES | 1]
        self._stamped = self._stamp()

    def _stamp(self) -> Hashable:
        tensor: Any = self.tensor
        if self._sample is None:
            return tensor.const_data_ptr(), _is_marked(tensor), self._markings[0]
        return tensor.const_data_ptr(), tensor.is_inference() or tensor._version, self._sample.tobytes()
