"""Runs a 16-bit module in which only some places compute in 16 bits.

The module's own tensors stay in 16 bits, so its code takes the paths that it takes for the user. Every other place
computes in float32, and leaves that result as a shadow of the tensor's memory. Views share it, and later ops read it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from bisect_nn.core.results import CodeLine
from bisect_nn.core.tolerance import HUGE
from bisect_nn.pytorch.hosted import losses
from bisect_nn.pytorch.hosted.casting import narrow_dtype_of, widened
from bisect_nn.pytorch.hosted.lines import Lines
from bisect_nn.pytorch.hosted.recorder import ONLY_MOVES, rounding_differently, written_into
from bisect_nn.pytorch.messages import BACKWARD, Loss, Mixing, Place

_NO_ARITHMETIC = ("aten._unsafe_view.default", "aten.lift_fresh.default", "aten.record_stream.default")
_result_dtypes: dict[object, list[torch.dtype | None]] = {}


@dataclass(frozen=True)
class _Shadow:
    values: torch.Tensor  # lie in memory as those of the tensor do
    is_given: bool = False  # a weight or an input, whose cast counts for the place that reads it
    overflows: bool = False


class Shadows(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, plan: Mixing, names: Mapping[int, str]) -> None:
        super().__init__()
        self._plan, self._lines, self._limits = plan, Lines(names), dict(plan.limits)
        self._shadows, self._makers = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # of each storage
        self._sway = None if plan.seed is None else rounding_differently(plan.seed)
        self._places: dict[CodeLine, tuple[int, str, set[int]]] = {}
        self._has_overflowed = False
        self.followers: dict[CodeLine, None] = {}
        self.loss: Loss | None = None

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(Place(line, method, tuple(sorted(fed))) for line, (_, method, fed) in self._places.items())

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, str(function)
        if getattr(function, "is_view", True) or op in _NO_ARITHMETIC or torch.Tag.inplace_view in function.tags:
            if torch.is_grad_enabled():
                self._lines.of(op)  # for its backward
            return function(*args, **kwargs)
        leaves = pytree.tree_leaves((args, kwargs))
        dtype = next(filter(None, map(narrow_dtype_of, leaves)), None)
        has_limit = any(isinstance(each, float) and each in self._limits for each in leaves)
        line = self._lines.of(BACKWARD + op if torch._C._current_autograd_node() else op)
        if dtype or has_limit:
            result = self._computed(function, (args, kwargs), leaves, line, dtype)
        else:
            result = function(*args, **kwargs)
        if self._plan.lists_places:
            self._note_place(line if (dtype or has_limit) and line.line else None, leaves, result)
        return result

    def _computed(self, function: Any, call: Any, leaves: list[Any], line: CodeLine, dtype: torch.dtype | None) -> Any:
        read = [each for each in map(self._shadow_of, leaves) if each]
        if not line.line:  # the cast of the weights and inputs, or what is read at the end
            return self._in_float32(function, call, dtype, is_given=all(each.is_given for each in read))
        if line not in self._plan.narrow:
            return self._in_float32(function, call, dtype)
        if self._has_overflowed and any(isinstance(x, float) and abs(x) > 1 and x in self._limits for x in leaves):
            self.followers[line] = None
            return self._in_float32(function, call, dtype)
        exact = self._exact_result(function, call) if line == self._plan.inspected else None
        try:
            result = self._in_16_bits(function, call, line, dtype, [each for each in read if not each.is_given])
        except Exception as error:
            self.loss = self.loss if exact is None else losses.of_error(error)
            raise
        if exact is not None:
            given = [(self._wide(x, True), x) for x in leaves if (held := self._shadow_of(x)) and held.is_given]
            limits = [(x, self._limits[x]) for x in leaves if isinstance(x, float) and x in self._limits]
            results = zip(pytree.tree_leaves(exact), pytree.tree_leaves(result), strict=True)
            self.loss = losses.gravest(self.loss, given, list(results), limits)
        return result

    def _in_16_bits(
        self, function: Any, call: Any, line: CodeLine, dtype: torch.dtype | None, read: Sequence[_Shadow]
    ) -> Any:
        """What was kept in float32 is still read so. Only this op's own result is rounded."""
        if not read:
            result, changed = function(*call[0], **call[1]), _written(function, *call)
        else:
            if any(isinstance(x, int | float) and abs(x) > HUGE for x in pytree.tree_leaves(call)):
                args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)
                function(*args, **kwargs)  # which may refuse the number
            result = self._in_float32(function, call, dtype, is_exact=False)
            changed = [*_written(function, *call), *filter(narrow_dtype_of, pytree.tree_leaves(result))]
            overflows = any(each.overflows for each in filter(None, map(self._shadow_of, changed)))
            if any(each.overflows for each in read):
                # A mask at float32's limit has one at the limit of 16 bits in the user's own run.
                if any(each.overflows and each.values.abs().max() < HUGE**10 for each in read):
                    self.followers[line] = None
                if overflows:
                    return result
            if ONLY_MOVES.match(str(function)) and not any(
                isinstance(x, float) and x for x in pytree.tree_leaves(call)
            ):
                return result
        for tensor in changed:
            self._shadows.pop(tensor.untyped_storage(), None)
        if self._sway:
            for tensor in filter(narrow_dtype_of, pytree.tree_leaves(result)):
                self._sway("", tensor, str(function))
        return result

    def _in_float32(
        self, function: Any, call: Any, dtype: torch.dtype | None, is_exact: bool = True, is_given: bool = False
    ) -> Any:
        """Returns the op's results in their own dtypes, each with its shadow."""
        args, kwargs = call
        changed = _written(function, args, kwargs)
        for tensor in filter(narrow_dtype_of, changed):
            if (held := self._shadow_of(tensor)) is None or (held.is_given and not is_exact):
                whole = tensor.as_strided((tensor.untyped_storage().nbytes() // 2,), (1,), 0)
                self._shadows[tensor.untyped_storage()] = _Shadow(whole.float())
        if is_given and function is torch.ops.aten._to_copy.default and dtype and args[0].dtype == torch.float32:
            return self._holding(function(*args, **kwargs), args[0].data, is_given)  # which saves a copy of all weights
        dtypes = None if function._schema.is_mutable else _dtypes_of(function, args, kwargs, changed)
        wide_args, wide_kwargs = pytree.tree_map(lambda each: self._wide(each, is_exact), call)
        wide = function(*wide_args, **wide_kwargs)
        own = dict(zip(map(id, _written(function, wide_args, wide_kwargs)), changed, strict=True))
        for tensor in filter(narrow_dtype_of, changed):
            self._holding(tensor.copy_(self._wide(tensor, True)), None, is_given)
        results, layout = pytree.tree_flatten(wide)
        for k, each in enumerate(results):
            if id(each) in own:
                results[k] = own[id(each)]
            elif isinstance(each, torch.Tensor) and each.dtype == torch.float32:
                narrow = dtypes[k] if dtypes else dtype
                results[k] = self._holding(each.to(narrow), each, is_given) if narrow else each
        return pytree.tree_unflatten(results, layout)

    def _exact_result(self, function: Any, call: Any) -> Any:
        args, kwargs = pytree.tree_map(lambda each: self._wide(each, True), call)
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        return function(*args, **kwargs)

    def _holding(self, tensor: torch.Tensor, wide: torch.Tensor | None, is_given: bool) -> torch.Tensor:
        """Without `wide`, the tensor's shadow has been written into."""
        if tensor.layout != torch.strided:
            return tensor
        storage = tensor.untyped_storage()
        if wide is not None and (wide.stride(), wide.storage_offset()) != (tensor.stride(), 0):
            wide = torch.empty_strided(tensor.shape, tensor.stride(), device=tensor.device).copy_(wide)
        shadow = self._shadows[storage] if wide is None else _Shadow(wide, is_given)
        overflows = not is_given and _overflows(tensor, self._wide(tensor, True) if wide is None else wide)
        self._has_overflowed |= overflows
        self._shadows[storage] = replace(shadow, is_given=is_given and shadow.is_given, overflows=overflows)
        return tensor

    def _shadow_of(self, value: Any) -> _Shadow | None:
        is_narrow = isinstance(value, torch.Tensor) and narrow_dtype_of(value) and value.layout == torch.strided
        return self._shadows.get(value.untyped_storage()) if is_narrow else None

    def _wide(self, value: Any, is_exact: bool) -> Any:
        if isinstance(value, float):
            return self._limits.get(value, value) if is_exact else value
        if (shadow := self._shadow_of(value)) is None or (shadow.is_given and not is_exact):
            return widened(value)
        return shadow.values.as_strided(value.shape, value.stride(), value.storage_offset())

    def _note_place(self, line: CodeLine | None, leaves: list[Any], result: Any) -> None:
        makers = frozenset().union(*(self._makers.get(each, ()) for each in _storages(leaves)))
        if line:
            if line not in self._places:
                self._places[line] = len(self._places), self._lines.method(), set()
            self._places[line][2].update(makers)
            makers = frozenset([self._places[line][0]])
        for storage in _storages(pytree.tree_leaves(result)):
            self._makers[storage] = makers


def _storages(leaves: Sequence[Any]) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _overflows(tensor: torch.Tensor, wide: torch.Tensor) -> bool:
    return bool(tensor.numel()) and not tensor.abs().max().isfinite() and bool((tensor.isinf() & wide.isfinite()).any())


def _written(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The schema of a batch norm does not say that it updates its statistics."""
    if function is torch.ops.aten.native_batch_norm.default and args[5]:
        return [each for each in args[3:5] if each is not None]
    return written_into(function, args, kwargs)


def _dtypes_of(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], changed: Sequence[torch.Tensor]
) -> list[torch.dtype | None] | None:
    """Which results have 16 bits. The op itself is asked once, since it may be slow in 16 bits. None if it raises."""
    leaves = pytree.tree_leaves((args, kwargs))
    kinds = (
        (x.dtype, bool(x.dim())) if isinstance(x, torch.Tensor) else x if isinstance(x, torch.dtype | bool) else type(x)
        for x in leaves
    )
    if (key := (function, *kinds)) not in _result_dtypes:
        args = [each.clone() if any(each is x for x in changed) else each for each in args]
        try:
            with torch.random.fork_rng(devices=[]):
                _result_dtypes[key] = list(map(narrow_dtype_of, pytree.tree_leaves(function(*args, **kwargs))))
        except RuntimeError:
            return None
    return _result_dtypes[key]
