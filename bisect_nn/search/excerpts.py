"""Cuts excerpts from side a's trace, and names the stage and the line of an error that one of them shows."""

import logging
import re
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

MOST_SUSPECTS, MOST_NAMED = 8, 6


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

        stage = self.route.first_at_fault(excerpt.side, lambda side: not is_right(side), is_right)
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
            part = self.of(trace.leading_to(last, excerpt.ops), excerpt.form)
            return not self.is_right(part, stage.side_of(part.side))

        first = next(filter(is_wrong_up_to, excerpt.ops[:-1]), excerpt.ops[-1])
        line = trace.line(first)
        if trace.ops[first].breaks_ties and not self.is_steady(excerpt, moves_zeros=True):
            noun, name = self.route.noun, self.route.a.name
            title = f"{line.short_op} meets equal values, and {noun} picks other ones than {name} does"
            advice = "Neither is wrong. If the choice matters, break the ties first, as by adding a tiny ramp."
            found = Culprit.at(stage.name, line, title, mismatch, advice)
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

    def culprit_of_failure(self, failure: Failure) -> Culprit | None:
        """Finds the ops behind a side that cannot be built. An error in the user's own frames is the capture's."""
        ops, mismatch = self.trace.ops, Mismatch(failure.kind, "b", failure=failure)

        def fails(some: Sequence[int], *_: Sequence[int]) -> bool:
            excerpt = self.of(some)
            found = self.route.paired_stage.side_of(excerpt.side).outputs(excerpt.sample)
            return isinstance(found, Failure) and self.route.is_same_failure(failure, found)

        if line := failure.where:
            log.info("the error passes through %s, so the ops of that line are tried alone", line)
            at_line = [k for k, op in enumerate(ops) if replace(op.where, op=None) == line]
            some: tuple[int, ...] | None = next(((k,) for k in at_line[::-1][:MOST_SUSPECTS] if fails([k])), None)
            some = some or (minimise(at_line, fails) if len(at_line) > 1 and fails(at_line) else None)
            advice = (
                "Rewrite this line with tensor operations alone: torch.where or torch.cond for a branch on a value, "
                "and PyTorch's own functions in place of NumPy's."
            )
            if some is None:
                return Culprit.at("capture", line, "The module cannot be captured", mismatch, advice)
            line = replace(line, op=ops[some[-1]].where.op)
            title = f"The module cannot be captured: it fails at {line.op}"
            return Culprit.at(self.route.paired_stage, line, title, mismatch, advice, excerpt=self.of(some)).saying(
                stage="capture"
            )
        log.info("the ops that the error names are tried alone, and then all are bisected")
        words = {word.strip("_") for word in re.findall(r"\w+", failure.message)}
        named = {op.signature: k for k, op in enumerate(ops) if op.where.short_op.strip("_") in words}
        alone = next((k for k in list(named.values())[:MOST_SUSPECTS] if fails([k])), None)
        excerpt = self.narrowed(fails) if alone is None else self.of([alone])
        if excerpt:
            return self.culprit(excerpt, mismatch)
        # No excerpt can be made of an op that takes an object, such as packed weights.
        refused = (op.where for op in ops if self.route.is_refused(op.where, failure))
        if (line := next(refused, None)) is None:
            return None
        return Culprit.at("translation", line, f"The exporter does not support {line.op}", mismatch, Stage.advice)
