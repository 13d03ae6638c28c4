"""Records an eager run: each operator, its line, and its results."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from bisect_nn.core.results import NO_LINE
from bisect_nn.core.trace import Op, Trace
from bisect_nn.pytorch.hosted.arrays import tensors_of
from bisect_nn.pytorch.hosted.lines import Lines
from bisect_nn.search.rounding import SWAY

# Where a tensor lives is no part of what an operator computes.
_PLACEMENT = ("device", "pin_memory", "layout", "generator")
_AS_WRITTEN = {"aten.is_nonzero.default": "if {}: pass"}
# PyTorch does not say which of several equal values these take.
_BREAKS_TIES = re.compile(r".*aten\.(topk|kthvalue|median|mode|sort|argsort)\.(?!.*stable=True)")
# These only move or pick values, and so round nothing.
ONLY_MOVES = re.compile(
    r"aten\._?(clone|copy|contiguous|cat|stack|where|relu|clamp|abs|neg|embedding|gather|index|masked_fill|flip|roll|"
    r"repeat|pad|constant_pad|tri[ul]|a?max|a?min|max_pool|topk|sort|full|reshape|flatten|to|type_as)"
    r"(_nd|_copy|_select|_put|_like|imum|\dd|_)*\."
)
MOST_DRAWN = 65_537  # for one tensor, since drawing is slow. A prime, so that the repeats line up with no axis
# From the name of a result, the result and its op, which is empty for a view: what takes its place.
Alter = Callable[[str, torch.Tensor, str], torch.Tensor]


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode Dynamo compiles nothing."""
        return True

    def __init__(
        self,
        module: torch.nn.Module,
        keep: Callable[[str, torch.Tensor], None] | None,
        objects: list[Any],
        alter: Alter | None = None,
        is_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """`keep` is given each tensor under its name, before anything can write into it."""
        super().__init__()
        self._keep, self._objects, self._alter = keep, objects, alter
        self._lines, self._is_on = Lines({id(each): name for name, each in module.named_modules()}), is_on
        self._state = {id(each): name for name, each in (*module.named_parameters(), *module.named_buffers())}
        self._ops: list[Op] = []
        self._weights: dict[str, str] = {}
        self.describes = keep is not None  # each op with its line and its statement, which takes most of the time
        self._count = 0
        self._names = WeakIdKeyDictionary()  # a tensor's name, and the last write into its memory at that time
        self._last_write: dict[int, Op] = {}
        self._has_skipped = False

    def record(self, inputs: Sequence[torch.Tensor], run: Callable[[], Any]) -> Trace:
        names = tuple(self._name(tensor, "x") for tensor in inputs)
        with self.active():
            result = run()
        outputs = tuple(map(self._read, tensors_of(result)))
        return Trace(tuple(self._ops), names, outputs, self._weights)

    @contextmanager
    def active(self) -> Iterator[None]:
        # Autograd's layer would take operators such as `linear` apart, which exporters get whole.
        with nullcontext() if torch.is_grad_enabled() else torch._C._AutoDispatchBelowAutograd(), self:
            yield

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.ops.aten.lift_fresh.default, torch.ops.aten.detach_.default):
            return function(*args, **kwargs)
        if not self._is_on():
            self._has_skipped = True
            return function(*args, **kwargs)
        read = list(tensors_of((args, kwargs)))
        reads = tuple(dict.fromkeys(map(self._read, read)))
        shown = self._shown(args, kwargs) if self.describes else ""
        changed = written_into(function, args, kwargs)
        changes = tuple(map(self._read, changed))
        may_draw = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
        state = torch.get_rng_state() if may_draw else None
        result = function(*args, **kwargs)
        made = list(tensors_of(result))
        if not changed and any(result is tensor for tensor in read):
            return result
        op = str(function)
        is_view = any(memory_of(a) == memory_of(b) for a in made for b in read)
        if self._alter:
            label = "" if is_view and not changed else op
            new = {id(each): self._alter(f"t{self._count + k}", each, label) for k, each in enumerate(made)}
            new |= {id(each): each.copy_(new[id(each)]) for each in changed if new.get(id(each), each) is not each}
            result = pytree.tree_map_only(torch.Tensor, lambda each: new[id(each)], result)
            made = list(tensors_of(result))
        writes = tuple(self._name(tensor, "t") for tensor in made)
        names = iter(writes)
        targets = [next(names) if isinstance(each, torch.Tensor) else "_" for each in _listed(result)]
        comma = "," if len(targets) == 1 and isinstance(result, list | tuple) else ""
        call = _AS_WRITTEN.get(op, f"torch.ops.{op}({{}})").format(shown)
        operation = Op(
            reads,
            writes,
            self._lines.of(op) if self.describes else NO_LINE,
            f"{', '.join(targets)}{comma} = {call}" if made else call,
            is_random=state is not None and not torch.equal(state, torch.get_rng_state()),
            breaks_ties=bool(_BREAKS_TIES.match(call)),
            is_view=is_view,
            changes=changes,
        )
        self._ops.append(operation)
        self._last_write |= {memory_of(tensor): operation for tensor in changed}
        for tensor, name in zip(made, writes, strict=True):
            self._names[tensor] = name, self._last_write.get(memory_of(tensor))
        return result

    def _name(self, tensor: torch.Tensor, prefix: str) -> str:
        name, self._count = f"{prefix}{self._count}", self._count + 1
        self._names[tensor] = name, self._last_write.get(memory_of(tensor))
        if self._keep:
            self._keep(name, tensor)
        return name

    def _read(self, tensor: torch.Tensor) -> str:
        if tensor not in self._names and self._has_skipped and id(tensor) not in self._state:
            self._name(tensor, "x")  # the result of an op that ran before it was on
        elif tensor not in self._names:
            self._weights[self._name(tensor, "w")] = self._state.get(id(tensor), "")
        name, seen = self._names[tensor]
        write = self._last_write.get(memory_of(tensor))
        if write is None or write is seen:
            return name
        # It was written into through another view, and so holds a new value.
        new = self._name(tensor, "t")
        self._ops.append(Op((name, *write.writes), (new,), write.where, f"{new} = {name}", is_view=True))
        return new

    def _shown(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        named = (f"{key}={self._literal(value)}" for key, value in kwargs.items() if key not in _PLACEMENT)
        return ", ".join([*map(self._literal, args), *named])

    def _literal(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._read(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, torch.ScriptObject):  # such as packed weights, which have no source
            self._objects.append(value)
            return f"objects[{len(self._objects) - 1}]"
        return '"cpu"' if isinstance(value, torch.device) else repr(value)


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def written_into(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if not isinstance(function, torch._ops.OpOverload) or not function._schema.is_mutable:
        return []
    formals = function._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | dict(kwargs)
    return list(tensors_of([given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]))


def rounding_differently(seed: int) -> Alter:
    """Moves each result by as much as another order of summing would, to show what the module makes of rounding."""
    generator = torch.Generator().manual_seed(seed)

    def alter(_name: str, tensor: torch.Tensor, op: str) -> torch.Tensor:
        size = SWAY.get(str(tensor.dtype).removeprefix("torch."))
        if not size or tensor.layout != torch.strided or not op or ONLY_MOVES.match(op):
            return tensor
        count = tensor.numel()
        sway = torch.rand(min(count, MOST_DRAWN), generator=generator).sub_(0.5).mul_(2 * size).to(tensor.device)
        sway = sway.repeat(count // MOST_DRAWN + 1)[:count].view(tensor.shape)
        # Whole numbers, such as those of masks and counts, come out exact in any order.
        return tensor.add_(sway.mul_(tensor.detach().frac().ne_(0).mul_(tensor.detach()).nan_to_num_(0, 0, 0)))

    return alter


class WeightWrites(TorchDispatchMode):
    """Copies each weight that an operator is about to write into. Through `.data` that leaves no other mark."""

    supports_higher_order_operators = True

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._unwritten = list(weights)
        self.before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if written := set(map(memory_of, written_into(function, args, kwargs or {}))):
            self.before += [(each, each.detach().clone()) for each in self._unwritten if memory_of(each) in written]
            self._unwritten = [each for each in self._unwritten if memory_of(each) not in written]
        return function(*args, **(kwargs or {}))
