"""Finds the lines that a compiler gets wrong, by compiling only a run of them inside the running model.

Nothing is fed or exposed. So strides, aliases, writes in place and gradients stay as they are, and each probe is judged
by the model's own outputs.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from bisect_nn.core.bisection import halve, minimise, shortest_prefix
from bisect_nn.core.errors import Stuck
from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.sample import Sample
from bisect_nn.core.side import Outputs, Side, among, mismatch_of
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.pytorch.compiled import Source, Step
from bisect_nn.pytorch.host import graph_snippets
from bisect_nn.pytorch.messages import Snippet
from bisect_nn.pytorch.routes.capturing import module_of
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.method import RouteSearch
from bisect_nn.search.stages import Culprit, Stage

if TYPE_CHECKING:
    from bisect_nn.pytorch.routes.compile import Compile

log = logging.getLogger(__name__)

MOST_FAULTS, MOST_NAMED, MOST_STEPS_OF_A_SCRIPT = 8, 6, 24
MOST_UNWARMED = 4  # steps
# A lowering that is switched off also ends each fusion through it, so it is blamed last.
_KINDS_OF_SWITCHES = ("pass", "option", "decomposition", "lowering")
_VERBS = {"error": "fails on", "crash": "crashes on", "timeout": "hangs on"}


class StepSearch:
    """Side a is here what Dynamo's graphs give in eager mode, so that a fault of Dynamo's own plays no part."""

    def __init__(self, route: "Compile", search: RouteSearch, sample: Sample) -> None:
        self._route, self._search, self._sample = route, search, sample
        self._warms = False
        self._rounding, self._kept = route.rounding_on(sample, search.tolerance), route.how.plan.kept
        right = route.paired.outputs(sample)
        assert not isinstance(right, Failure)
        self._right, self._got = right, route.b.outputs(sample)
        self._names: list[str] = []  # some outputs that are wrong

    def run(self) -> None:
        route, culprits, known = self._route, self._search.found.culprits, len(self._search.found.culprits)
        for _ in range(MOST_FAULTS):
            if (mismatch := self._rounding.mismatch(self._right, self._got)) is None:
                also = ", and likewise for the other findings" if culprits[known + 1 :] else ""
                proof = f"Compiled but for {{}}{also}, the whole model is right."
                culprits[known:] = [each.proven(proof.format(each.finding.effect.summary)) for each in culprits[known:]]
                return
            self._names = [] if isinstance(self._got, Failure) else self._rounding.unexplained(self._right, self._got)
            self._steps = route.activity(module_of(route.paired), self._sample).steps
            self._next_fault(mismatch)
        raise Stuck(f"the search ends at {MOST_FAULTS} lines that are compiled wrongly")

    def _next_fault(self, mismatch: Mismatch) -> None:
        route, before = self._route, self._got
        run = self._smallest_run()
        if len(run) > MOST_UNWARMED and not self._warms:  # what is compiled may go wrong only once it has been called
            self._warms = True
            run = self._smallest_run()
        steps, stage = [self._steps[k] for k in run], self._stage_of(run)
        passes = () if mismatch.kind in ("crash", "timeout") else self._guilty_switches(stage, run)
        step = _named(steps, passes)
        if drawing := next((each for each in steps if each.may_draw and route.how.draws_as_eager), None):
            self._search.doubts.append(
                f"{drawing.where} is compiled wrongly, or the two sides draw other random numbers there"
            )
            self._keep([each.source for each in steps])
            return
        culprit = self._culprit(stage, run, step, passes, mismatch)
        for sources in dict.fromkeys([(step.source,), tuple(dict.fromkeys(each.source for each in steps))]):
            self._keep(sources)
            if not self._is_same(before, self._got):
                culprit = route.with_excerpt(culprit, self._snippets(run)) if self._is_public(stage) else culprit
                culprit = culprit.proven("this line" if len(sources) == 1 else "these lines")
                self._search.found.culprits.append(replace(culprit, lines=sources))
                if not mismatch.failure:
                    alone = route.planned(stage.side_of(route.a), only=(min(run), max(run) + 1))
                    self._search.note_faulty(self._sample, alone, "the module with only the lines at fault compiled")
                return
        self._search.found.notes.append(f"Not a cause: {step.where} is compiled wrongly only when it is cut out.")

    def _keep(self, sources: Sequence[Source]) -> None:
        self._search.progress.update("prove the cause")
        self._kept = tuple(dict.fromkeys([*self._kept, *sources]))
        self._got = self._route.planned(self._route.b, kept=self._kept).outputs(self._sample)

    def _smallest_run(self) -> Sequence[int]:
        """A backend that needs no C++ compiler serves, if it makes the same error."""
        route, steps = self._route, self._steps
        quick = route.stages[1].side(route.a)
        everything = range(len(steps))
        is_enough = (
            quick and self._is_wrong(quick, everything) and self._is_same(self._got, self._probe(quick, everything))
        )
        side = quick if quick and is_enough else route.b

        def fails(run: Sequence[int], *_: Sequence[int]) -> bool:
            self._search.progress.update("find the line", len(run))
            is_wrong = self._is_wrong(side, run)
            log.info(
                "with only the steps %d to %d on %s, it is %s",
                min(run),
                max(run),
                side.name,
                "wrong" if is_wrong else "right",
            )
            return is_wrong

        last = [k for k in everything if steps[k].call == steps[-1].call]
        if not steps:
            raise Stuck("the compiled module differs, though Dynamo gave its backend no graph")
        run = halve(last if len(last) == len(steps) or fails(last) else everything, fails)
        if len(run) == len(steps) and not fails(run):
            raise Stuck(f"{side.name} goes wrong, but not when it is given the same graphs again")
        return shortest_prefix(shortest_prefix(run, fails, len(run) // 2)[::-1], fails)[::-1]

    def _within(self, side: Side, run: Sequence[int], **more: object) -> ModuleSide:
        only = min(run), max(run) + 1
        return self._route.planned(side, only=only, kept=self._kept, **more).narrowed(self._names)

    def _probe(self, side: Side, run: Sequence[int], **more: object) -> Outputs | Failure:
        probe = self._within(side, run, **more)
        first = probe.outputs(self._sample)
        return probe.outputs_anew(self._sample) if self._warms else first

    def _is_wrong(self, side: Side, run: Sequence[int]) -> bool:
        """In the way that the whole is. An error of another kind may come from the cut."""
        got = self._probe(side, run)
        if isinstance(got, Failure) or isinstance(self._got, Failure):
            return self._is_same(self._got, got)
        return self._rounding.mismatch(among(self._right, self._names), got) is not None

    def _is_same(self, own: Outputs | Failure, other: Outputs | Failure) -> bool:
        if isinstance(own, Failure) or isinstance(other, Failure):
            return isinstance(own, Failure) and isinstance(other, Failure) and self._route.is_same_failure(own, other)
        names = [name for name in self._names if name in own and name in other]
        return mismatch_of(among(own, names), among(other, names), Tolerance()) is None

    def _stage_of(self, run: Sequence[int]) -> Stage:
        """An earlier stage may be wrong in a way that a later one mends, so it must make the very same error."""
        route = self._route
        got = cache(partial(self._probe, route.b, run))

        def shows(side: Side) -> bool:
            return (
                side.name != route.paired.name
                and self._is_wrong(side, run)
                and self._is_same(got(), self._probe(side, run))
            )

        return route.first_at_fault(route.a, shows) or route.stages[-1]

    def _guilty_switches(self, stage: Stage, run: Sequence[int]) -> tuple[str, ...]:
        side, ops = stage.side_of(self._route.a), {op for k in run for op in self._steps[k].ops}
        self._search.progress.update("find the pass")
        met = self._route.activity(self._within(side, run, off=("",)), self._sample).switches
        right = among(self._right, self._names or self._right)

        def cures(names: Sequence[str], some: Sequence[int], *_: Sequence[int]) -> bool:
            got = self._probe(side, run, off=tuple(names[k] for k in some))
            return self._rounding.mismatch(right, got) is None

        for kind in _KINDS_OF_SWITCHES:
            names = sorted(
                (name for name in met[::-1] if name.startswith(kind)), key=lambda name: name.split()[1] not in ops
            )
            if names and (test := partial(cures, names))(everything := range(len(names))):
                return tuple(names[k] for k in minimise(halve(everything, test), test))
        return ()

    def _culprit(
        self, stage: Stage, run: Sequence[int], step: Step, passes: tuple[str, ...], mismatch: Mismatch
    ) -> Culprit:
        steps, side = [self._steps[k] for k in run], stage.side_of(self._route.a)
        names = list(dict.fromkeys(op for each in steps for op in each.busy)) or [*step.ops]
        ops = ", ".join(names[-MOST_NAMED:]) + (" and more" if names[MOST_NAMED:] else "")
        is_gradient = self._names and all(name.startswith("the gradient") for name in self._names)
        verb = _VERBS.get(mismatch.kind) or f"gives a wrong {'gradient' if is_gradient else 'result'} for"
        found = Culprit.at(stage, step.where, f"{side.name} {verb} {ops}", mismatch, stage.advice)
        others = [
            line
            for line in dict.fromkeys(replace(each.where, op=None) for each in steps)
            if line.position != step.where.position
        ]
        notes = [f"These lines alone are right without the {' and the '.join(passes)}."] if passes else []
        together = [f"with {line}" for line in others[-MOST_NAMED:]] + (
            [f"and {len(others) - MOST_NAMED} more"] if others[MOST_NAMED:] else []
        )
        return found.saying(passes=passes, notes=tuple(notes), exported_from=tuple(together))

    def _is_public(self, stage: Stage) -> bool:
        """A script cannot hold a backend of the user's own."""
        return stage.side_of(self._route.a).name != "The backend"

    def _snippets(self, run: Sequence[int]) -> Iterator[Snippet]:
        """The two ends alone, and then all the steps."""
        side, host = module_of(self._route.paired), self._route.a.host
        for steps in dict.fromkeys([(run[0], run[-1]), tuple(run)] if run[2:] else [tuple(run)]):
            if len(steps) <= MOST_STEPS_OF_A_SCRIPT:
                snippet = host.call(
                    host.timeout, graph_snippets.of_steps, side.subject, host.feeds(self._sample), steps
                )
                yield from filter(None, [snippet])


def _named(steps: Sequence[Step], passes: Sequence[str]) -> Step:
    """The line of the guilty operator, or else the last that computes: without it the rest is compiled rightly."""
    guilty = {name.rpartition(".")[2].split()[-1] for name in passes}
    step = max(reversed(steps), key=lambda step: (not guilty.isdisjoint(step.ops), bool(step.busy)))
    return replace(step, where=replace(step.where, op=min(guilty.intersection(step.ops), default=step.where.op)))
