"""Runs the whole result on both sides, and sets it against the original on the side that is right."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from bisect_nn.commands.fix.known import Knowledge, Known
from bisect_nn.commands.fix.parts import Feeds, Program, ProgramRun, split
from bisect_nn.commands.fix.patch import Plan, WrongNodes
from bisect_nn.commands.fix.results import Proof
from bisect_nn.core.errors import Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SIDES, Mismatch, SideName, other
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import Scope, in_parallel
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import content_of, tensors_in
from bisect_nn.core.tolerance import compare_all, error_of
from bisect_nn.graph.arms import Arm, Route, arms_in, label_of
from bisect_nn.graph.generate import generate
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import declaring, dynamic_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe import noise
from bisect_nn.onnx_search.probe.other_sizes import other_sizes
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.telling_inputs import branches_taken
from bisect_nn.onnx_search.probe.timing import LONG_SECONDS
from bisect_nn.search.rounding import amplifies
from bisect_nn.search.values import drawn_anew, floats_among, is_finite, nudged, redrawn, wider
from bisect_nn.workers.runner import Result

# A larger result is compiled for one other size. Its compile with open dims serves them all.
MOST_NODES_FOR_EVERY_SIZE = 300
# An If that is forced inside a Loop may keep that from ending.
MOST_FORCED_SECONDS = 60


@dataclass(frozen=True)
class Setback:
    feeds: Feeds
    side: SideName
    mismatch: Mismatch  # a difference has the original as `a`
    runs: dict[SideName, ProgramRun]
    pair: Pair


class Original:
    """The user's model, run so that no node runs where it is known to be wrong."""

    def __init__(self, knowledge: Knowledge, faults: Sequence[WrongNodes], pair: Pair) -> None:
        self.graph = graph = knowledge.graph
        wrong = {s: [f for f in faults if f.side == s and not f.keys.isdisjoint(graph.producer)] for s in SIDES}

        def effort(side: SideName) -> tuple[bool, bool, bool]:
            return bool(wrong[side]), not all(f.in_optimiser for f in wrong[side]), pair.spec(side).backend.slow

        self.side = side = min(SIDES, key=effort)
        self.spec, tied = pair.spec(side), {}
        if wrong[side] and all(fault.in_optimiser for fault in wrong[side]):
            self.spec = self.spec.unoptimised
        else:
            tied = {key: other(side) for fault in wrong[side] for key in fault.keys}
        pieces = split(graph, tied, knowledge.values, lambda: knowledge.under(frozenset()))
        self.program = Program(pieces, graph.folder, replace(pair, **{side: self.spec}))  # type: ignore[arg-type]
        moved = f", with the nodes that it gets wrong on {pair.spec(other(side)).public}"
        self.label = self.spec.public + (moved if tied else "")

    def outputs(self, feeds: Feeds, program: Program | None = None) -> Outputs | None:
        ran = (program or self.program).run(self.side, feeds)
        return None if ran.failure else {name: ran.values[name] for name in self.graph.outputs}


@dataclass(frozen=True)
class _Check:
    feeds: Feeds
    expected: Outputs


def _run_slow_sides(stages: Sequence[tuple[Program, Sequence[_Check]]]) -> None:
    """Ahead of the proof, on an idle core. The runner remembers the results."""
    for program, checks in stages:
        for side in set(SIDES).difference(program.pair.quick_sides):
            program.run_each(side, [check.feeds for check in checks])


class Prover:
    """Runs the checks of a proof. Each compile is used up before the next, as a worker keeps one large model."""

    def __init__(
        self,
        original: Original,
        plan: Plan,
        known: Callable[[], Known],
        result: Program,
        given_pair: Pair,
        allows_noise: bool,
        on_step: Callable[[], None],
    ) -> None:
        """`known` is of the plan. `allows_noise` is for a result in which a search has found nothing but rounding."""
        self.original, self.plan, self.result, self.pair = original, plan, result, result.pair
        self._known, self._allows_noise, self._on_step, self._error = known, allows_noise, on_step, 0.0
        self._given_pair, self.met_noise = given_pair, False  # the result's own pair may lack a rewriter
        self.idle_arms: list[Arm] = []  # those that could not be run

    def prove(self, guiding: Sequence[Feeds], seed: int) -> Setback | Proof:
        """Runs the result on the guiding inputs, new ones and other sizes. Raises Stuck if there can be no proof."""
        first, *later = given = [self._required(feeds) for feeds in guiding]
        if setback := self._first_setback(self.result, [first]):
            return setback
        seconds = {side: self._seconds(side, first.feeds) for side in SIDES}
        new = list(self._new_checks(first, seed))
        if not new and self.original.graph.inputs:
            raise Stuck(
                f"the original refuses every new input that was tried. Give a second sample as {setting('inputs')}"
            )
        symbolic = self.pair.symbolic if dynamic_dims(self.plan.result, first.feeds) else None
        is_large = symbolic and len(self.plan.graph.operators) > MOST_NODES_FOR_EVERY_SIZE
        resized = self._resized(first.feeds)
        sized = [check for _, check in resized]
        stages = [(self.result, [*new, *later])]
        stages += [(replace(self.result, pair=symbolic), [*given, *new, *sized])] if symbolic else []
        stages += [(self.result, sized[:1] if is_large else sized)]
        with Scope() as scope:
            if symbolic and self.pair.runner.pool.jobs > 1 and not self.plan.graph.random:  # never remembered
                scope.start(_run_slow_sides, stages[1:2])
                scope.start(_run_slow_sides, stages[::2])
            for program, checks in stages:
                if setback := self._first_setback(program, checks):
                    return setback
        forced = list(self._forced([*given, *new, *sized]))
        for program, checks in forced:
            if setback := self._first_setback(program, checks):
                return setback
        sizes = tuple(dims for dims, _ in resized)
        at_first = {dim.label: dim.size for dim in dynamic_dims(self.original.graph, first.feeds)}
        as_given = Program(split(self.original.graph, {}, first.feeds), self.original.graph.folder, self._given_pair)
        return Proof(
            against=self.original.label,
            guiding_inputs=len(given),
            new_inputs=len(new),
            other_sizes=tuple(label for label, n in at_first.items() if any(dims.get(label, n) != n for dims in sizes)),
            error=self._error,
            seconds=seconds,
            seconds_before={side: as_given.seconds(side, first.feeds) for side in SIDES},
            sizes=sizes,
            compiled_once=tuple(side for side in SIDES if symbolic and symbolic.spec(side).is_symbolic),
            forced_branches=len(forced),
        )

    def _seconds(self, side: SideName, feeds: Feeds) -> float:
        """A long run of compiled code is not made again only to time it."""
        taken = self.result.run(side, feeds).seconds
        is_long = self.pair.spec(side).backend.slow and taken >= LONG_SECONDS
        return taken if is_long else self.result.seconds(side, feeds) or 0.0

    def _required(self, feeds: Feeds) -> _Check:
        if (expected := self.original.outputs(feeds)) is None:
            raise Stuck(f"the original does not run on {self.original.label}, so there is nothing to check against")
        return _Check(feeds, expected)

    def _new_checks(self, first: _Check, seed: int) -> Iterator[_Check]:
        """Values from beyond the sample's range count only where the original has numbers for them."""
        rng, seen, sample = np.random.default_rng([seed, 1]), {content_of(first.feeds)}, Sample(dict(first.feeds))
        for draw in nudged, redrawn, wider:
            drawn = (other.feeds for other in drawn_anew(sample, draw, rng))
            for feeds in chain(drawn, self._generated(first.feeds, rng)):
                expected = content_of(feeds) not in seen and self.original.outputs(feeds)
                if expected and (draw is not wider or is_finite(expected)):
                    seen.add(content_of(feeds))
                    yield _Check(feeds, expected)
                    break

    def _generated(self, feeds: Feeds, rng: np.random.Generator) -> Iterator[Feeds]:
        """The last resort, where the sample's own values cannot be varied."""
        shapes = {name: tensors[0].shape for name, value in feeds.items() if (tensors := tensors_in(value))}
        for names in list(shapes), floats_among(feeds, shapes):
            yield {**feeds, **generate(self.original.graph, shapes, names, int(rng.integers(1 << 31)))}

    def _resized(self, feeds: Feeds) -> list[tuple[dict[str, int], _Check]]:
        """The original says which sizes the model takes."""
        graph = self.original.graph
        graph, sample = Graph(declaring(graph.model, self.plan.pins), graph.folder), Sample(dict(feeds), "", ())
        specs = dict.fromkeys([self.pair.believed.spec, self.original.spec])
        others = next(filter(None, (other_sizes(graph, sample, self.pair.runner, spec) for spec in specs)), [])
        results = ((each, self.original.outputs(each.feeds)) for each in others)
        return [(each.dims or {}, _Check(each.feeds, expected)) for each, expected in results if expected]

    def _forced(self, checks: Sequence[_Check]) -> Iterator[tuple[Program, list[_Check]]]:
        """For each arm that none of these inputs takes: the result, made to take it, and what it should give."""
        graph, runner = self.plan.graph, self.pair.runner
        idle = list(arms_in(graph, graph.nodes))
        ifs = (node for node in graph.nodes if node.op_type == "If")
        fixed = {label_of(node): node.input[0] for node in ifs if node.input[0] in self._known().values}
        for check in checks:
            taken = branches_taken(graph, check.feeds, runner, self.pair.believed.spec) if idle else set()
            idle = [arm for arm in idle if (arm.label, arm.name) not in taken]
        # An arm that a fixed condition shuts out is never run, and neither is what lies inside it.
        closed = [arm.route.items() for arm in idle if arm.label in fixed]
        for arm in (arm for arm in idle if not any(route <= arm.route.items() for route in closed)):
            if runnable := list(self._down(arm.route, checks)):
                yield replace(self.result, route=arm.route), runnable
            else:
                self.idle_arms.append(arm)

    def _down(self, route: Route, checks: Sequence[_Check]) -> Iterator[_Check]:
        """An arm may rely on its condition, so it counts only where it gives numbers."""
        original = self.original
        has_it = route.keys() <= {arm.label for arm in arms_in(original.graph, original.graph.nodes)}
        # An If that a change has copied has a new label, and can be forced in the result alone.
        program = replace(original.program if has_it else self.result, route=route, timeout=MOST_FORCED_SECONDS)
        for check in checks:
            ran = program.run(original.side, check.feeds)
            if ran.failure and ran.failure.kind == "timeout":
                return
            if not ran.failure and is_finite(expected := {name: ran.values[name] for name in check.expected}):
                yield _Check(check.feeds, expected)

    def _first_setback(self, program: Program, checks: Sequence[_Check]) -> Setback | None:
        self._on_step()
        on_each_side = in_parallel(lambda side: program.run_each(side, [check.feeds for check in checks]), SIDES)
        for check, a, b in zip(checks, *on_each_side, strict=False):  # a side ends at a failure, which is a setback
            if setback := self._setback(program, check.feeds, check.expected, {"a": a, "b": b}):
                return setback
        return None

    def _setback(
        self, program: Program, feeds: Feeds, expected: Outputs, runs: dict[SideName, ProgramRun]
    ) -> Setback | None:
        for side, ran in runs.items():
            if ran.failure:
                return Setback(feeds, side, Mismatch(ran.failure.kind, side, failure=ran.failure), runs, program.pair)
            if difference := compare_all(expected, ran.values, self.pair.tolerance):
                if not (self._allows_noise and self._is_rounding(feeds, expected, ran.values)):
                    return Setback(feeds, side, Mismatch(difference.kind, None, difference), runs, program.pair)
                self.met_noise = True
            elif not self._allows_noise and (hidden := self._hidden_difference(feeds, expected, ran)):
                return Setback(feeds, side, hidden, runs, program.pair)
        errors = (error_of(expected[name], ran.values[name]) for ran in runs.values() for name in expected)
        self._error = max(self._error, *errors)
        return None

    def _hidden_difference(self, feeds: Feeds, expected: Outputs, ran: ProgramRun) -> Mismatch | None:
        results: dict[SideName, Result] = {"a": Result(runs=[expected]), "b": Result(runs=[ran.values])}
        seen = noise.look_closer(Outcome(whole(self.original.graph, feeds), results, None), self.pair)
        return seen.mismatch if seen else None

    def _is_rounding(self, feeds: Feeds, expected: Outputs, got: Outputs) -> bool:
        """Whether the original moves as far when only its rounding is shaken."""
        graph, runner = self.original.graph, self.pair.runner
        if graph.random:  # it moves by any amount from run to run
            return False
        draws = noise.draws_of(whole(graph, feeds), self.pair.believed.record(graph, feeds, runner), runner)
        return amplifies(expected, got, draws, self.pair.tolerance) is not None
