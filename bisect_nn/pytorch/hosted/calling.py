"""Makes the calls of a sample, and gathers what a caller sees of the last one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bisect_nn.pytorch.hosted.arrays import tensors_of
from bisect_nn.pytorch.hosted.eager import as_exporters_see_it
from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.state import everything_in
from bisect_nn.pytorch.messages import Feeds, Subject
from bisect_nn.workers.child import named


@dataclass(frozen=True)
class LastCall:
    module: torch.nn.Module
    inputs: list[torch.Tensor]
    make: Callable[[], dict[str, torch.Tensor]]


@contextlib.contextmanager
def ready(loaded: Loaded, subject: Subject, feeds: Feeds, in_float64: bool = False) -> Iterator[LastCall]:
    """Makes the earlier calls."""
    with contextlib.ExitStack() as stack:
        example = stack.enter_context(loaded.using(subject))
        stack.enter_context(torch.set_grad_enabled(subject.sees == "gradients"))
        if subject.sees == "outputs":
            stack.enter_context(as_exporters_see_it(subject.has_fast_path))
        if in_float64:
            example.module.double()
        called = stack.enter_context(named(subject.variant.runner)(subject.variant, loaded, subject, example, feeds))
        for k, values in enumerate((*feeds.earlier, feeds.values)):
            inputs = [x.double() if in_float64 and x.is_floating_point() else x for x in example.tensors_from(values)]
            if k < len(feeds.earlier):
                args, kwargs = example.holding(_differentiable(inputs) if subject.sees == "gradients" else inputs)
                with torch.random.fork_rng(devices=example.devices):
                    called(*args, **kwargs)

        def make() -> dict[str, torch.Tensor]:
            seen = _seen(subject, example, called, dict(zip(feeds.values, inputs, strict=True)))
            return {name: each for name, each in seen.items() if not subject.wanted or name in subject.wanted}

        yield LastCall(example.module, inputs, make)


def _seen(subject: Subject, example: Example, called: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    given = _differentiable([*inputs.values()]) if subject.sees == "gradients" else [*inputs.values()]
    args, kwargs = example.holding(given)
    result = called(*args, **kwargs)
    outputs = list(tensors_of(result) if subject.sees == "outputs" else everything_in(result))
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


def _differentiable(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The module gets copies, since nothing may write into a leaf."""
    return [each.requires_grad_().clone() if each.is_floating_point() else each for each in inputs]


def _gradients(outputs: Sequence[torch.Tensor], leaves: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Of a weighted sum of the outputs. Behind a norm or a softmax, a plain sum has none."""
    leaves = {name: each for name, each in leaves.items() if each.requires_grad}
    if ends := [each for each in outputs if each.requires_grad]:
        weights = [torch.arange(end.numel(), device=end.device).cos().reshape(end.shape).to(end.dtype) for end in ends]
        torch.autograd.backward(ends, weights)
    found = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in leaves.items()}
    return {f"the gradient of {name}": each for name, each in found.items()}
