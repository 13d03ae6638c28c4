"""Tells for one sample whether some place loses the answer in 16 bits, or all round a little."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import CodeLine, Failure, Mismatch, Noise
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, among, mismatch_of
from bisect_nn.core.store import LazyValue, Values, fetch_tensor
from bisect_nn.core.tolerance import Tolerance, compare, error_of, is_float, magnitude
from bisect_nn.pytorch.messages import BACKWARD, CHOICE, SCORES, Loss, Mixed, Mixing, Picking, Place
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.routes.passes import near_ties
from bisect_nn.search.hidden import can_hide_an_error
from bisect_nn.search.ranking import RUINED, STANDS_OUT, Cause, Ranked, Ranking
from bisect_nn.search.stages import Culprit

if TYPE_CHECKING:
    from bisect_nn.pytorch.routes.fewer_bits import FewerBits

# A result that float32's own rounding moves by this share is what is left of a 0.
RESIDUE = 0.01
IN_A_GRADIENT = 4
_LAYERS = re.compile(r"mm\.|conv|attention|rnn")
_TITLES = {
    "overflow": "Overflow: {op} passes the largest {dtype}",
    "underflow": "Underflow: {op} has values that are too small for {dtype}",
    "digits": "Too few digits: {dtype} cannot hold the result of {op}",
    "limit": "{op} takes a limit that is another in {dtype}",
    "error": "{op} fails in {dtype}",
}


class Judge:
    def __init__(self, route: "FewerBits", sample: Sample, tolerance: Tolerance) -> None:
        self.sample, self._route, self.tolerance = sample, route, tolerance
        self._a, self._b = route.a, module_of(route.b)
        self.has_labels = any(map(can_hide_an_error, self._expected.values()))
        if route.a.survey.picks:
            self._a = self._a.changed(picking=Picking())
            picks = {name: each for name, each in self._expected.items() if name.startswith((SCORES, CHOICE))}
            self._b = self._b.changed(picking=Picking(picks, route.usual))
        # Scores count only where a label hides them.
        left_out = (CHOICE,) if self.has_labels else (CHOICE, SCORES)
        self._names = [name for name in self._expected if not name.startswith(left_out)]

    @property
    def _expected(self) -> Outputs:
        outputs = self._a.outputs(self.sample)
        return {} if isinstance(outputs, Failure) else outputs

    @cached_property
    def _residues(self) -> set[str]:
        if not self._route.run.settings.grad or isinstance(shaken := self._a.shaken(self.sample, 0), Failure):
            return set()
        return {name for name, value in self._expected.items() if error_of(value, shaken.get(name)) > RESIDUE}

    def _errors(self, got: Values) -> dict[str, float]:
        expected = self._expected
        errors = {name: error_in_16_bits(expected[name], got.get(name)) for name in self._names}
        return {name: error for name, error in errors.items() if error == math.inf or name not in self._residues}

    def error(self, got: "Values | Failure") -> float:
        return math.inf if isinstance(got, Failure) else max(self._errors(got).values(), default=0.0)

    def _mixed(self, **plan: object) -> Mixed:
        return self._b.mixed(self.sample, Mixing(limits=self._route.limits, **plan))  # type: ignore[arg-type]

    @cached_property
    def _in_float32(self) -> Mixed:
        return self._mixed(lists_places=True)

    @property
    def places(self) -> Sequence[Place]:
        return self._in_float32.places

    def _lines(self, numbers: frozenset[int]) -> frozenset[CodeLine]:
        return frozenset(self.places[k].line for k in numbers)

    @cached_property
    def _usual(self) -> float:
        """The terms of a gradient cancel, so its rounding is larger beside it."""
        if self._route.sums_far_more(self.sample):
            return 2.0
        got, usual = self._b.outputs(self.sample), self._route.usual
        errors = {} if isinstance(got, Failure) else self._errors(got)
        is_forward = any(error > usual for name, error in errors.items() if not name.startswith("the gradient"))
        return usual * (IN_A_GRADIENT if self._route.run.settings.grad and not is_forward else 1)

    @property
    def _seen(self) -> str:
        return "outputs and gradients" if self._route.run.settings.grad else "outputs"

    @cached_property
    def ranked(self) -> Ranked:
        route, error = self._route, self.plain_error
        usual = self._usual / 10 if self.tolerance.is_users else self._usual
        if error <= max(usual, min(STANDS_OUT * route.known_noise, 2 * RUINED)):
            return Ranked(error)
        route.run.progress.update("find the line")
        if (rest := self.error(self._in_float32.outputs)) > min(error, 1) / STANDS_OUT:
            failure = self._in_float32.outputs
            why = failure.message if isinstance(failure, Failure) else f"it is then still off by {rest:.2g}"
            raise Stuck(
                f"{route.noun} differs even when each op computes in float32 ({why}). Its code may test the dtype, or "
                "run outside of PyTorch's operators"
            )
        sites = [_site(place.line) for place in self.places]

        @cache
        def mixed_error(narrow: frozenset[int], seed: int | None) -> float:
            return self.error(self._mixed(narrow=self._lines(narrow), seed=seed).outputs)

        feeders = [place.feeders for place in self.places]
        ranked = Ranking(sites, feeders, mixed_error, usual).rank()
        if not ranked.causes and error > 2 * usual:  # each op of a formula may lose only a share
            by_line = Ranking([place.line.position for place in self.places], feeders, mixed_error, usual).rank()
            is_a_formula = not any(_LAYERS.search(self.places[k].line.op or "") for k in by_line.exact)
            ranked = by_line if is_a_formula else ranked
        if not ranked.causes and min(error, 1) > STANDS_OUT * ranked.error:
            raise Stuck(f"{route.noun} is off by {error:.2g}, but not when its operators are run one by one")
        route.known_noise = max(route.known_noise, 0 if ranked.causes else error)
        return replace(ranked, error=error)

    def places_for_float32(self) -> list[Place]:
        """Those of the causes, and those that are then given values too large for 16 bits. Each in every layer."""
        exact = self.ranked.exact
        followers = self._mixed(narrow=self._lines(frozenset(range(len(self.places))) - exact)).followers
        sites = {_site(line) for line in (*self._lines(exact), *followers)}
        return [place for place in self.places if _site(place.line) in sites]

    @property
    def plain_error(self) -> float:
        return self.error(self._b.outputs(self.sample))

    @cached_property
    def rounded_inputs(self) -> tuple[str, ...]:
        """A sentence, if the cast of the inputs loses the answer by itself."""
        route, feeds = self._route, {name: fetch_tensor(each) for name, each in self.sample.feeds.items()}
        if "autocast" in route.spec.options or not any(is_float(each.dtype) for each in feeds.values()):
            return ()
        with np.errstate(over="ignore"):
            cast = {
                name: x.astype(route.dtype).astype(x.dtype) if is_float(x.dtype) else x for name, x in feeds.items()
            }
        error = self.error(self._a.outputs(replace(self.sample, feeds={**cast})))
        said = f"The cast of the inputs alone moves the outputs by {error:.2g}, so the inputs must stay in float32."
        return (said,) if error > route.usual else ()

    def mismatch(self, expected: Outputs, got: Outputs) -> Mismatch | None:
        return self._symptom if self.ranked.causes else None

    @property
    def _symptom(self) -> Mismatch:
        got, expected = self._b.outputs(self.sample), self._expected
        if not isinstance(got, Failure):
            errors = self._errors(got)
            worst = max(errors, key=errors.__getitem__)
            expected, got = among(expected, [worst]), {worst: got.get(worst)}
        found = mismatch_of(expected, got, Tolerance(factor=self._route.usual / 1e-3, by_parts=True))
        return found or Mismatch("values")

    def noise(self, expected: Outputs, got: Outputs, names: tuple[str, str]) -> Noise:
        route, error, ties = self._route, self.ranked.error, self._b.outputs(self.sample)
        said = [] if isinstance(ties, Failure) else near_ties(ties)
        said.append(f"On {self.sample.source}, the {self._seen} are off by up to {error:.2g} of their size.")
        if error <= self._usual:
            said.append(f"Up to {self._usual:g} is usual in {route.dtype}.")
        else:
            said.append("That goes when each op computes in float32, and no few places account for it.")
        return Noise(None, None, error, error, " ".join(said))

    def culprit(self, cause: Cause) -> Culprit:
        route, line = self._route, self.places[cause.origins[0]].line
        loss = self._mixed(narrow=self._lines(cause.before), inspected=line).loss or Loss("digits", "")
        op = (line.op or "").removeprefix(BACKWARD)
        shown = replace(line, op=op)
        subject = ("the gradient of " if op != line.op else "") + shown.short_op.replace("_to_copy", "a cast")
        title = _TITLES[loss.kind].format(op=subject, dtype=route.dtype)
        causes = " and the other causes" if self.ranked.causes[1:] else ""
        proof = (
            f"With the ops of this place{causes} in float32, the {self._seen} are off by {self.ranked.mended:.2g}. "
            + (f"With them in {route.dtype}, by {cause.error:.2g}." if cause.error < math.inf else "")
        )
        advice = (
            "Put the lines shown under torch.autocast(..., enabled=False), with float32 inputs."
            if route.spec.options.get("autocast")
            else "Call .float() on what goes into the lines shown, and cast back behind the ops that read their result."
        ) + " Or run `bisect-nn fix`."
        if op != line.op and loss.kind in ("overflow", "underflow"):
            advice = "Scale the loss, as torch.amp.GradScaler does, or use bfloat16. " + advice
        own = [self.places[k].line for k in cause.origins]
        exact = (k for k in self.ranked.exact if any(self.places[k].line.position == each.position for each in own))
        others = frozenset(range(len(self.places))).difference(exact)
        followers = self._mixed(narrow=self._lines(others)).followers
        lines = tuple({each.position: each for each in (*own, *followers)}.values())
        found = Culprit.at("precision", shown, title, self._symptom, advice, proof.strip())
        notes = (f"{loss.values}.",) if loss.values else ()
        return found.saying(notes=notes + self.rounded_inputs, lines={"a": lines} if lines[1:] else {})


def _site(line: CodeLine) -> object:
    return line.position, line.op


def error_in_16_bits(expected: LazyValue, got: LazyValue) -> float:
    """Over the size of the values. For labels, the share that differs."""
    if got is None:
        return math.inf
    a, b = fetch_tensor(expected), fetch_tensor(got)
    if a.shape != b.shape:
        return 1.0
    if not is_float(a.dtype):
        return float(np.mean(a != b)) if a.size else 0.0
    return magnitude(compare("", a, b, Tolerance(factor=0.0, by_parts=True)))
