"""Tells when a dump may be of other inputs than the model was given, so that a difference proves nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, product

from bisect_nn.commands.compare.dumps import Dump
from bisect_nn.commands.compare.feeds import FITTING
from bisect_nn.commands.compare.mapping import best_fit, fitted
from bisect_nn.commands.compare.measuring import LocalErrors, entrances
from bisect_nn.commands.compare.results import Row
from bisect_nn.commands.compare.sides import Tensors
from bisect_nn.core.errors import listing
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SideName
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import LazyValue
from bisect_nn.graph.index import Graph

MOST_STAND_INS = 12


def generated_in(sample: Sample) -> tuple[str, ...]:
    return sample.recipe.names if sample.recipe else ()


def fits_nothing_generated(graph: Graph, sample: Sample, rows: Iterable[Row]) -> bool:
    """Generated inputs are the dump's own only if the device was given them."""
    made = set(generated_in(sample))
    if len(made) < len(graph.inputs):
        return False
    for index in graph.operators:
        if not made.isdisjoint(graph.reads[index]):
            made.update(name for name in graph.writes[index] if name not in graph.static)
    rows = [row for row in rows if row.tensor in made]
    return bool(rows) and all(row.accumulated_error > FITTING for row in rows)


def excuse_rows(
    rows: dict[str, Row],
    side: SideName,
    dump: Dump,
    tensors: Tensors,
    local: LocalErrors,
    sample: Sample,
    is_contradicted: bool,
) -> list[str]:
    """Clears the divergent rows that an input which the dump lacks may account for, and returns those inputs.

    Such an input is in doubt if it was generated beside real ones, if the dump contradicts another, or if the row is
    right with an unused array in its place.
    """
    graph, generated, doubted = local.graph, generated_in(sample), []
    unproven = graph.inputs if is_contradicted else generated if len(generated) < len(graph.inputs) else ()
    unused = {link.source for link in tensors.links if link.status == "unused"}
    spare = [entry.value for entry in dump.entries if entry.source in unused]
    for row in [row for row in rows.values() if row.divergent and row.worse_side == side]:
        read = entrances(graph, local.found[row.tensor].span)
        lacking = [name for name in read if name in graph.inputs and name not in tensors.held_inputs]
        inputs = [name for name in lacking if name in unproven]
        if inputs or _is_right_with_stand_ins(row.tensor, lacking, local, spare):
            rows[row.tensor] = replace(row, divergent=False, note="the device may have had other inputs")
            doubted += inputs or lacking
    return doubted


def _is_right_with_stand_ins(
    tensor: str, inputs: Sequence[str], local: LocalErrors, spare: Sequence[LazyValue]
) -> bool:
    choices = [[local.given[name], *_in_the_shape_of(local.given[name], spare)] for name in inputs]
    others = islice(product(*choices), 1, MOST_STAND_INS)
    return any(local.is_right_with(tensor, dict(zip(inputs, values, strict=True))) for values in others)


def _in_the_shape_of(like: LazyValue, arrays: Iterable[LazyValue]) -> list[LazyValue]:
    return [fitted(each, like, layout) for each in arrays for layout in ("", "NHWC") if best_fit(each, like, layout)]


def doubt_on(inputs: Iterable[str], sample: Sample) -> str:
    names = list(dict.fromkeys(inputs))
    how = "generated" if set(names) <= set(generated_in(sample)) else "given"
    return (
        f"the dump does not fit the values that were {how} for {listing(names)}. Give those that it was made from as "
        f"{setting('inputs')}, or name their arrays in {setting('map')}"
    )
