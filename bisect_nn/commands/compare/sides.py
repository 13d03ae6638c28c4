"""Collects one side's tensors under the model's names: from a backend, a dump or a second model."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.corrections import AS_MAPPED, checked_corrections, read_corrections
from bisect_nn.commands.compare.dump_names import with_mapped_inputs, without_outer_folders
from bisect_nn.commands.compare.dumps import Dump, Entry
from bisect_nn.commands.compare.mapping import Matcher, best_fit, describe, fitted
from bisect_nn.commands.compare.results import Link
from bisect_nn.core import store
from bisect_nn.core.errors import CannotRun, Stuck, UsageError, listing
from bisect_nn.core.interface import command, setting
from bisect_nn.core.results import Failure, SideName
from bisect_nn.core.scope import Scope
from bisect_nn.core.store import TENSOR, LazyValue
from bisect_nn.core.tolerance import Tolerance, compare_all, is_float
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.recording import expose
from bisect_nn.workers.runner import Runner

# A slow backend gets the model in parts, so that there is progress to show and something to keep after a stop.
SLOW_PART_NODES = 200
Improver = Callable[[list[Link]], list[Link]]


@dataclass
class Tensors:
    values: dict[str, LazyValue] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)  # empty when the names are the model's own
    input_links: list[Link] = field(default_factory=list)  # for the model's inputs
    held_inputs: set[str] = field(default_factory=set)  # those that a dump holds
    plain_outputs: dict[str, LazyValue] = field(default_factory=dict)  # of a run with nothing exposed
    failure: Failure | None = None  # of that run
    hides_fusion: bool = False
    guessed_layouts: list[str] = field(default_factory=list)  # the tensors that only their values showed to be NHWC
    is_half: bool = False  # it holds float32 tensors in 16 bits
    notes: tuple[str, ...] = ()
    idle: str = ""  # why its options had no part in that run
    nodes_left: int = 0
    problems: tuple[str, ...] = ()  # with the mapping

    def rows(self, side: SideName, feeds: Mapping[str, LazyValue]) -> list[Link]:
        """For mapping.csv. Each of the `feeds` gets a row to fill in, if an unused array may be that input."""
        known = self.held_inputs | {link.tensor for link in self.input_links}
        lacking = [name for name in feeds if name not in known and any(k.status == "unused" for k in self.links)]
        empty = [Link(side, name, "", "unmatched", note="an input", holds=describe(feeds[name])) for name in lacking]
        return [*self.input_links, *empty, *self.links]

    def note_fusion(self, tolerance: Tolerance) -> None:
        """Whether exposing the tensors changed the outcome."""
        exposed = {name: value for name, value in self.plain_outputs.items() if name in self.values}
        has_failed = self.failure is not None and self.failure.kind != "timeout"
        self.hides_fusion = has_failed or compare_all(exposed, self.values, tolerance) is not None


def fill_from_backend(
    tensors: Tensors,
    graph: Graph,
    feeds: Mapping[str, LazyValue],
    spec: Spec,
    runner: Runner,
    pinned: Mapping[str, LazyValue],
) -> None:
    """`pinned` holds the outputs of the model's random ops, which both sides must share."""

    def run_plainly() -> None:
        result = runner.run(spec, whole(graph, feeds))
        tensors.notes, tensors.idle = result.notes, result.coverage.untested
        if result.failure:
            tensors.failure = result.failure
        else:
            tensors.plain_outputs = {name: value for name, value in result.outputs.items() if name in graph.producer}

    nodes = [i for i in graph.operators if not (pinned and i in graph.random)]
    step = SLOW_PART_NODES if spec.backend.slow else max(len(nodes), 1)
    tensors.values = {**feeds, **pinned}
    with Scope() as scope:
        plain = None if pinned else scope.start(run_plainly)
        for start in range(0, len(nodes), step):
            tensors.nodes_left, part = len(nodes) - start, nodes[start : start + step]
            try:
                tensors.values = expose(graph, part, tensors.values, runner, [spec], split_on_error=False)[0]
            except Stuck as reason:
                raise CannotRun(f"{reason}. To find the op at fault, use {command('bisect', 'MODEL')}.") from None
        tensors.nodes_left = 0
        if plain:
            plain.result()


@dataclass(frozen=True)
class Corrections:
    """The user's mapping.csv, if there is one, and the sides that it may be for."""

    path: Path | None = None
    sides: Sequence[SideName] = ()

    def renamed(self, side: SideName, dump: Dump, graph: Graph) -> Dump:
        dump, arrays = without_outer_folders(dump, graph), {entry.source for entry in dump.entries}
        rows = read_corrections(self.path, side, self.sides, graph.inputs, arrays)[0] if self.path else {}
        return with_mapped_inputs(dump, {name: link for name, (_, link) in rows.items() if link.source})


@dataclass(frozen=True)
class Mapper:
    graph: Graph
    expected: Mapping[str, LazyValue]  # with the inputs
    tensors: Sequence[str]
    corrections: Corrections

    def map(self, side: SideName, entries: Sequence[Entry], spill: Path, improve: Improver = list) -> Tensors:
        """`improve` may change what the names gave. What the user corrected is not its to change."""
        sources, given, problems = {entry.source: entry.value for entry in entries}, dict[str, Link](), list[str]()
        if path := self.corrections.path:
            tensors = {name: self.expected[name] for name in (*self.graph.inputs, *self.tensors)}
            given, problems = checked_corrections(path, side, self.corrections.sides, tensors, sources)
        entries = [entry for entry in entries if entry.tensor not in self.graph.inputs]
        links = improve(Matcher(self.graph, self.expected, self.tensors, side).match(entries, given))
        links = [given.get(link.tensor, link) for link in links]
        try:
            links = as_outputs(self.graph, self.expected, entries, links, given)
        except UsageError as unplaced:
            problems = problems or [str(unplaced)]
        links = [replace(k, holds=describe(self.expected[k.tensor] if k.tensor else sources[k.source])) for k in links]
        found = Tensors({}, links)
        found.input_links = [
            replace(link, holds=describe(self.expected[name]))
            for name, link in given.items()
            if name in self.graph.inputs and link.source
        ]
        for link in (link for link in links if link.status == "matched"):
            value, expected = sources[link.source], self.expected[link.tensor]
            found.values |= store.read(store.write({link.tensor: fitted(value, expected, link.layout)}, str(spill)))
            if link.layout and link.note != AS_MAPPED and best_fit(value, expected, ""):
                found.guessed_layouts.append(link.tensor)
            if isinstance(value, TENSOR) and isinstance(expected, TENSOR) and is_float(value.dtype):
                found.is_half |= value.dtype.itemsize == 2 < expected.dtype.itemsize
        if not entries:
            problems.append(f"Side {side} holds only the model's inputs. Add its outputs.")
        elif not found.values and not problems:
            misfit = next((f" {link.note}." for link in links if link.note), "")
            problems.append(
                f"None of the {len(entries)} arrays of side {side}, such as {entries[0].source!r}, matches a tensor of "
                f"the model.{misfit} Check the names, and that the inputs are those of the dump."
            )
        return replace(found, problems=tuple(problems))


def as_outputs(
    graph: Graph,
    expected: Mapping[str, LazyValue],
    entries: Sequence[Entry],
    links: list[Link],
    corrected: Container[str],
) -> list[Link]:
    """For a dump of one array that matched nothing, or of numpy.savez's arr_0, arr_1 and so on."""
    numbered = {int(m[1]): entry for entry in entries if (m := re.fullmatch(r"arr_(\d+)", entry.source))}
    arrays = list(entries) if len(entries) == 1 else [numbered[k] for k in sorted(numbered)]
    if any(link.source in {entry.source for entry in arrays} and link.tensor for link in links):
        return links
    free = {link.tensor: link for link in links if link.status == "unmatched" and link.tensor not in corrected}
    outputs = [name for name in graph.outputs if name in free]
    for k, entry in enumerate(entry for entry in arrays if entry.tensor):
        fits = {name: fit for name in outputs if (fit := best_fit(entry.value, expected[name]))}
        if len(arrays) == len(graph.outputs) and graph.outputs[k] in fits:
            fits = {graph.outputs[k]: fits[graph.outputs[k]]}
        if len(fits) != 1 and len(entries) == len(arrays) and outputs:
            raise UsageError(_why_unplaced(entry, list(fits), {name: expected[name] for name in outputs}))
        for name, fit in fits.items() if len(fits) == 1 else ():
            match = replace(free[name], source=entry.source, status="matched", layout=fit.layout, note="as an output")
            links = [match if link is free[name] else link for link in links if link.source != entry.source]
            outputs.remove(name)
    return links


def _why_unplaced(entry: Entry, fitting: Sequence[str], outputs: Mapping[str, LazyValue]) -> str:
    if fitting:
        return f"The array {entry.source!r} could be any of the outputs {listing(fitting)}."
    shown = "; ".join(f"{name!r} is {describe(value)}" for name, value in list(outputs.items())[:4])
    return (
        f"The array {entry.source!r} is {describe(entry.value)}, which fits no output: {shown}. "
        f"If it is an output, give what it was made from as {setting('inputs')}."
    )
