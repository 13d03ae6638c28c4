"""Finds other sizes of a model's open dims that it takes, of the kinds at which runtimes and exporters go wrong."""

import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from bisect_nn.core.sample import Axis, Dim, Sample
from bisect_nn.core.store import LazyValue, Values, content_of, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import is_float
from bisect_nn.search.resizing import resized
from bisect_nn.search.values import is_mask

log = logging.getLogger(__name__)

Sizes = dict[Dim, int]
# From a dim's given size and its place among the dims, a size for it. Each place gets another.
Rule = Callable[[int, int], int]
MOST_TRIALS = 120
MOST_ELEMENTS = 1 << 26
# A longer dim is tried at about half its size, which keeps the runs short.
LONG = 32


def _with_remainders(parity: int) -> Rule:
    """The given size, the odd one and the even one leave all three remainders by 3."""

    def rule(given: int, place: int) -> int:
        odd = 2 if given % 3 == 1 else 1
        remainder = odd if parity else 3 - odd - given % 3
        sizes = itertools.count(max(4, given // 2 if given > LONG else given) + 1)
        fitting = (n for n in sizes if n % 2 == parity and n % 3 == remainder and n % 5 and n % 7)
        return next(itertools.islice(fitting, place, None))

    return rule


def _stepped(step: int) -> Rule:
    return lambda given, place: given + step * (place + 1)


def _fixed(size: int) -> Rule:
    return lambda *_: size


# For each kind of size, rules for a batch and for any other dim. Later rules are for models that refuse earlier ones,
# as those do that have a longest length, or need multiples of their strides.
_KINDS: Sequence[tuple[Sequence[Rule], Sequence[Rule]]] = (
    ([lambda given, _: 5 if given == 3 else 3], [_with_remainders(1), *map(_stepped, (-1, -2, -8, -32, 8, 32))]),
    ([lambda given, _: 4 if given == 2 else 2], [_with_remainders(0), *map(_stepped, (-2, -4, -16, -64, 16, 64))]),
    ([_fixed(1)], [*map(_fixed, (1, 2, 4, 8, 32))]),
    ([], [*map(_stepped, (1, 32))]),
    ([], [lambda given, _: given // 2 if given > LONG else 2 * given]),  # which keeps any ratio between dims
)


class Sizer:
    """Resizes one sample. Only the model can tell which sizes it `takes`. The inputs in `bounded` never grow."""

    def __init__(
        self, sample: Sample, dims: Sequence[Dim], takes: Callable[[Sample], bool], bounded: Collection[str] = ()
    ) -> None:
        self.sample, self.dims, self._takes, self._bounded = sample, dims, takes, bounded
        self.batches = [dim for dim in dims if _is_batch(dim, sample.feeds)]
        self.totals = _totals([dim for dim in dims if dim not in self.batches], sample.feeds)
        self.lengths = [dim for dim in dims if dim not in self.batches and dim not in self.totals]
        self.caches = [dim for dim in self.lengths if self._is_cache(dim)]
        self._answers: dict[frozenset[tuple[Dim, int]], Sample | None] = {}

    def samples(self, most: int) -> Iterator[Sample]:
        """Yields odd and unequal sizes, even ones, the least, an empty cache, a little more, and doubled or halved.

        The empty cache costs little, and every decoder starts with one, so it does not count towards `most`.
        """
        seen: list[object] = []
        kinds = (self._best(*rules) for rules in _KINDS)
        for kind, sizes in enumerate(kinds):
            if (found := self.at(sizes)) and found.dims not in seen:
                seen.append(found.dims)
                yield found
            if kind == 2 and (empty := self.at(dict.fromkeys(self.caches, 0))):
                yield empty
            if len(seen) == most:
                return

    def at(self, chosen: Sizes) -> Sample | None:
        """The sample at these sizes, with the totals that follow. None unless the model takes it."""
        sizes = self.completed(chosen)
        key = frozenset(sizes.items())
        if key not in self._answers and len(self._answers) < MOST_TRIALS and self.allows(sizes) and self.fits(sizes):
            self._answers[key] = self._first_taken(sizes)
            shown = {dim.label: size for dim, size in sizes.items()}
            log.debug("the model %s the sizes %s", "takes" if self._answers[key] else "refuses", shown)
        return self._answers.get(key)

    def _first_taken(self, sizes: Sizes) -> Sample | None:
        if self._takes(mixed := resized(self.sample, self.dims, sizes)):
            return mixed
        careful = resized(self.sample, self.dims, sizes, is_careful=True)
        return careful if content_of(careful.feeds) != content_of(mixed.feeds) and self._takes(careful) else None

    def completed(self, chosen: Sizes) -> Sizes:
        """The dims that change when these are chosen."""
        sizes = {dim: max(size, dim.least) for dim, size in chosen.items()}
        for total, parts in self.totals.items():
            sizes[total] = total.size + sum(sizes.get(part, part.size) - part.size for part in parts)
        return {dim: size for dim, size in sizes.items() if size != dim.size}

    def allows(self, sizes: Sizes) -> bool:
        """Whether they are new, and within what the model declares."""
        return bool(sizes) and all(
            max(dim.least, dim not in self.caches) <= size <= (dim.most or math.inf) for dim, size in sizes.items()
        )

    def fits(self, sizes: Sizes) -> bool:
        """Whether each input may grow that far."""
        lengths = {axis: length for dim, size in sizes.items() for axis, length in dim.lengths(size).items()}
        for name in {name for name, _ in lengths}:
            old = tensors_in(self.sample.feeds[name])[0].shape
            new = [lengths.get((name, k), size) for k, size in enumerate(old)]
            if min(new) < 0 or math.prod(new) > max(MOST_ELEMENTS, math.prod(old)):
                return False
            if name in self._bounded and np.greater(new, old).any():
                return False
        return True

    def _best(self, batch_rules: Sequence[Rule], rules: Sequence[Rule]) -> Sizes:
        """All the dims at once. Failing that, as many as the model takes, with those of one size side by side."""
        at_once = {dim: rule(dim.size, 0) for rule in batch_rules[:1] for dim in self.batches}
        if self.at(at_once := at_once | next(_versions(self.lengths, rules))):
            return at_once
        groups: dict[tuple[bool, int], list[Dim]] = defaultdict(list)
        for dim in (*self.batches, *self.lengths):
            groups[dim in self.batches, dim.size].append(dim)
        best: Sizes = {}
        for (is_batch, _), group in groups.items():
            own = batch_rules if is_batch else rules
            alone = (version for dim in group if len(group) > 1 for version in _versions([dim], own[:1]))
            wider = (best | version for version in itertools.chain(_versions(group, own), alone))
            best = next(filter(self.at, wider), best)
        return best

    def _is_cache(self, dim: Dim) -> bool:
        """By its name, or as the part of a total that has several heads of floats and shares its input with no mask."""
        names = [name for name, _ in dim.lengths(dim.size)]
        if re.search("past|cache", f"{dim.label} {names[0]}".lower()):
            return True
        values = [tensors_in(self.sample.feeds[name])[0] for name in names]
        is_part = any(dim in parts for parts in self.totals.values())
        return is_part and all(is_float(value.dtype) and len(value.shape) >= 4 for value in values)


def dims_taken(sample: Sample, takes: Callable[[Sample], bool]) -> list[Dim]:
    """Finds the dims of a model that declares none. Axes of one size are tried together, and then by their place."""
    shapes = {name: tensors_in(value)[0].shape for name, value in sample.feeds.items() if name not in sample.pinned}
    axes = [(name, k) for name, shape in shapes.items() for k in range(len(shape))]

    def grouped(some: Sequence[Axis], by_place: bool) -> list[Dim]:
        groups = defaultdict(list)
        for name, k in some:
            groups[shapes[name][k], k if by_place else 0].append((name, k))
        return [Dim("{}[{}]".format(*group[0]), size, tuple(group)) for (size, _), group in groups.items()]

    def varies(dim: Dim, beside: Sequence[Dim]) -> bool:
        sizer = Sizer(sample, beside, takes)
        return any(sizer.at({dim: size}) for size in dict.fromkeys([dim.size + 1, 2 * dim.size]))

    by_size = grouped(axes, by_place=False)
    found = [dim for dim in by_size if varies(dim, [dim])]
    for parts in (grouped(dim.axes, by_place=True) for dim in by_size if dim not in found):
        found += [dim for dim in parts if parts[1:] and varies(dim, [dim])]
    for total, summands in _totals([dim for dim in by_size if dim not in found], sample.feeds).items():
        found += [*summands, total] if varies(summands[0], [*summands, total]) else []
    return list(dict.fromkeys(found))


def _versions(dims: Sequence[Dim], rules: Sequence[Rule]) -> Iterator[Sizes]:
    """Unequal first."""
    for rule in rules:
        yield {dim: rule(dim.size, place) for place, dim in enumerate(dims)}
        yield {dim: rule(dim.size, 0) for dim in dims}


def _is_batch(dim: Dim, feeds: Values) -> bool:
    axes = dim.lengths(dim.size)
    leads = all(k == 0 for _, k in axes) and any(len(tensors_in(feeds[name])[0].shape) > 1 for name, _ in axes)
    label = dim.label.lower().partition("[")[0]
    return "batch" in label or (leads and not re.search("seq|len|time|past", label))


def _totals(dims: Sequence[Dim], feeds: Values) -> dict[Dim, Sequence[Dim]]:
    """Dims that are the sum of others, as a decoder's mask is as long as its cache and its new tokens."""
    totals: dict[Dim, Sequence[Dim]] = {}
    for dim in (dim for dim in dims if dim.axes):
        of_masks = all("mask" in name.lower() or _holds_flags(feeds[name]) for name, _ in dim.axes)
        is_likely = of_masks or bool(re.search(r"total|\+", dim.label.lower()))
        others = [other for other in dims if other != dim and other not in totals]
        pairs = [pair for pair in itertools.combinations(others, 2) if sum(each.size for each in pair) == dim.size]
        sums = [pair for pair in pairs if is_likely or all(each.size for each in pair)]
        with_one = [(other,) for other in others if is_likely and other.size + 1 == dim.size]
        if parts := next(iter([*sums, *with_one]), None):
            totals[dim] = parts
    return totals


def _holds_flags(held: LazyValue) -> bool:
    value = fetch_tensor(held)
    return value.ndim > 1 and value.size > 1 and is_mask(value) and bool(value.any() or value.dtype.kind == "b")
