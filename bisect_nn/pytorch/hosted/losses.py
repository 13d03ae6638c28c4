"""Says how an op loses its result in 16 bits, with values that show it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bisect_nn.pytorch.hosted.casting import narrow_dtype_of
from bisect_nn.pytorch.messages import Loss

# A few tiny values, as in a softmax, vanish without harm.
LEAST_VANISHED = 0.05
_BY_GRAVITY = ("error", "limit", "overflow", "underflow", "digits")


def of_error(error: Exception) -> Loss:
    return Loss("error", " ".join(str(error).split())[:200])


def gravest(
    known: Loss | None,
    given: Sequence[tuple[torch.Tensor, torch.Tensor]],
    results: Sequence[tuple[Any, Any]],
    limits: Sequence[tuple[float, float]],
) -> Loss | None:
    """`given` are the weights and inputs that it reads. They and the results come in float32, and in 16 bits."""
    found = [
        Loss("limit", f"It takes {own:.4g} from torch.finfo, where float32 has {wide:.4g}") for own, wide in limits
    ]
    found += [loss for pair in given for loss in _losses("It reads", *pair) if loss.kind != "digits"]
    found += [loss for pair in results if isinstance(pair[1], torch.Tensor) for loss in _losses("It gives", *pair)]
    found += [loss for pair in given for loss in _losses("It reads", *pair)]
    return min(filter(None, [known, *found]), key=lambda loss: _BY_GRAVITY.index(loss.kind), default=None)


def _losses(subject: str, exact: torch.Tensor, rounded: torch.Tensor) -> Iterator[Loss]:
    if not (dtype := narrow_dtype_of(rounded)) or exact.shape != rounded.shape:
        return
    info, name, finite = torch.finfo(dtype), str(dtype).removeprefix("torch."), exact.isfinite()
    exact, rounded = exact[finite], rounded[finite].float()
    if not exact.numel():
        return
    if exact.to(dtype).isinf().any():
        largest = exact[exact.abs().argmax()].item()
        yield Loss("overflow", f"{subject} {largest:,.6g}, and {name} ends at {info.max:,.6g}")
    elif not rounded.isfinite().all():
        yield Loss(
            "overflow", f"{subject} NaN or infinity where float32 has {exact[~rounded.isfinite()][0].item():.4g}"
        )
    vanished = (exact.abs() < info.tiny) & ((exact - rounded).abs() > 0.01 * exact.abs())
    if vanished.any() and (vanished.float().mean() >= LEAST_VANISHED or _is_an_epsilon(exact, rounded)):
        zeros = vanished & (rounded == 0)
        k = (exact.abs() * (zeros if zeros.any() else vanished)).argmax()
        yield Loss("underflow", f"{subject} {exact[k].item():.3g}, which becomes {rounded[k].item():.3g} in {name}")
    exact, order = exact.sort()
    rounded = rounded[order]
    steps = (exact[1:] - exact[:-1]) * (rounded[1:] == rounded[:-1])
    if steps.numel() and steps.max() > 0:
        k = steps.argmax()
        low, high, both = exact[k].item(), exact[k + 1].item(), rounded[k].item()
        yield Loss("digits", f"{subject} {low:.7g} and {high:.7g}, which both become {both:.7g} in {name}")
    elif (errors := (exact - rounded).abs()).max() > 0:
        own, theirs = exact[k := errors.argmax()].item(), rounded[k].item()
        yield Loss("digits", f"{subject} {own:.7g} in float32, and {theirs:.7g} in {name}")


def _is_an_epsilon(exact: torch.Tensor, rounded: torch.Tensor) -> bool:
    """No value was 0, as behind `+ 1e-9`, and the smallest is the only one that is lost."""
    return bool(exact.all() and not rounded.all() and (exact[rounded == 0].abs() <= 10 * exact.abs().min()).all())
