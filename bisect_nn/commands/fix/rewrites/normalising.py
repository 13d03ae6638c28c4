"""Rewrites that write a normalising op as reductions and arithmetic."""

from collections.abc import Sequence

from bisect_nn.commands.fix.lengths import product, quotient
from bisect_nn.commands.fix.rewrites.explicit import softmax_axes
from bisect_nn.commands.fix.rewrites.formulas import power, root
from bisect_nn.commands.fix.site import Built, Site, Tensor, always, rewrite

_AS_MEANS = "written as means and arithmetic"


def _mean(site: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    return site.op("ReduceMean", x, axes=list(axes), keepdims=1)


def _per_channel(site: Site, slot: int, rank: int) -> Tensor:
    return site.reshape(site.input(slot), [-1] + [1] * (rank - 2))


def _standardised(site: Site, x: Tensor, axes: Sequence[int], centres: bool = True) -> list[Tensor]:
    """The result, the mean and the inverse deviation. The mean goes first, or a large one would swamp the variance."""
    mean = _mean(site, x, axes)
    centred = site.op("Sub", x, mean) if centres else x
    variance = _mean(site, site.op("Mul", centred, centred), axes)
    if site.op_type == "MeanVarianceNormalization":
        inverse = site.op("Div", 1, site.op("Add", site.op("Sqrt", variance), 1e-9))
    else:
        inverse = site.op("Div", 1, site.op("Sqrt", site.op("Add", variance, site.setting("epsilon"))))
    return [site.op("Mul", centred, inverse), mean, inverse]


@rewrite(_AS_MEANS, "LayerNormalization RMSNormalization", when=always, widens=True)
def layer_norm_formula(site: Site) -> Built:
    x = site.input()
    axes = range(site.axis_of(x), site.rank(x))
    y, *statistics = _standardised(site, x, axes, centres=site.op_type == "LayerNormalization")
    y = site.op("Mul", y, site.input(1))
    stashed = [
        site.cast(x, site.output(slot).dtype) if site.uses(slot) else None for slot, x in enumerate(statistics, 1)
    ]
    return [site.op("Add", y, site.input(2)) if site.optional(2) else y, *stashed]


@rewrite(_AS_MEANS, "MeanVarianceNormalization", when=always, widens=True)
def mean_variance_formula(site: Site) -> Built:
    return _standardised(site, site.input(), site.setting("axes"))[0]


def _scales_each_channel(site: Site) -> bool:
    if site.op_type == "BatchNormalization":
        return len(site.node.output) == 1 and site.setting("spatial", 1) and not site.setting("training_mode")
    return site.op_type != "GroupNormalization" or site.opset >= 21


@rewrite(
    _AS_MEANS, "InstanceNormalization GroupNormalization BatchNormalization", when=_scales_each_channel, widens=True
)
def channel_norm_formula(site: Site) -> Built:
    x, rank = site.input(), site.rank(site.input())
    if site.op_type == "InstanceNormalization":
        y = _standardised(site, x, range(2, rank))[0]
    elif site.op_type == "GroupNormalization":
        lengths, groups = site.lengths(x), site.setting("num_groups")
        grouped = site.reshape(x, [lengths[0], groups, quotient(lengths[1], groups) * product(lengths[2:])])
        y = site.reshape(_standardised(site, grouped, [2])[0], lengths)
    else:
        deviation = site.op("Sqrt", site.op("Add", _per_channel(site, 4, rank), site.setting("epsilon")))
        y = site.op("Div", site.op("Sub", x, _per_channel(site, 3, rank)), deviation)
    return site.op("Add", site.op("Mul", y, _per_channel(site, 1, rank)), _per_channel(site, 2, rank))


@rewrite("written as a division by the norm", "LpNormalization", when=always, widens=True)
def lp_norm_formula(site: Site) -> Built:
    x, p = site.input(), site.setting("p")
    norm = root(site, site.op("ReduceSum", power(site, x, p), axes=[site.axis_of(x)], keepdims=1), p)
    return site.op("Div", x, site.op("Where", site.op("Equal", norm, 0), 1, norm))


@rewrite("written as a sum over the neighbouring channels", "LRN", when=always, widens=True)
def lrn_formula(site: Site) -> Built:
    x, size, rank = site.input(), site.setting("size"), site.rank(site.input())
    pads = [0] * 2 * rank
    pads[1], pads[rank + 1] = (size - 1) // 2, size // 2
    squares, channels = site.op("Pad", site.op("Mul", x, x), pads=pads), site.length(x, 1)
    neighbours = [site.op("Slice", squares, starts=[k], ends=[channels + k], axes=[1]) for k in range(size)]
    sums = site.chain("Add", neighbours)
    base = site.op("Add", site.op("Mul", sums, site.setting("alpha") / size), site.setting("bias"))
    return site.op("Div", x, site.op("Pow", base, site.setting("beta")))


@rewrite("written as reductions over the axes that its opset means", "Softmax LogSoftmax", when=always, widens=True)
def softmax_formula(site: Site) -> Built:
    x, axes = site.input(), softmax_axes(site)
    top = site.op("ReduceMax", x, axes=axes, keepdims=1)
    shifted = site.op("Sub", x, top)
    powers = site.op("Exp", shifted)
    total = site.op("ReduceSum", powers, axes=axes, keepdims=1)
    if site.op_type == "Softmax":
        return site.op("Div", powers, total)
    return site.op("Sub", shifted, site.op("Log", total))
