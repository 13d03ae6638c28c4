"""A round is one run of the whole model on both sides. Once the given samples agree, more rounds try what they could
not show: a second run, other values, other sizes, and a compile with the open dims left symbolic.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from bisect_nn.core.results import SIDES, Dims
from bisect_nn.core.sample import Sample
from bisect_nn.graph import ops
from bisect_nn.graph.arms import arms_in, steered
from bisect_nn.graph.generate import generate_by
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import as_shipped, open_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.other_sizes import other_sizes
from bisect_nn.onnx_search.probe.pair import REPEATS_WHEN_UNSTEADY, Outcome, Pair
from bisect_nn.search.values import in_other_ranges, with_switches_turned

# A model within both limits is compiled at every size. A larger one gets two more compiles, for two idle cores.
MOST_SMALL_NODES, MOST_SMALL_ELEMENTS = 40, 200_000
# Of a side's second runs: how many, and the seconds for all. A model with an op that may race gets more.
# Only a compiled model's long run goes without any.
REPEATS, SECONDS_FOR_REPEATS, SECONDS_FOR_A_RACE = 4, 0.5, 10.0

MOST_DRAWS, ENOUGH_VALUES, SECONDS_FOR_DRAWS = 8, 256, 2.0


@dataclass(frozen=True, eq=False)
class Round:
    graph: Graph
    sample: Sample
    pair: Pair
    dims: Dims | None = None  # None at the given sizes
    is_extra: bool = False  # the verdict does not rest on what its outputs can show
    looks_inside: bool = False  # for a fault that a later op hides on these values

    def judge(self) -> Outcome:
        return self.pair.judge(whole(self.graph, self.sample.feeds))


def second_runs(first: Round, outcome: Outcome) -> Iterator[Round]:
    may_race = any(map(ops.may_race, first.graph.unfolded(first.graph.nodes)))
    most, seconds = (REPEATS_WHEN_UNSTEADY, SECONDS_FOR_A_RACE) if may_race else (REPEATS, SECONDS_FOR_REPEATS)
    for side in () if first.graph.random else SIDES:
        repeats = min(most, int(seconds / max(*outcome.results[side].seconds, 1e-6)))
        if repeats > 1 or may_race or side in first.pair.quick_sides:
            yield _extra(first, pair=replace(first.pair, repeats=max(2, repeats), repeated=(side,)))


def more_draws(first: Round, outcome: Outcome) -> Iterator[Round]:
    """A handful of generated values can miss the range in which an op goes wrong. These need no new compile."""
    graph, sample, recipe = first.graph, first.sample, first.sample.recipe
    drawn = [math.prod(recipe.shapes[name]) for name in recipe.names if name not in recipe.fills] if recipe else []
    count = min(filter(None, drawn), default=0)  # a flag has one value, however large the inputs beside it
    seconds = max(*(each for result in outcome.results.values() for each in result.seconds), 1e-6)
    for k in range(1, min(MOST_DRAWS, ENOUGH_VALUES // count, int(SECONDS_FOR_DRAWS / seconds))) if count else ():
        assert recipe is not None
        feeds = sample.feeds | generate_by(graph, replace(recipe, seed=recipe.seed + k))
        if not first.pair.runner.run(first.pair.believed.spec, whole(graph, feeds)).failure:
            yield _extra(first, sample=replace(sample, feeds=feeds, source=f"{sample.source}, draw {k + 1}"))


def with_other_values(first: Round) -> Iterator[Round]:
    for sample in chain(in_other_ranges(first.sample), with_switches_turned(first.sample)):
        if not first.pair.runner.run(first.pair.believed.spec, whole(first.graph, sample.feeds)).failure:
            yield _extra(first, sample=sample)


def at_other_sizes(first: Round, is_noisy: bool) -> list[Sequence[Round]]:
    """Each inner list shares one compile. Rounding costs a search in each round, so a noisy model gets few."""
    graph, sample, pair = first.graph, first.sample, first.pair
    if not open_dims(graph, sample) or pair.a.is_tuned or pair.b.is_tuned:
        return []
    elements = whole(graph, sample.feeds).elements
    is_small = not is_noisy and elements <= MOST_SMALL_ELEMENTS and _count_nodes(graph) <= MOST_SMALL_NODES
    most = 6 if is_small else 1 if is_noisy else 3
    # Where the believed side lacks an op, one that runs the sample says which sizes the model takes.
    runs = (spec for spec in pair.believed.specs if not pair.runner.run(spec, whole(graph, sample.feeds)).failure)
    others = other_sizes(graph, sample, pair.runner, next(runs, pair.a), most)
    if pair.is_symbolic:
        return [[_extra(first, sample=other, dims=other.dims) for other in others]]
    fixed = others if is_small else others[: 1 if pair.symbolic else None]
    groups: list[Sequence[Round]] = [[_extra(first, sample=other, dims=other.dims)] for other in fixed]
    if pair.symbolic:
        samples = [sample, *others] if is_small else others[1:] or [sample]
        symbolic = _extra(first, graph=as_shipped(graph, sample, others), pair=pair.symbolic, dims="symbolic")
        groups.append([replace(symbolic, sample=each) for each in samples])
    return groups


def into_arms(
    first: Round, missed: Sequence[tuple[str, str]], samples: Sequence[Sample]
) -> dict[tuple[str, str], Round]:
    """A round for each of these arms, with its If forced. An arm that runs on none of the samples is left out."""
    found, pair = {}, first.pair
    for arm in (arm for arm in arms_in(first.graph, first.graph.nodes) if (arm.label, arm.name) in missed):
        model, switches = steered(first.graph.model, arm.route)
        graph = Graph(model, first.graph.folder)
        fed = (replace(each, feeds={**each.feeds, **switches}) for each in samples if len(switches) == len(arm.route))
        runs = (each for each in fed if not pair.runner.run(pair.believed.spec, whole(graph, each.feeds)).failure)
        if sample := next(runs, None):
            note = f"No input was found that leads to {arm.name} of If {arm.label!r}, so the If was made to take it."
            sample = replace(sample, source=f"{sample.source}, with an If forced", notes=(*sample.notes, note))
            found[arm.label, arm.name] = _extra(first, graph=graph, sample=sample)
    return found


def _count_nodes(graph: Graph) -> int:
    return sum(node.op_type != "Constant" for node in graph.unfolded(graph.nodes))


def _extra(first: Round, **changes: object) -> Round:
    return replace(first, is_extra=True, looks_inside=False, **changes)  # type: ignore[arg-type]
