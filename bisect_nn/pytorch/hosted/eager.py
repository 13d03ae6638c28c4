"""Makes an eager run take the paths that an export takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

WITH_A_FAST_PATH = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)


@contextmanager
def as_exporters_see_it(has_fast_path: bool) -> Iterator[None]:
    """No export takes the Transformer's fast path. `torch.cond` would compile its arms, and so hide them."""
    is_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(is_enabled and has_fast_path)
    try:
        with patch.object(torch, "cond", _plain_cond):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_enabled)


def _plain_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)
