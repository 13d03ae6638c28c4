"""Finds a keep set that meets the limit on side b, and from which no node can be dropped."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from bisect_nn.bisection import gallop, minimise
from bisect_nn.progress import ProgressLog
from bisect_nn.runtimes.spec import Spec
from bisect_nn.tensors.store import Held
from bisect_nn.workflows.precision import ranking
from bisect_nn.workflows.precision.conversion import Conversion
from bisect_nn.workflows.precision.float16 import Float16
from bisect_nn.workflows.precision.int8 import Int8, Recipe, choose_recipe
from bisect_nn.workflows.precision.quality import output_errors
from bisect_nn.workflows.precision.ranges import Ranges, Recorder
from bisect_nn.workflows.precision.request import CLEARLY_LESS, FLOAT16_MAX, Request
from bisect_nn.workflows.precision.results import RecipeTried
from bisect_nn.workflows.precision.trials import CONVERT, Example, Judge, Keep, SwitchingJudge, Trial

HELD_OUT_EVERY = 4
NOTHING: Keep = frozenset()


class Search:
    """A slow backend's trials are rehearsed on a stand-in, and the result is then run for real."""

    def __init__(
        self,
        request: Request,
        examples: Sequence[Example],
        recorder: Recorder,
        spec: Spec,
        cleanup: ExitStack,
        progress: ProgressLog,
    ) -> None:
        self.request, self.limit, self.examples = request, request.limit, examples
        self._recorder, self._runner, self._cleanup, self.progress = recorder, recorder.runner, cleanup, progress
        self.held_out = list(examples[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY] or examples[1:][-1:])
        self.searched = [example for example in examples if example not in self.held_out]
        self.joined: list[float] = []  # the errors of the held-out examples that joined the search
        self.real = Judge(spec, self._runner, progress.update)
        self.stand_in: Judge | None = None
        self._switching: SwitchingJudge | None = None
        if spec.backend.slow and request.to == "int8":  # QDQ nodes say exactly how to round
            self.stand_in = Judge(recorder.believed.spec, self._runner, progress.update)
        self.recipes: list[RecipeTried] = []
        self.suspects: dict[str, ranking.Suspect] = {}
        self.found: Trial | None = None
        self.proof: Judge | None = None  # has run `found` without each of its nodes
        progress.count_compiles = lambda: self.compiles
        self.progress.update("record ranges")
        self._calibrate()
        # The float32 tensors of one sample: the one that the ranking used, once there is a ranking.
        self.values: Mapping[str, Held] = recorder.tensors(self.searched[0].feeds)
        plain_recipe = Recipe(request.weights_only, all_op_types=not request.weights_only)
        self.conversion: Conversion = (
            Float16(recorder.graph, self.ranges) if request.to == "fp16" else self._int8(plain_recipe)
        )
        self.plain = self.conversion

    @property
    def compiles(self) -> int:
        """On side b."""
        return self._runner.compiles[self.real.spec] + (self._switching.compiles if self._switching else 0)

    def _calibrate(self) -> None:
        self.ranges = Ranges(self._recorder, [example.feeds for example in self.searched])
        self._by_recipe: dict[Recipe, Int8] = {}

    def _int8(self, recipe: Recipe) -> Int8:
        if recipe not in self._by_recipe:
            self._by_recipe[recipe] = Int8(self._recorder.graph, self.ranges, recipe)
        return self._by_recipe[recipe]

    def try_plain(self) -> Trial:
        self.progress.update("try the plain conversion")
        shapes = {example.shapes for example in self.searched}  # others are not worth a slow compile
        also = [example for example in self.held_out if example.shapes in shapes or not self.real.spec.backend.slow]
        return self.real.measure(self.plain, NOTHING, [*self.searched, *also])

    def run(self) -> None:
        plain, keep = self.try_plain(), NOTHING
        self._worst = max(self.searched, key=lambda example: plain.errors[example])
        self._rehearsed = {self._worst.shapes}
        while (found := self._solve_with_best_recipe(keep)) is not None:
            self.progress.update("check the held-out samples")
            errors = self.real.measure(self.conversion, found, self.held_out).errors
            missed = [example for example in self.held_out if errors[example] > self.limit]
            if not missed:
                self.found = self.real.trials[self.conversion, found]
                return
            # A model that is known to miss the limit is no answer.
            self.joined += [errors[example] for example in missed]
            self.held_out = [example for example in self.held_out if example not in missed]
            self.searched += missed
            self._worst, keep = max(missed, key=lambda example: errors[example]), found
            self._calibrate()
            if isinstance(self.conversion, Int8):
                self.conversion = self._int8(self.conversion.recipe)

    def _solve_with_best_recipe(self, start: Keep) -> Keep | None:
        if not isinstance(self.conversion, Int8):
            return self._solve(start)
        if not start:
            plain = self.conversion
            self._choose_recipe(plain, NOTHING)
            if self.stand_in and self.real.measure(self.conversion, NOTHING, self.searched, self.limit).failure:
                self.stand_in = None  # side b refuses what the stand-in runs
                self._choose_recipe(plain, NOTHING)
        keep, first = self._solve(start), self.conversion
        if not keep or start:
            return keep
        # The weak places drowned the differences between the recipes, so compare them again without those.
        known = self.suspects, self.proof
        self._choose_recipe(first, keep)
        if self.conversion is not first:
            other = self._solve(keep)
            if other is not None and len(other) < len(keep):
                return other
            self.conversion, (self.suspects, self.proof) = first, known
        return keep

    def _choose_recipe(self, current: Int8, keep: Keep) -> None:
        self.progress.update("choose the recipe")
        judge = self.stand_in or self.real

        def error(recipe: Recipe) -> float:
            conversion = self._int8(recipe)
            if not conversion.candidates:
                return math.inf
            trial = judge.measure(conversion, keep.intersection(conversion.candidates), self.searched)
            tried = RecipeTried(str(recipe), len(trial.keep), trial.error(self.searched))
            self.recipes += [tried] * (tried not in self.recipes)
            return tried.error

        best = choose_recipe(current.recipe, error, None if keep else self.limit)
        if self._int8(best) is not self.conversion:
            self.conversion, self.suspects = self._int8(best), {}

    def _solve(self, start: Keep) -> Keep | None:
        """None when no model with a narrow node meets the limit."""
        start, self.proof = start.intersection(self.conversion.candidates), self.real
        if not start and self._meets(self.real, NOTHING, self.searched):
            return NOTHING
        self._rank()
        keep: Keep | None = start
        while self.stand_in and keep is not None:
            active = self._active()
            keep = self._fewest(self.stand_in, active, keep)
            if keep is None:
                if self._is_faithful(NOTHING):
                    return None
                break
            self.progress.update("run the result for real")
            trial = self.real.measure(self.conversion, keep, self.searched, self.limit)
            missed = {e.shapes for e in self.searched if trial.errors.get(e, 0) > self.limit}
            if not missed and self._is_faithful(keep) and not self._can_drop_refused(keep):
                self.proof = self.stand_in
                return keep if trial.is_narrow else None
            start = keep
            if missed <= {example.shapes for example in active}:
                break
            self._rehearsed |= missed
        keep = self._fewest(self.real, self.searched, start)
        return keep if keep is not None and self.real.trials[self.conversion, keep].is_narrow else None

    def _can_drop_refused(self, keep: Keep) -> bool:
        """The switchable model could not hold these nodes, and only a slice has shown that they are needed."""
        return any(self._meets(self.real, keep - {name}, self.searched) for name in sorted(self._refused))

    def _active(self) -> list[Example]:
        """Each further set of shapes costs the switchable model a compile, so it waits until it matters."""
        self._rehearsed.add(self._worst.shapes)
        is_switching = isinstance(self.stand_in, SwitchingJudge)
        return [example for example in self.searched if example.shapes in self._rehearsed or not is_switching]

    def _is_faithful(self, keep: Keep) -> bool:
        """Whether the stand-in is side b itself, and gave the real model's very values wherever both have run."""
        if not isinstance(self.stand_in, SwitchingJudge):
            return False
        self.stand_in.measure(self.conversion, keep, [self._worst])
        pairs = [
            (real.results[example], rehearsed)
            for key, real in self.real.trials.items()
            if key in self.stand_in.trials
            for example, rehearsed in self.stand_in.trials[key].results.items()
            if example in real.results and not real.failure
        ]
        return bool(pairs) and all(not b.failure and not output_errors(a.outputs, b.outputs)[0] for a, b in pairs)

    def _rank(self) -> None:
        if self.suspects:
            return
        self.progress.update("rank the nodes")
        self.values = self._recorder.tensors(self._worst.feeds)
        spec = (self.stand_in or self.real).spec
        is_refused = any(trial.failure for (own, _), trial in self.real.trials.items() if own is self.conversion)
        self.suspects = ranking.suspects(self.conversion, self.values, spec, self._recorder, is_refused)
        if isinstance(self.conversion, Float16) and self.real.spec.backend.slow:
            self.progress.update("compile a switchable model")
            judge = SwitchingJudge(self.real, self.conversion, self._refused, self._runner.timeout, self._cleanup)
            self.stand_in = self._switching = judge
            if judge.measure(self.conversion, self._refused, [self._worst]).failure:
                self.stand_in = None

    @property
    def _refused(self) -> Keep:
        return frozenset(name for name, suspect in self.suspects.items() if suspect.refusal)

    def _order(self) -> list[str]:
        graph = self.conversion.graph
        peaks = {
            node.name: max((self.ranges.peak(t) for t in graph.writes[i] if t in self.ranges), default=0)
            for i, node in enumerate(graph.nodes)
        }

        def badness(name: str) -> tuple[float, ...]:
            suspect = self.suspects[name]
            # The ranking saw one sample, and the ranges saw them all.
            overflows = isinstance(self.conversion, Float16) and peaks[name] > FLOAT16_MAX
            is_unseen = overflows and math.isfinite(suspect.local_error)
            return math.inf if is_unseen else suspect.harm, suspect.local_error

        return sorted(self.conversion.candidates, key=badness, reverse=True)

    def _meets(self, judge: Judge, keep: Keep, examples: Sequence[Example]) -> bool:
        return judge.measure(self.conversion, keep, examples, self.limit).error(examples) <= self.limit

    def _fewest(self, judge: Judge, examples: Sequence[Example], start: Keep) -> Keep | None:
        """Adds the worst suspects to `start` until the limit is met, and then drops what it can."""
        order, always = self._order(), self._refused if judge is self._switching else NOTHING

        def named(ranks: Sequence[int]) -> Keep:
            return always.union(order[rank] for rank in ranks)

        def meets(ranks: Sequence[int], /, *_: Sequence[int]) -> bool:
            if is_met := self._meets(judge, named(ranks), examples):
                self.progress.nodes_left = len(named(ranks))
            return is_met

        self.progress.update("add nodes")
        kept = [rank for rank, name in enumerate(order) if name in (start | self._refused) - always]
        if not meets(kept):
            rest = [rank for rank, name in enumerate(order) if name not in start | self._refused]
            added = gallop(rest, lambda ranks, *_: meets([*kept, *ranks]))
            if added is None:
                return None
            kept = sorted([*kept, *added])
        self.progress.update("drop nodes")
        fewest = minimise(kept, meets)
        return named([] if len(fewest) == 1 and meets([]) else fewest)

    def best_so_far(self) -> Trial | None:
        """The fewest kept nodes that meet the limit, or else the least error. It may still have to be run for real."""
        trials = [*self.real.trials.values(), *(self.stand_in.trials.values() if self.stand_in else ())]
        trials = [
            trial
            for trial in trials
            if trial.is_narrow
            and not trial.errors.keys().isdisjoint(self.searched)
            and self._real_twin(trial) in (None, trial)
        ]
        return best_of(trials, self.searched, self.limit)

    def _real_twin(self, trial: Trial) -> Trial | None:
        twin = self.real.trials.get((trial.conversion, trial.keep))
        return twin if twin and twin.errors else None


def best_of(trials: Sequence[Trial], examples: Sequence[Example], limit: float) -> Trial | None:
    trials = [trial for trial in trials if not trial.has_failure(CONVERT)]
    least = min((trial.error(examples) for trial in trials), default=0.0)
    good_enough = limit if least <= limit else least / CLEARLY_LESS
    close = [trial for trial in trials if trial.error(examples) <= good_enough]
    return min(close, key=lambda t: (bool(t.failure), len(t.keep), t.error(examples)), default=None)
