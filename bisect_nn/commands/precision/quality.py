"""How far a converted model's outputs are from the float32 model's."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_nn.commands.precision.metric import UserMetric
from bisect_nn.commands.precision.results import OutputQuality
from bisect_nn.core.errors import UsageError
from bisect_nn.core.metrics import measure
from bisect_nn.core.parts import PART_GAP, scales_over_samples
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import is_float, scale_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.scores import same_winners

Values = Mapping[str, LazyValue]
LEAST_MASK = 30  # a softmax gives nothing for a logit this far below the rest
_ATTENTION_MASK = re.compile(r"(attention|attn|input)_?mask", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class JudgedSample:
    source: str
    feeds: Values
    expected: Values  # from the float32 model on side a
    is_added: bool = False  # made from a sample, to run a branch that none of them takes

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tensor.shape for value in self.feeds.values() for tensor in tensors_in(value))


def relative_errors(a: np.ndarray, b: np.ndarray, scale: np.ndarray | None = None) -> tuple[float, float]:
    """The largest error over `scale`, by default max|a|, and the ratio of the root mean squares of error and value.

    Infinite where a shape, a NaN or an infinity differs. What is no float is right or wrong, and wrong counts as 1.
    """
    if a.shape != b.shape:
        return math.inf, math.inf
    if not is_float(a.dtype):
        wrong = np.count_nonzero(a != b)
        return float(wrong > 0), math.sqrt(wrong / (a.size or 1))
    x, y = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(x) & np.isfinite(y)
    if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
        return math.inf, math.inf
    # Where a is all zero there is no scale, so the error is absolute.
    unit = (np.abs(x[finite]).max(initial=0) or 1) if scale is None else np.broadcast_to(scale, a.shape)[finite]
    x, gap = x[finite] / unit, (x[finite] - y[finite]) / unit
    return float(np.abs(gap).max(initial=0)), math.sqrt(np.square(gap).sum() / (np.square(x).sum() or x.size or 1))


class ErrorMeasure:
    def __init__(self, graph: Graph, examples: Sequence[JudgedSample], metric: UserMetric | None = None) -> None:
        self._graph, self.metric = graph, metric
        self.padded: dict[str, str] = {}  # the outputs with padding, and the input that marks it
        slices: dict[tuple[str, int, int], np.ndarray] = {}  # by output, axis and length: peaks, negatives, counts
        for example in examples:
            for name, value in example.expected.items():
                if not (isinstance(value, TENSOR) and is_float(value.dtype) and value.size):
                    continue
                a = fetch_tensor(value)
                sizes = _sizes(a, self._real_tokens(name, a, example.feeds))
                sizes = np.where(sizes > _largest_unmasked(a, sizes), 0, sizes)
                for axis, length in enumerate(a.shape):
                    others = tuple(k for k in range(a.ndim) if k != axis)
                    known = slices.setdefault((name, axis, length), np.zeros((3, length)))
                    known[0] = np.maximum(known[0], sizes.max(others))
                    known[1:] += [np.count_nonzero((a < 0) & (sizes > 0), others), np.count_nonzero(sizes, others)]
        found = {key: scales_over_samples(*known) for key, known in slices.items()}
        self.parts = {key: scales for key, scales in found.items() if np.isfinite(scales).any()}

    def errors(self, example: JudgedSample, got: Values) -> tuple[float, float]:
        """The error that the limit bounds, and a smoother measure to rank by. Both are those of the worst output."""
        each = [
            relative_errors(*operands) for name in example.expected for operands in self._judged(example, name, got)
        ]
        largest, spread = (max((pair[k] for pair in each), default=0.0) for k in (0, 1))
        if self.metric is None:
            return largest, spread
        try:
            return self.metric(example.expected, got, example.feeds), spread
        except UsageError:
            if math.isinf(largest):  # it was not written for NaN, or for another shape
                return math.inf, math.inf
            raise

    def qualities(self, runs: Sequence[tuple[JudgedSample, Values]]) -> tuple[OutputQuality, ...]:
        qualities = []
        for name in self._graph.outputs:
            errors, cosines, agreeing = [0.0], [], []
            for example, got in runs:
                for a, b, scale in self._judged(example, name, got):
                    errors.append(relative_errors(a, b, scale)[0])
                    if a.dtype.kind != "f" or a.shape != b.shape:
                        continue
                    metrics = measure(a, b)
                    cosines.append(math.nan if metrics.nonfinite_mismatches else metrics.cosine_similarity)
                    agreeing += same_winners(self._graph, name, a, b)
            cosine = float(np.min(cosines)) if cosines else None
            qualities.append(OutputQuality(name, max(errors), cosine, float(np.mean(agreeing)) if agreeing else None))
        return tuple(qualities)

    def _judged(self, example: JudgedSample, name: str, got: Values) -> Iterator[tuple[np.ndarray, ...]]:
        """For each tensor of an output: what is expected and what came, both with zeros for padding, and the scale."""
        ours, theirs = tensors_in(example.expected[name]), tensors_in(got[name])
        if len(ours) != len(theirs):
            yield np.zeros(len(ours)), np.zeros(len(theirs)), np.ones(())
            return
        for a, b in zip(map(fetch_tensor, ours), map(fetch_tensor, theirs), strict=True):
            real = self._real_tokens(name, a, example.feeds)
            if a.shape == b.shape and not real.all():
                a, b = (np.where(real, x, np.zeros((), x.dtype)) for x in (a, b))
            yield a, b, self._scale(name, a) if is_float(a.dtype) else np.ones(())

    def _scale(self, name: str, a: np.ndarray) -> np.ndarray:
        sizes = _sizes(a, np.array(True))
        scale = np.array(_largest_unmasked(a, sizes) or 1.0)
        for axis, length in enumerate(a.shape):
            if (name, axis, length) in self.parts:
                scale = np.minimum(scale, self.parts[name, axis, length].reshape(-1, *[1] * (a.ndim - axis - 1)))
        return np.maximum(scale, sizes)

    def _real_tokens(self, name: str, a: np.ndarray, feeds: Values) -> np.ndarray:
        """False for padding. It broadcasts to `a`."""
        real = np.array(True)
        for source in filter(_ATTENTION_MASK.search, feeds):
            mask = fetch_tensor(feeds[source]) if isinstance(feeds[source], TENSOR) else real
            if mask.ndim != 2 or mask.all() or not mask.any() or not np.isin(mask, (0, 1)).all():
                continue
            for axis in self._token_axes(name, a.shape, source, mask.shape):
                real = real & np.expand_dims(mask != 0, [k for k in range(1, a.ndim) if k != axis])
                self.padded[name] = source
        return real

    def _token_axes(self, name: str, shape: tuple[int, ...], mask: str, mask_shape: tuple[int, ...]) -> list[int]:
        """An axis may have the mask's length by chance, and then none is taken."""
        alike = [k for k in range(1, len(shape)) if (shape[0], shape[k]) == mask_shape]
        ours, masks = (self._graph.declared[n].type.tensor_type.shape.dim for n in (name, mask))
        tokens = masks[1].dim_param if len(masks) == 2 else ""
        if tokens and len(ours) == len(shape):
            if named := [k for k in alike if ours[k].dim_param == tokens]:
                return named
            alike = [k for k in alike if ours[k].dim_value <= 0]
        elif len(shape) == 2 and not re.search("start|end", name):
            return []
        has_two_sequences = any(re.search("decoder|encoder", source) for source in self._graph.inputs)
        return alike if len(alike) == 1 and not has_two_sequences else []


def _sizes(a: np.ndarray, counted: np.ndarray) -> np.ndarray:
    wide = a.astype(np.float64)
    return np.where(counted & np.isfinite(wide), np.abs(wide), 0)


def _largest_unmasked(a: np.ndarray, sizes: np.ndarray) -> float:
    """Masked logits lie far below the real ones, wherever they stand."""
    largest = scale_of(sizes)
    rest = float(sizes.max(initial=0, where=a > -largest / 2))
    return max(rest, 1.0) if largest >= LEAST_MASK and 0 < rest < largest / PART_GAP else largest
