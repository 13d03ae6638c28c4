"""The steps of `precision`."""

import math
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from bisect_nn.errors import CannotRun, Stopped, UsageError
from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.graph.slicing import whole
from bisect_nn.probe.recording import recorders
from bisect_nn.progress import Progress
from bisect_nn.results import SIDES, BackendInfo
from bisect_nn.run.opening import Listener, PathArgument, open_run
from bisect_nn.run.session import ModelArgument, Session
from bisect_nn.runtimes.spec import Spec
from bisect_nn.scope import Scope, overtime
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.tensors.shapes import ShapesArgument
from bisect_nn.workflows.precision import conclusion, costs, output
from bisect_nn.workflows.precision.quality import output_errors
from bisect_nn.workflows.precision.ranges import Recorder
from bisect_nn.workflows.precision.request import Request
from bisect_nn.workflows.precision.results import Cost, MixedModel
from bisect_nn.workflows.precision.search import Search, best_of
from bisect_nn.workflows.precision.source import prepare, require_float32
from bisect_nn.workflows.precision.trials import Example, Trial

_MOST_FINALISTS = 3


def precision(
    model: ModelArgument,
    to: str = "fp16",
    a: str = Settings.a,
    b: str = Settings.b,
    inputs: InputsArgument = None,
    *,
    max_error: float | None = None,
    weights_only: bool = False,
    shapes: ShapesArgument = None,
    python: str | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> MixedModel:
    """Convert a float32 `model` to "fp16" or "int8", so that it meets `max_error` on the backend `b`.

    The arguments are the command's flags. The model and the report go to `out`, or to a new temporary folder; see
    `MixedModel.out`. Raises UsageError for bad input. After Ctrl-C the best model so far is saved before
    KeyboardInterrupt goes on.
    """
    request = Request(to, max_error, weights_only)
    settings = Settings(a, b, seed, timeout=timeout, budget=budget, python=python, jobs=jobs)
    with open_run(settings, out, output.NAMES) as run, ExitStack() as cleanup:
        session = Session.load(run, model, inputs, shapes)
        require_float32(session.graph)
        with suppress(Stopped):
            session.use_accepted_inputs()
        job = _Job(session, request, cleanup, progress)
        result = job.run(session.name, run.out, budget and run.started + budget)
        result = replace(result, compiles=job.compiles, seconds=run.seconds)
        output.write_files(run.staging, result)
        return run.finish(result)


class _Job:
    def __init__(self, session: Session, request: Request, cleanup: ExitStack, listener: Listener | None) -> None:
        self._session, self._request, self._cleanup, self._listener = session, request, cleanup, listener
        self._runner, self._a, self._b = session.runner, session.pair.a, session.pair.b
        self._source = prepare(session.graph, request.to, self._runner.scratch)
        pool, timeout = self._runner.pool, session.settings.timeout
        self._recorder = Recorder(self._source.graph, pool, timeout, recorders([self._a, self._b]))
        self._versions: dict[Spec, str] = {}
        self._search: Search | None = None
        self.staging = session.run.staging

    @property
    def compiles(self) -> dict[str, int]:
        return {"b": self._search.compiles if self._search else 0}

    def run(self, name: str, out: Path, deadline: float | None) -> MixedModel:
        stopped = None
        try:
            with overtime():  # without one trial there is no model to keep
                search = self._start()
                before = time.monotonic()
                self._require_side_b_to_work(search.try_plain())
            # The last trial and its checks take about as long as the first.
            with Scope(deadline and deadline - (time.monotonic() - before)):
                search.run()
        except Stopped as reason:
            stopped = str(reason)
        specs = dict(zip(SIDES, (self._a, self._b), strict=True))
        result = MixedModel(
            model=name,
            nodes=len(self._session.graph.operators),
            to=self._request.to,
            weights_only=self._request.weights_only,
            backends={s: BackendInfo(v.name, v.public, self._versions.get(v, "unknown")) for s, v in specs.items()},
            max_error=self._request.limit,
            met=False,
            reason=f"No model was tried, since {stopped}. Give it more time."
            if stopped
            else "No model could be made: ONNX Runtime's quantiser fails on every recipe. Try --to fp16.",
            stopped=stopped,
            compiles={},
            seconds=0,
            out=out,
        )
        trial = self._search and (self._search.found or _best_run_for_real(self._search))
        return self._finish(result, self._search, trial) if self._search and trial else result

    def _start(self) -> Search:
        if self._listener:
            self._listener(Progress("run the float32 model", len(self._session.graph.operators), 0))
        self._versions[self._a] = self._runner.version(self._a)
        examples = []
        for sample in self._session.samples:
            result = self._runner.run(self._a, whole(self._session.graph, sample.feeds))
            if result.failure:
                raise CannotRun(
                    f"{self._a} cannot run the float32 model on {sample.source}: {result.failure.message[:400]}. "
                    "Check the model and its inputs, or give another --a."
                )
            examples.append(Example(sample.feeds, result.outputs))
        self._versions[self._b] = self._runner.version(self._b)
        self._search = Search(
            self._request, examples, self._recorder, self._b, self._runner, self._cleanup, self._listener
        )
        if not self._search.plain.candidates:
            what = "weights of Conv, MatMul, Gemm or Gather nodes" if self._request.weights_only else "nodes"
            raise UsageError(f"The model has no {what} outside bodies that can be {self._request.to}. Use it as it is.")
        return self._search

    def _float32(self, example: Example) -> Case:
        return whole(self._session.graph, example.feeds)

    def _require_side_b_to_work(self, plain: Trial) -> None:
        failed = next((example for example, result in plain.results.items() if result.failure), None)
        if failed and (failure := self._runner.run(self._b, self._float32(failed)).failure):
            if failure.kind == "timeout":
                raise CannotRun(f"{self._b} gives {failure.message} even on the float32 model. Raise --timeout.")
            raise CannotRun(
                f"{self._b} cannot run even the float32 model: {failure.message[:400].rstrip('.')}. Name the backend "
                f"that will run it with --b, or find the cause with `bisect-nn MODEL --b {self._b}`."
            )

    def _finish(self, base: MixedModel, search: Search, trial: Trial) -> MixedModel:
        example = max(trial.errors, key=lambda example: trial.errors[example])
        case, original = search.real.case(trial, example), self._float32(example)
        size = self._save(case, output.MIXED)
        mixed_seconds = float32_seconds = float32_error = None
        with suppress(Stopped), ExitStack() as scopes:
            if not self._b.backend.slow:
                scopes.enter_context(overtime())
            search.announce("time both models")
            mixed_seconds = costs.run_seconds(self._runner, self._b, case)
            plain_run = self._runner.run(self._b, original)
            float32_error = math.inf if plain_run.failure else output_errors(example.expected, plain_run.outputs)[0]
            float32_seconds = costs.run_seconds(self._runner, self._b, original)
        samples, graph = self._session.samples, self._session.graph
        generated = any(sample.recipe for sample in samples)
        result = replace(
            conclusion.describe(base, search, trial, generated),
            result=output.MIXED,
            mixed=Cost(size, mixed_seconds),
            float32=Cost(graph.model.ByteSize() + weights.external_bytes(graph.model, graph.folder), float32_seconds),
            narrow_weights=costs.narrow_weights(case.model),
        )
        notes = [*dict.fromkeys(note for sample in samples for note in sample.notes), *trial.results[example].notes]
        if self._source.changes and (result.keep or result.quantize_static):
            self._save(Case(self._source.graph.model, {}, self._source.graph.folder), output.NAMED)
            result = replace(result, named_model=output.NAMED)
            changes = " and ".join(self._source.changes)
            notes.append(f"To convert again yourself, start from {output.NAMED}. It is your model, but {changes}.")
        return replace(
            result,
            reason=None if result.met else conclusion.why_unmet(result, trial, float32_error),
            warnings=tuple(conclusion.warnings(result, search, trial)),
            notes=(*notes, *conclusion.notes(result, search, trial)),
        )

    def _save(self, case: Case, name: str) -> int:
        """Returns its size."""
        weights.save(case.model, case.folder, self.staging / name)
        return sum(path.stat().st_size for path in self.staging.glob(f"{name}*"))


def _best_run_for_real(search: Search) -> Trial | None:
    """Most trials were rehearsed, or ended at their first miss, so the best may turn out worse."""
    with suppress(Stopped), overtime():
        search.announce("run the best model so far")
        for _ in range(_MOST_FINALISTS):
            best = search.best_so_far()
            if best is None or (best in search.real.trials.values() and best.has_run(search.searched)):
                break
            search.real.measure(best.conversion, best.keep, search.searched)
    whole_runs = [t for t in search.real.trials.values() if t.is_narrow and t.has_run(search.searched)]
    trial = best_of(whole_runs or [t for t in search.real.trials.values() if t.errors], search.searched, search.limit)
    with suppress(Stopped), overtime():
        if trial:
            search.real.measure(trial.conversion, trial.keep, search.examples)
    return trial
