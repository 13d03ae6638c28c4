"""Finds other sizes of a model's open dims that it accepts, of the kinds at which runtimes go wrong."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from bisect_nn.backends.spec import Spec
from bisect_nn.core.store import LazyValue, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import has_numbers
from bisect_nn.graph import ops
from bisect_nn.graph.case import AtAnyShape
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import Sample
from bisect_nn.graph.sizes import Dim, cannot_grow, open_dims, resized
from bisect_nn.graph.slicing import SHAPE_OF, showing_shapes, whole
from bisect_nn.workers.runner import Runner

Sizes = dict[Dim, int]
# From a dim's given size and its place among the dims, a size for it. Each place gets another.
Rule = Callable[[int, int], int]
MOST_TRIALS = 120
MOST_ELEMENTS = 1 << 26
# A longer dim is tried at about half its size, which keeps the runs short.
LONG = 32
LEAST_SECONDS = 10


def other_sizes(graph: Graph, sample: Sample, runner: Runner, spec: Spec, most: int = 6) -> list[Sample]:
    """`sample` resized, as far as `spec` runs that.

    In this order: odd and unequal, even, the least, with an empty cache, a little more, and doubled or halved.
    The empty cache costs little, and every decoder starts with one, so it does not count towards `most`.
    """
    dims = open_dims(graph, sample)
    return list(_Sizer(graph, sample, dims, runner, spec).samples(most)) if dims else []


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


class _Sizer:
    def __init__(self, graph: Graph, sample: Sample, dims: list[Dim], runner: Runner, spec: Spec) -> None:
        self.graph, self.sample, self.runner, self.spec = graph, sample, runner, spec
        self.batches = [dim for dim in dims if _is_batch(dim, sample.feeds)]
        self.totals = _totals([dim for dim in dims if dim not in self.batches])
        self.lengths = [dim for dim in dims if dim not in self.batches and dim not in self.totals]
        parts = [part for each in self.totals.values() for part in each]
        self.caches = [dim for dim in parts if re.search("past|cache", f"{dim.label} {dim.axes[0][0]}".lower())]
        self.bounded = cannot_grow(graph)
        self.windows = [node for node in graph.nodes if node.op_type in ops.WINDOWED]
        shown = {name for node in self.windows for name in node.input[:2] if name}
        self.model = showing_shapes(whole(graph, sample.feeds), shown).model
        self.answers: dict[frozenset[tuple[Dim, int]], Sample | None] = {}
        self.timeout, self.flaws = 0.0, set[str]()

    def samples(self, most: int) -> Iterator[Sample]:
        given = self.runner.run(self.spec, AtAnyShape(self.model, self.sample.feeds, self.graph.folder), remember=False)
        if given.failure:
            return
        self.timeout = min(self.runner.timeout, LEAST_SECONDS + 30 * given.seconds[0])  # a Loop may never end
        self.flaws = self._flaws(given.outputs)
        seen: list[object] = []
        kinds = (self._best(*rules) for rules in _KINDS)
        for kind, sizes in enumerate(kinds):
            if (found := self._accepted(sizes)) and found.dims not in seen:
                seen.append(found.dims)
                yield found
            if kind == 2 and (empty := self._accepted(dict.fromkeys(self.caches, 0))):
                yield empty
            if len(seen) == most:
                return

    def _best(self, batch_rules: Sequence[Rule], rules: Sequence[Rule]) -> Sizes:
        """All the dims at once. Failing that, as many as the model takes, with those of one size side by side."""
        at_once = {dim: rule(dim.size, 0) for rule in batch_rules[:1] for dim in self.batches}
        if self._accepted(at_once := at_once | next(_versions(self.lengths, rules))):
            return at_once
        groups: dict[tuple[bool, int], list[Dim]] = defaultdict(list)
        for dim in (*self.batches, *self.lengths):
            groups[dim in self.batches, dim.size].append(dim)
        best: Sizes = {}
        for (is_batch, _), group in groups.items():
            own = batch_rules if is_batch else rules
            alone = (version for dim in group if len(group) > 1 for version in _versions([dim], own[:1]))
            wider = (best | version for version in itertools.chain(_versions(group, own), alone))
            best = next(filter(self._accepted, wider), best)
        return best

    def _accepted(self, chosen: Sizes) -> Sample | None:
        sizes = {dim: size for dim, size in chosen.items() if size != dim.size}
        for total, parts in self.totals.items():
            sizes[total] = total.size + sum(sizes.get(part, part.size) - part.size for part in parts)
        sizes = {dim: size for dim, size in sizes.items() if size != dim.size}
        key = frozenset(sizes.items())
        if key not in self.answers and len(self.answers) < MOST_TRIALS and self._is_sound(sizes):
            other = resized(self.graph, self.sample, sizes)
            case = AtAnyShape(self.model, other.feeds, self.graph.folder)
            result = self.runner.run(self.spec, case, timeout=self.timeout, remember=False)
            is_valid = not result.failure and self._flaws(result.outputs) <= self.flaws
            self.answers[key] = other if is_valid else None
        return self.answers.get(key)

    def _is_sound(self, sizes: Sizes) -> bool:
        if not sizes or any(size < (dim not in self.caches) for dim, size in sizes.items()):
            return False
        axes = {axis: size for dim, size in sizes.items() for axis in dim.axes}
        for name in {name for name, _ in axes}:
            old = tensors_in(self.sample.feeds[name])[0].shape
            new = [axes.get((name, k), size) for k, size in enumerate(old)]
            if math.prod(new) > max(MOST_ELEMENTS, math.prod(old)):
                return False
            if name in self.bounded and np.greater(new, old).any():
                return False
        return True

    def _flaws(self, outputs: Mapping[str, LazyValue]) -> set[str]:
        """A runtime may run a size that the model has no answer for: outputs without numbers, windows that overhang."""

        def shape(name: str) -> list[int]:
            return fetch_tensor(outputs[name + SHAPE_OF]).tolist()

        empty = {name for name in self.graph.outputs if not has_numbers(outputs[name])}
        return empty | {node.output[0] for node in self.windows if _overhangs(node, shape)}


def _versions(dims: Sequence[Dim], rules: Sequence[Rule]) -> Iterator[Sizes]:
    """Unequal first."""
    for rule in rules:
        yield {dim: rule(dim.size, place) for place, dim in enumerate(dims)}
        yield {dim: rule(dim.size, 0) for dim in dims}


def _is_batch(dim: Dim, feeds: Mapping[str, LazyValue]) -> bool:
    leads = all(k == 0 for _, k in dim.axes) and any(len(tensors_in(feeds[n])[0].shape) > 1 for n, _ in dim.axes)
    label = dim.label.lower().partition("[")[0]
    return "batch" in label or (leads and not re.search("seq|len|time", label))


def _totals(dims: Sequence[Dim]) -> dict[Dim, Sequence[Dim]]:
    """Dims that are the sum of others, as a decoder's mask is as long as its cache and its new tokens."""
    totals: dict[Dim, Sequence[Dim]] = {}
    for dim in dims:
        is_named = bool(re.search(r"total|\+", dim.label.lower())) or all("mask" in n.lower() for n, _ in dim.axes)
        others = [other for other in dims if other != dim and other not in totals]
        pairs = [pair for pair in itertools.combinations(others, 2) if sum(each.size for each in pair) == dim.size]
        sums = [pair for pair in pairs if is_named or all(each.size for each in pair)]
        with_one = [(other,) for other in others if is_named and other.size + 1 == dim.size]
        if parts := next(iter([*sums, *with_one]), None):
            totals[dim] = parts
    return totals


def _overhangs(node: onnx.NodeProto, shape: Callable[[str], list[int]]) -> bool:
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    sides = np.array(shape(node.input[0])[2:])
    kernel = np.array(given.get("kernel_shape") or (shape(node.input[1])[2:] if node.input[1:] else 1))
    if given.get("auto_pad", b"").startswith(b"SAME") or not sides.size:
        return False
    padding = np.reshape(given.get("pads") or [0, 0], (2, -1)).sum(0)
    return bool((sides + padding < (kernel - 1) * np.array(given.get("dilations") or 1) + 1).any())
