"""Makes the calls of a sample, and gathers what a caller sees of the last one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from bisect_nn.pytorch.hosted import casting
from bisect_nn.pytorch.hosted.arrays import tensors_of
from bisect_nn.pytorch.hosted.eager import fast_path, python_draws_alike, with_plain_cond
from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.picks import PastTheWindow, Picks
from bisect_nn.pytorch.hosted.state import everything_in
from bisect_nn.pytorch.messages import Bits, Feeds, Picking, Subject
from bisect_nn.workers.child import named

STAYS = "whether the outputs of the call before stay as they were"


@dataclass(frozen=True)
class LastCall:
    module: torch.nn.Module
    inputs: list[torch.Tensor]
    make: Callable[[], dict[str, torch.Tensor]]
    is_in_window: Callable[[], bool]  # of passes, if the subject has one
    results: list[Any]  # as the module has returned them, once the call is made


@contextlib.contextmanager
def ready(loaded: Loaded, subject: Subject, feeds: Feeds, in_float64: bool = False) -> Iterator[LastCall]:
    """Makes the earlier calls."""
    with contextlib.ExitStack() as stack:
        example = stack.enter_context(loaded.using(subject))
        stack.enter_context(torch.set_grad_enabled(subject.sees == "gradients"))
        stack.enter_context(fast_path(subject.has_fast_path))
        if subject.sees == "outputs":
            stack.enter_context(with_plain_cond())
        bits = Bits("float64") if in_float64 else Bits() if subject.snippet else subject.bits
        called = stack.enter_context(named(subject.variant.runner)(subject.variant, loaded, subject, example, feeds))
        called = casting.applied(bits, example, called)
        if subject.sees != "outputs":  # an export would keep these draws, and must not seem right for that
            stack.enter_context(python_draws_alike())
        returned: list[tuple[torch.Tensor, torch.Tensor]] = []
        for k, values in enumerate((*feeds.earlier, feeds.values)):
            inputs = casting.inputs_in(bits, example.tensors_from(values))
            if k < len(feeds.earlier):
                args, kwargs = example.holding(_differentiable(inputs) if subject.sees == "gradients" else inputs)
                with torch.random.fork_rng(devices=example.devices):
                    result = called(*args, **kwargs)
                returned = [(x, x.detach().clone()) for x in tensors_of(result) if x.layout == torch.strided]
        picks, results = Picks(subject.picking or Picking(), loaded.names), list[Any]()

        def call(*args: Any, **kwargs: Any) -> Any:
            with picks if subject.picking else contextlib.nullcontext():
                results[:] = [called(*args, **kwargs)]
            return results[0]

        def make() -> dict[str, torch.Tensor]:
            seen = {}
            with contextlib.suppress(PastTheWindow):
                seen = _paired(subject, _seen(subject, example, call, dict(zip(feeds.values, inputs, strict=True))))
            if returned and subject.sees != "outputs" and subject.state is None and not subject.snippet:
                seen[STAYS] = torch.tensor(_are_unchanged(returned))
            seen = picks.seen if picks.has_window else seen | picks.seen
            seen = {name: each for name, each in seen.items() if not subject.wanted or name in subject.wanted}
            return {name: x.float() if subject.as_float32 and x.is_floating_point() else x for name, x in seen.items()}

        yield LastCall(example.module, inputs, make, picks.is_in_window, results)


def _seen(subject: Subject, example: Example, called: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    given = _differentiable([*inputs.values()]) if subject.sees == "gradients" else [*inputs.values()]
    args, kwargs = example.holding(given)
    result = called(*args, **kwargs)
    outputs = list(tensors_of(result) if subject.sees == "outputs" else everything_in(result))
    outputs = outputs if subject.outputs is None else [outputs[k] for k in subject.outputs]
    seen = {f"output {k}": each for k, each in enumerate(outputs)}
    if subject.sees == "outputs":
        return seen
    seen |= {f"the argument {name}": each for name, each in zip(inputs, given, strict=True)}
    others = [each for each in everything_in((args, kwargs), numbers=False) if not any(each is x for x in given)]
    seen |= {f"tensor {k} inside the arguments": each for k, each in enumerate(others)}
    seen |= {f"the buffer {name}": each for name, each in example.module.named_buffers()}
    weights = dict(example.module.named_parameters())
    seen |= {f"the weight {name}": each for name, each in weights.items() if id(each) not in example.unwritten_weights}
    return seen | (_gradients(outputs, inputs | weights) if subject.sees == "gradients" else {})


def _are_unchanged(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    with contextlib.suppress(RuntimeError), _disable_current_modes():  # CUDA graphs say themselves that they reuse them
        return all(torch.equal(x.nan_to_num(), before.nan_to_num()) for x, before in pairs)
    return True


def _paired(subject: Subject, seen: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if subject.state is None or subject.snippet:
        return seen
    outputs = {name: each for name, each in seen.items() if name.startswith("output ")}
    return outputs | {shown: seen[own] for own, shown in subject.state.items() if own in seen}


def _differentiable(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The module gets copies, since nothing may write into a leaf."""
    return [each.requires_grad_().clone() if each.is_floating_point() else each for each in inputs]


def _gradients(outputs: Sequence[torch.Tensor], leaves: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Of a weighted sum of the outputs. Behind a norm or a softmax, a plain sum has none."""
    leaves = {name: each for name, each in leaves.items() if each.requires_grad}
    if ends := [each for each in outputs if each.requires_grad]:
        # These are exact in 16 bits.
        steps = (torch.arange(end.numel(), device=end.device).cos().mul(64).round() / 64 for end in ends)
        weights = [each.reshape(end.shape).to(end.dtype) for each, end in zip(steps, ends, strict=True)]
        torch.autograd.backward(ends, weights)
    found = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in leaves.items()}
    return {f"the gradient of {name}": each for name, each in found.items()}
