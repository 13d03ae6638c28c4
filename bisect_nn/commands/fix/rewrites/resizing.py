"""Writes a Resize or an AffineGrid with positions that are worked out at run time, so that it holds at any size."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from bisect_nn.commands.fix.building import has_formula, require
from bisect_nn.commands.fix.lengths import Element, Formula, Length, quotient
from bisect_nn.commands.fix.rewrites.formulas import clamped
from bisect_nn.commands.fix.site import Built, Site, Tensor, rewrite

# Up to this length, a scale must give the same output length as a fraction and as a float.
LONGEST_AXIS = 1 << 20


@dataclass(frozen=True)
class Stretch:
    axis: int
    old: Length
    new: Length
    scale: float | None  # None when the node gives sizes


def _stretches(site: Site) -> list[Stretch]:
    x = site.input()
    axes = [axis % site.rank(x) for axis in site.setting("axes") or range(site.rank(x))]
    if (sizes := site.optional(3)) is None:
        scales = zip(axes, site.setting("scales"), strict=True)
        return [Stretch(k, site.length(x, k), _scaled(site.length(x, k), s), s) for k, s in scales if s != 1]
    wanted, dims, found = site.known.lengths(sizes.name), site.known.dims(x.name), []
    for position, axis in enumerate(axes):
        new = None if wanted is None else wanted[position]
        if dims is None or new != dims[axis]:
            late = Formula.of(Element(sizes.name, position, site.output().shape[axis]))
            found.append(Stretch(axis, site.length(x, axis), new if isinstance(new, int) else late, None))
    return found


def _scaled(length: Length, scale: float) -> Length:
    if not isinstance(length, Formula):
        return int(np.float32(length) * np.float32(scale))
    ratio, every = Fraction(scale).limit_denominator(1000), np.arange(LONGEST_AXIS)
    as_floats = (every.astype(np.float32) * np.float32(scale)).astype(np.int64)
    require(np.array_equal(as_floats, every * ratio.numerator // ratio.denominator))
    return quotient(length * ratio.numerator, ratio.denominator)


def _is_plain_and_open(site: Site) -> bool:
    """At fixed sizes, learnt weights serve more kinds of Resize with fewer nodes."""
    return (
        site.opset >= 11
        and site.setting("coordinate_transformation_mode")
        in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        and not (site.setting("antialias") or site.setting("exclude_outside"))
        and site.setting("keep_aspect_ratio_policy", "stretch") == "stretch"
        and (site.setting("mode") == "nearest" or site.input().dtype.kind == "f")
        and any(has_formula([stretch.old, stretch.new]) for stretch in _stretches(site))
    )


def _sources(site: Site, stretch: Stretch) -> Tensor:
    """Where each output element lies in the input."""
    how, at = site.setting("coordinate_transformation_mode"), site.cast(site.positions(stretch.new), np.float32)
    old, new = (site.numbers(np.array(length, object), np.float32) for length in (stretch.old, stretch.new))
    has_ties = site.setting("mode") == "nearest" and site.setting("nearest_mode").startswith("round")

    def unscaled(place: Tensor) -> Tensor:
        if has_ties and not stretch.scale:  # a rounded scale would move a tie to one side
            return site.op("Div", site.op("Mul", place, old), new)
        return site.op("Div", place, stretch.scale or site.op("Div", new, old))

    if how == "asymmetric":
        return unscaled(at)
    if how == "align_corners":
        found = site.op("Div", site.op("Mul", at, site.op("Sub", old, 1)), site.op("Sub", new, 1))
    else:
        found = site.op("Sub", unscaled(site.op("Add", at, 0.5)), 0.5)
    return found if how == "half_pixel" else site.op("Where", site.op("Greater", new, 1), found, 0)


_NEAREST: dict[str, Callable[[Site, Tensor], Tensor]] = {
    "floor": lambda site, at: site.op("Floor", at),
    "ceil": lambda site, at: site.op("Ceil", at),
    "round_prefer_floor": lambda site, at: site.op("Ceil", site.op("Sub", at, 0.5)),
    "round_prefer_ceil": lambda site, at: site.op("Floor", site.op("Add", at, 0.5)),
}


def _neighbours(site: Site, at: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Their positions and weights."""
    low = site.op("Floor", at)
    past = site.op("Sub", at, low)
    is_between = site.op("Greater", past, 0)  # else all taps read one element: a weight of 0 would spread an infinity
    if site.setting("mode") == "linear":
        past = site.op("Where", is_between, past, 0.5)
        return [(low, site.op("Sub", 1, past)), (site.op("Ceil", at), past)]
    short = site.op("Sub", 1, past)
    a = site.setting("cubic_coeff_a")

    def near(t: Tensor) -> Tensor:
        return site.op("Add", site.chain("Mul", [site.op("Sub", site.op("Mul", t, a + 2), a + 3), t, t]), 1)

    def far(t: Tensor, rest: Tensor) -> Tensor:
        return site.chain("Mul", [t, rest, rest, a])

    weights = far(past, short), near(past), near(short), far(short, past)
    return [
        (site.op("Where", is_between, site.op("Add", low, step), low), site.op("Where", is_between, weight, 0.25))
        for step, weight in enumerate(weights, -1)
    ]


@rewrite("written as Gathers that follow the input's size", "Resize", when=_is_plain_and_open, widens=True)
def resize_by_gathering(site: Site) -> Built:
    y, rank = site.input(), site.rank(site.input())

    def picked(x: Tensor, stretch: Stretch, at: Tensor) -> Tensor:
        return site.take(x, clamped(site, site.cast(at, np.int64), 0, stretch.old - 1), stretch.axis)

    for stretch in _stretches(site):
        at = _sources(site, stretch)
        if site.setting("mode") == "nearest":
            y = picked(y, stretch, _NEAREST[site.setting("nearest_mode")](site, at))
            continue
        terms = []
        for neighbour, weight in _neighbours(site, at):
            share = site.along(weight if y.dtype == np.float32 else site.cast(weight, y.dtype), stretch.axis, rank)
            terms.append(site.op("Mul", picked(y, stretch, neighbour), share))
        y = site.chain("Add", terms)
    return y


def _has_defined_corners(site: Site) -> bool:
    """Where both corners are one element, the spec divides by 0, and runtimes put it at -1, 0 or 1."""
    return not site.setting("align_corners") or min(site.setting("size")[2:]) > 1


@rewrite("written as its formula, in simpler ops", "AffineGrid", when=_has_defined_corners, widens=True)
def affine_grid_formula(site: Site) -> Built:
    theta, size, count = site.input(), site.input(1), site.size(site.input(1), 0) - 2
    known = site.known.lengths(size.name)

    def column(k: int) -> Tensor:
        return site.op("Unsqueeze", site.take(theta, np.array(k), 2), axes=list(range(1, count + 1)))

    y = column(count)
    for axis in range(1, count + 1):
        n = None if known is None else known[axis + 1]
        n = n if isinstance(n, int) else Formula.of(Element(size.name, axis + 1, site.output().shape[axis]))
        twice = site.op("Mul", site.cast(site.positions(n), theta.dtype), 2)
        at = (
            site.op("Div", twice, n - 1)
            if site.setting("align_corners")
            else site.op("Div", site.op("Add", twice, 1), n)
        )
        y = site.op("Add", y, site.op("Mul", site.along(site.op("Sub", at, 1), axis, count + 2), column(count - axis)))
    return y
