"""Rewrites that write an op as the formula that the spec gives for it. They hold at any size."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from bisect_nn.commands.fix.rewrites.explicit import REDUCTIONS, limits_of, reduced_axes
from bisect_nn.commands.fix.site import Built, Site, Tensor, always, rewrite


def below(site: Site, x: Tensor, limit: object, instead: object, otherwise: Tensor | None = None) -> Tensor:
    """`instead` where `x` is below the limit, and else `otherwise` or `x`. NaN is not below, so it passes through."""
    return site.op("Where", site.op("Less", x, limit), instead, otherwise or x)


def _above(site: Site, x: Tensor, limit: object) -> Tensor:
    return site.op("Where", site.op("Greater", x, limit), limit, x)


def clamped(site: Site, x: Tensor, low: object, high: object) -> Tensor:
    return _above(site, below(site, x, low, low), high)


def _hard_sigmoid(site: Site, x: Tensor, alpha: float, beta: float) -> Tensor:
    return clamped(site, site.op("Add", site.op("Mul", x, alpha), beta), 0, 1)


def _elu(site: Site, x: Tensor, width: float = 1.0) -> Tensor:
    curve = site.op("Sub", site.op("Exp", x if width == 1 else site.op("Div", x, width)), 1)
    return below(site, x, 0, site.op("Mul", curve, site.setting("alpha")))


def _softplus(site: Site, x: Tensor) -> Tensor:
    small = site.op("Exp", site.op("Neg", site.op("Abs", x)))
    total = site.op("Add", small, 1)
    # This is log1p: it corrects for what the sum has rounded away.
    corrected = site.op("Mul", site.op("Log", total), site.op("Div", small, site.op("Sub", total, 1)))
    return site.op("Add", below(site, x, 0, 0), site.op("Where", site.op("Greater", total, 1), corrected, small))


def _round(site: Site, x: Tensor) -> Tensor:
    low = site.op("Floor", x)
    rest = site.op("Sub", x, low)
    is_odd = site.op("Sub", low, site.op("Mul", site.op("Floor", site.op("Div", low, 2)), 2))
    step = site.op("Where", site.op("Greater", rest, 0.5), site.constant(1, x.dtype), 0)
    y = site.op("Add", low, site.op("Where", site.op("Equal", rest, 0.5), is_odd, step))
    # A zero keeps the sign of x. It is the last operand, since a runtime's Where may drop that sign from the first.
    return site.op("Where", site.op("Greater", site.op("Abs", y), 0), y, site.op("Mul", x, 0))


def _sign(site: Site, x: Tensor) -> Tensor:
    zero = site.op("Sub", x, x)  # never -0, and NaN for NaN
    return site.op("Where", site.op("Greater", x, 0), 1, zero if x.dtype.kind == "u" else below(site, x, 0, -1, zero))


def _abs(site: Site, x: Tensor) -> Tensor:
    """Unlike -x, 0 - x is +0 for both zeros."""
    return x if x.dtype.kind == "u" else site.op("Where", site.op("Greater", x, 0), x, site.op("Sub", 0, x))


def _gelu(site: Site, x: Tensor) -> Tensor:
    if site.setting("approximate") != "tanh":
        return site.chain("Mul", [x, 0.5, site.op("Add", site.op("Erf", site.op("Mul", x, 0.5**0.5)), 1)])
    # (1 + tanh(u)) / 2 loses its digits below 0, and 1 / (1 + exp(-2u)) does not.
    u = site.op("Add", x, site.chain("Mul", [x, x, x, 0.044715]))
    return site.op("Div", x, site.op("Add", site.op("Exp", site.op("Mul", u, -((8 / np.pi) ** 0.5))), 1))


_FORMULAS: dict[str, Callable[[Site, Tensor], Tensor]] = {
    "Relu": lambda s, x: below(s, x, 0, 0),
    "LeakyRelu": lambda s, x: below(s, x, 0, s.op("Mul", x, s.setting("alpha"))),
    "PRelu": lambda s, x: below(s, x, 0, s.op("Mul", x, s.input(1))),
    "ThresholdedRelu": lambda s, x: s.op("Where", s.op("Greater", x, s.setting("alpha")), x, 0),
    "HardSigmoid": lambda s, x: _hard_sigmoid(s, x, s.setting("alpha"), s.setting("beta")),
    "HardSwish": lambda s, x: s.op("Mul", x, _hard_sigmoid(s, x, 1 / 6, 0.5)),
    "Elu": _elu,
    "Celu": lambda s, x: _elu(s, x, s.setting("alpha")),
    "Selu": lambda s, x: s.op("Mul", _elu(s, x), s.setting("gamma")),
    "Softplus": _softplus,
    "Mish": lambda s, x: s.op("Mul", x, s.op("Tanh", _softplus(s, x))),
    "Sigmoid": lambda s, x: s.op("Div", 1, s.op("Add", s.op("Exp", s.op("Neg", x)), 1)),
    "Reciprocal": lambda s, x: s.op("Div", 1, x),
    "Gelu": _gelu,
    "Sign": _sign,
    "Abs": _abs,
    "Round": _round,
    "IsNaN": lambda s, x: s.op("Not", s.op("Equal", x, x)),
    "Sum": lambda s, x: s.chain("Add", s.inputs),
    "Mean": lambda s, x: s.op("Div", s.chain("Add", s.inputs), len(s.inputs)),
}


@rewrite("written as its formula, in simpler ops", _FORMULAS, when=always, widens=True)
def elementwise_formula(site: Site) -> Built:
    return _FORMULAS[site.op_type](site, site.input())


@rewrite("written as comparisons", "Clip", when=lambda site: site.input().dtype.kind in "fiu")
def clip_by_comparing(site: Site) -> Built:
    low, high = limits_of(site.input().dtype)
    low, high = site.optional(1) or site.given.get("min", low), site.optional(2) or site.given.get("max", high)
    return clamped(site, site.input(), low, high)


@rewrite("written as comparisons", "Max Min", when=always)
def extreme_by_comparing(site: Site) -> Built:
    def better(a: Tensor, b: Tensor) -> Tensor:
        wins = site.op("Greater" if site.op_type == "Max" else "Less", b, a)
        return site.op("Where", site.op("Or", wins, site.op("IsNaN", b)) if b.dtype.kind == "f" else wins, b, a)

    return reduce(better, site.inputs)


@rewrite(
    "a NaN in its input is passed on explicitly",
    "ReduceMax ReduceMin GlobalMaxPool MaxPool",
    when=lambda site: site.input().dtype.kind == "f" and not site.uses(1),
)
def pass_on_nan(site: Site) -> Built:
    x, is_min = site.input(), site.op_type == "ReduceMin"
    marks = site.op("Mul", site.cast(site.op("IsNaN", x), x.dtype), -1 if is_min else 1)
    has_nan = site.op("Less" if is_min else "Greater", site.again(marks, site.optional(1))[0], 0)
    return site.op("Where", has_nan, np.nan, site.again()[0])


def _has_a_small_whole_exponent(site: Site) -> bool:
    exponent = site.value(site.input(1))
    return exponent.size == 1 and exponent.ndim <= site.rank(site.input()) and exponent.item() in range(1, 9)


@rewrite("written as repeated multiplication", "Pow", when=_has_a_small_whole_exponent, widens=True)
def power_by_multiplying(site: Site) -> Built:
    return site.chain("Mul", [site.input()] * int(site.value(site.input(1)).item()))


@rewrite(
    "written with a division of magnitudes, which every rounding rule agrees on",
    "Div Mod",
    when=lambda site: site.input().dtype in (np.int8, np.int16, np.int32),  # the least int64 has no magnitude
)
def divide_magnitudes(site: Site) -> Built:
    dtype = site.input().dtype
    a, b = (site.cast(x, np.int64) for x in site.inputs)
    size = site.op("Div", site.op("Abs", a), site.op("Abs", b))
    quotient = below(site, site.op("Mul", a, b), 0, site.op("Neg", size), size)
    if site.op_type == "Div":
        return site.cast(quotient, dtype)
    rest = site.op("Sub", a, site.op("Mul", quotient, b))
    if not site.setting("fmod"):
        rest = below(site, site.op("Mul", rest, b), 0, site.op("Add", rest, b), rest)
    return site.cast(rest, dtype)


@rewrite(
    "written as elementwise steps around a plain reduction",
    REDUCTIONS + " GlobalAveragePool GlobalMaxPool GlobalLpPool",
    when=lambda site: site.input().dtype.kind == "f" or not site.op_type.endswith(("L2", "LogSum", "Exp")),
    widens=True,
)
def reduce_in_steps(site: Site) -> Built:
    x, is_global = site.input(), site.op_type.startswith("Global")
    axes = list(range(2, site.rank(x))) if is_global else reduced_axes(site)
    keeps = site.setting("keepdims", 1)

    def over(op_type: str, tensor: Tensor) -> Tensor:
        return site.op(op_type, tensor, axes=axes, keepdims=1) if axes else tensor

    kind = site.op_type.removeprefix("Reduce").removeprefix("Global").removesuffix("Pool")
    if kind in ("L1", "L2", "Lp", "SumSquare"):
        p = {"L1": 1, "Lp": site.setting("p")}.get(kind, 2)
        y = over("ReduceSum", power(site, x, p))
        y = y if kind == "SumSquare" else root(site, y, p)
    elif kind == "LogSumExp":
        top = over("ReduceMax", x)
        top = site.op("Where", site.op("Less", site.op("Abs", top), np.inf), top, 0)
        y = site.op("Add", site.op("Log", over("ReduceSum", site.op("Exp", site.op("Sub", x, top)))), top)
    elif kind == "LogSum":
        y = site.op("Log", over("ReduceSum", x))
    else:
        y = over("ReduceMean" if kind == "Average" else f"Reduce{kind}", x)
    return y if keeps or not axes else site.op("Squeeze", y, axes=axes)


def power(site: Site, x: Tensor, p: float) -> Tensor:
    """|x| to the p."""
    return site.op("Mul", x, x) if p == 2 else site.op("Abs", x) if p == 1 else site.op("Pow", site.op("Abs", x), p)


def root(site: Site, x: Tensor, p: float) -> Tensor:
    return site.op("Sqrt", x) if p == 2 else x if p == 1 else site.op("Pow", x, 1 / p)


@rewrite(
    "written as a MatMul with its scaling and its bias",
    "Gemm",
    when=lambda site: site.input().dtype.kind == "f" or site.setting("alpha") == site.setting("beta") == 1,
    widens=True,
)
def gemm_as_matmul(site: Site) -> Built:
    def scaled(x: Tensor, factor: str) -> Tensor:
        return x if site.setting(factor) == 1 else site.op("Mul", x, site.setting(factor))

    a, b = (
        site.op("Transpose", site.input(k), perm=[1, 0]) if site.setting(flag) else site.input(k)
        for k, flag in enumerate(("transA", "transB"))
    )
    y = scaled(site.op("MatMul", a, b), "alpha")
    return site.op("Add", y, scaled(site.input(2), "beta")) if site.optional(2) and site.setting("beta") else y
