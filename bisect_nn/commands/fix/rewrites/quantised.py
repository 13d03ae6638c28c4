"""Rewrites that write a quantising op as arithmetic."""

import numpy as np

from bisect_nn.commands.fix.site import Built, Site, Tensor, rewrite


def _spread(site: Site, slot: int, axis: int, like: Tensor) -> Tensor:
    """A scale or zero point, shaped to broadcast along `axis` of `like`."""
    operand, rank = site.input(slot), site.rank(like)
    if block := site.setting("block_size"):
        return site.take(operand, np.arange(site.size(like, axis)) // block, axis % rank)
    if site.rank(operand) != 1:
        return operand
    return site.reshape(operand, [-1] + [1] * (rank - 1 - axis % rank) if site.size(operand, 0) != 1 else [])


def _centred(site: Site, slot: int, zero: int, axis: int, dtype: type) -> Tensor:
    x = site.input(slot)
    wide = site.cast(x, dtype)
    return site.op("Sub", wide, site.cast(_spread(site, zero, axis, x), dtype)) if site.optional(zero) else wide


def _rounded(site: Site, scaled: Tensor, zero: int, axis: int) -> Tensor:
    y = site.output()
    whole = site.op("Round", scaled)
    if site.optional(zero):
        whole = site.op("Add", whole, site.cast(_spread(site, zero, axis, y), np.float32))
    limits = np.iinfo(y.dtype)
    return site.cast(site.op("Min", site.op("Max", whole, limits.min), limits.max), y.dtype)


def _has_integers_and_float32(site: Site) -> bool:
    """Where a 16-bit scale rounds is the runtime's choice, and an 8-bit float has no such formula."""
    dtypes = [tensor.dtype for tensor in (*site.inputs, site.output())]
    return all(dtype.kind in "iu" or dtype == np.float32 for dtype in dtypes) and not site.setting("precision")


@rewrite(
    "written as arithmetic with its scale and zero point",
    "QuantizeLinear DequantizeLinear",
    when=_has_integers_and_float32,
)
def quantising_formula(site: Site) -> Built:
    axis = site.setting("axis", 1)
    scale = _spread(site, 1, axis, site.input())
    if site.op_type == "QuantizeLinear":
        return _rounded(site, site.op("Div", site.cast(site.input(), np.float32), scale), 2, axis)
    return site.op("Mul", site.cast(_centred(site, 0, 2, axis, np.int32), np.float32), scale)


@rewrite(
    "written as a product of integers less their zero points",
    "MatMulInteger QLinearMatMul",
    when=_has_integers_and_float32,
)
def integer_matmul_formula(site: Site) -> Built:
    if site.op_type == "MatMulInteger":
        return site.op("MatMul", _centred(site, 0, 2, -2, np.int32), _centred(site, 1, 3, -1, np.int32))
    product = site.op("MatMul", _centred(site, 0, 2, -2, np.int32), _centred(site, 3, 5, -1, np.int32))
    scale = site.op("Mul", _spread(site, 1, -2, site.input()), _spread(site, 4, -1, site.input(3)))
    return _rounded(site, site.op("Mul", site.cast(product, scale.dtype), site.op("Div", scale, site.input(6))), 7, -1)


def _centred_weights(site: Site) -> np.ndarray:
    weight, zero = (1, 3) if site.op_type == "ConvInteger" else (3, 5)
    values = site.value(site.input(weight)).astype(np.int64)
    return values - site.along(site.value(site.input(zero)), 0, values.ndim) if site.optional(zero) else values


def _sums_fit_float32(site: Site) -> bool:
    values = np.abs(_centred_weights(site))
    return _has_integers_and_float32(site) and 255 * values.reshape(len(values), -1).sum(1).max() < 1 << 24


@rewrite(
    "written as a float Conv of whole numbers, which is exact here", "ConvInteger QLinearConv", when=_sums_fit_float32
)
def integer_conv_formula(site: Site) -> Built:
    is_plain, values = site.op_type == "ConvInteger", _centred_weights(site)
    y = site.op("Conv", _centred(site, 0, 2, 1, np.float32), values.astype(np.float32), **site.given)
    if is_plain:
        return site.cast(y, np.int32)
    if site.optional(8):
        y = site.op("Add", y, site.cast(_spread(site, 8, 1, site.output()), np.float32))
    scale = site.op("Div", site.op("Mul", site.input(1), _spread(site, 4, 1, site.output())), site.input(6))
    return _rounded(site, site.op("Mul", y, scale), 7, 1)
