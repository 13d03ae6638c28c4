"""Every tensor of both sides on one sample, and the nodes whose own error is too large."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bisect_nn.commands.compare.corrections import Unmapped, where_to_correct
from bisect_nn.commands.compare.feeds import inputs_in
from bisect_nn.commands.compare.mapping import best_fit, fitted
from bisect_nn.commands.compare.measuring import (
    LocalErrors,
    entrances,
    halving_tensors,
    next_given,
    row_of,
    with_local,
)
from bisect_nn.commands.compare.modules import module_of
from bisect_nn.commands.compare.other_inputs import doubt_on, doubted_inputs, following
from bisect_nn.commands.compare.reach import Reach
from bisect_nn.commands.compare.results import Link, Row, Span
from bisect_nn.commands.compare.second_model import HALF_FACTOR, SecondModel, past_the_names, tolerance_factor
from bisect_nn.commands.compare.sides import Mapper, Tensors, fill_from_backend
from bisect_nn.commands.compare.sources import Sources
from bisect_nn.core.errors import CannotRun, Stopped, Stuck, UsageError, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import Scope, in_parallel, overtime, raise_if_stopped, result_of
from bisect_nn.core.store import LazyValue
from bisect_nn.core.tolerance import Tolerance, compare_all, is_blank
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.graph_side import GraphSide
from bisect_nn.onnx_search.probe.noise import draws_of
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.report.text import count
from bisect_nn.search.rounding import amplifies


class Table:
    """Each step leaves what it has learnt in the fields, so a table that is stopped still has rows."""

    def __init__(self, sources: Sources, sample: Sample, tolerance: Tolerance) -> None:
        self.sources, self.sample, self._asked_for = sources, sample, tolerance
        self.graph, self.runner = sources.graph, sources.runner
        self.stage = "run the model"
        self.sides = {side: Tensors() for side in SIDES}
        self.rows: dict[str, Row] = {}
        self.weights: list[Row] = []
        self.span: Span | None = None
        self.notes: list[str] = []
        self.is_noise = False  # rounding is shown to explain what differs
        self.stop_reason: str | None = None  # set when the table is not whole
        self.other_inputs = ""  # why a dump may be of other inputs, so that only an op's own error counts
        self._second: SecondModel | None = None

    def fill(self, on_collected: Callable[[], None]) -> None:
        """`on_collected` is called once both sides have run. The backends are then mostly idle."""
        sample = self.sample
        try:
            recording = self.sources.believed.record(self.graph, sample.feeds, self.runner)
        except Stuck as reason:
            if sample.clash:
                raise UsageError(f"{sample.clash} Give inputs in which it has one size.") from None
            raise CannotRun(f"{reason}. Check the model and its inputs.") from None
        if sample.clash:
            self.notes.append(f"{sample.clash} The model runs all the same. Check the inputs.")
        self._collect(recording)
        on_collected()
        with overtime(), Scope() as scope:
            replays = {side: scope.start(self._local_errors, side, recording) for side in SIDES}
            self._measure()
            reach = self._find_divergent(recording, {side: result_of(replays[side]) for side in SIDES})
        self._rank(reach)
        self.is_noise = bool(self.sources.mapped) and self.differs() and self._rounding_explains(recording)

    def _rounding_explains(self, recording: Recording) -> bool:
        """Every node must have been seen to be right, which a hidden fusion was not."""
        a, b = self.outputs()
        is_seen = all(
            row.local_error is not None and not row.divergent for row in self.rows.values() if not row.misnamed
        )
        if not (a and is_seen) or self.sources.has_random_ops or any(side.hides_fusion for side in self.sides.values()):
            return False
        draws = draws_of(whole(self.graph, self.sample.feeds), recording, self.runner)
        with suppress(Stuck):
            return amplifies(a, b, draws, self.tolerance) is not None
        return False

    def _collect(self, recording: Recording) -> None:
        self.stage, graph, spill = "run both sides", self.graph, self.runner.scratch / "fit"
        mapper = Mapper(graph, recording.values, self.sources.names, self.sources.corrections)
        for side, dump in self.sources.dumps.items():
            self.sides[side] = mapper.map(side, dump.entries, spill)
            held = inputs_in(graph, dump, self.sample.feeds)
            self.sides[side].held_inputs = set(held)
            if compare_all(held, self.sample.feeds, Tolerance(factor=HALF_FACTOR)):
                self.sides[side].values |= held  # or the first op would be blamed for them
                others = "those that you gave" if self.sources.request.inputs.has_values else "the other dump"
                self.other_inputs = f"the dump of side {side} holds other inputs than {others}"
        self._require_mapping()

        def run_side(side: SideName) -> None:
            try:
                if side == "b" and self.sources.copy:
                    self.sides[side] = self._run_copy(self.sources.copy, mapper, spill)
                    return
                pinned = {name: recording.values[name] for i in graph.random for name in graph.used_writes(i)}
                fill_from_backend(
                    self.sides[side], graph, self.sample.feeds, self.sources.specs[side], self.runner, pinned
                )
                self.sides[side].note_fusion(Tolerance())
            except Stopped as reason:  # the other side keeps what it has, too
                self.stop_reason = str(reason)

        in_parallel(run_side, self.sources.specs)
        self._require_mapping()

    def _require_mapping(self) -> None:
        if problems := dict.fromkeys(problem for side in self.sides.values() for problem in side.problems):
            raise Unmapped("\n".join(problems))

    def _run_copy(self, copy: Graph, mapper: Mapper, spill: Path) -> Tensors:
        graph, own = self.graph, Tensors()
        fill_from_backend(
            own, copy, self.sources.plain_runs.feeds_of_b(self.sample), self.sources.specs["b"], self.runner, {}
        )
        own.note_fusion(Tolerance(factor=tolerance_factor(graph, copy)))
        self._second = SecondModel(copy, own.values)
        entries = self._second.entries()
        side = GraphSide(graph, self.sources.believed.spec, self.runner, graph.outputs, lambda _: self.sample.feeds)
        add_renamed = partial(past_the_names, side, mapper.expected, copy, entries)
        found = mapper.map("b", entries, spill, add_renamed)
        sources = {link.tensor: link.source for link in found.links if link.tensor in found.values}
        for name, source in sources.items():
            if source in own.plain_outputs and (fit := best_fit(own.plain_outputs[source], mapper.expected[name])):
                found.plain_outputs[name] = fitted(own.plain_outputs[source], mapper.expected[name], fit.layout)
        return replace(found, hides_fusion=own.hides_fusion, failure=own.failure, notes=own.notes, idle=own.idle)

    def _measure(self) -> None:
        self.stage, graph, tolerance = "measure", self.graph, self.tolerance
        a, b = (self.sides[side].values for side in SIDES)
        renamed = {link.tensor: link.source for link in self.links if link.source != link.tensor}
        for name in (name for name in self.sources.names if name in a and name in b):
            raise_if_stopped()
            row = row_of(name, graph.describe([graph.producer[name]])[0], a[name], b[name], tolerance)
            self.rows[name] = replace(
                row, source=renamed.get(name, ""), module=module_of(graph.nodes[graph.producer[name]])
            )
        if not self.rows and not self.stop_reason:
            raise Unmapped("The two sides have no tensor of the model in common, so there is nothing to compare.")
        if self._second:
            self._measure_copy(self._second, tolerance)

    def _measure_copy(self, second: SecondModel, tolerance: Tolerance) -> None:
        graph, sources = self.graph, {link.tensor: link.source for link in self.sides["b"].links}
        for name in (name for name, source in sources.items() if second.is_rounded_later(source)):
            for row in (self.rows[each] for each in next_given(graph, name, self.rows)):
                self.rows[row.tensor] = replace(row, note=row.note or f"it includes the rounding of '{name}' to float8")
        for name, ours, theirs in second.weight_pairs(graph, sources):
            raise_if_stopped()
            reader = graph.describe(graph.consumers.get(name, [])[:1])
            self.weights.append(row_of(name, next(iter(reader), None), ours, theirs, tolerance))

    def _local_errors(self, side: SideName, recording: Recording) -> LocalErrors:
        return LocalErrors(
            self.graph, {**self.sample.feeds, **self.sides[side].values}, self.runner, recording, self.tolerance
        )

    def _find_divergent(self, recording: Recording, local: Mapping[SideName, LocalErrors]) -> Reach:
        """The rows change only at the end: a local error that nothing has checked names no op."""
        self.stage, graph, tolerance = "run each node again", self.graph, self.tolerance
        for side in self.sources.mapped:
            local[side].drop_misnamed()
        rows = {name: with_local(row, local) for name, row in self.rows.items()}
        doubted = [
            name
            for side, dump in self.sources.dumps.items()
            for name in doubted_inputs(rows.values(), dump, self.sides[side], local[side], self.sample)
        ]
        # Behind other inputs even names and layouts may be matched wrongly, since the values decide those.
        for name in rows.keys() & following(graph, graph.inputs if self.other_inputs else doubted):
            rows[name] = replace(rows[name], divergent=False, misnamed=False, note="its inputs may have been others")
        self.other_inputs = self.other_inputs or (doubt_on(doubted, self.sample) if doubted else "")
        reach = Reach(graph, rows, local, recording.values, self.runner, self.sources.believed.spec)
        reach.excuse_harmless(tolerance)
        with suppress(Stuck):
            reach.excuse_rounding(tolerance)
        self.rows = rows
        if first := next((row for row in rows.values() if row.divergent), None):
            side = first.worse_side
            nodes = local[side].found[first.tensor].span
            halving = halving_tensors(graph, nodes, local[side].misnamed) if side in self.sources.dumps else ()
            self.span = Span(graph.describe(nodes), entrances(graph, nodes), halving)
            lacking = graph.inputs.keys() - self.sides[side].held_inputs if side in self.sources.dumps else set()
            if read := [name for name in self.span.after if name in lacking]:
                self.notes.append(
                    f"No array is matched with {listing(read)}. Other values there would give this result too."
                )
        return reach

    def _rank(self, reach: Reach) -> None:
        self.stage = "rank"
        with suppress(Stopped):  # the verdict does not depend on it
            reach.trace_the_rest()
        if reach.untraced:
            self.notes.append(f"The effect on the outputs is not known for {reach.untraced} nodes' own errors.")

    @property
    def tolerance(self) -> Tolerance:
        factor = tolerance_factor(self.graph, self.sources.copy) if self.sources.copy else 1
        factor = max(factor, HALF_FACTOR if any(side.is_half for side in self.sides.values()) else 1)
        return self._asked_for if self._asked_for.is_users else self._asked_for.times(factor)

    @property
    def tolerance_in_words(self) -> str:
        if (tolerance := self.tolerance) == self._asked_for:
            return str(tolerance)
        return f"a relative error of {tolerance.factor * 1e-4:g}, since one side has fewer bits"

    def doubts_on_outputs(self) -> Iterator[str]:
        """A fault can hide behind a side's last tensor, and a lost transpose can pass for another layout."""
        outputs, absorbed = self.outputs()[0], [row.tensor for row in self.rows.values() if row.harmless]
        if self.sources.mapped and absorbed and all(map(is_blank, outputs.values())):
            yield f"{listing(absorbed)} differs, and on these inputs the outputs are one value throughout. Give others"
        for side in self.sources.mapped:
            values = self.sides[side].values
            if lacking := [name for name in self.graph.outputs if name in self.sources.names and name not in values]:
                who = f"the dump of side {side}" if side in self.sources.dumps else "the second model"
                what = f"{count(len(lacking), 'output')} of the model: {listing(lacking)}"
                yield f"{who} lacks {what}. Add what is missing, or name its source with {setting('map')}"
            if guessed := [name for name in self.sides[side].guessed_layouts if name in self.graph.output_names]:
                yield (
                    f"{listing(guessed)} of side {side} fits both layouts, and was read as NHWC, which hides a lost "
                    f"transpose. Say NHWC or NCHW in {where_to_correct()}"
                )

    def outputs(self) -> tuple[dict[str, LazyValue], dict[str, LazyValue]]:
        """Those that both sides have."""
        a, b = ({**self.sides[side].values, **self.sides[side].plain_outputs} for side in SIDES)
        names = [name for name in self.graph.outputs if name in a and name in b]
        return {name: a[name] for name in names}, {name: b[name] for name in names}

    def differs(self) -> bool:
        (outputs, others), rows = self.outputs(), self.rows.values()
        # Where no output or no local error speaks for a tensor, its own difference counts.
        ends = [
            row
            for row in rows
            if row.tensor in outputs
            or not (self.stop_reason or row.harmless or row.misnamed or (outputs and row.local_error is not None))
        ]
        differs = any(row.divergent for row in rows) or any(row.share_over_tolerance for row in ends)
        return differs or compare_all(outputs, others, self.tolerance) is not None

    @property
    def links(self) -> list[Link]:
        if self.sources.mapped:
            return [
                link
                for side in self.sources.mapped
                for link in self.sides[side].rows(side, self.sample.feeds if side in self.sources.dumps else {})
            ]
        return [Link("b", name, name, "matched", note="by name") for name in self.sources.names]
