"""Between PyTorch's tensors and NumPy's arrays, and the nested values that hold them."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

with suppress(ModuleNotFoundError):  # it teaches NumPy bfloat16, and comes with onnx
    import ml_dtypes  # noqa: F401


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Makes an array of any tensor. Complex numbers become pairs, as exporters write them."""
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor).numpy()
    return tensor.view(torch.int16).numpy().view("bfloat16") if tensor.dtype == torch.bfloat16 else tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_tensor_like(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """Makes a tensor on the device of another, with its axes in the same order in memory, such as channels last."""
    tensor = to_tensor(array)
    tensor = (torch.view_as_complex(tensor) if like.is_complex() else tensor).to(like.device)
    if like.layout != torch.strided or like.is_contiguous() or like.dim() != tensor.dim():
        return tensor
    order = sorted(range(like.dim()), key=lambda axis: -like.stride(axis))
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=like.device).copy_(tensor)


def tensors_of(value: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors in a nest, in the order in which exporters flatten them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) in (tuple, list, dict):  # each recorded op has these, and pytree is slow
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_of(each)
    elif not isinstance(value, int | float | str | None):
        for leaf in pytree.tree_leaves(value):
            if isinstance(leaf, torch.Tensor):
                yield leaf
            elif dataclasses.is_dataclass(leaf):
                yield from tensors_of([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
