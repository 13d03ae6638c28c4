"""Finds a keep set that meets the limit on side b with a margin, and from which no node can be dropped."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.precision import ranking
from bisect_nn.commands.precision.conversion import Conversion
from bisect_nn.commands.precision.dynamic import DynamicInt8
from bisect_nn.commands.precision.halves import HALVES, HalfNodes, HalfWeights
from bisect_nn.commands.precision.int8 import Int8, Int8Recipe, StaticInt8, choose_recipe
from bisect_nn.commands.precision.quality import ErrorMeasure, JudgedSample
from bisect_nn.commands.precision.ranges import RangeRecorder, Ranges
from bisect_nn.commands.precision.request import CLEARLY_LESS, PrecisionRequest
from bisect_nn.commands.precision.results import RecipeTried
from bisect_nn.commands.precision.samples import Split
from bisect_nn.commands.precision.trials import CONVERT, Judge, Keep, KeepTrial, SwitchingJudge, rehearsing_spec
from bisect_nn.core.bisection import gallop, minimise
from bisect_nn.core.progress import ProgressLog
from bisect_nn.core.store import LazyValue
from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph import walk

NOTHING: Keep = frozenset()


class KeepSearch:
    """The search for a keep set. A slow backend's trials run on a stand-in, and the result is then run for real."""

    def __init__(
        self,
        request: PrecisionRequest,
        split: Split,
        error_measure: ErrorMeasure,
        recorder: RangeRecorder,
        spec: Spec,
        cleanup: ExitStack,
        progress: ProgressLog,
    ) -> None:
        self.request, self.limit, self.split, self.searched = request, request.limit, split, split.searched
        self._recorder, self._runner, self._cleanup, self.progress = recorder, recorder.runner, cleanup, progress
        self._weights_only = request.weights_only
        self.real = Judge(spec, recorder, error_measure, progress.update)
        self.stand_in: Judge | None = None
        self._rehearsing: Spec | None = None  # side b, or a faster form of it
        self._switching: list[SwitchingJudge] = []
        self.recipes: list[RecipeTried] = []
        self.suspects: dict[str, ranking.Suspect] = {}
        self.found: KeepTrial | None = None
        self.proof: Judge | None = None  # has run `found` without each of its nodes
        progress.count_compiles = lambda: self.compiles
        self.progress.update("record ranges")
        # The float32 tensors of one sample: the one that the ranking used, once there is a ranking.
        self.values: Mapping[str, LazyValue] = recorder.tensors(self.searched[0].feeds)
        recipe = Int8Recipe(request.weights_only, all_op_types=not request.weights_only, dynamic=self._is_dynamic)
        self._calibrate(recipe)
        self.plain = self.conversion

    @property
    def _is_dynamic(self) -> bool:
        return self.request.to == "int8-dynamic"

    @property
    def compiles(self) -> int:
        """The number of compiles on side b."""
        specs = {self.real.spec, *(judge.spec for judge in self._switching), self._rehearsing or self.real.spec}
        return sum(self._runner.compiles[spec] for spec in specs) + sum(judge.compiles for judge in self._switching)

    def _calibrate(self, recipe: object) -> None:
        graph = self._recorder.graph
        needs_all = not (self._weights_only or self._is_dynamic) or any(map(walk.subgraphs, graph.nodes))
        self.ranges = Ranges(self._recorder, [example.feeds for example in self.searched[: None if needs_all else 1]])
        self._by_recipe: dict[Int8Recipe, Int8] = {}
        self.suspects = {}
        if self.request.to in HALVES:
            kind = HalfWeights if self._weights_only else HalfNodes
            self.conversion: Conversion = kind(graph, self.ranges, HALVES[self.request.to])
        else:
            assert isinstance(recipe, Int8Recipe)
            self.conversion = self._int8(recipe)
        if self.real.spec.backend.slow and not isinstance(self.conversion, HalfNodes):  # its nodes say how to round
            self.stand_in = self._judge_on(self._recorder.believed.spec)

    def _int8(self, recipe: Int8Recipe) -> Int8:
        if recipe not in self._by_recipe:
            kind = DynamicInt8 if recipe.dynamic else StaticInt8
            self._by_recipe[recipe] = kind(self._recorder.graph, self.ranges, recipe)
        return self._by_recipe[recipe]

    def try_plain(self) -> KeepTrial:
        self.progress.update("try the plain conversion")
        return self.real.measure(self.plain, NOTHING, self.searched)

    def _lacks_16_bit_kernels(self, plain: KeepTrial) -> bool:
        """Whether side b refuses even the node with the most weights, where it is the only narrow one."""
        if not isinstance(self.plain, HalfNodes) or not plain.failure or plain.has_failure("timeout"):
            return False
        graph, sizes = self.plain.graph, self.plain.stored_values()
        products = [n.name for n in graph.nodes if n.op_type in ranking.PRODUCTS and n.name in self.plain.candidates]
        heaviest = max(products, key=sizes.__getitem__, default=None)
        if heaviest is None or not sizes[heaviest]:
            return False
        return bool(self.real.measure(self.plain, Keep(self.plain.candidates) - {heaviest}, self.searched[:1]).failure)

    def run(self) -> None:
        plain, keep = self.try_plain(), NOTHING
        if self._lacks_16_bit_kernels(plain):
            self._weights_only = True
            self._calibrate(None)
            self.plain = self.conversion
            plain = self.try_plain()
        self._worst = max(self.searched, key=lambda example: plain.errors[example])
        self._rehearsed = {self._worst.shapes}
        while (found := self._solve_with_best_recipe(keep)) is not None:
            self.progress.update("check the unseen samples", len(found))
            trial = self.real.trials[self.conversion, found]
            group = self._first_missed_group(found)
            if group is None or not self.split.give_to_search(group, trial.error(group)):
                self.found = trial
                return
            self._worst, keep = max(group, key=lambda example: trial.errors[example]), found
            self._calibrate(self.conversion.recipe)

    def _first_missed_group(self, keep: Keep) -> list[JudgedSample] | None:
        for group in self.split.unseen_groups:
            if self.real.measure(self.conversion, keep, group).error(group) > self.limit:
                return group
        return None

    def _solve_with_best_recipe(self, start: Keep) -> Keep | None:
        if not isinstance(self.conversion, Int8):
            return self._solve(start)
        if not start:
            plain = self.conversion
            self._choose_recipe(plain, NOTHING)
            if self.stand_in and self.real.measure(self.conversion, NOTHING, self.searched, self.limit).failure:
                self.stand_in = None  # side b refuses what the stand-in runs
                self._choose_recipe(plain, NOTHING)
        keep = self._solve(start)
        if not keep or start:
            return keep
        # The weak places drowned the differences between the recipes, so compare them again without those. The worst
        # few come first, since the others may be kept only for the recipe's fault.
        weakest = [name for name in self._order() if name in keep][: len(keep) // 4]
        for left_out in filter(None, (Keep(weakest), keep)):
            first, known = self.conversion, (self.suspects, self.proof)
            assert isinstance(first, Int8)
            self._choose_recipe(first, left_out)
            if self.conversion is not first:
                other = self._solve(left_out)
                if other is not None and len(other) < len(keep):
                    return other
                self.conversion, (self.suspects, self.proof) = first, known
        return keep

    def _choose_recipe(self, current: Int8, keep: Keep) -> None:
        self.progress.update("choose the recipe")
        judge = self.stand_in or self.real

        def error(recipe: Int8Recipe) -> float:
            conversion = self._int8(recipe)
            if not conversion.candidates:
                return math.inf
            trial = judge.measure(conversion, keep.intersection(conversion.candidates), self.searched)
            tried = RecipeTried(str(recipe), len(trial.keep), trial.error(self.searched))
            if tried not in self.recipes:
                self.recipes.append(tried)
            return trial.likely_error(self.searched)

        best = choose_recipe(current.recipe, error, None if keep else self.limit)
        if self._int8(best) is not self.conversion:
            self.conversion, self.suspects = self._int8(best), {}

    def _solve(self, start: Keep) -> Keep | None:
        """None when no model with a narrow node meets the limit."""
        start, self.proof = start.intersection(self.conversion.candidates), self.real
        if not start and self._meets(self.real, NOTHING, self.searched):
            return NOTHING
        if not self.suspects:
            self._prepare()
        keep: Keep | None = start
        while self.stand_in and keep is not None:
            active = self._rehearsal_samples()
            keep = self._fewest(self.stand_in, active, keep)
            if keep is None:
                if self._is_faithful(NOTHING):
                    return None
                break
            self.progress.update("run the result for real")
            trial = self.real.measure(self.conversion, keep, self.searched, self.limit)
            missed = {e.shapes for e in self.searched if trial.errors.get(e, 0) > self.limit}
            is_met = trial.likely_error(self.searched) <= self.limit
            missed = missed or (set() if is_met else {example.shapes for example in self.searched})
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

    def _rehearsal_samples(self) -> list[JudgedSample]:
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
        return bool(pairs) and all(not b.failure and not compare_all(a.outputs, b.outputs, EXACT) for a, b in pairs)

    def _prepare(self) -> None:
        """Ranks the nodes. For 16 bits on a slow backend it also makes the stand-in, on the fastest faithful side."""
        self.values = self._recorder.tensors(self._worst.feeds)
        is_refused = any(trial.failure for (own, _), trial in self.real.trials.items() if own is self.conversion)
        if not (isinstance(self.conversion, HalfNodes) and self.real.spec.backend.slow):
            self._rank(self.stand_in or self.real, is_refused)
        elif is_refused:
            self._switch_on(self.real, self.conversion, is_refused)
        else:
            is_proven = self._rehearsing is not None
            self._rehearsing = self._rehearsing or rehearsing_spec(self.real.spec, self._runner)
            self._switch_on(self._judge_on(self._rehearsing), self.conversion)
            if not (is_proven or self._rehearsing == self.real.spec or self._is_faithful(NOTHING)):
                self._rehearsing = self.real.spec
                self._switch_on(self._judge_on(self.real.spec), self.conversion)

    def _rank(self, judge: Judge, is_refused: bool) -> None:
        self.progress.update("rank the nodes")
        self.suspects = ranking.suspects(self.conversion, self._worst, self.values, judge, self._recorder, is_refused)

    def _switch_on(self, judge: Judge, halves: HalfNodes, is_refused: bool = False) -> None:
        self.stand_in = None
        self._rank(judge, is_refused)
        self.progress.update("compile both formats")
        self.stand_in = SwitchingJudge(self.real, judge.spec, halves, self._refused, self._cleanup)
        self._switching.append(self.stand_in)
        if self.stand_in.measure(halves, self._refused, [self._worst]).failure:
            self.stand_in = None

    def _judge_on(self, spec: Spec) -> Judge:
        return Judge(spec, self._recorder, self.real.error_measure, self.progress.update)

    @property
    def _refused(self) -> Keep:
        return frozenset(name for name, suspect in self.suspects.items() if suspect.refusal)

    def _order(self) -> list[str]:
        graph, sizes = self.conversion.graph, self.conversion.stored_values()
        usual_size = sum(sizes.values()) / (sum(map(bool, sizes.values())) or 1) or 1
        peaks = {
            node.name: max((self.ranges.peak(t) for t in graph.writes[i] if t in self.ranges), default=0)
            for i, node in enumerate(graph.nodes)
        }

        def badness(name: str) -> tuple[float, ...]:
            suspect = self.suspects[name]
            # The ranking saw one sample, and the ranges saw them all.
            overflows = isinstance(self.conversion, HalfNodes) and peaks[name] > self.conversion.half.largest
            is_unseen = overflows and math.isfinite(suspect.local_error)
            # Errors add up as squares, and keeping a very large weight costs as much as keeping several others.
            cost = math.sqrt(max(1, sizes[name] / usual_size))
            return math.inf if is_unseen else suspect.harm / cost, suspect.spread / cost, suspect.local_error

        return sorted(self.conversion.candidates, key=badness, reverse=True)

    def _meets(self, judge: Judge, keep: Keep, examples: Sequence[JudgedSample]) -> bool:
        return judge.measure(self.conversion, keep, examples, self.limit).likely_error(examples) <= self.limit

    def _fewest(self, judge: Judge, examples: Sequence[JudgedSample], start: Keep) -> Keep | None:
        """Adds the worst suspects to `start` until the limit is met, and then drops what it can."""
        order, always = self._order(), self._refused if judge in self._switching else NOTHING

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

    def best_so_far(self) -> KeepTrial | None:
        """The trial that meets the limit with the fewest kept, or else errs least. It may be only a rehearsal."""
        trials = [*self.real.trials.values(), *(self.stand_in.trials.values() if self.stand_in else ())]
        trials = [
            trial
            for trial in trials
            if trial.is_narrow
            and not trial.errors.keys().isdisjoint(self.searched)
            and self._real_twin(trial) in (None, trial)
        ]
        return best_of(trials, self.searched, self.limit)

    def _real_twin(self, trial: KeepTrial) -> KeepTrial | None:
        twin = self.real.trials.get((trial.conversion, trial.keep))
        return twin if twin and twin.errors else None


def best_of(trials: Sequence[KeepTrial], examples: Sequence[JudgedSample], limit: float) -> KeepTrial | None:
    trials = [trial for trial in trials if not trial.has_failure(CONVERT)]
    least = min((trial.likely_error(examples) for trial in trials), default=0.0)
    good_enough = limit if least <= limit else least / CLEARLY_LESS
    close = [trial for trial in trials if trial.likely_error(examples) <= good_enough]
    return min(close, key=lambda t: (bool(t.failure), len(t.keep), t.error(examples)), default=None)
