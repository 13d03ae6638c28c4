"""Rewrites that keep the op, and spell out what the model left to defaults, signs or broadcasting."""

import numpy as np
from onnx import defs

from bisect_nn.commands.fix.site import Built, Site, Tensor, always, rewrite

REDUCTIONS = (
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
)
BROADCASTING = (
    "Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual Where PRelu "
    "BitShift BitwiseAnd BitwiseOr BitwiseXor"
)
TO_THE_END = int(np.iinfo(np.int64).max)


def reduced_axes(site: Site) -> list[int]:
    rank = site.rank(site.input())
    axes = site.setting("axes") or ([] if site.setting("noop_with_empty_axes") else range(rank))
    return sorted(axis % rank for axis in axes)


def softmax_axes(site: Site) -> list[int]:
    """The axes that a Softmax or a Hardmax works on. Before opset 13 they are all from `axis` on."""
    axis = site.axis_of(site.input())
    return [axis] if site.opset >= 13 else list(range(axis, site.rank(site.input())))


def limits_of(dtype: np.dtype) -> tuple[float, float]:
    """A dtype's finite limits, which are what Clip has by default."""
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array(info.min).item(), np.array(info.max).item()


def _omitted_defaults(site: Site) -> list[str]:
    formals = site.schema.attributes if site.schema else {}
    return [name for name, formal in formals.items() if formal.default_value.name and name not in site.given]


@rewrite("its default attributes are written out", when=_omitted_defaults)
def spell_defaults(site: Site) -> Built:
    return site.again(**{name: site.setting(name) for name in _omitted_defaults(site)})


def _axes_name(site: Site) -> str:
    return "axes" if site.setting("axes") else "axis"


@rewrite("its axes are counted from the front", when=lambda site: np.min(site.setting(_axes_name(site), 0)) < 0)
def count_axes_forwards(site: Site) -> Built:
    axes = np.array(site.setting(_axes_name(site)))
    rank = site.rank(site.output() if site.op_type in ("Unsqueeze", "OneHot") else site.input())
    return site.again(**{_axes_name(site): np.where(axes < 0, axes + rank, axes).tolist()})


@rewrite(
    "the axes that it works on are listed",
    REDUCTIONS + " Squeeze Transpose",
    when=lambda site: not (site.setting("axes") or site.setting("perm") or site.setting("noop_with_empty_axes")),
)
def list_axes(site: Site) -> Built:
    x = site.input()
    if site.op_type == "Transpose":
        return site.again(perm=list(range(site.rank(x)))[::-1] or None)
    if site.op_type != "Squeeze":
        return site.again(axes=reduced_axes(site) or None)
    axes = [k for k, n in enumerate(site.shape(x)) if n == 1]
    return site.again(axes=axes) if axes else site.op("Identity", x)


def _omits_an_operand(site: Site) -> bool:
    slots = (1, 2) if site.op_type == "Clip" else (2,)
    return site.opset >= 11 and site.input().dtype.kind in "fiu" and not all(map(site.optional, slots))


@rewrite(
    "the optional operands that it left out are given",
    "Conv ConvTranspose Gemm LayerNormalization Clip Pad",
    when=_omits_an_operand,
)
def spell_operands(site: Site) -> Built:
    x = site.input()
    if site.op_type == "Clip":
        limits = enumerate(limits_of(x.dtype), 1)
        return site.again(x, *(site.optional(slot) or site.constant(limit, x.dtype) for slot, limit in limits))
    if site.op_type == "LayerNormalization":
        shape = site.shape(site.input(1))
    else:
        shape = [] if site.op_type == "Pad" else [site.size(site.output(), 1)]
    return site.again(x, site.input(1), site.constant(np.zeros(shape), x.dtype), site.optional(3))


def _has_spare_outputs(site: Site) -> bool:
    """Before opset 14, the number of a BatchNormalization's outputs chooses its mode."""
    formals = site.schema.outputs[1:] if site.schema and site.op_type != "BatchNormalization" else []
    are_optional = formals and all(f.option == defs.OpSchema.FormalParameterOption.Optional for f in formals)
    return bool(are_optional and site.node.output[1:]) and not any(map(site.uses, range(1, len(site.node.output))))


@rewrite("the outputs that nothing reads are left out", when=_has_spare_outputs)
def drop_unused_outputs(site: Site) -> Built:
    return site.op(site.op_type, *site.operands, **site.given)


@rewrite(
    "its negative indices are counted from the front",
    "Gather GatherElements ScatterElements GatherND ScatterND",
    when=always,
)
def wrap_indices(site: Site) -> Built:
    x, indices = site.input(), site.input(1)
    if site.op_type.endswith("ND"):
        first = site.setting("batch_dims", 0)
        lengths = np.array([site.length(x, first + k) for k in range(site.size(indices, -1))], object)
    else:
        lengths = np.array(site.length(x, site.setting("axis")), object)
    sizes = site.numbers(lengths, indices.dtype) if site.met_open_size else lengths.astype(indices.dtype)
    wrapped = site.op("Where", site.op("Less", indices, 0), site.op("Add", indices, sizes), indices)
    return site.again(x, wrapped, site.optional(2))


def _broadcast(site: Site, x: Tensor, shape: list[int]) -> Tensor:
    if x.name in site.graph.constant:
        return site.constant(np.broadcast_to(site.value(x), shape))
    return x if site.shape(x) == shape else site.op("Expand", x, shape=shape)


def _normalised_shape(site: Site) -> list[int]:
    return site.shape(site.input(), site.axis_of(site.input()))


def _broadcasts(site: Site) -> bool:
    if site.op_type.endswith("Normalization"):
        return all(site.rank(other) <= len(_normalised_shape(site)) for other in site.inputs[1:])
    return site.opset >= 7 and len({operand.shape for operand in site.inputs}) > 1


@rewrite(
    "its operands are broadcast beforehand", BROADCASTING + " LayerNormalization RMSNormalization", when=_broadcasts
)
def broadcast_operands(site: Site) -> Built:
    x, *others = site.inputs
    if site.op_type.endswith("Normalization"):
        return site.again(x, *(_broadcast(site, other, _normalised_shape(site)) for other in others))
    return site.again(*(_broadcast(site, operand, site.shape(site.output())) for operand in site.inputs))


@rewrite(
    "its target shape is written out",
    "Reshape Flatten Squeeze Unsqueeze Expand",
    when=lambda site: all(site.shape(site.output())),  # a 0 would copy a dim
)
def spell_shape(site: Site) -> Built:
    shape = site.shape(site.output())
    return site.again(shape=shape) if site.op_type == "Expand" else site.reshape(site.input(), shape)


@rewrite("written as one Slice for each output", "Split", when=always)
def split_as_slices(site: Site) -> Built:
    x, count = site.input(), len(site.node.output)
    axis = site.axis_of(x)
    sizes = site.setting("split") or [-(-site.size(x, axis) // count)] * count
    ends = np.cumsum(sizes).tolist()
    return [site.op("Slice", x, starts=[end - n], ends=[end], axes=[axis]) for end, n in zip(ends, sizes, strict=True)]


@rewrite("written as a Slice for what it crops, and a Pad for what it adds", "Pad", when=always)
def crop_apart(site: Site) -> Built:
    x = site.input()
    pads = np.zeros((2, site.rank(x)), np.int64)
    pads[:, site.setting("axes") or slice(None)] = np.reshape(site.setting("pads"), (2, -1))

    def crop(y: Tensor) -> Tensor:
        axes = np.flatnonzero((pads < 0).any(0))
        starts, ends = -np.minimum(pads[:, axes], 0)
        return site.op("Slice", y, starts=starts, ends=np.where(ends, -ends, TO_THE_END), axes=axes) if len(axes) else y

    def pad(y: Tensor) -> Tensor:
        return site.again(y, None, site.optional(2), pads=np.maximum(pads, 0).ravel())[0] if pads.max() > 0 else y

    # A crop may reach into constant padding. Any other padding is made from what the crop leaves.
    return crop(pad(x)) if site.setting("mode") == "constant" else pad(crop(x))


@rewrite("its vector operand is made a matrix", "MatMul", when=lambda site: 1 in map(site.rank, site.inputs))
def vector_as_matrix(site: Site) -> Built:
    a, b = site.inputs
    rank, is_row, is_column = max(site.rank(a), site.rank(b), 2), site.rank(a) == 1, site.rank(b) == 1
    a = site.op("Unsqueeze", a, axes=[0]) if is_row else a
    b = site.op("Unsqueeze", b, axes=[1]) if is_column else b
    added = ([rank - 2] if is_row else []) + ([rank - 1] if is_column else [])
    return site.op("Squeeze", site.op("MatMul", a, b), axes=added)
