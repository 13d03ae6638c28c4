"""Rewrites of convolutions and pools: explicit padding, and windows that are gathered one tap at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bisect_nn.commands.fix.building import has_formula, require
from bisect_nn.commands.fix.lengths import Formula, Length, product, quotient, seen
from bisect_nn.commands.fix.rewrites.explicit import TO_THE_END
from bisect_nn.commands.fix.rewrites.formulas import power, root
from bisect_nn.commands.fix.site import Built, Site, Tensor, rewrite

MOST_TAPS = 32


@dataclass(frozen=True)
class Window:
    """The window of a convolution or a pool along one axis of the input."""

    axis: int
    kernel: int
    stride: int
    dilation: int
    begin: Length
    end: Length

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def windows_of(site: Site) -> list[Window]:
    """The node's windows, with `auto_pad` and `output_shape` turned into the pads that the spec derives."""
    count, mode = site.rank(site.input()) - 2, site.setting("auto_pad")
    kernel = site.setting("kernel_shape") or site.shape(site.input(1), 2)
    strides, dilations = (site.setting(name) or [1] * count for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and site.setting("pads")) or [0] * 2 * count
    given = [Window(k + 2, kernel[k], strides[k], dilations[k], pads[k], pads[count + k]) for k in range(count)]
    if not site.setting("output_shape") and not mode.startswith("SAME"):
        return given
    derived = []
    for window in given:
        total = _derived_padding(site, window)
        begin = quotient(total + (mode != "SAME_UPPER"), 2)
        derived.append(replace(window, begin=begin, end=total - begin))
    return derived


def _derived_padding(site: Site, window: Window) -> Length:
    x, k, span, stride = site.input(), window.axis - 2, window.span, window.stride
    if site.op_type == "ConvTranspose":
        total = span - stride + (site.setting("output_padding") or [0] * (k + 1))[k]
        if target := site.setting("output_shape"):
            total += site.size(x, window.axis) * stride - target[window.axis - site.rank(x)]
        require(total >= 0)
        return total
    require(window.dilation == 1 or site.op_type == "Conv")  # runtimes do not agree on a dilated pool's padding
    if stride == 1 or (span, stride) == (1, 2):
        return span - 1
    # Below -1 the padding would be a crop, of which the spec does not speak.
    size = site.length(x, window.axis) if span >= stride - 1 else site.size(x, window.axis)
    total = (quotient(size + stride - 1, stride) - 1) * stride + span - size
    require(isinstance(total, Formula) or total >= -1 or site.op_type == "Conv")
    return total if isinstance(total, Formula) else max(total, 0)


def _settings(windows: list[Window], pads: Sequence[Length]) -> dict[str, object]:
    sizes = {"kernel_shape": [w.kernel for w in windows], "strides": [w.stride for w in windows]}
    return {"auto_pad": None, "output_shape": None, "pads": pads, **sizes}


def _rounds_up(site: Site) -> bool:
    """By the spec `ceil_mode` adds no window under `auto_pad`, though some runtimes add one."""
    return bool(site.setting("ceil_mode")) and site.setting("auto_pad") == "NOTSET"


def _pads(site: Site) -> list[Length]:
    windows = windows_of(site)
    return [w.begin for w in windows] + [w.end for w in windows]


@rewrite(
    "its padding, strides and kernel are written out",
    "Conv ConvTranspose MaxPool AveragePool LpPool",
    when=lambda site: not has_formula(_pads(site)),
)
def spell_window(site: Site) -> Built:
    windows = windows_of(site)
    dilations = [w.dilation for w in windows] if site.op_type.startswith("Conv") else site.given.get("dilations")
    return site.again(**_settings(windows, _pads(site)), dilations=dilations, ceil_mode=int(_rounds_up(site)) or None)


@rewrite("its padding is done by an op of its own", "Conv", when=lambda site: any(_pads(site)))
def pad_apart(site: Site) -> Built:
    """Pad before the Conv. Padding that follows an open size is cut out of the most that it can be."""
    x, windows = site.input(), windows_of(site)
    most = [(w.span, w.span) if has_formula([w.begin, w.end]) else (w.begin, w.end) for w in windows]
    y = site.op("Pad", x, pads=[0, 0, *(begin for begin, _ in most), 0, 0, *(end for _, end in most)])
    for w in (w for w in windows if has_formula([w.begin, w.end])):
        kept = site.positions(site.length(x, w.axis) + w.begin + w.end)
        y = site.take(y, site.compute("Add", kept, w.span - w.begin), w.axis)
    return site.again(y, site.input(1), site.optional(2), **_settings(windows, [0] * 2 * len(windows)))


@rewrite("its padding is cropped by an op of its own", "ConvTranspose", when=windows_of)
def crop_transposed_apart(site: Site) -> Built:
    windows = windows_of(site)
    count = len(windows)
    y = site.again(site.input(), site.input(1), **_settings(windows, [0] * 2 * count), output_padding=None)[0]
    if any(extra := site.setting("output_padding") or []):
        y = site.op("Pad", y, pads=[0] * (count + 4) + extra)
    starts, ends = [w.begin for w in windows], [-w.end or TO_THE_END for w in windows]
    y = site.op("Slice", y, starts=starts, ends=ends, axes=[w.axis for w in windows])
    return site.op("Add", y, site.reshape(site.input(2), [-1] + [1] * count)) if site.optional(2) else y


@rewrite("written as a Conv over an input with zeros between its elements", "ConvTranspose", when=windows_of)
def transposed_as_conv(site: Site) -> Built:
    x, windows, groups, calc = site.input(), windows_of(site), site.setting("group"), site.compute
    weight, rank = site.value(site.input(1)), site.rank(site.input())
    weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    weight = np.flip(weight.reshape(-1, *weight.shape[2:]), tuple(range(2, rank)))
    y = site.op("Pad", x, pads=[0] * (rank + 2) + [1] * (rank - 2))  # a zero to gather from
    for w, extra in zip(windows, site.setting("output_padding") or [0] * len(windows), strict=True):
        size = site.length(x, w.axis)
        count = (size - 1) * w.stride + extra + 2 * w.span - 1 - w.begin - w.end
        at = calc("Add", site.positions(count), w.begin + 1 - w.span)
        source = calc("Div", at, w.stride)
        is_on_stride = calc("Less", at, calc("Add", calc("Mul", source, w.stride), 1))
        is_element = calc("And", is_on_stride, _within(site, at, size * w.stride))
        y = site.take(y, calc("Where", is_element, source, size), w.axis)
    return site.op("Conv", y, weight, site.optional(2), group=groups, dilations=[w.dilation for w in windows])


def _within(site: Site, at: Any, size: Length) -> Any:
    return site.compute("And", site.compute("Greater", at, -1), site.compute("Less", at, size))


def _starts(site: Site, w: Window) -> Any:
    """Of each output's window. With `ceil_mode`, the last must still start before the padding at the end."""
    padded = site.length(site.input(), w.axis) + w.begin
    if site.setting("auto_pad").startswith("SAME"):
        count = quotient(padded - w.begin + w.stride - 1, w.stride)
    elif _rounds_up(site):
        count = quotient(padded + w.stride - 1 + min(seen(w.end) - w.span + w.stride, 0), w.stride)
    else:
        count = quotient(padded + w.end - w.span, w.stride) + 1
    return site.compute("Sub", site.compute("Mul", site.positions(count), w.stride), w.begin)


def _taps(site: Site, w: Window) -> list[tuple[Any, Any, Any]]:
    """For each tap, over the outputs: its position, whether that is in the input, and whether in that or its padding.

    A tap outside the input repeats the first that is inside.
    """
    calc, size, starts = site.compute, site.length(site.input(), w.axis), _starts(site, w)
    skipped = calc("Mul", calc("Div", calc("Sub", w.dilation - 1, starts), w.dilation), w.dilation)
    first, taps = calc("Where", calc("Less", starts, 0), calc("Add", starts, skipped), starts), []
    for tap in range(w.kernel):
        at = calc("Add", starts, tap * w.dilation)
        inside = _within(site, at, size)
        taps.append((calc("Where", inside, at, first), inside, calc("Less", at, size + w.end)))
    return taps


def _each_window_meets_the_input(site: Site) -> bool:
    def meets(w: Window) -> bool:
        is_narrow = all(isinstance(pad, Formula) or pad < w.span for pad in (w.begin, w.end))
        # Dilated taps can step over a short input.
        return is_narrow and (w.dilation == 1 or w.begin == 0 or site.size(site.input(), w.axis) >= w.dilation)

    return all(w.kernel <= MOST_TAPS and meets(w) for w in windows_of(site))


@rewrite("written as sums of gathered windows", "AveragePool LpPool", when=_each_window_meets_the_input, widens=True)
def pool_by_summing(site: Site) -> Built:
    y, rank, p = site.input(), site.rank(site.input()), site.setting("p")
    y = power(site, y, p) if p else y
    for w in windows_of(site):
        terms: list[Tensor] = []
        count: Any = 0
        for at, inside, padded in _taps(site, w):
            term, is_whole = site.take(y, at, w.axis), isinstance(inside, np.ndarray) and inside.all()
            terms.append(term if is_whole else site.op("Where", site.along(inside, w.axis, rank), term, 0))
            counted = padded if site.setting("count_include_pad") else inside
            count = site.compute("Add", count, site.compute("Where", counted, 1, 0))
        y = site.chain("Add", terms)
        y = y if p else site.op("Div", y, site.cast(site.along(count, w.axis, rank), y.dtype))
    return root(site, y, p) if p else y


@rewrite("written as comparisons of gathered windows", "MaxPool", when=_each_window_meets_the_input)
def pool_by_comparing(site: Site) -> Built:
    y = site.input()
    index = _flat_positions(site) if site.uses(1) else site.constant(0)
    for w in reversed(windows_of(site)):  # the last axis comes first, so that a tie goes to the first element
        first, *others = ((site.take(y, at, w.axis), site.take(index, at, w.axis)) for at, _, _ in _taps(site, w))
        y, index = first
        for value, position in others:
            wins = site.op("Greater", value, y)
            y, index = site.op("Where", wins, value, y), site.op("Where", wins, position, index)
    if not site.uses(1):
        return y
    lengths = site.lengths(site.input())
    planes = site.compute("Mul", site.positions(lengths[0] * lengths[1]), product(lengths[2:]))
    return [y, site.op("Add", index, site.reshape(planes, [*lengths[:2], *[1] * len(lengths[2:])]))]


def _flat_positions(site: Site) -> Tensor:
    """Of the elements in one channel."""
    sizes = site.lengths(site.input(), 2)
    flat = site.positions(product(sizes))
    if not site.setting("storage_order"):
        return site.reshape(flat, [1, 1, *sizes])
    return site.op("Transpose", site.reshape(flat, [*sizes[::-1], 1, 1]), perm=list(range(len(sizes) + 2))[::-1])
