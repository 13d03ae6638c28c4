"""Tells when a dump may be of other inputs than the model was given, so that a difference proves nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bisect_nn.commands.compare.feeds import FITTING
from bisect_nn.commands.compare.measuring import LocalErrors, entrances
from bisect_nn.commands.compare.results import Row
from bisect_nn.core.errors import listing
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SideName
from bisect_nn.core.sample import Sample
from bisect_nn.graph.index import Graph


def fits_nothing_generated(graph: Graph, sample: Sample, rows: Iterable[Row]) -> bool:
    """Generated inputs are the dump's own only if the device was given them."""
    made = set(sample.recipe.names if sample.recipe else ())
    if len(made) < len(graph.inputs):
        return False
    for index in graph.operators:
        if not made.isdisjoint(graph.reads[index]):
            made.update(name for name in graph.writes[index] if name not in graph.static)
    rows = [row for row in rows if row.tensor in made]
    return bool(rows) and all(row.accumulated_error > FITTING for row in rows)


def unblamed(graph: Graph, sample: Sample, rows: Iterable[Row], local: Mapping[SideName, LocalErrors]) -> list[Row]:
    """The divergent rows that read a generated input beside real ones, since the device may have had another."""
    made = set(sample.recipe.names if sample.recipe else ())
    if len(made) == len(graph.inputs):
        return []
    spans = ((row, local[row.worse_side].found[row.tensor].span) for row in rows if row.divergent)
    return [
        replace(row, divergent=False, note="it reads an input that was generated")
        for row, span in spans
        if not made.isdisjoint(entrances(graph, span))
    ]


def doubt_on(sample: Sample) -> str:
    assert sample.recipe is not None
    return (
        f"values were generated for {listing(sample.recipe.names)}, and the dump does not fit them. Give those that it "
        f"was made from as {setting('inputs')}, or name their arrays in {setting('map')}"
    )
