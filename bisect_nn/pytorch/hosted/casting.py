"""Runs a module in other floats than its own: cast, under autocast, or as an apply.py makes it."""

import runpy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.lines import our_scripts
from bisect_nn.pytorch.hosted.recorder import written_into
from bisect_nn.pytorch.messages import Bits

NARROW = (torch.float16, torch.bfloat16)


@cache
def apply_of(script: str) -> Callable[[Any], Callable[..., Any]]:
    our_scripts.add(script)
    return runpy.run_path(script)["apply"]


def applied(bits: Bits, example: Example, called: Callable[..., Any]) -> Callable[..., Any]:
    """Casts the module itself. The example's snapshot undoes that."""
    if bits.script:
        called = apply_of(bits.script)(example.called)
    elif bits.dtype == "float64":
        example.module._apply(_in_float64)
    elif bits.dtype:
        example.module.to(getattr(torch, bits.dtype))
    if not (bits.autocast or bits.draws_in_float32):
        return called
    device = next(example.module.parameters(), example.tensors[0]).device.type

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            torch.autocast(device, getattr(torch, bits.autocast)) if bits.autocast else nullcontext(),
            _DrawingInFloat32() if bits.draws_in_float32 else nullcontext(),
        ):
            return called(*args, **kwargs)

    return call


def inputs_in(bits: Bits, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if bits.dtype == "float64":
        return [*map(_in_float64, inputs)]
    return [x.to(getattr(torch, bits.dtype)) if bits.dtype and x.is_floating_point() else x for x in inputs]


def _in_float64(x: torch.Tensor) -> torch.Tensor:
    """Keeps the strides, which `double` does not. A compiler that loses them would pass for the nearer side."""
    if not x.is_floating_point() or x.layout != torch.strided:
        return x.double() if x.is_floating_point() else x
    if (cast := x.double()).stride() == x.stride():
        return cast
    whole = x.new_empty(0).set_(x.untyped_storage())
    return whole.double().as_strided(x.shape, x.stride(), x.storage_offset())


def narrow_dtype_of(value: Any) -> torch.dtype | None:
    """For a tensor or a dtype."""
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return dtype if isinstance(dtype, torch.dtype) and dtype in NARROW else None


def widened(value: Any) -> Any:
    if not narrow_dtype_of(value):
        return value
    return value.float() if isinstance(value, torch.Tensor) else torch.float32


class _DrawingInFloat32(TorchDispatchMode):
    """From the same seed, 16 bits get other random numbers than float32 does."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, str(function)
        dtype = next(filter(None, map(narrow_dtype_of, pytree.tree_leaves((args, kwargs)))), None)
        draws = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
        if not (dtype and draws) or any(word in name for word in ("attention", "lstm", "gru", "rnn")):
            return function(*args, **kwargs)
        result = function(*pytree.tree_map(widened, args), **pytree.tree_map(widened, kwargs))
        if changed := written_into(function, args, kwargs):
            return changed[0].copy_(result)
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, result)
