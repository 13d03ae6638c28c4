"""Runs the whole result on both sides, and sets it against the original on the side that is right."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_nn.graph.generate import generate
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import whole
from bisect_nn.probe import noise
from bisect_nn.probe.pair import Outcome, Outputs, Pair
from bisect_nn.probe.timing import seconds_per_run
from bisect_nn.results import SIDES, Mismatch, Side, other
from bisect_nn.scope import in_parallel
from bisect_nn.tensors.compare import compare_all, error_of, is_float, magnitude
from bisect_nn.tensors.store import TENSOR, Held, fetch, fetch_tensor, identity, tensors_in
from bisect_nn.workers.runner import Result
from bisect_nn.workflows.fix.dims import Dim
from bisect_nn.workflows.fix.known import Knowledge
from bisect_nn.workflows.fix.parts import Feeds, Program, Ran, split
from bisect_nn.workflows.fix.patch import Fault
from bisect_nn.workflows.fix.results import Proof

NEW_INPUTS = 2
MOST_DRAWS = 12
# A larger dim is halved, and a smaller one doubled.
LARGE_DIM = 64


@dataclass(frozen=True)
class Setback:
    feeds: Feeds
    side: Side
    mismatch: Mismatch  # a difference has the original as `a`
    runs: dict[Side, Ran]


class Original:
    """The user's model, run so that no node runs where it is known to be wrong."""

    def __init__(self, knowledge: Knowledge, faults: Sequence[Fault], pair: Pair) -> None:
        self.graph = graph = knowledge.graph
        wrong = {s: [f for f in faults if f.side == s and not f.keys.isdisjoint(graph.producer)] for s in SIDES}

        def effort(side: Side) -> tuple[bool, bool, bool]:
            return bool(wrong[side]), not all(f.in_optimiser for f in wrong[side]), pair.spec(side).backend.slow

        self.side = side = min(SIDES, key=effort)
        spec, tied = pair.spec(side), {}
        if wrong[side] and all(fault.in_optimiser for fault in wrong[side]):
            spec = spec.unoptimised
        else:
            tied = {key: other(side) for fault in wrong[side] for key in fault.keys}
        pieces = split(graph, tied, knowledge.values, lambda: knowledge.under(frozenset()))
        self._program = Program(pieces, graph.folder, replace(pair, **{side: spec}))  # type: ignore[arg-type]
        self.label = spec.public + f", with the nodes that it gets wrong on {pair.spec(other(side)).public}" * bool(
            tied
        )

    def outputs(self, feeds: Feeds) -> Outputs | None:
        ran = self._program.run(self.side, feeds)
        return None if ran.failure else {name: ran.values[name] for name in self.graph.outputs}


class Prover:
    def __init__(self, original: Original, result: Program, allows_noise: bool, on_step: Callable[[], None]) -> None:
        """`allows_noise` is for a result in which a search has found nothing but rounding."""
        self.original, self.result, self.pair, self._on_step = original, result, result.pair, on_step
        self._allows_noise, self._error = allows_noise, 0.0
        self._last: dict[Side, Ran] = {}
        self.met_noise = False

    def check(self, feeds: Feeds, expected: Outputs) -> Setback | None:
        self._on_step()
        runs = self._last = dict(zip(SIDES, in_parallel(lambda s: self.result.run(s, feeds), SIDES), strict=True))
        for side, ran in runs.items():
            if ran.failure:
                return Setback(feeds, side, Mismatch(ran.failure.kind, side, failure=ran.failure), runs)
            if difference := compare_all(expected, ran.values, self.pair.tolerance):
                if not (self._allows_noise and self._is_rounding(feeds, magnitude(difference))):
                    return Setback(feeds, side, Mismatch(difference.kind, None, difference), runs)
                self.met_noise = True
            elif not self._allows_noise and (hidden := self._hidden_difference(feeds, expected, ran)):
                return Setback(feeds, side, hidden, runs)
        errors = (error_of(expected[name], ran.values[name]) for ran in runs.values() for name in expected)
        self._error = max(self._error, *errors)
        return None

    def _hidden_difference(self, feeds: Feeds, expected: Outputs, ran: Ran) -> Mismatch | None:
        results: dict[Side, Result] = {"a": Result(runs=[expected]), "b": Result(runs=[ran.values])}
        seen = noise.look_closer(Outcome(whole(self.original.graph, feeds), results, None), self.pair)
        return seen.mismatch if seen else None

    def _is_rounding(self, feeds: Feeds, error: float) -> bool:
        """Whether the original moves as far when only its rounding is shaken."""
        graph, runner = self.original.graph, self.pair.runner
        if graph.random:  # it moves by any amount from run to run
            return False
        recording = self.pair.believed.record(graph, feeds, runner)
        least = error / noise.MARGIN
        return error < float("inf") and noise.self_difference(whole(graph, feeds), recording, runner, least) >= least

    def on_values(self, guiding: Sequence[Feeds], seed: int) -> Setback | Proof | str:
        """On the inputs that guided the changes, then on new ones. A string says why there can be no proof."""
        for feeds in guiding:
            if (expected := self.original.outputs(feeds)) is None:
                return f"the original does not run on {self.original.label}, so there is nothing to check against"
            if setback := self.check(feeds, expected):
                return setback
        count = 0
        for feeds, expected in itertools.islice(self._new_inputs(guiding[0], seed), NEW_INPUTS):
            if setback := self.check(feeds, expected):
                return setback
            count += 1
        if not count and self.original.graph.inputs:
            return "the original refuses every new input that was tried. Give a second sample with --inputs"
        return Proof(self.original.label, len(guiding), count, (), self._error, self._seconds())

    def _new_inputs(self, feeds: Feeds, seed: int) -> Iterator[tuple[Feeds, Outputs]]:
        for candidate in itertools.islice(other_values(self.original.graph, feeds, seed), MOST_DRAWS):
            if expected := self.original.outputs(candidate):
                yield candidate, expected

    def _seconds(self) -> dict[Side, float]:
        """The last inputs ran on warm compiles."""
        runner = self.pair.runner
        return {
            side: sum(seconds_per_run(runner, *step) or 0 for step in ran.steps) for side, ran in self._last.items()
        }

    def at_other_sizes(self, feeds: Feeds, dims: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
        """The dims that were shown to work at another size, and those that were shown not to."""

        def works(some: Sequence[Dim]) -> bool | None:
            expected = self.original.outputs(resized := other_sizes(feeds, some))
            return None if expected is None else self.check(resized, expected) is None

        together = works(dims) if dims else True
        if together:
            return list(dims), []
        alone = {dim: works([dim]) if len(dims) > 1 else together for dim in dims}
        failing = [dim for dim in dims if alone[dim] is False]
        return [dim for dim in dims if alone[dim]], failing or list(dims) * (together is False)


def other_values(graph: Graph, feeds: Feeds, seed: int) -> Iterator[Feeds]:
    """Likeliest to be valid and telling first. The caller drops those that the original refuses."""
    rng = np.random.default_rng([seed, 1])
    shapes = {name: tensors[0].shape for name, value in feeds.items() if (tensors := tensors_in(value))}
    floats = [name for name in shapes if is_float(tensors_in(feeds[name])[0].dtype)]

    def mixed(names: Sequence[str]) -> Feeds:
        return {**feeds, **{name: _mixed(feeds[name], rng) for name in names}}

    def candidates() -> Iterator[Feeds]:
        for names in (list(shapes), floats, *([name] for name in shapes)):
            yield from (mixed(names), mixed(names))
        for names in list(shapes), floats:
            yield from ({**feeds, **generate(graph, shapes, names, int(rng.integers(1 << 31)))} for _ in range(2))

    seen = {_content(feeds)}
    for candidate in candidates():
        if (content := _content(candidate)) not in seen:
            seen.add(content)
            yield candidate


def _content(feeds: Feeds) -> str:
    return identity([fetch(value) for value in feeds.values()])


def _mixed(held: Held, rng: np.random.Generator) -> Held:
    """Shuffled, so that indices and masks stay valid. Floats that are no mask also shrink a little, each by its own."""
    if not isinstance(held, TENSOR):
        return held and [_mixed(item, rng) for item in held]
    value = fetch_tensor(held)
    value = rng.permutation(value.ravel()).reshape(value.shape)
    if is_float(value.dtype) and not np.array_equal(value, np.floor(value), equal_nan=True):
        return np.asarray(value * rng.uniform(0.8, 1, value.shape)).astype(value.dtype)
    return value


def other_sizes(feeds: Feeds, dims: Sequence[Dim]) -> Feeds:
    resized = dict(feeds)
    for dim in dims:
        size = dim.size // 2 if dim.size > LARGE_DIM else 2 * dim.size
        for name, axis, _ in dim.axes:
            resized[name] = fetch_tensor(resized[name]).take(np.arange(size), axis, mode="wrap")
    return resized
