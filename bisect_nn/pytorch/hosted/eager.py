"""Makes an eager run take the paths that an export takes."""

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

WITH_A_FAST_PATH = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)


@contextmanager
def fast_path(is_allowed: bool) -> Iterator[None]:
    """The Transformer's fast path is one op for a whole layer, and no export takes it."""
    is_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(is_enabled and is_allowed)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_enabled)


@contextmanager
def python_draws_alike() -> Iterator[None]:
    """Seeds Python's and NumPy's generators for a while."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def with_plain_cond() -> AbstractContextManager[object]:
    """`torch.cond` would compile its arms, and so hide them."""
    return patch.object(torch, "cond", _plain_cond)


def _plain_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def without_compiling() -> AbstractContextManager[object]:
    """The module may hold parts that are compiled. If Dynamo was never imported, it holds none."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def running(_variant: object, _loaded: object, _subject: object, example: Any, _feeds: object) -> Iterator[Any]:
    with without_compiling():
        yield example.module
