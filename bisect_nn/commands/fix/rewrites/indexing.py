"""Rewrites that write an op as a Gather of positions, or a comparison with them. They hold at any size."""

from typing import Any

import numpy as np

from bisect_nn.commands.fix.rewrites.explicit import TO_THE_END, softmax_axes
from bisect_nn.commands.fix.rewrites.formulas import below
from bisect_nn.commands.fix.site import Built, Site, Tensor, always, rewrite
from bisect_nn.commands.fix.size_rules import ENDLESS


def _reversed(site: Site, x: Tensor, axis: int) -> Tensor:
    """`x` is as long as the node's first input along this axis."""
    length = site.length(site.input(), axis)
    return site.take(x, site.compute("Sub", length - 1, site.positions(length)), axis)


@rewrite(
    "written as a search for the first extreme, from the other end",
    "ArgMax ArgMin",
    when=lambda site: site.setting("select_last_index"),
)
def last_index_by_reversing(site: Site) -> Built:
    x, axis = site.input(), site.axis_of(site.input())
    return site.op("Sub", site.length(x, axis) - 1, site.again(_reversed(site, x, axis), select_last_index=0)[0])


def _windows(site: Site) -> list[tuple[int, int, int, int]]:
    starts, rank = site.setting("starts"), site.rank(site.input())
    axes, steps = site.setting("axes") or range(len(starts)), site.setting("steps") or [1] * len(starts)
    return list(zip((axis % rank for axis in axes), starts, site.setting("ends"), steps, strict=True))


def _steps_back(site: Site) -> bool:
    """A start before the first element is moved onto it, which no forward Slice does at the other end."""
    back = [(axis, start, end) for axis, start, end, step in _windows(site) if step < 0]
    starts_inside = (start >= -1 or -start <= site.size(site.input(), axis) for axis, start, _ in back)
    return bool(back) and all(starts_inside) and all(end < ENDLESS for *_, end in back)


@rewrite("written as a forward Slice of its reversed input", "Slice", when=_steps_back)
def slice_by_reversing(site: Site) -> Built:
    y = site.input()
    for axis, start, end, step in _windows(site):
        if step < 0:
            y, start, end, step = _reversed(site, y, axis), -1 - start, -1 - end, -step
        if (start, step) != (0, 1) or end < ENDLESS:
            y = site.op("Slice", y, starts=[start], ends=[end], axes=[axis], steps=[step])
    return y


@rewrite("written as a comparison with the positions along its axis", "OneHot", when=always)
def one_hot_by_comparing(site: Site) -> Built:
    indices, depth = site.cast(site.input(), np.int64), int(site.value(site.input(1)).item())
    rank = site.rank(site.input()) + 1
    axis = site.setting("axis") % rank
    if site.opset >= 11:
        indices = below(site, indices, 0, site.op("Add", indices, depth))
    is_hot = site.op("Equal", site.op("Unsqueeze", indices, axes=[axis]), site.along(np.arange(depth), axis, rank))
    return site.op("Where", is_hot, *(site.take(site.input(2), np.array(k), 0) for k in (1, 0)))


@rewrite("written as a comparison of each element's row and column", "Trilu", when=always)
def trilu_by_comparing(site: Site) -> Built:
    x = site.input()
    rows, columns = (site.cast(site.positions(site.length(x, axis)), np.int64) for axis in (-2, -1))
    diagonals = site.op("Sub", columns, site.along(rows, 0, 2))
    is_dropped = site.op("Less" if site.setting("upper") else "Greater", diagonals, site.optional(1) or 0)
    return site.op("Where", is_dropped, 0, x)


@rewrite("written as a comparison with the position of the first maximum", "Hardmax", when=always)
def hardmax_by_comparing(site: Site) -> Built:
    x, rank, axes = site.input(), site.rank(site.input()), softmax_axes(site)
    order: Any = 0
    for k in axes:
        length = site.length(x, k)
        order = site.compute("Add", site.compute("Mul", order, length), site.along(site.positions(length), k, rank))
    order = site.cast(order, np.float64)  # old opsets reduce and compare floats only
    hits = site.op("Where", site.op("Less", x, site.op("ReduceMax", x, axes=axes, keepdims=1)), np.inf, order)
    is_later = site.op("Greater", hits, site.op("ReduceMin", hits, axes=axes, keepdims=1))
    return site.cast(site.op("Not", is_later), x.dtype)


@rewrite(
    "written as a Gather of its one element",
    "Squeeze",
    when=lambda site: (site.rank(site.input()), site.rank(site.output())) == (1, 0),
)
def squeeze_as_gather(site: Site) -> Built:
    return site.take(site.input(), np.array(0), 0)


@rewrite("written as sums of ever further shifted copies", "CumSum", when=always, widens=True)
def cumsum_by_doubling(site: Site) -> Built:
    y, rank = site.input(), site.rank(site.input())
    axis, is_backward = int(site.value(site.input(1)).item()) % rank, site.setting("reverse")
    size = site.size(y, axis)

    def shifted(x: Tensor, by: int) -> Tensor:
        edge = axis + rank if is_backward else axis
        padded = site.op("Pad", x, pads=[by if k == edge else 0 for k in range(2 * rank)])
        start, end = (by, TO_THE_END) if is_backward else (0, size)
        return site.op("Slice", padded, starts=[start], ends=[end], axes=[axis])

    y = shifted(y, 1) if site.setting("exclusive") else y
    for power in range(max(size - 1, 0).bit_length()):
        y = site.op("Add", y, shifted(y, 1 << power))
    return y
