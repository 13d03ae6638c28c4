"""Plain runs of both sides, which show on which inputs a table is worth making."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.mapping import best_fit, fitted
from bisect_nn.commands.compare.results import Link
from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.results import SIDES, Failure, SideName, Tried
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.scope import in_parallel
from bisect_nn.core.store import LazyValue, fetch
from bisect_nn.core.tolerance import Tolerance, compare_all, largest_error
from bisect_nn.graph.generate import dims_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.sizes import declaring, open_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.other_sizes import other_sizes
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.workers.runner import Runner

MOST_SIZES = 3


@dataclass(frozen=True)
class PlainRun:
    sample: Sample
    failures: Mapping[SideName, Failure]
    differs: bool = True
    error: float = math.inf


def at_the_sizes_of(copy: Graph, graph: Graph) -> tuple[Graph, dict[str, int]]:
    """`graph` with the dynamic dims that `copy` has fixed, and those sizes. A copy is often made for one size."""
    if copy.inputs.keys() != graph.inputs.keys():
        raise UsageError(
            f"The models' inputs differ: {listing(graph.inputs)} and {listing(copy.inputs)}. Name them alike."
        )
    dims = []
    for name, entry in graph.inputs.items():
        ours, theirs = dims_of(entry) or (), dims_of(copy.inputs[name]) or ()
        for k, (dim, size) in enumerate(zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()):
            if isinstance(dim, str) and isinstance(size, int):
                dims.append(Dim(dim or f"{name}[{k}]", size, ((name, k),)))
    fixed = Graph(declaring(graph.model, dims), graph.folder) if dims else graph
    return fixed, {dim.label: dim.size for dim in dims}


@dataclass(frozen=True)
class PlainRuns:
    graph: Graph
    copy: Graph | None  # what side b runs, if not `graph`
    specs: Mapping[SideName, Spec]
    runner: Runner

    def feeds_of_b(self, sample: Sample) -> Mapping[str, LazyValue]:
        """A float16 copy may take its inputs so."""
        if self.copy is None:
            return sample.feeds
        return resolve_inputs(self.copy, {name: fetch(value) for name, value in sample.feeds.items()}, None, 0)[0].feeds

    def run(self, sample: Sample, tolerance: Tolerance, links: Sequence[Link] = ()) -> PlainRun:
        """`links` say which of the copy's outputs is which. Without them the name does, or else the position."""
        cases = {"a": whole(self.graph, sample.feeds), "b": whole(self.copy or self.graph, self.feeds_of_b(sample))}
        a, b = results = in_parallel(lambda side: self.runner.run(self.specs[side], cases[side]), SIDES)
        if failures := {side: result.failure for side, result in zip(SIDES, results, strict=True) if result.failure}:
            return PlainRun(sample, failures)
        twins = dict(zip(a.outputs, b.outputs.values(), strict=False)) | dict(b.outputs)
        if links:
            twins = {link.tensor: b.outputs[link.source] for link in links if link.source in b.outputs}
        ours, layouts = {n: v for n, v in a.outputs.items() if n in twins}, {k.tensor: k.layout for k in links}
        for name, value in ours.items() if self.copy else ():
            if best_fit(twins[name], value, layout := layouts.get(name, "")):
                twins[name] = fitted(twins[name], value, layout)
        return PlainRun(sample, {}, compare_all(ours, twins, tolerance) is not None, largest_error(ours, twins))

    def resized(self, sample: Sample) -> Iterator[Sample]:
        """Tuning records are for one size."""
        if not any(spec.is_tuned for spec in self.specs.values()):
            believed = Believed.beside(list(self.specs.values())).spec
            yield from other_sizes(self.graph, sample, self.runner, believed, MOST_SIZES)

    def tried(self, attempts: Sequence[PlainRun]) -> tuple[Tried, ...]:
        """One entry for each size, with the largest error at it."""
        worst: dict[tuple[tuple[str, int], ...], float] = {}
        for attempt in attempts:
            dims = tuple((dim.label, dim.size) for dim in open_dims(self.graph, attempt.sample))
            worst[dims] = max(worst.get(dims, 0), attempt.error)
        return tuple(Tried(dict(dims), error if error < math.inf else None) for dims, error in worst.items())
