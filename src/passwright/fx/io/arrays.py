"""Between torch's values and the NumPy arrays that the verifier compares."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def to_numpy(value: Any) -> Any:
    """Tensors and numbers become arrays, which may share memory with them, and containers become lists."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        dense, dtype = dense.resolve_neg(), numpy_dtype(dense.dtype)
        bits = dense if dtype.isbuiltin == 1 else dense.view(_SAME_WIDTH[dtype.itemsize])
        return bits.numpy(force=True).view(dtype)
    if isinstance(value, bool | int | float | complex):
        return np.asarray(value)
    if isinstance(value, tuple | list):
        return [to_numpy(each) for each in value]
    return value if value is None or isinstance(value, str | torch.dtype | torch.device) else type(value).__name__


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy."""
    if array.dtype.isbuiltin != 2:
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


def laid_out_like(example: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor into the example's memory order. A graph's views may work only in that order."""
    if example.layout != torch.strided or example.dim() != tensor.dim():
        return tensor.to(example.device)
    strides = [each.node.hint or 0 if isinstance(each, torch.SymInt) else each for each in example.stride()]
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis]) if all(strides) else range(tensor.dim())
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype, device=example.device).copy_(tensor)
