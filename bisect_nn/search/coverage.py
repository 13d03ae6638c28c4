"""The inputs that `agree` covers beyond the user's own. A model that is made from one example may fit that alone."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bisect_nn.core.errors import listing
from bisect_nn.core.results import Failure
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Assumption
from bisect_nn.core.store import LazyValue, fetch_tensor
from bisect_nn.core.tolerance import has_numbers, is_float, is_uniform, widened
from bisect_nn.search.sizes import Sizer
from bisect_nn.search.stages import Route
from bisect_nn.search.values import changed, drawn_anew, floats_among, nudged, turns_for

log = logging.getLogger(__name__)


class FurtherSamples:
    def __init__(self, route: Route, base: Sample, seed: int) -> None:
        self._route, self._base, self._rng = route, base, np.random.default_rng(seed)
        self.notes: list[str] = []  # on what could not be varied

    def samples(self) -> Iterator[Sample]:
        """Yields other sizes, other values, the other way of each `if`, and a second call. Side a takes them all."""
        base = self._base
        other = next(filter(self._takes, drawn_anew(base, nudged, self._rng)), None)
        # Rows of zeros or ones stay equal however they are resized.
        is_flat = any(is_uniform(base.feeds[name]) for name in floats_among(base.feeds, base.feeds))
        yield from self._sizes(other if other and is_flat else base)
        yield from [other] if other else []
        yield from self._branches()
        if self._takes(again := replace(base, source=f"{base.source}, on a second call", earlier=(base.feeds,))):
            yield again

    def _sizes(self, sample: Sample) -> Iterator[Sample]:
        dims = self._route.open_dims(sample)
        unvaried = {dim.label: dim.size for dim in dims}
        for other in Sizer(sample, dims, self._takes).samples(self._route.most_sizes()) if dims else ():
            unvaried = {label: size for label, size in unvaried.items() if (other.dims or {})[label] == size}
            yield other
        if unvaried:
            self.notes.append(
                f"No other size of {listing(unvaried)} was found that the module takes. Give --inputs of one."
            )

    def _branches(self) -> Iterator[Sample]:
        a, base = self._route.a, self._base
        taken, floats = set(a.assumptions(base)), floats_among(base.feeds, base.feeds)

        def unturned() -> set[Assumption]:
            return {replace(each, outcome=not each.outcome) for each in taken} - taken

        for change in turns_for(base.feeds[floats[0]]).items() if floats else ():
            other = changed(base, floats, *change)
            if unturned() and (new := unturned().intersection(a.assumptions(other))) and self._takes(other):
                log.info("%s turns the test at %s", other.source, next(iter(new)).where)
                yield other
                taken |= new
        if left := sorted({str(each.where) for each in unturned()}):
            self.notes.append(
                f"The module tests a tensor's value at {', '.join(left[:4])}, and every input that was tried went "
                "the same way. Give --inputs that go the other way, if yours can."
            )

    def _takes(self, sample: Sample) -> bool:
        """Side a may run inputs that it has no answer for. It then gives NaN or nothing where it gave numbers."""
        got, usual = self._route.a.outputs(sample), self._route.a.outputs(self._base)
        if isinstance(got, Failure) or isinstance(usual, Failure):
            return False
        return all(_flaw(new) <= _flaw(old) for old, new in zip(usual.values(), got.values(), strict=False))


def _flaw(output: LazyValue) -> int:
    if not has_numbers(output):
        return 2
    array = fetch_tensor(output)
    return int(is_float(array.dtype) and np.isnan(widened(array)).any())
