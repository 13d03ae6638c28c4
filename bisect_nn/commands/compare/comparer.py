"""Chooses the inputs to make the table on, looks beyond them where they agree, and gives the verdict."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import onnx

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.compare.feeds import choose_samples
from bisect_nn.commands.compare.measuring import top1_agreement
from bisect_nn.commands.compare.other_inputs import doubt_on, fits_nothing_generated
from bisect_nn.commands.compare.plain_runs import PlainRun
from bisect_nn.commands.compare.reach import ranked
from bisect_nn.commands.compare.results import Comparison, MatchedShare
from bisect_nn.commands.compare.sources import CompareRequest, Sources
from bisect_nn.commands.compare.table import Table
from bisect_nn.core.errors import Stopped
from bisect_nn.core.progress import Progress
from bisect_nn.core.results import SIDES, BackendInfo, Dims, Failure, SideName, Tried
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import Scope, in_parallel
from bisect_nn.core.tolerance import Tolerance, error_of
from bisect_nn.onnx_search.method import judge
from bisect_nn.onnx_search.session import GivenModel, Session
from bisect_nn.report.text import dims_label, message_of
from bisect_nn.run import Run
from bisect_nn.search.verdict import exit_code_of, verdict_from

MOST_RANKED = 10


class Comparer:
    """Each step leaves what it has learnt in the fields, so a comparison that is stopped still has a result."""

    def __init__(self, request: CompareRequest, run: Run) -> None:
        self.sources, self._run = Sources(request, run.runner), run
        self._tolerance = Tolerance(run.settings.rtol, run.settings.atol)
        self.table = Table(self.sources, Sample({}, "not chosen yet", ()), self._tolerance)
        self.notes = list(self.sources.notes)
        self.attempts: list[PlainRun] = []
        self.tried: tuple[Tried, ...] = ()
        self.elsewhere: str | None = None  # how the sides differ, when the given inputs agree
        self.dims: dict[str, int] | None = None
        self.stage: str | None = "start backends"  # None while the table is made
        self.versions: dict[SideName, str] = {}
        self.doubts: list[str] = []  # why even a whole table proves nothing

    @property
    def progress(self) -> Progress:
        sources, table, stage = self.sources, self.table, self.stage or self.table.stage
        left = max(side.nodes_left for side in table.sides.values()) or len(sources.graph.operators)
        if stage == "measure":
            left = max(1, len(sources.names) - len(table.rows))
        return Progress(stage, left, sources.runner.compiles.copy().total())

    def run(self) -> Comparison:
        sources, specs = self.sources, list(self.sources.specs.values())
        try:
            self.versions = dict(zip(sources.specs, in_parallel(sources.runner.version, specs), strict=True))
            self.stage = "choose inputs"
            samples, for_branches, untested = choose_samples(
                sources.graph, sources.request.inputs, sources.dumps, sources.corrections, sources.runner, specs
            )
            self.notes += untested
            worst = self._worst_of(samples)
            if not sources.mapped:
                self._compare_backends((worst, *(each for each in (*samples, *for_branches) if each is not worst)))
            else:
                self._tabulate(worst)
                if not sources.dumps and not sources.has_random_ops:
                    self._look_beyond(for_branches)
        except Stopped as reason:
            self.table.stop_reason = self.table.stop_reason or str(reason)
        return self._conclude()

    def _try(self, sample: Sample) -> PlainRun:
        attempt = self.sources.plain_runs.run(sample, self.table.tolerance, self.table.sides["b"].links)
        self.attempts.append(attempt)
        return attempt

    def _worst_of(self, samples: Sequence[Sample]) -> Sample:
        if not samples[1:]:
            return samples[0]
        self.notes.append(f"The outputs were compared on {len(samples)} samples, to choose the worst for the table.")
        return max(map(self._try, samples), key=lambda attempt: (attempt.differs, attempt.error)).sample

    def _compare_backends(self, samples: tuple[Sample, ...]) -> None:
        """On one model. Where the table shows no cause, the verdict is the main command's."""
        subject = GivenModel("", self.sources.graph, samples)
        with Scope() as scope:

            def ask_ahead() -> None:  # the runner remembers the results
                if self.sources.runner.pool.jobs > 1 and not (self._unresolved() or self.table.differs()):
                    scope.start(judge, Session(self._run, subject))

            self._tabulate(samples[0], ask_ahead)
            if not (self._unresolved() or any(row.divergent for row in self.table.rows.values())):
                self._ask_the_search(Session(self._run, subject))

    def _ask_the_search(self, session: Session) -> None:
        self.stage, differs = "try other sizes", self.table.differs()
        found = judge(session)
        self.tried, self.table.is_noise = tuple(session.tried), found.verdict == "noise"
        if found.verdict == "unresolved":
            self.doubts.append(found.doubt)
        elif found.symptom and found.verdict == "diverges" and not differs:
            side, failure = found.symptom.side, found.symptom.failure
            self._move_to(session.sample, {side: failure} if side and failure else {}, found.dims)

    def _look_beyond(self, for_branches: Sequence[Sample]) -> None:
        """For a second model. One sample that agrees is not the model."""
        table = self.table
        if self._unresolved() or self._try(table.sample).failures or (table.differs() and not table.is_noise):
            return
        self.stage = "try other sizes"
        try:
            attempts = map(self._try, chain(for_branches, self.sources.plain_runs.resized(table.sample)))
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
        self.dims, self.table.is_noise = sample.dims, False
        self.elsewhere = f"The given inputs agree, but {where} {next(iter(failures), 'the outputs differ.')}"
        if not failures and sample is not self.table.sample:
            self._tabulate(sample)

    def _tabulate(self, sample: Sample, on_collected: Callable[[], None] = lambda: None) -> None:
        self.notes += self.table.notes
        self.stage, self.table = None, Table(self.sources, sample, self._tolerance)
        self.table.fill(on_collected)

    def _unresolved(self) -> str | None:
        """Why agreement has not been shown, whatever the table says."""
        for side, tensors in self.table.sides.items():
            if failure := tensors.failure:
                return f"side {side} fails to {failure.stage} the model as it is: {failure.message[:300]}"
        idle = [tensors.idle for tensors in self.table.sides.values() if tensors.idle]
        return self.table.stop_reason or next(chain(self.doubts, idle, self.table.doubts_on_outputs()), None)

    def _conclude(self) -> Comparison:
        sources, table = self.sources, self.table
        request, sides, rows = sources.request, table.sides, table.rows.values()
        (outputs, others), differs = table.outputs(), table.differs() or self.elsewhere is not None
        if sources.dumps and fits_nothing_generated(sources.graph, table.sample, rows):
            differs, table.span = False, None
            self.doubts.append(doubt_on(sources.graph.inputs, table.sample))
        elif table.other_inputs:
            differs = any(row.divergent for row in rows)
            self.doubts.append(table.other_inputs)
        verdict = verdict_from(differs and not table.is_noise, bool(self._unresolved()), table.is_noise)
        if sources.has_random_ops:
            self.notes.append(
                "The model has random ops, so only these inputs were compared. "
                "Backends share one draw; a dump or a second model has its own."
            )
        return Comparison(
            verdict=verdict,
            exit_code=exit_code_of(verdict, table.tolerance),
            model=_name_of(request.model),
            model_b=_name_of(request.model_b) if request.model_b else None,
            backends={side: _info(request.sides[side], self.versions.get(side, "unknown")) for side in SIDES},
            inputs=table.sample.source,
            input_files={},
            tolerance=table.tolerance_in_words,
            output_errors={name: error_of(value, others[name]) for name, value in outputs.items()},
            first_divergent=next((row.tensor for row in rows if row.divergent and differs), None),
            span=table.span,
            ranking=tuple(row.tensor for row in ranked(rows)[:MOST_RANKED]),
            unfinished=self._unresolved(),
            hides_fusion=tuple(side for side in SIDES if sides[side].hides_fusion),
            mapping={side: MatchedShare.of(sides[side].links) for side in sources.mapped if sides[side].links},
            skipped=tuple(problem for dump in sources.dumps.values() for problem in dump.skipped),
            notes=(
                *table.sample.notes,
                *dict.fromkeys([*self.notes, *table.notes]),
                *(f"Side {s}: {note}" for s in SIDES for note in sides[s].notes),
            ),
            tensors=tuple(rows),
            weights=tuple(table.weights),
            out=self._run.out,
            tried=self.tried or sources.plain_runs.tried(self.attempts),
            dims=self.dims,
            elsewhere=self.elsewhere,
            top1_agreement=top1_agreement(sources.graph, outputs, others),
        )


def _name_of(model: Path | onnx.ModelProto) -> str:
    return model.name if isinstance(model, Path) else "model"


def _info(source: Spec | Path, version: str) -> BackendInfo:
    if isinstance(source, Path):
        return BackendInfo("dump", f"dump:path={source.resolve().name}", "")
    return BackendInfo(source.name, source.public, version)
