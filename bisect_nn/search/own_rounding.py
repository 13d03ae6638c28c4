"""Judges another side's outputs by side a's own rounding, one by one. It needs no tensor from inside the other side."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, islice

import numpy as np

from bisect_nn.core.results import Failure, Mismatch, Noise
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, Side, among, mismatch_of
from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import Tolerance, compare, error_of, errors_between, is_float, widened
from bisect_nn.search.rounding import MARGIN, MARGIN_IN_A_PART, covers
from bisect_nn.search.twins import fitted, is_same_kind

log = logging.getLogger(__name__)

# A few outputs are judged first, since a fault mostly shows in them. All gradients together are as large as the model.
FIRST_ELEMENTS, MOST_NAMED = 1 << 22, 4
# Where float64 gives less than this share of side a's values, those are a residue. Side b's may be so much larger.
RESIDUE, LARGER_RESIDUE = 1e-3, 30
AS_NEAR, FAR_WORSE, LEAST_MEASURED = 3, 4, 16
# An element may be this many times over the tolerance, if that is less than side a's mean error in the tensor.
SLIGHTLY_OVER = 10


class OwnRounding:
    def __init__(self, a: Side, sample: Sample, tolerance: Tolerance) -> None:
        self._a, self._sample, self._tolerance = a, sample, tolerance
        self._exact: dict[str, LazyValue] = {}
        self._draws: dict[str, list[LazyValue]] = {}

    def mismatch(self, expected: Outputs | Failure, got: Outputs | Failure) -> Mismatch | None:
        """How the outputs differ by more than rounding."""
        if isinstance(expected, Failure) or isinstance(got, Failure) or len(expected) != len(got):
            return mismatch_of(expected, got, self._tolerance)
        names = self.unexplained(expected, got)
        return mismatch_of(among(expected, names), among(got, names), self._tolerance.closer)

    def unexplained(self, expected: Values, got: Values) -> list[str]:
        """Some outputs that differ by more than rounding. Empty only if none does."""
        for batch in _batches(self._differing(expected, got), expected):
            inexact = [name for name in batch if not self._is_exact(name, expected[name], got[name], batch)]
            wrong = (name for name in inexact if not self._is_covered(name, expected[name], got[name], inexact))
            if found := list(islice(wrong, MOST_NAMED)):
                return found
        return []

    def noise(self, expected: Values, got: Values, names: tuple[str, str]) -> Noise:
        """Describes outputs of which none is unexplained. `names` are the sides'."""
        name = self._differing(expected, got)[0]
        observed, exact = error_of(expected[name], got[name]), self._exact.get(name)
        own = max((error_of(expected[name], draw) for draw in self._draws.get(name, ())), default=0.0)
        said = [f"The sides differ in {name} by a relative error of {observed:.2g}."]
        said += [f"{names[0]} differs from itself by {own:.2g} when each op's rounding is varied."] if own else []
        if exact is not None:
            a, b = (error_of(fitted(exact, outputs[name]), outputs[name]) for outputs in (expected, got))
            said.append(f"Against float64, {names[0]} is off by {a:.2g} and {names[1]} by {b:.2g}.")
            said += ["In float64 next to nothing is left of it."] if min(a, b) > 0.99 else []
            said += [f"So {names[1]} is the nearer one."] if b < a / 2 else []
        return Noise(None, None, observed, own, " ".join(said))

    def _differing(self, expected: Values, got: Values) -> list[str]:
        """In order, with those last that differ only in a part."""
        names = [name for name in expected if compare(name, expected[name], got[name], self._tolerance.closer)]
        return sorted(names, key=lambda name: not compare(name, expected[name], got[name], self._tolerance))

    def _is_exact(self, name: str, expected: LazyValue, got: LazyValue, batch: Sequence[str]) -> bool:
        """Whether side b gives what float64 does, or both give only what rounding has left of a 0."""
        if not (isinstance(expected, TENSOR) and isinstance(got, TENSOR)) or expected.dtype != got.dtype:
            return False
        if name not in self._exact:
            exact = self._a.narrowed(batch).exact(self._sample)
            self._exact |= dict.fromkeys(batch) | ({} if isinstance(exact, Failure) else exact)
        if not isinstance(own := self._exact[name], TENSOR) or own.shape != got.shape:
            return False
        exactly, ours, theirs = (np.abs(widened(fetch_tensor(each))).max(initial=0) for each in (own, expected, got))
        if is_float(got.dtype) and exactly < RESIDUE * ours < np.inf and theirs < LARGER_RESIDUE * ours:
            return True
        return not compare(name, fitted(own, got), got, Tolerance(by_parts=True)) or self._is_as_near(
            own, expected, got
        )

    def _is_as_near(self, exact: LazyValue, expected: LazyValue, got: LazyValue) -> bool:
        """Whether side a is as far from float64 where the two differ, as in a part that is only a residue."""
        own, ours, theirs = (fetch_tensor(each) for each in (exact, expected, got))
        errors = errors_between(ours, theirs, by_parts=True)
        where = errors.absolute > self._tolerance.closer.allowed(errors, theirs)
        if errors.nonfinite is not None or not is_float(ours.dtype) or where.sum() < LEAST_MEASURED:
            return False
        a, b = (np.abs(each.reshape(-1)[where].astype(np.float64) - own.reshape(-1)[where]) for each in (ours, theirs))
        return bool(b.mean() <= AS_NEAR * a.mean() and b.max() <= AS_NEAR * a.max())

    def _is_covered(self, name: str, expected: LazyValue, got: LazyValue, batch: Sequence[str]) -> bool:
        if self._is_far_worse(name, expected, got):
            return False
        margin = MARGIN if compare(name, expected, got, self._tolerance) else MARGIN_IN_A_PART
        got = self._but_where_excused(name, expected, got)
        draws = partial(self._drawn, name, batch[batch.index(name) :])
        is_covered = covers({name: expected}, {name: got}, draws, self._tolerance.closer, margin)
        log.debug("rounding %s the difference in %s", "explains" if is_covered else "does not explain", name)
        return is_covered

    def _but_where_excused(self, name: str, expected: LazyValue, got: LazyValue) -> LazyValue:
        """Side b's values, with side a's in the place of those that float64 excuses.

        No draw varies the rounding inside an op, as where GELU's gradient cancels far below 0.
        """
        exact = self._exact.get(name)
        if not (isinstance(got, TENSOR) and is_float(got.dtype) and isinstance(exact, TENSOR)):
            return got
        own, ours, theirs = (fetch_tensor(each) for each in (exact, expected, got))
        if not own.shape == ours.shape == theirs.shape or ours.dtype != theirs.dtype:
            return got
        with np.errstate(invalid="ignore"):
            a, b = (np.abs(widened(each) - own).reshape(-1) for each in (ours, theirs))
            errors = errors_between(ours, theirs, by_parts=True)
            slight = np.minimum(a.mean(), SLIGHTLY_OVER * self._tolerance.closer.allowed(errors, theirs))
            is_excused = np.isfinite(a) & np.isfinite(b) & ((b < a) | (errors.absolute <= slight))
        return np.where(is_excused.reshape(ours.shape), ours, theirs)

    def _is_far_worse(self, name: str, expected: LazyValue, got: LazyValue) -> bool:
        """In 16 bits the draws cover errors of some percent, and side a's own is the closer measure."""
        exact = self._exact.get(name)
        if not (isinstance(got, TENSOR) and got.dtype.itemsize == 2 and is_same_kind(got, exact)):
            return False
        own, ours, theirs = (fetch_tensor(each).astype(np.float64).reshape(-1) for each in (exact, expected, got))
        errors = np.linalg.norm(ours - own), np.linalg.norm(theirs - own)
        return got.size >= LEAST_MEASURED and bool(errors[1] > FAR_WORSE * errors[0] > 0)

    def _drawn(self, name: str, batch: Sequence[str], count: int) -> list[Values]:
        for seed in range(len(self._draws.setdefault(name, [])), count):
            due = [each for each in batch if len(self._draws.setdefault(each, [])) == seed]
            if isinstance(outputs := self._a.narrowed(due).shaken(self._sample, seed), Failure):
                break
            for each in due:
                self._draws[each].append(outputs.get(each))
        return [{name: draw} for draw in self._draws[name][:count]]


def _batches(names: Sequence[str], values: Values) -> tuple[Sequence[str], Sequence[str]]:
    ends = accumulate(sum(each.size for each in tensors_in(values[name])) for name in names)
    count = max(1, sum(end <= FIRST_ELEMENTS for end in ends))
    return names[:count], names[count:]
