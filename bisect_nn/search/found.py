"""What the search along a route has found."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bisect_nn.core.results import (
    Harmless,
    Mismatch,
    Noise,
    Tried,
    Unresolved,
    Verdict,
)
from bisect_nn.core.sample import Sample
from bisect_nn.search.drift import Traces
from bisect_nn.search.stages import Culprit
from bisect_nn.search.verdict import Judgement, verdict_from


@dataclass
class Found:
    """What is known so far. It stays true when the search is stopped."""

    culprits: list[Culprit] = field(default_factory=list)
    harmless: list[Harmless] = field(default_factory=list)
    symptom: Mismatch | None = None
    noise: Noise | None = None
    doubt: Unresolved | None = field(default_factory=lambda: Unresolved("the search did not begin"))
    sample: Sample | None = None  # that the verdict rests on
    tried: list[Tried] = field(default_factory=list)
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # that are declared for the open dims
    notes: list[str] = field(default_factory=list)
    is_unlocated: bool = False  # the symptom is more than rounding, and nobody has asked where it comes from
    given: int = 0  # how many samples the user gave
    compared: int = 0  # samples of any kind
    error: float = 0.0  # the largest relative error of the outputs on any
    traces: Callable[[], Traces] | None = None  # that show how the first fault's error spreads

    @property
    def verdict(self) -> Verdict:
        return verdict_from(bool(self.culprits) or self.is_unlocated, bool(self.doubt), bool(self.noise))

    @property
    def judgement(self) -> Judgement:
        symptom = None if self.verdict == "agree" else self.symptom
        dims = self.sample.dims if self.sample and symptom else None
        return Judgement(self.verdict, symptom, dims, self.doubt.reason if self.doubt else "")
