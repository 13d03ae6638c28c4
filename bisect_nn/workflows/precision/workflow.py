"""The steps of `precision`."""

import math
import time
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from bisect_nn.errors import CannotRun, Stopped, UsageError
from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.graph.slicing import whole
from bisect_nn.probe.timing import seconds_per_run
from bisect_nn.results import SIDES
from bisect_nn.run.opening import Listener, PathArgument, open_run
from bisect_nn.run.session import ModelArgument, Session
from bisect_nn.runtimes.spec import TRUSTED
from bisect_nn.scope import Scope, in_parallel, overtime
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.tensors.shapes import ShapesArgument
from bisect_nn.workflows.precision import conclusion, output
from bisect_nn.workflows.precision.conversion import Source, prepare, require_float32
from bisect_nn.workflows.precision.quality import output_errors
from bisect_nn.workflows.precision.ranges import Recorder
from bisect_nn.workflows.precision.request import Request
from bisect_nn.workflows.precision.results import Cost, MixedModel
from bisect_nn.workflows.precision.search import Search, best_of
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
    with open_run(settings, out, output.NAMES, progress) as run, ExitStack() as cleanup:
        session = Session.load(run, model, inputs, shapes)
        require_float32(session.graph)
        with suppress(Stopped):
            session.use_accepted_inputs()
        source = prepare(session.graph, to, run.runner.scratch)
        search, stopped = _search(session, source, request, cleanup)
        versions = {side: run.runner.pool.versions.get(session.pair.spec(side), "unknown") for side in SIDES}
        result = MixedModel(
            model=session.name,
            nodes=len(session.graph.operators),
            to=to,
            weights_only=weights_only,
            backends={side: replace(session.backends[side], version=versions[side]) for side in SIDES},
            max_error=request.limit,
            reason=f"No model was tried, since {stopped}. Give it more time."
            if stopped
            else f"No model could be made: {TRUSTED.title}'s quantiser fails on every recipe. Try --to fp16.",
            stopped=stopped,
            out=run.out,
        )
        if search and (trial := search.found or _best_run_for_real(search)):
            result = _finish(result, session, source, search, trial)
        result = replace(result, compiles={"b": search.compiles if search else 0}, seconds=run.seconds)
        output.write_files(run.staging, result)
        return run.finish(result)


def _search(session: Session, source: Source, request: Request, cleanup: ExitStack) -> tuple[Search | None, str | None]:
    """Also returns why it ended early."""
    search, budget = None, session.settings.budget
    try:
        with overtime():  # without one trial there is no model to keep
            recorder = Recorder(source.graph, session.runner, session.pair.believed)
            search = Search(request, _examples(session), recorder, session.pair.b, cleanup, session.progress)
            if not search.plain.candidates:
                what = "weights of Conv, MatMul, Gemm or Gather nodes" if request.weights_only else "nodes"
                raise UsageError(f"The model has no {what} outside bodies that can be {request.to}. Use it as it is.")
            before = time.monotonic()
            _require_side_b_to_work(session, search.try_plain())
        # The last trial and its checks take about as long as the first.
        with Scope(budget and session.run.started + budget - (time.monotonic() - before)):
            search.run()
    except Stopped as reason:
        return search, str(reason)
    return search, None


def _examples(session: Session) -> list[Example]:
    session.progress.update("run the float32 model", len(session.graph.operators))
    a, examples = session.pair.a, []
    in_parallel(session.runner.version, [a, session.pair.b])
    for sample in session.samples:
        result = session.runner.run(a, whole(session.graph, sample.feeds))
        if result.failure:
            raise CannotRun(
                f"{a} cannot run the float32 model on {sample.source}: {result.failure.message[:400]}. "
                "Check the model and its inputs, or give another --a."
            )
        examples.append(Example(sample.feeds, result.outputs))
    return examples


def _require_side_b_to_work(session: Session, plain: Trial) -> None:
    b, failed = session.pair.b, next((example for example, result in plain.results.items() if result.failure), None)
    if failed and (failure := session.runner.run(b, whole(session.graph, failed.feeds)).failure):
        if failure.kind == "timeout":
            raise CannotRun(f"{b} gives {failure.message} even on the float32 model. Raise --timeout.")
        raise CannotRun(
            f"{b} cannot run even the float32 model: {failure.message[:400].rstrip('.')}. Name the backend "
            f"that will run it with --b, or find the cause with `bisect-nn MODEL --b {b}`."
        )


def _finish(base: MixedModel, session: Session, source: Source, search: Search, trial: Trial) -> MixedModel:
    runner, b, graph, samples = session.runner, session.pair.b, session.graph, session.samples
    example = max(trial.errors, key=lambda example: trial.errors[example])
    case, original = search.real.case(trial, example), whole(graph, example.feeds)
    size = _save(case, session.run.staging / output.MIXED)
    mixed_seconds = float32_seconds = float32_error = None
    with suppress(Stopped), nullcontext() if b.backend.slow else overtime():
        session.progress.update("time both models")
        mixed_seconds = seconds_per_run(runner, b, case)
        plain_run = runner.run(b, original)
        float32_error = math.inf if plain_run.failure else output_errors(example.expected, plain_run.outputs)[0]
        float32_seconds = seconds_per_run(runner, b, original)
    result = replace(
        conclusion.describe(base, search, trial, generated=any(sample.recipe for sample in samples)),
        result=output.MIXED,
        mixed=Cost(size, mixed_seconds),
        float32=Cost(graph.model.ByteSize() + weights.external_bytes(graph.model, graph.folder), float32_seconds),
        narrow_weights=conclusion.narrow_weights(case.model),
    )
    notes = [*dict.fromkeys(note for sample in samples for note in sample.notes), *trial.results[example].notes]
    if source.changes and (result.keep or result.quantize_static):
        _save(Case(source.graph.model, {}, source.graph.folder), session.run.staging / output.NAMED)
        result = replace(result, named_model=output.NAMED)
        changes = " and ".join(source.changes)
        notes.append(f"To convert again yourself, start from {output.NAMED}. It is your model, but {changes}.")
    return replace(
        result,
        reason=None if result.met else conclusion.why_unmet(result, trial, float32_error),
        warnings=tuple(conclusion.warnings(result, search, trial)),
        notes=(*notes, *conclusion.notes(result, search, trial)),
    )


def _save(case: Case, path: Path) -> int:
    """Returns its size."""
    weights.save(case.model, case.folder, path)
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def _best_run_for_real(search: Search) -> Trial | None:
    """Most trials were rehearsed, or ended at their first miss, so the best may turn out worse."""
    with suppress(Stopped), overtime():
        search.progress.update("run the best model so far")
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
