"""Gives a dump's arrays the names that they are meant to have, before they are matched."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from bisect_nn.commands.compare.dumps import Dump, Entry
from bisect_nn.commands.compare.mapping import Matcher, compared_tensors
from bisect_nn.commands.compare.results import Link
from bisect_nn.graph.index import Graph


def without_outer_folders(dump: Dump, graph: Graph) -> Dump:
    """A folder that holds all the arrays may be the start of their names, or only a wrapping."""
    levels = zip(*(entry.tensor.split("/")[:-1] for entry in dump.entries if entry.tensor), strict=False)
    folders = list(takewhile(lambda names: len(set(names)) == 1, levels))
    if not folders:
        return dump
    matcher = Matcher(graph, {}, [*graph.inputs, *compared_tensors(graph)], "b")

    def inside(depth: int) -> list[Entry]:
        return [replace(each, tensor=each.tensor and each.tensor.split("/", depth)[-1]) for each in dump.entries]

    def known(entries: list[Entry]) -> int:
        return sum(any(matcher.readings(entry)) for entry in entries)

    return replace(dump, entries=max(map(inside, range(len(folders) + 1)), key=known))


def with_mapped_inputs(dump: Dump, inputs: Mapping[str, Link]) -> Dump:
    """`inputs` are the user's rows for the model's inputs."""
    arrays, sources = {each.source: each.value for each in dump.entries}, {link.source for link in inputs.values()}
    others = [each for each in dump.entries if each.source not in sources and each.tensor not in inputs]
    mapped = (link for link in inputs.values() if link.source in arrays)
    named = [Entry(link.source, arrays[link.source], link.tensor, layout=link.layout) for link in mapped]
    return replace(dump, entries=others + named)
