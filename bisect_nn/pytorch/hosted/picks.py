"""Follows the picks of a run, such as the tokens of a greedy decoding. A flip at a near tie hides all behind it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import HUGE
from bisect_nn.pytorch.hosted.arrays import to_tensor
from bisect_nn.pytorch.hosted.lines import Lines
from bisect_nn.pytorch.messages import CHOICE, MARGIN, SCORES, Picking

LEAST_FOR_A_SPREAD = 16  # scores
_ATEN = torch.ops.aten
_TOKENS = {_ATEN.argmax.default}
_OTHERS = {_ATEN.argmin.default, _ATEN.max.dim, _ATEN.min.dim, _ATEN.topk.default, _ATEN.sort.default}


class PastTheWindow(BaseException):
    """Ends a run. The user's `except Exception` does not catch it."""


class Picks(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, plan: Picking, names: Mapping[int, str]) -> None:
        super().__init__()
        self._plan, self._lines, self._count = plan, Lines(names), 0
        self._picks = _TOKENS if plan.only_tokens else _TOKENS | _OTHERS
        self.has_window = plan.window is not None
        self.seen: dict[str, torch.Tensor] = {}

    def is_in_window(self) -> bool:
        return self._plan.window is None or self._count >= self._plan.window[0]

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not (function in self._picks and args[0].is_floating_point() and args[0].numel() > 1):
            return result
        op = str(function)
        scores, choice = args[0], result[1] if isinstance(result, tuple) else result
        number, is_seen = self._count + 1, self.is_in_window()
        self._count = number
        self.seen |= {f"{SCORES}{number}": scores} if is_seen else {}
        self.seen |= {} if self.has_window else {f"{CHOICE}{number}": choice}
        if self._plan.window and number == self._plan.window[1]:
            raise PastTheWindow
        if f"{CHOICE}{number}" in self._plan.like:
            formals = [formal.name for formal in function._schema.arguments]
            dim = (dict(zip(formals, args, strict=False)) | kwargs).get("dim", None if "arg" in op else -1)
            with _disable_current_modes():  # these ops are none of the module's
                if (margin := self._take_over(number, scores, dim, choice)) is not None:
                    self.seen |= {} if self.has_window else {f"{MARGIN}{number}, at {self._lines.of(op)}": margin}
                    if isinstance(result, tuple):
                        result[0].copy_(_taken(scores, dim, choice).reshape(choice.shape))
        return result

    def _take_over(
        self, number: int, scores: torch.Tensor, dim: int | None, choice: torch.Tensor
    ) -> torch.Tensor | None:
        """Writes the other run's choice into this one, if they differ at a near tie. Returns the margin then."""
        theirs, wanted = (to_tensor(fetch_tensor(self._plan.like[f"{kind}{number}"])) for kind in (SCORES, CHOICE))
        if (theirs.numel(), wanted.numel()) != (scores.numel(), choice.numel()):
            return None
        theirs, wanted = theirs.to(scores.device).reshape(scores.shape).float(), wanted.to(choice).reshape(choice.shape)
        if torch.equal(wanted, choice):
            return None
        margin = (_taken(theirs, dim, wanted) - _taken(theirs, dim, choice)).abs().nan_to_num(0).max()
        plain = theirs[theirs.abs() < HUGE**2]
        spread = plain - plain.median() if plain.numel() >= LEAST_FOR_A_SPREAD else plain
        if not (plain.numel() and margin <= self._plan.near * spread.abs().max()):
            return None
        choice.copy_(wanted)
        return margin


def _taken(scores: torch.Tensor, dim: int | None, choice: torch.Tensor) -> torch.Tensor:
    if dim is None:
        return scores.reshape(-1)[choice]
    return scores.gather(dim, choice if choice.dim() == scores.dim() else choice.unsqueeze(dim))
