"""Tells when a dump may be of other inputs than the model was given, so that a difference proves nothing."""

from collections.abc import Iterable

from bisect_nn.commands.compare.dumps import Dump
from bisect_nn.commands.compare.feeds import FITTING
from bisect_nn.commands.compare.mapping import best_fit
from bisect_nn.commands.compare.measuring import LocalErrors, entrances
from bisect_nn.commands.compare.results import Row
from bisect_nn.commands.compare.sides import Tensors
from bisect_nn.core.errors import listing
from bisect_nn.core.interface import setting
from bisect_nn.core.sample import Sample
from bisect_nn.graph.index import Graph

SAME_INPUT = 2e-3  # a distance, with room for 16 bits


def generated_in(sample: Sample) -> tuple[str, ...]:
    return sample.recipe.names if sample.recipe else ()


def following(graph: Graph, inputs: Iterable[str]) -> set[str]:
    """The tensors whose values depend on these inputs."""
    made = set(inputs)
    for index in graph.operators:
        if not made.isdisjoint(graph.reads[index]):
            made.update(name for name in graph.writes[index] if name not in graph.static)
    return made


def fits_nothing_generated(graph: Graph, sample: Sample, rows: Iterable[Row]) -> bool:
    """Generated inputs are the dump's own only if the device was given them."""
    made = following(graph, generated_in(sample)) if len(generated_in(sample)) == len(graph.inputs) else ()
    rows = [row for row in rows if row.tensor in made]
    return bool(rows) and all(row.accumulated_error > FITTING for row in rows)


def doubted_inputs(rows: Iterable[Row], dump: Dump, tensors: Tensors, local: LocalErrors, sample: Sample) -> list[str]:
    """The inputs that the dump lacks, that a divergent row reads, and that the device may have had other values for.

    That is so if one was generated beside real ones, or if an unused array of its shape holds other values.
    """
    graph, generated = local.graph, generated_in(sample)
    spans = (local.found[row.tensor].span for row in rows if row.divergent and row.tensor in local.found)
    read = {name for span in spans for name in entrances(graph, span)}
    unused = {link.source for link in tensors.links if link.status == "unused"}

    def is_doubted(name: str) -> bool:
        fits = (best_fit(entry.value, sample.feeds[name]) for entry in dump.entries if entry.source in unused)
        is_another = max((fit.distance for fit in fits if fit), default=0) > SAME_INPUT
        return is_another or (name in generated and len(generated) < len(graph.inputs))

    return [name for name in graph.inputs if name in read and name not in tensors.held_inputs and is_doubted(name)]


def doubt_on(inputs: Iterable[str], sample: Sample) -> str:
    names = list(dict.fromkeys(inputs))
    how = "generated" if set(names) <= set(generated_in(sample)) else "given"
    return (
        f"the dump does not fit the values that were {how} for {listing(names)}. Give those that it was made from as "
        f"{setting('inputs')}, or name their arrays in {setting('map')}"
    )
