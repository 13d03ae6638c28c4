"""Finds the first pass that differs in two functions that loop, such as two greedy decodings. Only few are recorded."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from bisect_nn.core.results import Failure
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, among, mismatch_of
from bisect_nn.core.store import LazyValue, fetch_tensor
from bisect_nn.core.tolerance import DEFAULT_LIMITS, Tolerance, compare
from bisect_nn.core.trace import Trace
from bisect_nn.pytorch.messages import CHOICE, MARGIN, SCORES, Picking
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.twins import fitted, is_same_kind

MOST_RECORDED_OPS = 6000


@dataclass(frozen=True)
class Passes:
    count: int
    first_wrong: int | None  # counted from 0
    ties: list[str]  # sentences, if nothing else differs
    picking: Picking  # side b's

    def window(self, a: ModuleSide, sample: Sample) -> tuple[int, int]:
        """With the pass before the wrong one, which has filled the cache."""
        one = a.changed(picking=Picking(only_tokens=True, window=(0, 1))).trace(sample, has_values=False)
        first, fitting = self.first_wrong or 0, max(1, MOST_RECORDED_OPS // len(one.ops))
        return (0, min(self.count, fitting)) if first < fitting else (first - 1, first + 1)


def with_picks(a: ModuleSide, sample: Sample) -> Outputs | Failure:
    return a.changed(picking=Picking(only_tokens=True)).outputs(sample)


def passes_of(a: ModuleSide, b: ModuleSide, sample: Sample, tolerance: Tolerance) -> Passes | None:
    """None unless both sides pick from scores of one size."""
    if not (a.survey.picks and b.survey.picks):
        return None
    if isinstance(ours := with_picks(a, sample), Failure):
        return None
    picks = {name: each for name, each in ours.items() if name.startswith((SCORES, CHOICE))}
    picking = Picking(picks, DEFAULT_LIMITS["float32"], only_tokens=True)
    if isinstance(theirs := b.changed(picking=picking).outputs(sample), Failure):
        return None
    names = [name for name in ours if name.startswith(SCORES) and name in theirs]
    if not names or not all(is_same_kind(ours[name], theirs[name]) for name in names):
        return None
    wrong = next((k for k, name in enumerate(names) if not rank_alike(ours[name], theirs[name], tolerance)), None)
    seen = [name for name in ours if name not in picks]
    is_right = (
        wrong is None
        and theirs.keys() >= {*seen}
        and not mismatch_of(among(ours, seen), among(theirs, seen), tolerance)
    )
    return Passes(len(names), wrong, near_ties(theirs) if is_right else [], picking)


def rank_alike(a: LazyValue, b: LazyValue, tolerance: Tolerance) -> bool:
    """Whether two sets of scores are the same, but for a softmax or a temperature, which change no pick."""
    if not is_same_kind(a, b):
        return False
    x, y = fetch_tensor(a), fetch_tensor(fitted(b, a))
    if not compare("", x, y, tolerance):
        return True
    with np.errstate(all="ignore"):
        forms = ([_standard(form) for form in (own, np.log(own)) if np.isfinite(form).all()] for own in (x, y))
        return x.shape[-1] > 2 and any(not compare("", ours, theirs, tolerance) for ours, theirs in product(*forms))


def _standard(scores: np.ndarray) -> np.ndarray:
    centred = scores - scores.mean(-1, keepdims=True)
    return centred / centred.std()


def near_ties(outputs: Outputs) -> list[str]:
    """A sentence on the picks that were taken over, if there are any."""
    if not (margins := {name: each for name, each in outputs.items() if name.startswith(MARGIN)}):
        return []
    name, margin = next(iter(margins.items()))
    more = f" So do {len(margins) - 1} later ones." if len(margins) > 1 else ""
    return [
        f"Pick {name.removeprefix(MARGIN)}, flips at a near tie: the two scores are {fetch_tensor(margin).item():.2g} "
        f"apart.{more} The rest was compared with the same choices on both sides."
    ]


def pass_of(trace: Trace, op: int, skipped: int) -> int | None:
    """The pass, from 1, in which an op runs. A pass ends with a pick. Without any, each reads the same weights."""
    ends = [k for k, each in enumerate(trace.ops) if each.where.short_op == "argmax"]
    if ends[1:] or skipped:
        return skipped + sum(k < op for k in ends) + 1
    earlier = (name for k in range(op, -1, -1) for name in trace.reads[k] if trace.weights.get(name))
    readers = trace.consumers.get(next(earlier, ""), [])
    starts = [k for k in readers if trace.line(k) == trace.line(readers[0])]
    return sum(k <= op for k in starts) if starts[1:] else None
