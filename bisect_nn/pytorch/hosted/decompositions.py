"""Other ways to write an operator, for an export that gets the operator itself wrong.

Each is an identity for all sizes and values, or returns NotImplemented and so leaves the call as it is.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten


def _average_pool(
    rank: int,
    x: torch.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The sum of each window over the divisor, from a plain average with the padding written out."""
    if divisor_override is None:
        return NotImplemented
    pool = getattr(torch.nn.functional, f"avg_pool{rank}d")
    kernel, stride, padding = (list(each) * (rank // len(each)) for each in (kernel, stride or kernel, padding))
    pads = [n for p, s in zip(padding[::-1], stride[::-1], strict=True) for n in (p, p + (s - 1) * ceil_mode)]
    sums = pool(torch.nn.functional.pad(x, pads), kernel, stride)
    for k in range(-rank, 0) if ceil_mode else ():  # no window starts behind the input
        starts = (x.shape[k] + padding[k] + stride[k] - 1) // stride[k]
        sums = aten.slice(sums, k, 0, starts)
    return sums * (math.prod(kernel) / divisor_override)


_OWN: dict[str, Callable[..., Any]] = {"avg_pool2d": partial(_average_pool, 2), "avg_pool3d": partial(_average_pool, 3)}


def table_for(names: Collection[str]) -> dict[Any, Callable[..., Any]]:
    """Finds decompositions for these names of ATen, such as `roll`. PyTorch's own serve for most."""
    packets = [getattr(aten, name) for name in names if hasattr(aten, name)]
    own = {getattr(aten, name).default: _OWN[name] for name in names if name in _OWN}
    return {**get_decompositions(packets), **own}


@contextmanager
def decomposing(names: Collection[str]) -> Iterator[None]:
    """Makes the exporter decompose these operators. It has no option for those that it can translate."""
    run, table = torch.export.ExportedProgram.run_decompositions, table_for(names)

    def with_table(program: Any, decomp_table: Any = None, *rest: Any, **options: Any) -> Any:
        return run(program, {**dict((decomp_table or {}).items()), **table}, *rest, **options)

    with patch.object(torch.export.ExportedProgram, "run_decompositions", with_table):
        yield
