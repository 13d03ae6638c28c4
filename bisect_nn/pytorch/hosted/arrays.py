"""Between PyTorch's tensors and NumPy's arrays, and the nested values that hold them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils import _pytree as pytree

from bisect_nn.core import store
from bisect_nn.pytorch.flow import Entries

_BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Complex numbers become pairs, as exporters write them."""
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor).numpy()
    return tensor.view(torch.int16).numpy().view(_BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_tensors(entries: Entries) -> dict[str, torch.Tensor]:
    return {name: to_tensor(store.fetch_tensor(held)) for name, held in store.read(entries).items()}


def tensors_of(value: Any) -> Iterator[torch.Tensor]:
    """In the order in which exporters flatten them."""
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from tensors_of([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
