"""Rewrites that learn a linear op from what the right side makes of a few probes, at fixed sizes.

A probe tells nothing of other sizes, so an axis stays open only where the spec says that the op leaves it alone.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bisect_nn.commands.fix.building import require
from bisect_nn.commands.fix.site import Built, Site, Tensor, rewrite

# With their other operands fixed, each output element is one element of the first input, or a constant.
MOVING = "Pad Slice Tile Expand Transpose Gather GatherElements GatherND Trilu DepthToSpace SpaceToDepth "
MOVING += "ReverseSequence CenterCropPad Compress Resize Upsample GridSample"
# And here a weighted sum of its elements, plus a constant.
WEIGHING = "Resize Upsample GridSample AveragePool RoiAlign Col2Im Conv ConvTranspose DFT STFT"
MOST_PROBES = 1024
MOST_PROBED_ELEMENTS = 1 << 27
MOST_TAPS = 128
_EXACT_IN_FLOAT32 = 1 << 24


def _untouched_axes(site: Site) -> set[int]:
    """Along these, each output element comes from the same position of the input, in the same way."""
    op_type, rank = site.op_type, site.rank(site.input())
    listed = [axis % rank for axis in site.setting("axes") or range(rank)]
    touched: Iterable[int] = range(rank)
    if op_type in ("Conv", "ConvTranspose", "DepthToSpace", "SpaceToDepth", "AveragePool"):
        touched = range(2 if op_type == "AveragePool" else 1, rank)
    elif op_type in ("Resize", "Upsample") and not site.setting("coordinate_transformation_mode", "").startswith("tf"):
        scales = site.setting("scales") or [0] * len(listed)
        touched = (axis for axis, scale in zip(listed, scales, strict=True) if scale != 1)
    elif op_type == "Pad":
        touched = np.compress(np.reshape(site.setting("pads"), (2, -1)).any(0), listed).tolist()
    elif op_type == "Slice":
        touched = listed[: len(site.setting("starts"))]
    elif op_type == "Tile":
        touched = (axis for axis, count in enumerate(site.setting("repeats")) if count != 1)
    elif op_type == "Trilu":
        touched = rank - 2, rank - 1
    return set(range(rank)).difference(touched)


def _is_fixed_but_for_its_data(site: Site) -> bool:
    """It asks for each size and value that a probe relies on."""
    x = site.input()
    for operand in site.inputs[1:]:
        site.value(operand)
    for axis in set(range(site.rank(x))) - _untouched_axes(site):
        site.size(x, axis)
    return all(x.shape) and all(site.output().shape)


def _only_moves(site: Site) -> bool:
    x, y = site.input(), site.output()
    elements = max(math.prod(x.shape), math.prod(y.shape))
    can_label = x.dtype.kind in "fi" and x.dtype.itemsize >= 4 and elements < _EXACT_IN_FLOAT32
    interpolates = site.setting("mode") in ("linear", "bilinear", "cubic", "bicubic")
    return can_label and not interpolates and _is_fixed_but_for_its_data(site)


def _is_linear(site: Site) -> bool:
    is_wide = site.input().dtype in (np.float32, np.float64)
    return is_wide and site.setting("mode") != "max" and _is_fixed_but_for_its_data(site)


@rewrite("written as a Gather of the elements that it picks", MOVING, when=_only_moves)
def gather_elements(site: Site) -> Built:
    x, count = site.input(), math.prod(site.input().shape)
    fill = site.evaluate(np.zeros(x.shape, x.dtype))
    is_copied = site.evaluate(np.ones(x.shape, x.dtype)) == fill + 1
    labels = site.evaluate(np.arange(count, dtype=x.dtype).reshape(x.shape))
    sources = np.where(is_copied, labels, 0).astype(np.int64)
    require(is_copied.any() and np.array_equal(sources[is_copied], labels[is_copied]) and sources.max() < count)
    picks = _picks_by_axis(sources, is_copied, x.shape)
    if picks is None:
        result = site.take(site.reshape(x, [math.prod(site.shape(x))]), sources, 0)
    else:
        result = x
        for axis, picked in enumerate(picks):
            if not np.array_equal(picked, np.arange(x.shape[axis])):
                result = site.take(result, picked, axis)
    if is_copied.all():
        return result
    return site.op("Where", _compact(is_copied), result, _compact(np.where(is_copied, fill[~is_copied][0], fill)))


def _picks_by_axis(sources: np.ndarray, is_copied: np.ndarray, shape: Sequence[int]) -> list[np.ndarray] | None:
    """When each output axis picks along the same input axis alone."""
    if sources.ndim != len(shape):
        return None
    picks = []
    for axis, positions in enumerate(np.unravel_index(sources, shape)):
        others = tuple(k for k in range(len(shape)) if k != axis)
        picked = positions.max(others, where=is_copied, initial=0, keepdims=True)
        if not np.all(positions == picked, where=is_copied):
            return None
        picks.append(picked.ravel())
    return picks


def _compact(array: np.ndarray) -> np.ndarray:
    """Of an array with the output's shape, without the axes that it repeats along."""
    for axis in range(array.ndim):
        if np.array_equal(array, np.broadcast_to(first := array.take([0], axis), array.shape), equal_nan=True):
            array = first
    return array


class _Probe:
    """The op less its constant term. Axes that it leaves alone are lanes, which carry many basis vectors at once."""

    def __init__(self, site: Site) -> None:
        self.site, self.x, self.y = site, site.input(), site.output()
        self.offset = site.evaluate(np.zeros(self.x.shape, self.x.dtype))
        self.rng = np.random.default_rng(0)
        self.sample: np.ndarray = self.rng.standard_normal(self.x.shape)
        self.answer = self(self.sample)
        self.lanes = [axis for axis in range(len(self.x.shape)) if self._is_lane(axis)]
        self.mixed = [axis for axis in range(len(self.x.shape)) if axis not in self.lanes]
        require(self.mixed and _untouched_axes(site) <= set(self.lanes))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.site.evaluate(x.astype(self.x.dtype)).astype(np.float64) - self.offset

    def is_near(self, a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.abs(a - b).max() <= 2e-5 * np.abs(self.answer).max())

    def _is_lane(self, axis: int) -> bool:
        rank, size = len(self.x.shape), self.x.shape[axis]
        if len(self.y.shape) != rank or self.y.shape[axis] != size:
            return False
        factors = self.site.along(self.rng.uniform(0.5, 1, size), axis, rank)
        moved = np.roll(self.sample, 1, axis) * factors
        return self.is_near(self(moved), np.roll(self.answer, 1, axis) * factors)

    def responses(self, axes: Sequence[int]) -> np.ndarray:
        """The output over the mixed axes, for each basis vector of `axes` that is spread over the other ones."""
        shape, front = self.x.shape, range(len(self.lanes))
        count, width = (math.prod(shape[axis] for axis in group) for group in (axes, self.lanes))
        probes = -(-count // width)
        require(probes <= MOST_PROBES and probes * max(math.prod(shape), self.offset.size) <= MOST_PROBED_ELEMENTS)
        rows = []
        for start in range(0, count, width):
            basis = np.eye(width, count, start).reshape(width, *(shape[k] if k in axes else 1 for k in self.mixed))
            spread = np.broadcast_to(basis, (width, *(shape[k] for k in self.mixed)))
            x = spread.reshape([shape[k] for k in (*self.lanes, *self.mixed)])
            y = np.moveaxis(self(np.moveaxis(x, front, self.lanes)), self.lanes, front)
            rows.append(y.reshape(width, *y.shape[len(self.lanes) :]))
        return np.concatenate(rows)[:count]

    def with_offset(self, y: Tensor) -> Tensor:
        return self.site.op("Add", y, _compact(self.offset.astype(self.x.dtype))) if self.offset.any() else y


@rewrite(
    "written as weighted sums along each axis",
    WEIGHING,
    when=lambda site: _is_linear(site) and len(site.input().shape) == len(site.output().shape),
)
def weigh_along_axes(site: Site) -> Built:
    probe, y = _Probe(site), site.input()
    responses = [probe.responses([axis]) for axis in probe.mixed]
    of_ones = responses[0].sum(0)
    strongest = np.unravel_index(np.abs(of_ones).argmax(), of_ones.shape)
    require(of_ones[strongest])
    expected = probe.sample
    for k, axis in enumerate(probe.mixed):
        # Each response holds the other axes' sums as a factor, which the product may hold only once.
        factor = of_ones[strongest] if k else 1
        matrix = responses[k][(slice(None), *strongest[:k], slice(None), *strongest[k + 1 :])] / factor
        expected = np.moveaxis(np.tensordot(expected, matrix, (axis, 0)), -1, axis)
        y = _multiplied_along(site, y, matrix.astype(y.dtype), axis, site.rank(site.input()))
    require(probe.is_near(expected, probe.answer))
    return probe.with_offset(y)


def _multiplied_along(site: Site, x: Tensor, matrix: np.ndarray, axis: int, rank: int) -> Tensor:
    """`matrix` has a row for each input position. No element is multiplied by 0, which would spread an infinity."""
    counts = np.count_nonzero(matrix, 0)
    if matrix.all():
        order = list(range(rank))
        order[axis], order[-1] = order[-1], order[axis]
        return site.op("Transpose", site.op("MatMul", site.op("Transpose", x, perm=order), matrix), perm=order)
    require(0 < counts.max() <= MOST_TAPS)
    at = np.argsort(-np.abs(matrix), 0, kind="stable")[: counts.max()]
    shares = np.take_along_axis(matrix, at, 0)
    # An output with taps to spare reads its strongest element again with each, and they divide its weight.
    is_strongest = (shares == 0) | (np.arange(len(at)) == 0)[:, None]
    shares = np.where(is_strongest, shares[0] / is_strongest.sum(0), shares).astype(matrix.dtype)
    gathered = site.take(x, np.where(is_strongest, at[0], at), axis)
    weighed = site.op("Mul", gathered, shares.reshape(*shares.shape, *[1] * (rank - 1 - axis)))
    y = site.op("ReduceSum", weighed, axes=[axis], keepdims=0)
    return y if counts.all() else site.op("Where", site.along(counts > 0, axis, rank), y, 0)


@rewrite("written as weighted sums over all its axes at once", WEIGHING, when=_is_linear)
def weigh_all_at_once(site: Site) -> Built:
    probe, x, y = _Probe(site), site.input(), site.output()
    first = probe.mixed[0]
    probe.lanes, probe.mixed = list(range(first)), list(range(first, site.rank(x)))
    require(math.prod(site.shape(x, first)) * math.prod(y.shape[first:]) <= MOST_PROBED_ELEMENTS >> 7)
    matrix = probe.responses(probe.mixed).reshape(math.prod(x.shape[first:]), -1)
    require(probe.is_near(probe.sample.reshape(-1, len(matrix)) @ matrix, probe.answer.reshape(-1, matrix.shape[1])))
    flat = site.reshape(x, [0] * first + [len(matrix)])
    product = _multiplied_along(site, flat, matrix.astype(x.dtype), first, first + 1)
    return probe.with_offset(site.reshape(product, [0] * first + list(y.shape[first:])))
