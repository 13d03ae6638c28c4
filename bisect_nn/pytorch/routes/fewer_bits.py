"""From a module to the same module in 16 bits: cast, or under autocast."""

import math
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.protocol import Option
from bisect_nn.backends.spec import Spec
from bisect_nn.core.results import CodeLine
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import tensors_in
from bisect_nn.core.tolerance import DEFAULT_LIMITS, Tolerance
from bisect_nn.pytorch.matching import matched
from bisect_nn.pytorch.messages import Bits
from bisect_nn.pytorch.routes.bits_judge import Judge, error_in_16_bits
from bisect_nn.pytorch.routes.two_modules import TwoModules
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.ranking import STANDS_OUT
from bisect_nn.search.stages import Stage

if TYPE_CHECKING:
    from bisect_nn.run import Run

NARROW = ("float16", "bfloat16")
# A model may be off by this many times the tolerance of one op before a cause is sought.
USUAL = 2.5
MOST_GROWTH = 8
# The largest number, the gap behind 1 and the smallest normal number, as torch.finfo gives them.
_FINFO = {
    "float16": (65504.0, 2.0**-10, 2.0**-14),
    "bfloat16": ((2 - 2.0**-7) * 2.0**127, 2.0**-7, 2.0**-126),
    "float32": ((2 - 2.0**-23) * 2.0**127, 2.0**-23, 2.0**-126),
}


def bits_of(spec: Spec) -> Bits:
    return Bits(spec.options.get("dtype", ""), spec.options.get("autocast", ""))


class FewerBits(TwoModules):
    options = (
        Option("dtype", "casts the module and its float inputs", (*NARROW, "float32")),
        Option("autocast", "runs the module under torch.autocast", NARROW),
    )
    runs_excerpts, is_bound_to_a_scale = False, True

    def __init__(self, a: ModuleSide, spec: Spec, run: "Run", file: Path | None = None, script: str = "") -> None:
        """`script` is an apply.py that makes side b."""
        state = matched(a.survey, a.survey, run.settings.grad).state[0]
        super().__init__(a.changed(as_float32=True, state=state), spec, run, file)
        bits = replace(bits_of(spec), draws_in_float32=self.draws_random_numbers)
        self.dtype = bits.autocast or bits.dtype or a.description.narrow
        self.noun, self.usual = f"the module in {self.dtype}", USUAL * DEFAULT_LIMITS[self.dtype]
        self.known_noise = 0.0  # the largest error so far that had no cause
        self.guilty: Judge | None = None  # of the sample on which causes were found
        self._judge: Judge | None = None
        b = self.a.changed(bits=Bits(script=script, draws_in_float32=bits.draws_in_float32) if script else bits)
        self.stages = [Stage("precision", lambda _: b, search=self._search)]

    def rounding_on(self, sample: Sample, tolerance: Tolerance) -> Judge:
        if self._judge is None or self._judge.sample is not sample:
            self._judge = Judge(self, sample, tolerance)
        return self._judge

    def is_meant_for(self, sample: Sample) -> bool:
        return not self.sums_far_more(sample) or self._judge_of(sample).plain_error == math.inf

    def sums_far_more(self, sample: Sample) -> bool:
        """Or far fewer, in a gradient. Only NaN and infinity count then."""
        sizes = [
            sum(x.size for each in own.feeds.values() for x in tensors_in(each)) for own in (sample, self.a.example)
        ]
        is_made_here = sample.dims is not None and self.run.settings.grad
        return is_made_here and not sizes[1] <= sizes[0] <= MOST_GROWTH * sizes[1]

    def _judge_of(self, sample: Sample) -> Judge:
        return self.rounding_on(sample, Tolerance(self.run.settings.rtol, self.run.settings.atol))

    def error_on(self, sample: Sample, expected: Outputs, got: Outputs) -> float:
        return self._judge_of(sample).plain_error

    def differs(self, expected: Outputs, got: Outputs) -> bool:
        return max(map(error_in_16_bits, expected.values(), got.values())) > max(
            self.usual, STANDS_OUT * self.known_noise
        )

    def look_behind(self, search: RouteSearch, sample: Sample) -> bool:
        judge = self.rounding_on(sample, search.tolerance)
        if judge.has_labels and judge.ranked.causes:
            self._search(search, sample, None)
        return True

    @cached_property
    def limits(self) -> tuple[tuple[float, float], ...]:
        """The numbers of torch.finfo. One that the module has in float32 too is its own, as 1 / 1024 may be."""
        own = {number for op in self.operators.ops for number in re.findall(r"\d[\d.e+-]*", op.statement)}
        pairs = zip(_FINFO.get(self.dtype, ()), _FINFO["float32"], strict=True)
        return tuple((sign * x, sign * wide) for x, wide in pairs if repr(x) not in own for sign in (1, -1))

    def _search(self, search: RouteSearch, sample: Sample, _: CodeLine | None) -> None:
        judge = self.rounding_on(sample, search.tolerance)
        search.found.culprits += [judge.culprit(cause) for cause in judge.ranked.causes]
        self.guilty = judge
        search.note_faulty(sample, self.b, self.noun)


ROUTE = FewerBits
