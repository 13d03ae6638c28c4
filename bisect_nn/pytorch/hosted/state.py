"""Undoes what a call changes in a module and in its arguments."""

import dataclasses
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

# Objects that are no modules are followed this far, which reaches the tensors in a cache's layers.
MOST_DEPTH = 3
_CONTAINERS = (dict, list, set, deque)


def everything_in(value: Any, numbers: bool = True) -> Iterator[torch.Tensor]:
    """Yields the tensors in a nest and in its objects, such as a cache. Plain numbers and arrays become tensors."""
    return (tensor for _, tensor in paths_in(value, numbers))


def paths_in(value: Any, numbers: bool = True, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """As `everything_in`, with the way to each."""
    if isinstance(value, torch.Tensor):
        yield "", value
        return
    children = pytree.tree_leaves(value, is_leaf=lambda each: each is not value)
    if not (len(children) == 1 and children[0] is value):
        has_keys = isinstance(value, Mapping) and len(value) == len(children)
        keys = list(value) if has_keys else getattr(value, "_fields", ())
        for k, child in enumerate(children):
            step = f".{keys[k]}" if keys else f"[{k}]"
            yield from ((step + path, each) for path, each in paths_in(child, numbers, depth))
    elif numbers and isinstance(value, int | float | np.ndarray | np.number) and np.asarray(value).dtype.kind in "bif":
        yield "", torch.tensor(np.asarray(value, np.float32 if isinstance(value, float) else None))
    elif isinstance(value, Mapping):
        yield from paths_in(dict(value), numbers, depth)
    elif depth < MOST_DEPTH and _holds_state(value) and not isinstance(value, torch.nn.Module):
        yield from paths_in(vars(value), numbers and dataclasses.is_dataclass(value), depth + 1)


class Snapshot:
    """The attributes, containers and tensors that `roots` lead to. The values of `unwritten` tensors are not copied."""

    def __init__(self, roots: Iterable[Any], unwritten: Collection[int]) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        pending, seen = [(root, 0) for root in roots], dict[int, Any]()
        while pending:
            value, depth = pending.pop()
            if id(value) not in seen and not isinstance(value, str | int | float | None):
                seen[id(value)] = value
                pending += self._take(value, depth, unwritten)

    def _take(self, value: Any, depth: int, unwritten: Collection[int]) -> list[tuple[Any, int]]:
        """Returns what the value leads to."""
        if isinstance(value, torch.Tensor):
            if _is_plain(value):
                self._tensors.append((value, value.data, None if id(value) in unwritten else value.data.clone()))
        elif isinstance(value, np.ndarray):
            self._arrays += [(value, value.copy())] if value.flags.writeable else []
        elif isinstance(value, (*_CONTAINERS, tuple)):
            content = _content(value)
            self._containers += [] if isinstance(value, tuple) else [(value, content)]
            return [(item, depth) for item in content]
        elif isinstance(value, torch.jit.ScriptModule):
            return [(tensor, 0) for tensor in (*value.parameters(), *value.buffers())]
        elif isinstance(value, torch.nn.Module):
            return [(vars(value), 0)]
        elif depth < MOST_DEPTH and _holds_state(value):
            return [(vars(value), depth + 1)]
        return []

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        changed = False
        for container, content in self._containers:
            if len(now := _content(container)) != len(content) or any(
                a is not b for a, b in zip(now, content, strict=True)
            ):
                _refill(container, content)
                changed = True
        for tensor, data, values in self._tensors:
            if (tensor.data_ptr(), tensor.shape, tensor.dtype) != (data.data_ptr(), data.shape, data.dtype):
                tensor.data, changed = data, True
            if values is not None and not torch.equal(data, values) and not torch.allclose(data, values, 0, 0, True):
                data.copy_(values)
                changed = True
        for array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...], changed = before, True
        return changed


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _holds_state(value: Any) -> bool:
    """The standard library's objects, such as a logger, lead to the whole program."""
    if isinstance(value, type | FunctionType | MethodType | ModuleType) or not isinstance(
        getattr(value, "__dict__", None), dict
    ):
        return False
    home = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace) or home not in (*sys.stdlib_module_names, "torch")


def _content(container: Any) -> list[Any]:
    return [each for item in container.items() for each in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(content[::2], content[1::2], strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)
