"""The calls that let two modules be compared which are not built alike."""

import ast
import inspect
import linecache
import os
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import CodeLine
from bisect_nn.core.side import Outputs, Results
from bisect_nn.core.store import Values, fetch_tensor
from bisect_nn.core.trace import Op
from bisect_nn.pytorch.hosted.arrays import tensors_of, to_tensor
from bisect_nn.pytorch.hosted.calling import ready
from bisect_nn.pytorch.hosted.example import Example, built_by, users_errors
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.state import paths_in
from bisect_nn.pytorch.messages import CHOICE, Feeds, Held, Picking, Returned, Subject, Survey

_TENSOR = b"tensor"
MOST_ELEMENTS = 1 << 24  # which leaves out views of large weights
_FUSED = ("norm", "softmax", "addmm", "baddbmm")


def call_of_the_example(loaded: Loaded) -> str:
    """Its arguments as a Python literal, with a mark for each tensor."""
    example = loaded.example
    return repr(pytree.tree_map_only(torch.Tensor, lambda _: _TENSOR, (example.args, example.kwargs)))


def take_example(loaded: Loaded, call: str, values: Values) -> None:
    """Calls the module as the first is called. Where it takes other arguments, its own example shows their places."""
    own = loaded.example
    device = next(chain(own.module.parameters(), own.tensors), torch.empty(0)).device
    tensors = [to_tensor(fetch_tensor(value)).to(device) for value in values.values()]
    try:
        given = iter(tensors)
        args, kwargs = pytree.tree_map(lambda x: next(given) if x == _TENSOR else x, ast.literal_eval(call))
        inspect.signature(own.module.forward).bind(*args, **kwargs)
    except (ValueError, SyntaxError, TypeError) as error:
        if len(own.tensors) != len(tensors):
            raise UsageError(
                f"The second module cannot be called with the first one's arguments ({error}). Let its function return "
                f"an example with the same {len(tensors)} tensors, or wrap it in a function that takes these arguments."
            ) from None
        args, kwargs = own.holding(tensors)
    loaded.example = Example(own.module, args, kwargs, {"dynamo": False}, (own.module, args), own.called)


def survey(loaded: Loaded, subject: Subject, feeds: Feeds) -> Survey:
    """Makes one call, which must work."""
    subject = replace(subject, sees="everything", picking=Picking(), state=None, outputs=None, as_float32=False)
    with users_errors("The module raises an error on these inputs"), ready(loaded, subject, feeds) as call:
        weights = {f"the weight {name}": each for name, each in call.module.named_parameters()}
        others = {f"the buffer {name}": each for name, each in call.module.named_buffers()}
        others |= {f"the argument {name}": each for name, each in zip(feeds.values, call.inputs, strict=True)}
        before = {name: each.clone() for name, each in others.items()}
        held = [Held(name, tuple(x.shape), _extremes(x), False) for name, x in (weights | before).items()]
        seen = call.make()
        written = {name for name, each in seen.items() if name in weights or _has_changed(before.get(name), each)}
        held = [replace(each, is_written=each.name in written) for each in held]
        held += [Held(name, tuple(x.shape), (0, 0), True) for name, x in seen.items() if name.startswith("tensor ")]
        returned = (Returned(path, tuple(x.shape), str(x.dtype)[6:]) for path, x in paths_in(call.results[-1]))
        return Survey(tuple(returned), tuple(held), sum(name.startswith(CHOICE) for name in seen))


def _has_changed(before: torch.Tensor | None, after: torch.Tensor) -> bool:
    if before is None or after.layout != torch.strided:
        return False
    return before.shape != after.shape or not torch.equal(before.nan_to_num(), after.nan_to_num().to(before.dtype))


def _extremes(tensor: torch.Tensor) -> tuple[float, float]:
    is_plain = tensor.numel() and tensor.layout == torch.strided and tensor.is_floating_point()
    low, high = tensor.detach().aminmax() if is_plain else (0, 0)
    return float(low), float(high)


def random_weights(loaded: Loaded, file: Path, function: str, names: Sequence[str]) -> Outputs:
    """Those of these weights and buffers that come out otherwise when the function is given other random numbers."""
    random.seed(1)
    np.random.seed(1)
    with _OtherDraws():
        again = _state_of(built_by(file, function).module)
    own = _state_of(loaded.example.module)
    return loaded.write((name, own[name]) for name in names if _has_changed(own[name], again.get(name, own[name])))


def take_weights(loaded: Loaded, values: Values) -> None:
    own = _state_of(loaded.example.module)
    for name, value in values.items():
        own[name].data.copy_(to_tensor(fetch_tensor(value)))
    loaded.stored_weights.clear()


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    weights = {f"the weight {name}": each for name, each in module.named_parameters()}
    return weights | {f"the buffer {name}": each for name, each in module.named_buffers()}


class _OtherDraws(TorchDispatchMode):
    """The function may set a seed of its own, so what is drawn is changed afterwards."""

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tensors_of(result) if torch.Tag.nondeterministic_seeded in function.tags else ():
            tensor.mul_(0.9) if tensor.is_floating_point() else tensor.copy_(tensor.flatten().roll(1).view_as(tensor))
        return result


def inner_tensors(loaded: Loaded, subject: Subject, feeds: Feeds) -> Outputs:
    """What an excerpt's fused ops, such as a norm or an attention, would compute on their way if written by hand."""
    steps = _InSteps()
    try:
        with ready(loaded, replace(subject, sees="outputs"), feeds) as call, sdpa_kernel(SDPBackend.MATH), steps:
            call.make()
    except RuntimeError:
        pass
    return loaded.write((f"step {k}", each) for k, each in enumerate(steps.results))


class _InSteps(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[torch.Tensor] = []

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        rule = torch._decomp.decomposition_table.get(function) if any(w in str(function) for w in _FUSED) else None
        if rule:
            with self:
                return rule(*args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        self.results += [each.clone() for each in tensors_of(result) if each.numel() <= MOST_ELEMENTS]
        return result


def run_ops(loaded: Loaded, ops: Sequence[Op], values: Values, kept: Sequence[str]) -> Results:
    """Runs recorded statements on these values. The tensors in `kept` stay as they are given."""
    scope: dict[str, Any] = {"torch": torch, "objects": loaded.objects}
    made = {name for op in ops for name in op.writes}.difference(kept)

    def computed() -> Iterator[tuple[str, Any]]:
        for op in ops:
            missing = [name for name in op.reads if name not in scope]
            if not op.writes or not made.isdisjoint(missing) or not values.keys() >= {*missing}:
                continue
            scope.update((name, to_tensor(fetch_tensor(values[name]))) for name in missing)
            try:
                exec(op.statement, scope)
            except Exception as error:
                yield op.writes[0], error
                continue
            scope.update((name, to_tensor(fetch_tensor(values[name]))) for name in op.writes if name in kept)
            yield from ((name, scope[name]) for name in op.writes)

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return loaded.results(computed(), "run")


def lines_around(_: Loaded, place: CodeLine, count: int) -> list[tuple[int, str]]:
    """With their numbers. A library's file is named from the folder that it is installed in."""
    for file in (os.path.join(folder, place.file) for folder in ("", *sys.path)):
        if os.path.isfile(file) and linecache.getline(file, place.line).strip() == place.code:
            numbered = enumerate(linecache.getlines(file), 1)
            return [(number, text.rstrip()) for number, text in numbered if abs(number - place.line) <= count]
    return []
