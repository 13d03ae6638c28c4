"""Chooses a comparison's inputs: the user's, else those that a dump holds, else generated ones."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.dumps import Dump, Entry
from bisect_nn.commands.compare.mapping import Matcher, best_fit, compared_tensors, fitted
from bisect_nn.commands.compare.sides import Corrections, Mapper
from bisect_nn.core.errors import Stuck, UsageError, listing
from bisect_nn.core.results import SideName
from bisect_nn.core.sample import Sample
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.core.store import TENSOR, LazyValue, fetch, fetch_tensor
from bisect_nn.graph.generate import dims_of, dtype_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import InputsArgument, has_dims, resolve_inputs
from bisect_nn.onnx_search.probe.recording import Believed, expose
from bisect_nn.onnx_search.probe.telling_inputs import telling_samples
from bisect_nn.workers.runner import Runner

LAYOUTS = ("NCHW", "NHWC")
# A dump comes from these inputs if one of its tensors is this near to the model's.
FITTING = 0.05


@dataclass(frozen=True)
class GivenInputs:
    """What the user said about the inputs."""

    sources: InputsArgument
    shapes: ShapesArgument
    seed: int
    layout: str | None  # of raw bytes, and of arrays that fit in no other

    @property
    def has_values(self) -> bool:
        return isinstance(self.sources, np.ndarray) or bool(self.sources)

    def raw(self, graph: Graph) -> list[str]:
        """The 4-D inputs that come from files of raw bytes, which do not say their layout."""
        listed = self.sources if isinstance(self.sources, list | tuple) else [self.sources]
        texts = [os.fspath(each) for each in listed if isinstance(each, str | os.PathLike)]
        raw = [text for text in texts if text.lower().endswith((".bin", ".raw"))]
        names = [name for name, entry in graph.inputs.items() if len(dims_of(entry) or range(4)) == 4]
        is_lone = len(graph.inputs) == 1 and len(raw) == len(texts) > 0
        return [name for name in names if is_lone or any(text.startswith(f"{name}=") for text in raw)]

    def read(self, graph: Graph, layout: str | None = None) -> list[Sample]:
        samples = resolve_inputs(
            graph, self.sources if self.has_values else None, self.shapes, self.seed, self.layout == "NHWC"
        )
        if (layout or self.layout) != "NHWC" or not (raw := self.raw(graph)):
            return samples
        return [
            replace(each, feeds=each.feeds | {name: _from_nhwc(each.feeds[name]) for name in raw}) for each in samples
        ]


def _from_nhwc(misread: LazyValue) -> LazyValue:
    array = fetch_tensor(misread)
    if array.ndim != 4:
        return misread
    batch, channels, height, width = array.shape
    return np.ascontiguousarray(array.reshape(batch, height, width, channels).transpose(0, 3, 1, 2))


def choose_samples(
    graph: Graph,
    given: GivenInputs,
    dumps: Mapping[SideName, Dump],
    corrections: Corrections,
    runner: Runner,
    sides: Sequence[Spec],
) -> tuple[list[Sample], list[Sample], list[str]]:
    """As `telling_samples`, so generated values are those that the other commands start with. A dump has one sample."""

    def misfit(sample: Sample) -> tuple[float, float]:
        return _misfit(graph, sample, dumps, corrections, runner, Believed.beside(sides).spec)

    def completed(own: Sample | None) -> list[Sample]:
        held = [sample for dump in dumps.values() for sample in _in_dump(graph, dump, given, own)]
        return [min(held, key=misfit)] if held[1:] else held

    samples = ([] if given.has_values else completed(None)) or given.read(graph)
    if dumps and samples[1:]:
        raise UsageError(f"A dump is of one run, and {len(samples)} samples were given. Give the one that it is of.")
    if dumps and given.has_values:
        samples = completed(samples[0]) or samples
    if dumps and given.raw(graph):
        other = given.read(graph, "NCHW" if given.layout == "NHWC" else "NHWC")[0]
        samples = [_in_the_layout_that_fits(graph, given, samples[0], (completed(other) or [other])[0], misfit)]
    return telling_samples(graph, samples, runner, sides)


def _in_the_layout_that_fits(
    graph: Graph, given: GivenInputs, sample: Sample, other: Sample, misfit: Callable[[Sample], tuple[float, float]]
) -> Sample:
    layout, names = "NCHW" if given.layout == "NHWC" else "NHWC", listing(given.raw(graph))
    (own, _), (total, nearest) = misfit(sample), misfit(other)
    if nearest > FITTING or total > own - 1:
        return sample
    note = f"The dump fits the raw bytes of {names} only when they are read as {layout}. "
    if given.layout:
        return replace(sample, notes=(*sample.notes, f"{note}You gave {given.layout}, so the device misread them."))
    note += "They were read so. If the file holds NCHW, the device misread it."
    return replace(other, source=f"{other.source}, read as {layout}", notes=(*other.notes, note))


def _misfit(
    graph: Graph, sample: Sample, dumps: Mapping[SideName, Dump], corrections: Corrections, runner: Runner, spec: Spec
) -> tuple[float, float]:
    """How far the dumps are from the model on this sample: the sum of all tensors' digits, and the nearest tensor."""
    try:
        values = expose(graph, graph.operators, sample.feeds, runner, [spec], split_on_error=False)[0]
    except Stuck:
        return math.inf, math.inf
    mapper = Mapper(graph, values, compared_tensors(graph), corrections)
    with tempfile.NamedTemporaryFile(dir=runner.scratch) as spill:
        mapped = [mapper.map(side, dump.entries, Path(spill.name)).values for side, dump in dumps.items()]
        gaps = [fit.distance for own in mapped for name in own if (fit := best_fit(own[name], values[name], ""))]
    return float(np.log10(np.clip(gaps, 1e-6, 1) / 2).sum()), min(gaps, default=math.inf)


def _named_inputs(graph: Graph, dump: Dump) -> dict[str, Entry]:
    matcher = Matcher(graph, {}, list(graph.inputs), "b")
    entries = (entry for entry in reversed(dump.entries) if entry.is_input or entry.tensor)
    return {name: entry for entry in entries for _, names in matcher.readings(entry) for name in names}


def _in_dump(graph: Graph, dump: Dump, given: GivenInputs, own: Sample | None) -> Iterator[Sample]:
    """The user's `own` inputs, with the others that a dump holds, in each layout that the model allows."""
    generated = graph.inputs if own is None else own.recipe.names if own.recipe else ()
    kept = {name: fetch(value) for name, value in own.feeds.items() if name not in generated} if own else {}
    named = {name: entry for name, entry in _named_inputs(graph, dump).items() if name in generated}
    forms = {name: found for name, entry in named.items() if (found := _forms(graph, name, entry))}
    for k in range(max(map(len, forms.values()), default=0)):
        arrays = kept | {name: found[min(k, len(found) - 1)] for name, found in forms.items()}
        with suppress(UsageError):
            source = f"{own.source} and those in the dump" if own else "those in the dump"
            sample = resolve_inputs(graph, arrays, given.shapes, given.seed)[0]
            yield replace(sample, source=source + (", and generated ones" if sample.recipe else ""))


def _forms(graph: Graph, name: str, entry: Entry) -> list[np.ndarray]:
    if not isinstance(value := entry.value, TENSOR) or not graph.inputs[name].type.HasField("tensor_type"):
        return []
    array, dims = fetch_tensor(value), dims_of(graph.inputs[name])
    if dims and all(isinstance(dim, int) for dim in dims) and array.ndim != len(dims):  # a device drops dims of 1
        like = np.zeros(tuple(map(int, dims)), dtype_of(graph.inputs[name]))
        return [fetch_tensor(fitted(array, like, ""))] if best_fit(array, like) else []
    forms = [array, np.ascontiguousarray(np.moveaxis(array, -1, 1))] if array.ndim > 2 else [array]
    forms = {"NCHW": forms[:1], "NHWC": forms[-1:]}.get(entry.layout, forms)
    return [form for form in forms if has_dims(form.shape, dims)]


def inputs_in(graph: Graph, dump: Dump, like: Mapping[str, LazyValue]) -> dict[str, LazyValue]:
    """The inputs that a dump holds, in the layout that is nearest to `like`."""
    named = {name: entry.value for name, entry in _named_inputs(graph, dump).items()}
    fits = {name: best_fit(value, like[name]) for name, value in named.items()}
    return {name: fetch(fitted(named[name], like[name], fit.layout)) for name, fit in fits.items() if fit}
