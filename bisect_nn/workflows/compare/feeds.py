"""Chooses a comparison's inputs: the user's, else those that a dump holds, else generated ones."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bisect_nn.errors import UsageError
from bisect_nn.graph.index import Graph
from bisect_nn.graph.inputs import InputsArgument, Sample, resolve_inputs
from bisect_nn.results import Side
from bisect_nn.tensors.compare import Tolerance, compare_all
from bisect_nn.tensors.shapes import ShapesArgument
from bisect_nn.tensors.store import Held, fetch
from bisect_nn.workflows.compare.dumps import Dump
from bisect_nn.workflows.compare.mapping import Matcher, fitted
from bisect_nn.workflows.compare.second_model import HALF_FACTOR


def choose_sample(
    graph: Graph, dumps: Mapping[Side, Dump], inputs: InputsArgument, shapes: ShapesArgument, seed: int
) -> Sample:
    is_given = isinstance(inputs, np.ndarray) or bool(inputs)
    sample, *others = resolve_inputs(graph, inputs if is_given else _by_name(graph, dumps, shapes), shapes, seed)
    notes = [f"Only the first of {len(others) + 1} samples was compared."] * bool(others)
    for side, dump in dumps.items():
        held = _dumped_inputs(graph, dump, sample.feeds, side)
        if not is_given and len(held) == len(graph.inputs):
            return Sample(held, f"those in the dump of side {side}", tuple(notes))
        if compare_all(held, sample.feeds, Tolerance(factor=HALF_FACTOR)):
            notes.append(f"The dump of side {side} was made from other inputs, so its first tensors will differ.")
        elif not is_given and graph.inputs:
            notes.append("The inputs were generated. Unless the dump was made from these, give its own with --inputs.")
    return replace(sample, notes=(*sample.notes, *notes))


def _by_name(graph: Graph, dumps: Mapping[Side, Dump], shapes: ShapesArgument) -> InputsArgument:
    """The inputs that a dump names settle dynamic dims, which must be known before the rest can be matched."""
    entries = (entry for dump in dumps.values() for entry in dump.entries)
    named = {entry.tensor: fetch(entry.value) for entry in entries if entry.tensor and entry.tensor in graph.inputs}
    try:
        return named if named and resolve_inputs(graph, named, shapes, 0) else None
    except UsageError:  # in another layout, most likely
        return None


def _dumped_inputs(graph: Graph, dump: Dump, like: Mapping[str, Held], side: Side) -> dict[str, Held]:
    entries = [entry for entry in dump.entries if entry.is_input or entry.tensor]
    links = Matcher(graph, like, list(graph.inputs), side).match(entries, {})
    sources = {entry.source: entry.value for entry in entries}
    return {k.tensor: fitted(sources[k.source], like[k.tensor], k.layout) for k in links if k.status == "matched"}
