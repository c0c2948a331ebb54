"""Noticing, without reading it, that a weight has changed since it was baked into a piece."""

import contextlib
import weakref
from collections.abc import Hashable

import torch

from passwright.fx.graph.nodes import tensor_digest
from passwright.fx.graph.torch_internals import data_address, is_copy_on_write, mark_copy_on_write, storage_holders

_markings: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()
"""How often each storage was marked, so that one watch can't hide a write from another by marking it again."""


def watched(tensor: torch.Tensor) -> bool:
    """Mark the tensor so that any write to it shows. False if it may be written to behind PyTorch's back.

    That is so for memory from NumPy or a mapped file, and where another tensor shares it, which DLPack may have
    handed out.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage_holders(tensor) > 1:
        return False
    if not is_copy_on_write(tensor):
        with contextlib.suppress(RuntimeError):
            mark_copy_on_write(tensor)
            _markings.setdefault(storage, [0])[0] += 1
    return is_copy_on_write(tensor)


class WeightWatch:
    """Notices writes to a tensor by marking its storage copy-on-write. Its version counter misses `.data`.

    With no second owner nothing is ever copied, but any write by PyTorch takes the mark away.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        """The tensor must be `watched`."""
        self.tensor, self._content = tensor, tensor_digest(tensor)
        self._markings = _markings.setdefault(tensor.untyped_storage(), [0])
        self._stamped = self._stamp() if watched(tensor) else None

    def still_holds(self, tensor: torch.Tensor) -> bool:
        if tensor is not self.tensor:
            return False
        if self._stamp() != self._stamped:
            if tensor_digest(tensor) != self._content or not watched(tensor):
                return False
            self._stamped = self._stamp()  # something only asked for its address
        return True

    def _stamp(self) -> Hashable:
        return data_address(self.tensor), is_copy_on_write(self.tensor), self._markings[0]
