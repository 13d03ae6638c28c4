"""Cuts excerpts from side a's trace, and names the stage and the line of an error that one of them shows."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bisect_nn.core.bisection import Fails, halve, minimise, shortest_prefix
from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.side import Excerpt, Side, mismatch_of
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance, is_float
from bisect_nn.core.trace import Trace
from bisect_nn.search.stages import Culprit, Route, Stage

log = logging.getLogger(__name__)

MOST_NAMED = 6


class Excerpts:
    """The excerpts of one trace. Each is cut once, so its sides are built once."""

    def __init__(self, route: Route, trace: Trace, tolerance: Tolerance) -> None:
        self.route, self.trace, self.tolerance = route, trace, Tolerance(by_parts=tolerance.by_parts)
        self._cut: dict[tuple[tuple[int, ...], int], Excerpt] = {}

    def of(self, ops: Iterable[int], form: int = 0) -> Excerpt:
        """Cuts these ops out, in this one of the route's forms if they have it."""
        key = tuple(sorted(self.trace.with_views(ops)))
        if (key, form) not in self._cut:
            plain = self.of(key) if form else self.route.a.excerpt(self.trace, key)
            formed = self.route.forms[form - 1](plain) if form else None
            self._cut[key, form] = replace(formed, form=form) if formed else plain
        return self._cut[key, form]

    def in_each_form(self, ops: Sequence[int]) -> Iterator[Excerpt]:
        excerpts = ((form, self.of(ops, form)) for form in range(len(self.route.forms) + 1))
        return (excerpt for form, excerpt in excerpts if excerpt.form == form)

    def is_right(self, excerpt: Excerpt, side: Side) -> bool:
        return mismatch_of(excerpt.expected, side.outputs(excerpt.sample), self.tolerance) is None

    def culprit(self, excerpt: Excerpt, mismatch: Mismatch) -> Culprit:
        """Finds the stage, the line and the passes, for an excerpt that goes wrong on the route."""

        def is_right(side: Side) -> bool:
            return self.is_right(excerpt, side)

        # A runtime that has the kernel refuses a file for a reason, such as shapes. A second one may only be laxer.
        is_refused = mismatch.failure and (excerpt.form or (mismatch.kind, mismatch.failure.stage) == ("error", "run"))
        overrules = (lambda _: False) if is_refused else is_right
        stage = self.route.first_at_fault(excerpt.side, lambda side: not is_right(side), overrules)
        stage = stage or self.route.stages[-1]
        return self.culprit_in(stage, excerpt, mismatch, is_right)

    def culprit_in(
        self, stage: Stage, excerpt: Excerpt, mismatch: Mismatch, is_right: Callable[[Side], bool]
    ) -> Culprit:
        tool, trace = stage.side_of(excerpt.side).name, self.trace
        fails = mismatch.failure and self.route.verb_for(mismatch.failure)
        if stage.switches:
            passes = stage.switches.guilty(excerpt.side, is_right)
            names = [trace.line(k).short_op for k in excerpt.ops]
            ops = ", ".join(names[:MOST_NAMED]) + (" and more" if names[MOST_NAMED:] else "")
            title = f"{tool} {fails or 'changes the result of'} {ops}"
            advice = stage.switches.advice(passes) if passes else stage.advice
            found = Culprit.at(stage, trace.first_line(excerpt.ops), title, mismatch, advice, excerpt=excerpt)
            notes = (f"It is right without {stage.switches.label.format(', '.join(passes))}.",) if passes else ()
            return found.saying(passes=passes, origin="optimiser", notes=notes)

        def is_wrong_up_to(last: int) -> bool:
            """Some ops cannot be taken alone, and then go wrong in a way of their own."""
            part = self.of(trace.leading_to(last, excerpt.ops), excerpt.form)
            got = stage.side_of(part.side).outputs(part.sample)
            if isinstance(got, Failure) or mismatch.failure:
                return bool(mismatch.failure) and mismatch_of(part.expected, got, self.tolerance) is not None
            if len(got) != len(part.results) or mismatch_of(part.expected, got, self.tolerance) is None:
                return len(got) != len(part.results)
            rest = self.of(k for k in excerpt.ops if k not in part.ops)
            then = rest.side.outputs(rest.fed(dict(zip(part.results, got.values(), strict=True))))
            is_passed_on = not rest.inputs.keys().isdisjoint(part.results)
            return not is_passed_on or mismatch_of(rest.expected, then, self.tolerance) is not None

        first = next(filter(is_wrong_up_to, excerpt.ops[:-1]), excerpt.ops[-1])
        line = trace.line(first)
        if trace.ops[first].breaks_ties and not self.is_steady(excerpt, moves_zeros=True):
            noun, name = self.route.noun, self.route.a.name
            title = f"{line.short_op} meets equal values, and {noun} picks other ones than {name} does"
            advice = "Neither is wrong. If the choice matters, break the ties first, as by adding a tiny ramp."
            found = Culprit.at(stage.name, line, title, mismatch, advice, is_a_tie=True)
            return found.saying(notes=("It is right once no two values are equal.",))
        title = f"{tool} {fails or 'gives a wrong result for'} {line.op}"
        return Culprit.at(stage, line, title, mismatch, stage.advice, excerpt=excerpt)

    def is_steady(self, excerpt: Excerpt, moves_zeros: bool = False) -> bool:
        """Whether its error stays when the inputs move a little. A tie goes."""
        draw, moved = np.random.default_rng(0), {}
        for name in excerpt.inputs:
            if is_float((value := fetch_tensor(self.trace.values[name])).dtype):
                shift = draw.uniform(0, 1e-3, value.shape) if moves_zeros else 0
                moved[name] = np.asarray((value + shift) * draw.uniform(0.97, 1.03, value.shape)).astype(value.dtype)
        sample, side = excerpt.fed(moved), self.route.paired_stage.side_of(excerpt.side)
        return mismatch_of(excerpt.side.outputs(sample), side.outputs(sample), self.tolerance) is not None

    def narrowed(self, fails: Fails) -> Excerpt | None:
        """Bisects the whole trace to a few ops that fail as all of them do."""
        everything = [k for k, op in enumerate(self.trace.ops) if op.writes]
        if not everything or not fails(everything):
            return None
        return self.of(minimise(shortest_prefix(halve(everything, fails), fails), fails))
