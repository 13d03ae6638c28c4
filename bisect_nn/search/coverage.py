"""The inputs that `agree` covers beyond the user's own. A model that is made from one example may fit that alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bisect_nn.core.errors import listing
from bisect_nn.core.results import Failure
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import mismatch_of
from bisect_nn.core.store import LazyValue, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, has_numbers, is_float, is_uniform, widened
from bisect_nn.search.edge_values import Padded, at_the_edges, padded_on_the_left, with_an_empty_row, with_special_ids
from bisect_nn.search.read_values import ValueBreaker, lines_in_words
from bisect_nn.search.sizes import Sizer
from bisect_nn.search.stages import Route
from bisect_nn.search.thresholds import MOST_BLIND_ELEMENTS, SizeBreaker
from bisect_nn.search.values import changed, drawn_anew, floats_among, nudged, turned

MOST_CALLS = 128
FAR = (30, -30, 1000, -1000, 0.001)


class FurtherSamples:
    """Side a takes each of them."""

    def __init__(self, route: Route, base: Sample, seed: int) -> None:
        self._route, self._base, self._rng = route, base, np.random.default_rng(seed)
        self._other = next(filter(self._takes, drawn_anew(base, nudged, self._rng)), None)
        # Rows of zeros or ones stay equal however they are resized.
        is_flat = any(is_uniform(base.feeds[name]) for name in floats_among(base.feeds, base.feeds))
        self._resizable, self._dims = self._other if self._other and is_flat else base, route.open_dims(base)
        self._resized: list[Sample] = []
        self.notes: list[str] = []  # on what could not be varied
        self.doubts: list[str] = []  # on what side b assumes, and no input has put to the test

    def usual(self) -> Iterator[Sample]:
        """Yields other sizes and other values, which any model gets."""
        unvaried = {dim.label: dim.size for dim in self._dims}
        sizer = Sizer(self._resizable, self._dims, self._takes)
        for other in sizer.samples(self._route.most_sizes()) if self._dims else ():
            unvaried = {label: size for label, size in unvaried.items() if (other.dims or {})[label] == size}
            self._resized.append(other)
            yield other
        if unvaried:
            self.notes.append(
                f"No other size of {listing(unvaried)} was found that the module takes. Give --inputs of one."
            )
        yield from [self._other] if self._other else []
        for proposals in at_the_edges(self._resizable, keeps_scale=self._route.is_bound_to_a_scale):
            yield from filter(None, [next(filter(self._takes, proposals), None)])
        yield from self._padded(padded_on_the_left(self._base), "With padding on the left", "at the padded positions")
        yield from self._padded(with_an_empty_row(self._base), "With a row that its mask hides whole", "in that row")

    def _padded(self, found: Padded | None, when: str, where: str) -> Iterator[Sample]:
        """A padded query may attend to nothing, and then has no right answer. That counts only if it spreads."""
        if found is None or not self._takes(found[0]):
            return
        (sample, cleared), route = found, self._route
        a, b = route.a.outputs(sample), None if route.is_a_module and route.runs_excerpts else route.b.outputs(sample)
        if b is None or isinstance(a, Failure) or isinstance(b, Failure):
            yield sample
            return
        own, theirs = ({name: cleared(value) for name, value in each.items()} for each in (a, b))
        if route.differs(own, theirs):
            yield sample
        elif route.differs(a, b) and mismatch_of(a, b, Tolerance(factor=10)):
            self.notes.append(f"{when}, the outputs differ {where}, and only there.")

    def aimed(self) -> Iterator[Sample]:
        """Yields one that breaks each thing that side b may have assumed, and later calls."""
        yield from self._past_thresholds()
        yield from self._with_other_readings()
        yield from self._with_ignored_inputs_changed()
        yield from self._far_values() if self._route.lacks_a_threshold(self._base) else ()
        yield from filter(self._takes, with_special_ids(self._base, self._route.special_ids(self._base)))
        yield from self._later_calls()

    def _far_values(self) -> Iterator[Sample]:
        floats = floats_among(self._base.feeds, self._base.feeds)
        factors = FAR[:1] if self._route.is_a_module else FAR
        others = (changed(self._base, floats, f"times {n}", partial(np.multiply, n)) for n in factors if floats)
        return filter(self._takes, others)

    def _past_thresholds(self) -> Iterator[Sample]:
        route, breaker = self._route, SizeBreaker(self._route.a, self._resizable, self._dims, self._takes)
        bounds = route.bounds() if self._dims else ()
        yield from breaker.samples(bounds or (), grows=bounds is None or route.most_sizes() > 3)
        yield from breaker.smallest() if route.most_sizes() > 3 else ()
        for dim, size, line in breaker.too_large[:1]:
            (self.notes if route.is_a_module else self.doubts).append(
                f"{line} may do something else once {dim.label} reaches about {size}, which is too large to run here. "
                f"Give --inputs of that size, or declare a smaller maximum for {dim.label}"
            )

    def _with_other_readings(self) -> Iterator[Sample]:
        route, breaker = self._route, ValueBreaker(self._route.a, self._takes, self._rng)
        yield from breaker.samples(self._base, self._resized)
        lines = []
        for sample, reading in breaker.unbroken:
            is_right = route.has_other_arm(sample, reading) if isinstance(reading.outcome, bool) else None
            if is_right is False:
                self.doubts.append(
                    f"no input was found that takes the other arm at {reading.where}. When both sides are made to take "
                    "it, they differ. Give --inputs that lead there"
                )
            elif is_right is None and route.may_freeze(reading):
                lines.append(reading.where)
        if lines:
            self.doubts.append(
                f"Python takes a value from a tensor at {lines_in_words(lines)}, and the module does something else "
                f"when that value changes. No input was found that changes it, so {route.noun} may hold for these "
                "inputs alone. Give --inputs that do, or write the line with torch.where"
            )

    def _with_ignored_inputs_changed(self) -> Iterator[Sample]:
        a, base = self._route.a, self._base
        for name in sorted(a.watch(base).inputs.intersection(self._route.ignored_inputs())):
            others = filter(self._takes, turned(base, [name], self._rng))
            telling = (each for each in others if mismatch_of(a.outputs(base), a.outputs(each), Tolerance()))
            yield from filter(None, [next(telling, None)])

    def _later_calls(self) -> Iterator[Sample]:
        base, watch = self._base, self._route.a.watch(self._base)
        pair = ((self._other or base).feeds, base.feeds)
        calls = min(MOST_CALLS, MOST_BLIND_ELEMENTS // (watch.elements + 2000 * watch.ops + 1)) * watch.changes_state
        for earlier in pair[:1], *([pair * (calls // 2)] if calls > 1 else []):
            when = f"after {len(earlier)} other calls" if earlier[1:] else "on a second call"
            if self._takes(again := replace(base, source=f"{base.source}, {when}", earlier=earlier)):
                yield again

    def _takes(self, sample: Sample) -> bool:
        """Side a may run inputs that it has no answer for. It then gives NaN or nothing where it gave numbers."""
        got, usual = self._route.a.outputs(sample), self._route.a.outputs(self._base)
        if isinstance(got, Failure) or isinstance(usual, Failure):
            return False
        return all(_flaw(new) <= _flaw(old) for old, new in zip(usual.values(), got.values(), strict=False))


def _flaw(output: LazyValue) -> int:
    array = fetch_tensor(output)
    if array.size and not has_numbers(output):
        return 2
    return int(is_float(array.dtype) and np.isnan(widened(array)).any())
