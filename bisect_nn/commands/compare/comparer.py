"""The steps of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import onnx

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.corrections import Unmapped, where_to_correct
from bisect_nn.commands.compare.dumps import read_dump
from bisect_nn.commands.compare.feeds import GivenInputs, choose_samples, inputs_in
from bisect_nn.commands.compare.mapping import best_fit, compared_tensors, fitted
from bisect_nn.commands.compare.measuring import (
    LocalErrors,
    entrances,
    halving_tensors,
    next_given,
    row_of,
    top1_agreement,
    with_local,
)
from bisect_nn.commands.compare.modules import module_of
from bisect_nn.commands.compare.other_inputs import doubt_on, doubted_inputs, fits_nothing_generated, following
from bisect_nn.commands.compare.plain_runs import PlainRun, PlainRuns, at_the_sizes_of
from bisect_nn.commands.compare.reach import Reach, ranked
from bisect_nn.commands.compare.results import Comparison, Link, MatchedShare, Row, Span
from bisect_nn.commands.compare.second_model import HALF_FACTOR, SecondModel, past_the_names, tolerance_factor
from bisect_nn.commands.compare.sides import Corrections, Mapper, Tensors, fill_from_backend
from bisect_nn.core.errors import CannotRun, Stopped, Stuck, UsageError, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.progress import Progress
from bisect_nn.core.results import SIDES, BackendInfo, Dims, Failure, SideName, Tried
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import Scope, in_parallel, overtime, raise_if_stopped, result_of
from bisect_nn.core.store import LazyValue
from bisect_nn.core.tolerance import Tolerance, compare_all, error_of, is_blank
from bisect_nn.graph.index import Graph
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.graph_side import GraphSide
from bisect_nn.onnx_search.method import judge
from bisect_nn.onnx_search.probe.noise import draws_of
from bisect_nn.onnx_search.probe.recording import Believed, Recording
from bisect_nn.onnx_search.session import GivenModel, Session
from bisect_nn.report.text import count, dims_label, message_of
from bisect_nn.run import Run
from bisect_nn.search.rounding import amplifies
from bisect_nn.search.verdict import exit_code_of, verdict_from

MOST_RANKED = 10


@dataclass(frozen=True)
class CompareRequest:
    model: Path | onnx.ModelProto
    sides: Mapping[SideName, Spec | Path]  # a path is a dump
    model_b: Path | onnx.ModelProto | None
    corrections: Path | None
    inputs: GivenInputs


class Comparer:
    """Each step leaves what it has learnt in the fields, so a comparison that is stopped still has a result."""

    def __init__(self, request: CompareRequest, run: Run) -> None:
        self.request, self.settings, self.out, self._run = request, run.settings, run.out, run
        self.runner = runner = run.runner
        self.specs = {side: spec for side, spec in request.sides.items() if isinstance(spec, Spec)}
        self.believed = Believed.beside(list(self.specs.values()))
        runner.pool.warm([self.believed.spec, *self.specs.values()])
        if request.model_b and "b" not in self.specs:
            raise UsageError("--model-b is run on side b, which is a dump. Give a backend as --b, or drop --model-b.")
        graph = load_graph(request.model, runner.scratch)
        self.copy = load_graph(request.model_b, runner.scratch) if request.model_b else None
        self.graph, fixed = at_the_sizes_of(self.copy, graph) if self.copy else (graph, {})
        dumps = {s: read_dump(p, runner.scratch / "dump") for s, p in request.sides.items() if isinstance(p, Path)}
        self.mapped = [side for side in SIDES if side in dumps or (side == "b" and self.copy)]
        self.corrections = Corrections(request.corrections, self.mapped)
        self.dumps = {side: self.corrections.renamed(side, dump, self.graph) for side, dump in dumps.items()}
        if request.corrections and not self.mapped:
            raise UsageError("--map is for a dump or --model-b. Two backends on one model share its names.")
        self.sample = Sample({}, "not chosen yet", ())
        self.names = compared_tensors(self.graph)
        self.notes = [note for dump in self.dumps.values() for note in dump.notes]
        self.notes += [f"The second model takes only {dims_label(fixed)}."] if fixed else []
        self.plain_runs, self.attempts = PlainRuns(self.graph, self.copy, self.specs, runner), list[PlainRun]()
        self.tried: tuple[Tried, ...] = ()
        self.is_noise = False  # rounding is shown to explain what differs
        self.elsewhere: str | None = None  # how the sides differ, when the given inputs agree
        self.dims: dict[str, int] | None = None
        self.stage = "start backends"
        self.versions: dict[SideName, str] = {}
        self.sides = {side: Tensors() for side in SIDES}
        self.rows: dict[str, Row] = {}
        self.weights: list[Row] = []
        self.span: Span | None = None
        self.doubts: list[str] = []  # why even a whole table proves nothing
        self.stop_reason: str | None = None  # set when the table is not whole
        self._other_inputs = ""  # why a dump may be of other inputs, so that only an op's own error counts
        self._second: SecondModel | None = None

    @property
    def progress(self) -> Progress:
        left = max(side.nodes_left for side in self.sides.values()) or len(self.graph.operators)
        if self.stage == "measure":
            left = max(1, len(self.names) - len(self.rows))
        return Progress(self.stage, left, self.runner.compiles.copy().total())

    def run(self) -> Comparison:
        try:
            self.versions = dict(zip(self.specs, in_parallel(self.runner.version, self.specs.values()), strict=True))
            self.stage, given, specs = "choose inputs", self.request.inputs, list(self.specs.values())
            samples, for_branches, untested = choose_samples(
                self.graph, given, self.dumps, self.corrections, self.runner, specs
            )
            self.notes += untested
            self._tabulate(self._worst_of(samples))
            if not self.mapped:
                self._ask_the_search([*samples, *for_branches])
            elif not self.dumps and not self._has_random_ops():
                self._look_beyond(for_branches)
        except Stopped as reason:
            self.stop_reason = self.stop_reason or str(reason)
        return self._conclude()

    def _has_random_ops(self) -> bool:
        return bool(self.graph.random or (self.copy and self.copy.random))

    def _try(self, sample: Sample) -> PlainRun:
        self.attempts.append(attempt := self.plain_runs.run(sample, self._tolerance()[0], self.sides["b"].links))
        return attempt

    def _worst_of(self, samples: Sequence[Sample]) -> Sample:
        if not samples[1:]:
            return samples[0]
        self.notes.append(f"The outputs were compared on {len(samples)} samples, to choose the worst for the table.")
        return max(map(self._try, samples), key=lambda attempt: (attempt.differs, attempt.error)).sample

    def _ask_the_search(self, samples: Sequence[Sample]) -> None:
        """For two backends on one model, where the table shows no cause: the verdict is the main command's."""
        if self._unresolved() or any(row.divergent for row in self.rows.values()):
            return
        self.stage, differs = "try other sizes", self._differs()
        session = Session(
            self._run, GivenModel("", self.graph, (self.sample, *(s for s in samples if s is not self.sample)))
        )
        found = judge(session)
        self.tried, self.is_noise = tuple(session.tried), found.verdict == "noise"
        if found.verdict == "unresolved":
            self.doubts.append(found.doubt)
        elif found.symptom and found.verdict == "diverges" and not differs:
            mismatch = found.symptom
            self._move_to(
                session.sample,
                {mismatch.side: mismatch.failure} if mismatch.side and mismatch.failure else {},
                found.dims,
            )

    def _look_beyond(self, for_branches: Sequence[Sample]) -> None:
        """For a second model. One sample that agrees is not the model."""
        if self._unresolved() or self._try(self.sample).failures or (self._differs() and not self.is_noise):
            return
        self.stage = "try other sizes"
        try:
            attempts = map(self._try, chain(for_branches, self.plain_runs.resized(self.sample)))
            attempt = next((each for each in attempts if each.differs), None)
        except Stopped as reason:
            raise Stopped(f"the given inputs agree, but {reason} before other sizes were tried") from None
        if attempt:
            self._move_to(attempt.sample, attempt.failures, attempt.sample.dims)

    def _move_to(self, sample: Sample, failed: Mapping[SideName, Failure], dims: Dims | None) -> None:
        """Makes the table anew, on other inputs on which the sides differ."""
        where = f"at {dims_label(dims)}" if dims else f"on inputs {sample.source}"
        failures = [f"side {side} fails to {f.stage}: {message_of(f)}" for side, f in failed.items()]
        if failures[1:] or any(failure.kind == "timeout" for failure in failed.values()):
            self.doubts.append(f"the given inputs agree, but {where} {failures[0]}")
            return
        self.dims, self.is_noise = sample.dims, False
        self.elsewhere = f"The given inputs agree, but {where} {next(iter(failures), 'the outputs differ.')}"
        if not failures and sample is not self.sample:
            self._tabulate(sample)

    def _tabulate(self, sample: Sample) -> None:
        self.stage, self.sample, self.sides = "run the model", sample, {side: Tensors() for side in SIDES}
        self.rows, self.weights = {}, []
        try:
            recording = self.believed.record(self.graph, sample.feeds, self.runner)
        except Stuck as reason:
            if sample.clash:
                raise UsageError(f"{sample.clash} Give inputs in which it has one size.") from None
            raise CannotRun(f"{reason}. Check the model and its inputs.") from None
        if sample.clash:
            self.notes.append(f"{sample.clash} The model runs all the same. Check the inputs.")
        self._collect(recording)
        with overtime(), Scope() as scope:
            replays = {side: scope.start(self._local_errors, side, recording) for side in SIDES}
            self._measure()
            reach = self._find_divergent(recording, {side: result_of(replays[side]) for side in SIDES})
        self._rank(reach)
        self.is_noise = bool(self.mapped) and self._differs() and self._rounding_explains(recording)

    def _rounding_explains(self, recording: Recording) -> bool:
        """Every node must have been seen to be right, which a hidden fusion was not."""
        a, b = self._outputs()
        is_seen = all(
            row.local_error is not None and not row.divergent for row in self.rows.values() if not row.misnamed
        )
        if not (a and is_seen) or self._has_random_ops() or any(side.hides_fusion for side in self.sides.values()):
            return False
        draws = draws_of(whole(self.graph, self.sample.feeds), recording, self.runner)
        with suppress(Stuck):
            return amplifies(a, b, draws, self._tolerance()[0]) is not None
        return False

    def _collect(self, recording: Recording) -> None:
        self.stage, graph, spill = "run both sides", self.graph, self.runner.scratch / "fit"
        mapper = Mapper(graph, recording.values, self.names, self.corrections)
        for side, dump in self.dumps.items():
            self.sides[side] = mapper.map(side, dump.entries, spill)
            held = inputs_in(graph, dump, self.sample.feeds)
            self.sides[side].held_inputs = set(held)
            if compare_all(held, self.sample.feeds, Tolerance(factor=HALF_FACTOR)):
                self.sides[side].values |= held  # or the first op would be blamed for them
                others = "those that you gave" if self.request.inputs.has_values else "the other dump"
                self._other_inputs = f"the dump of side {side} holds other inputs than {others}"
        self._require_mapping()

        def run_side(side: SideName) -> None:
            try:
                if side == "b" and self.copy:
                    self.sides[side] = self._run_copy(self.copy, mapper, spill)
                    return
                pinned = {name: recording.values[name] for i in graph.random for name in graph.used_writes(i)}
                fill_from_backend(self.sides[side], graph, self.sample.feeds, self.specs[side], self.runner, pinned)
                self.sides[side].note_fusion(Tolerance())
            except Stopped as reason:  # the other side keeps what it has, too
                self.stop_reason = str(reason)

        in_parallel(run_side, self.specs)
        self._require_mapping()

    def _require_mapping(self) -> None:
        if problems := dict.fromkeys(problem for side in self.sides.values() for problem in side.problems):
            raise Unmapped("\n".join(problems))

    def _run_copy(self, copy: Graph, mapper: Mapper, spill: Path) -> Tensors:
        graph, own = self.graph, Tensors()
        fill_from_backend(own, copy, self.plain_runs.feeds_of_b(self.sample), self.specs["b"], self.runner, {})
        own.note_fusion(Tolerance(factor=tolerance_factor(graph, copy)))
        self._second = SecondModel(copy, own.values)
        entries = self._second.entries()
        side = GraphSide(graph, self.believed.spec, self.runner, graph.outputs, lambda _: self.sample.feeds)
        add_renamed = partial(past_the_names, side, mapper.expected, copy, entries)
        found = mapper.map("b", entries, spill, add_renamed)
        sources = {link.tensor: link.source for link in found.links if link.tensor in found.values}
        for name, source in sources.items():
            if source in own.plain_outputs and (fit := best_fit(own.plain_outputs[source], mapper.expected[name])):
                found.plain_outputs[name] = fitted(own.plain_outputs[source], mapper.expected[name], fit.layout)
        return replace(found, hides_fusion=own.hides_fusion, failure=own.failure, notes=own.notes, idle=own.idle)

    def _measure(self) -> None:
        self.stage, graph, tolerance = "measure", self.graph, self._tolerance()[0]
        a, b = (self.sides[side].values for side in SIDES)
        renamed = {link.tensor: link.source for link in self.links if link.source != link.tensor}
        for name in (name for name in self.names if name in a and name in b):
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
            self.graph, {**self.sample.feeds, **self.sides[side].values}, self.runner, recording, self._tolerance()[0]
        )

    def _find_divergent(self, recording: Recording, local: Mapping[SideName, LocalErrors]) -> Reach:
        """The rows change only at the end: a local error that nothing has checked names no op."""
        self.stage, graph, tolerance = "run each node again", self.graph, self._tolerance()[0]
        for side in self.mapped:
            local[side].drop_misnamed()
        rows = {name: with_local(row, local) for name, row in self.rows.items()}
        doubted = [
            name
            for side, dump in self.dumps.items()
            for name in doubted_inputs(rows.values(), dump, self.sides[side], local[side], self.sample)
        ]
        # Behind other inputs even names and layouts may be matched wrongly, since the values decide those.
        for name in rows.keys() & following(graph, graph.inputs if self._other_inputs else doubted):
            rows[name] = replace(rows[name], divergent=False, misnamed=False, note="its inputs may have been others")
        self._other_inputs = self._other_inputs or (doubt_on(doubted, self.sample) if doubted else "")
        reach = Reach(graph, rows, local, recording.values, self.runner, self.believed.spec)
        reach.excuse_harmless(tolerance)
        with suppress(Stuck):
            reach.excuse_rounding(tolerance)
        self.rows = rows
        if first := next((row for row in rows.values() if row.divergent), None):
            side = first.worse_side
            nodes = local[side].found[first.tensor].span
            halving = halving_tensors(graph, nodes, local[side].misnamed) if side in self.dumps else ()
            self.span = Span(graph.describe(nodes), entrances(graph, nodes), halving)
            lacking = graph.inputs.keys() - self.sides[side].held_inputs if side in self.dumps else set()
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

    def _tolerance(self) -> tuple[Tolerance, str]:
        tolerance = Tolerance(self.settings.rtol, self.settings.atol)
        factor = tolerance_factor(self.graph, self.copy) if self.copy else 1
        factor = max(factor, HALF_FACTOR if any(side.is_half for side in self.sides.values()) else 1)
        if tolerance.is_users or factor == 1:
            return tolerance, str(tolerance)
        return tolerance.times(factor), f"a relative error of {factor * 1e-4:g}, since one side has fewer bits"

    def _unresolved(self) -> str | None:
        """Why agreement has not been shown, whatever the table says."""
        for side, tensors in self.sides.items():
            if failure := tensors.failure:
                return f"side {side} fails to {failure.stage} the model as it is: {failure.message[:300]}"
        idle = [tensors.idle for tensors in self.sides.values() if tensors.idle]
        return self.stop_reason or next(chain(self.doubts, idle, self._doubts_on_outputs()), None)

    def _doubts_on_outputs(self) -> Iterator[str]:
        """A fault can hide behind a side's last tensor, and a lost transpose can pass for another layout."""
        outputs, absorbed = self._outputs()[0], [row.tensor for row in self.rows.values() if row.harmless]
        if self.mapped and absorbed and all(map(is_blank, outputs.values())):
            yield f"{listing(absorbed)} differs, and on these inputs the outputs are one value throughout. Give others"
        for side in self.mapped:
            values = self.sides[side].values
            if lacking := [name for name in self.graph.outputs if name in self.names and name not in values]:
                who = f"the dump of side {side}" if side in self.dumps else "the second model"
                what = f"{count(len(lacking), 'output')} of the model: {listing(lacking)}"
                yield f"{who} lacks {what}. Add what is missing, or name its source with {setting('map')}"
            if guessed := [name for name in self.sides[side].guessed_layouts if name in self.graph.output_names]:
                yield (
                    f"{listing(guessed)} of side {side} fits both layouts, and was read as NHWC, which hides a lost "
                    f"transpose. Say NHWC or NCHW in {where_to_correct()}"
                )

    def _outputs(self) -> tuple[dict[str, LazyValue], dict[str, LazyValue]]:
        """Those that both sides have."""
        a, b = ({**self.sides[side].values, **self.sides[side].plain_outputs} for side in SIDES)
        names = [name for name in self.graph.outputs if name in a and name in b]
        return {name: a[name] for name in names}, {name: b[name] for name in names}

    def _differs(self) -> bool:
        (outputs, others), rows = self._outputs(), self.rows.values()
        # Where no output or no local error speaks for a tensor, its own difference counts.
        ends = [
            row
            for row in rows
            if row.tensor in outputs
            or not (self.stop_reason or row.harmless or row.misnamed or (outputs and row.local_error is not None))
        ]
        differs = any(row.divergent for row in rows) or any(row.share_over_tolerance for row in ends)
        return differs or compare_all(outputs, others, self._tolerance()[0]) is not None

    def _conclude(self) -> Comparison:
        request, sides, rows = self.request, self.sides, self.rows.values()
        (outputs, others), differs = self._outputs(), self._differs() or self.elsewhere is not None
        if self.dumps and fits_nothing_generated(self.graph, self.sample, rows):
            differs, self.span = False, None
            self.doubts.append(doubt_on(self.graph.inputs, self.sample))
        elif self._other_inputs:
            differs = any(row.divergent for row in rows)
            self.doubts.append(self._other_inputs)
        verdict = verdict_from(differs and not self.is_noise, bool(self._unresolved()), self.is_noise)
        if self._has_random_ops():
            self.notes.append(
                "The model has random ops, so only these inputs were compared. "
                "Backends share one draw; a dump or a second model has its own."
            )
        return Comparison(
            verdict=verdict,
            exit_code=exit_code_of(verdict, self._tolerance()[0]),
            model=_name_of(request.model),
            model_b=_name_of(request.model_b) if request.model_b else None,
            backends={side: _info(request.sides[side], self.versions.get(side, "unknown")) for side in SIDES},
            inputs=self.sample.source,
            input_files={},
            tolerance=self._tolerance()[1],
            output_errors={name: error_of(value, others[name]) for name, value in outputs.items()},
            first_divergent=next((row.tensor for row in rows if row.divergent and differs), None),
            span=self.span,
            ranking=tuple(row.tensor for row in ranked(rows)[:MOST_RANKED]),
            unfinished=self._unresolved(),
            hides_fusion=tuple(side for side in SIDES if sides[side].hides_fusion),
            mapping={side: MatchedShare.of(sides[side].links) for side in self.mapped if sides[side].links},
            skipped=tuple(problem for dump in self.dumps.values() for problem in dump.skipped),
            notes=(
                *self.sample.notes,
                *dict.fromkeys(self.notes),
                *(f"Side {s}: {note}" for s in SIDES for note in sides[s].notes),
            ),
            tensors=tuple(rows),
            weights=tuple(self.weights),
            out=self.out,
            tried=self.tried or self.plain_runs.tried(self.attempts),
            dims=self.dims,
            elsewhere=self.elsewhere,
            top1_agreement=top1_agreement(self.graph, outputs, others),
        )

    @property
    def links(self) -> list[Link]:
        if self.mapped:
            return [
                link
                for side in self.mapped
                for link in self.sides[side].rows(side, self.sample.feeds if side in self.dumps else {})
            ]
        return [Link("b", name, name, "matched", note="by name") for name in self.names]


def _name_of(model: Path | onnx.ModelProto) -> str:
    return model.name if isinstance(model, Path) else "model"


def _info(source: Spec | Path, version: str) -> BackendInfo:
    if isinstance(source, Path):
        return BackendInfo("dump", f"dump:path={source.resolve().name}", "")
    return BackendInfo(source.name, source.public, version)
