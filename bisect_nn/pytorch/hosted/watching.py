"""Watches an eager run for each size and value that becomes a Python number, and can put another in its place."""

import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from bisect_nn.core.results import CodeLine
from bisect_nn.core.watch import Forced, Reading, WatchedRun
from bisect_nn.pytorch.hosted.arrays import tensors_of, to_array
from bisect_nn.pytorch.hosted.lines import line_of_stack, users_frame
from bisect_nn.pytorch.hosted.numbers import listener, watched
from bisect_nn.pytorch.hosted.recorder import memory_of, written_into

# From a place, how often it was passed before, and what Python took there: what it goes on with.
Substitute = Callable[[str, int, Any], Any]
MOST_READINGS, MOST_GOALS = 50_000, 4
_KINDS = {
    "reads": r"aten\.(_local_scalar_dense|item|is_nonzero|equal|allclose)\.",
    "tests": r"aten\.([lg][te]|eq|ne)\.",
    "takes a shape": r"aten\.((empty|zeros|ones|full|randn?)_like|new_\w+)\.",
    "counts": r"aten\.(nonzero\w*|argwhere|masked_select|_?unique\w*|bincount)\.|aten\.where\.default|torchvision\.nms",
    "indexes": r"aten\.index\.",
    "attends": r"aten\.\w*dot_product",
    "holds data": r"aten\.lift_fresh",
}
_SIZES = (torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.numel, torch.numel)
_ARRAYS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


class _Origin(NamedTuple):
    inputs: frozenset[str] = frozenset()  # that its values follow
    shaped_by: frozenset[str] = frozenset()  # the inputs whose values decide its shape
    path: int = 0
    test: tuple[float, float] | None = None  # the two numbers that were compared to make it


class Watcher:
    def __init__(self, names: Mapping[int, str], substitute: Substitute | None = None) -> None:
        """`names` has the name of each module under its `id`."""
        self.readings: list[Reading] = []
        self.taken: dict[tuple[str, int], Any] = {}  # what Python took at each place, each time
        self._names, self._substitute = names, substitute
        self._origins, self._writes = WeakIdKeyDictionary(), dict[int, tuple[torch.Tensor, _Origin]]()
        self._lines, self._passes = dict[str, CodeLine](), Counter[str]()
        self._ops = self._elements = 0

    def run(self, inputs: Mapping[str, torch.Tensor], call: Callable[[], Any]) -> tuple[list[torch.Tensor], WatchedRun]:
        for name, tensor in inputs.items():
            self._origins[tensor] = _Origin(frozenset([name]), path=_digest(name))
        with self._active():
            result = call()
        end = self._joined(outputs := list(tensors_of(result)))
        read = end.inputs.union(*(each.inputs for each in self.readings))
        return outputs, WatchedRun(tuple(self.readings), end.path, self._ops, read, self._elements)

    @contextmanager
    def _active(self) -> Iterator[None]:
        token = listener.set(self._took)
        try:
            with torch._C._AutoDispatchBelowAutograd(), _Operators(self._dispatch), _Methods(self._call):
                yield
        finally:
            listener.reset(token)

    def _took(self, result: Any, inputs: frozenset[str], value: float | None, goals: tuple[float, ...]) -> Any:
        frame = users_frame(sys._getframe())
        place = _place_in(frame.f_code, frame.f_lasti) if frame else ""
        place += f":{type(result).__name__}:{bool(inputs)}"
        if place not in self._lines:
            self._lines[place] = line_of_stack(frame, None, self._names)
        turn = self._passes[place]
        self._passes[place] += 1
        if len(self.readings) < MOST_READINGS:
            is_number = isinstance(result, int | float)
            outcome = result if is_number else _digest(np.asarray(result).tobytes()).to_bytes(4, "big")
            goals = goals or (_constants_of(frame) if frame and inputs and not isinstance(result, bool) else ())
            self.readings.append(Reading(place, self._lines[place], outcome, inputs, value, goals))
            self.taken[place, turn] = result.copy() if isinstance(result, np.ndarray) else result
        return self._substitute(place, turn, result) if self._substitute else result

    def _call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For what no operator sees: sizes, and whole arrays."""
        result = function(*args, **kwargs)
        if function in _SIZES:
            inputs = self._origins.get(args[0], _Origin()).shaped_by
            is_one = not isinstance(result, torch.Size)
            return watched(result, inputs) if is_one else torch.Size(watched(size, inputs) for size in result)
        if function is torch.Tensor.__len__:
            return self._took(result, self._origins.get(args[0], _Origin()).shaped_by, result, ())
        if function is torch.Tensor.item or function in _ARRAYS:
            if (inputs := self._joined(args[:1]).inputs) and function in _ARRAYS:
                result = self._took(result, inputs, None, ())
            return watched(result, inputs) if inputs else result
        return result

    def _dispatch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        flat = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, list | tuple) else [each])]
        read, (name, kind) = [each for each in flat if isinstance(each, torch.Tensor)], _named(function)
        origin, result = self._joined(read), function(*args, **kwargs)
        if kind == "reads":
            value = origin.test[0] if origin.test else None if isinstance(result, bool | complex) else result
            return (
                self._took(result, origin.inputs, value, origin.test[1:] if origin.test else ())
                if origin.inputs
                else result
            )
        plain = [each for each in flat if isinstance(each, int | float | str | torch.dtype | None)]
        data = to_array(read[0]).tobytes() if kind == "holds data" else b""
        is_masked = kind == "indexes" and any(each.dtype in (torch.bool, torch.uint8) for each in read[1:])
        counted = self._joined(read[1:] if is_masked else read).inputs if is_masked or kind == "counts" else ()
        made = _Origin(
            origin.shaped_by if kind == "takes a shape" else origin.inputs,
            origin.shaped_by.union(counted),
            _digest((name, plain, origin.path, zlib.crc32(data))),
            _tested(args) if kind == "tests" else origin.test if name.startswith(("aten.any", "aten.all")) else None,
        )
        results = [result] if isinstance(result, torch.Tensor) else list(tensors_of(result))
        for k, tensor in enumerate(results):
            self._origins[tensor] = made._replace(path=made.path + k) if k else made
        self._writes |= {memory_of(each): (each, made) for each in written_into(function, args, kwargs)}
        self._ops += 1
        self._elements += sum(each.numel() for each in results if not (each._is_view() or each.is_nested))
        if kind == "attends":  # an export holds all the scores
            self._elements += 3 * read[0][..., 0].numel() * read[1].shape[-2]
        return result

    def _joined(self, tensors: Iterable[torch.Tensor]) -> _Origin:
        """A tensor also follows what was written into its memory through other views."""
        origins = []
        for tensor in tensors:
            if tensor not in self._origins:  # a weight, or made where no operator is seen
                self._origins[tensor] = _Origin(path=id(tensor) if isinstance(tensor, torch.nn.Parameter) else 0)
            origins.append(self._origins[tensor])
            if self._writes and (write := self._writes.get(memory_of(tensor))):
                origins.append(write[1])
        if len(origins) == 1:
            return origins[0]
        inputs, shaped_by = (frozenset[str]().union(*(each[k] for each in origins)) for k in (0, 1))
        return _Origin(inputs, shaped_by, hash(tuple(each.path for each in origins)))


def forcing(forced: Forced) -> Substitute:
    def substitute(place: str, _turn: int, result: Any) -> Any:
        if place != forced.place:
            return result
        if forced.number is None:
            return not result
        array = np.full_like(result, forced.number)
        return array if isinstance(result, np.ndarray) else array.tolist()

    return substitute


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handle(function, args, kwargs or {})


class _Methods(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


@cache
def _named(function: Any) -> tuple[str, str]:
    name = str(function)
    return name, next((kind for kind, pattern in _KINDS.items() if re.match(pattern, name)), "")


@cache
def _place_in(code: CodeType, offset: int) -> str:
    """Once Python 3.11 has specialised a call, it makes it from another instruction, which has the same columns."""
    span = [*code.co_positions()][offset // 2] if hasattr(code, "co_positions") else (code.co_firstlineno, offset)
    return f"{code.co_filename}:{span}"


def _digest(thing: object) -> int:
    return zlib.crc32(thing if isinstance(thing, bytes) else repr(thing).encode())


def _tested(args: Sequence[Any]) -> tuple[float, float] | None:
    """A number of a tensor stands for all of it."""
    if not all(each.numel() and not each.is_complex() for each in args[:2] if isinstance(each, torch.Tensor)):
        return None
    left, right = (each[(0,) * each.dim()].item() if isinstance(each, torch.Tensor) else each for each in args[:2])
    return float(left), float(right)


def _constants_of(frame: FrameType) -> tuple[float, ...]:
    """`int()` gives a number whose tests nobody sees. What it is tested against tends to be close by."""
    numbers = (*frame.f_code.co_consts, *getattr(frame.f_locals.get("self"), "__dict__", {}).values())
    return tuple(sorted({each for each in numbers if type(each) in (int, float) and abs(each) > 1})[-MOST_GOALS:])
