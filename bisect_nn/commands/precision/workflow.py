"""The steps of `precision`."""

import math
import time
from contextlib import ExitStack, nullcontext, suppress
from contextvars import Context
from dataclasses import replace

from bisect_nn.backends.spec import BELIEVED_SIDE
from bisect_nn.commands.precision import conclusion, output
from bisect_nn.commands.precision.conversion import TOOLS, Conversion, FloatModel, prepare, require_float32
from bisect_nn.commands.precision.metric import MetricArgument, UserMetric
from bisect_nn.commands.precision.pasting import proven_arguments
from bisect_nn.commands.precision.quality import ErrorMeasure, JudgedSample
from bisect_nn.commands.precision.ranges import RangeRecorder
from bisect_nn.commands.precision.request import TITLES, PrecisionRequest
from bisect_nn.commands.precision.results import BeforeAndAfter, Footprint, MixedModel
from bisect_nn.commands.precision.samples import drop_repeats, note_on_sizes, run_float32, why_no_claim
from bisect_nn.commands.precision.search import KeepSearch, best_of
from bisect_nn.commands.precision.trials import KeepTrial
from bisect_nn.core.errors import CannotRun, Stopped, UsageError
from bisect_nn.core.interface import command, setting
from bisect_nn.core.results import SIDES
from bisect_nn.core.scope import Scope, in_parallel, overtime
from bisect_nn.core.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.timing import seconds_per_run
from bisect_nn.onnx_search.session import ModelArgument, Session
from bisect_nn.run import Listener, PathArgument, open_run

_MOST_FINALISTS = 3
# Left of the budget for the best model so far: to run it on every sample, to save it and to write the report.
TRIALS_TO_FINISH, SECONDS_TO_PUBLISH = 3, 1.0


def precision(
    model: ModelArgument,
    to: str = "fp16",
    a: str = Settings.a,
    b: str = Settings.b,
    inputs: InputsArgument = None,
    *,
    max_error: float | None = None,
    metric: MetricArgument | None = None,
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
    """Convert a float32 `model` to "fp16", "bf16", "int8" or "int8-dynamic", within `max_error` on the backend `b`.

    The arguments are the command's flags, and `metric` may also be a function. The model and the report go to `out`,
    or to a new temporary folder; see `MixedModel.out`. Raises UsageError for bad input. After Ctrl-C the best model so
    far is saved before KeyboardInterrupt goes on.
    """
    request = PrecisionRequest(to, max_error, weights_only)
    settings = Settings(a, b, seed, timeout=timeout, budget=budget, python=python, jobs=jobs)
    with open_run(settings, out, output.NAMES, progress) as run, ExitStack() as cleanup:
        own_metric = UserMetric(metric) if metric else None
        session = Session.load(run, model, inputs, shapes)
        require_float32(session.graph)
        with suppress(Stopped):
            session.use_accepted_inputs()
        drop_repeats(session)
        source = prepare(session.graph, request, run.runner.scratch)
        search, stopped = _search(session, source, request, own_metric, cleanup)
        versions = {side: run.runner.pool.versions.get(session.pair.spec(side), "unknown") for side in SIDES}
        result = MixedModel(
            model=session.name,
            nodes=len(session.graph.operators),
            to=to,
            weights_only=weights_only,
            backends={side: replace(session.backends[side], version=versions[side]) for side in SIDES},
            max_error=request.limit,
            metric=own_metric.name if own_metric else None,
            met=None if why_no_claim(session) else False,
            reason=f"No model was tried, since {stopped}. Give it more time."
            if stopped
            else f"No model could be made: {BELIEVED_SIDE.title}'s quantiser fails on every recipe. "
            f"Try {setting('to', 'fp16')}.",
            stopped=stopped,
            out=run.out,
        )
        if search and (trial := search.found or _best_run_for_real(search)):
            result = _finish(result, session, source, search, trial)
        result = replace(result, compiles={"b": search.compiles if search else 0}, elapsed=run.seconds)
        output.write_files(run.staging, result)
        return run.finish(result)


def _search(
    session: Session, source: FloatModel, request: PrecisionRequest, metric: UserMetric | None, cleanup: ExitStack
) -> tuple[KeepSearch | None, str | None]:
    """Also returns why it ended early."""
    search = None
    try:
        with overtime():  # without one trial there is no model to keep
            in_parallel(session.runner.version, [session.pair.a, session.pair.b])
            split = run_float32(session)
            error_measure = ErrorMeasure(session.graph, split.examples, metric)
            _require_an_error(error_measure, split.searched[0], request.limit)
            recorder = RangeRecorder(source.graph, session.runner, session.pair.believed)
            search = KeepSearch(request, split, error_measure, recorder, session.pair.b, cleanup, session.progress)
            _require_candidates(search.plain, request)
            before = time.monotonic()
            _require_side_b_to_work(session, search.try_plain())
        with Scope(_deadline(session, spare=TRIALS_TO_FINISH * (time.monotonic() - before))):
            search.run()
    except Stopped as reason:
        return search, str(reason)
    return search, None


def _deadline(session: Session, spare: float = 0.0) -> float | None:
    budget = session.settings.budget
    return budget and session.run.started + budget - SECONDS_TO_PUBLISH - spare


def _require_an_error(error_measure: ErrorMeasure, example: JudgedSample, limit: float) -> None:
    if (metric := error_measure.metric) and (least := error_measure.errors(example, example.expected)[0]) > limit:
        raise UsageError(
            f"The metric {metric.name} gives {least:g} for the float32 model's own outputs, which is over "
            f"{setting('max_error')} {limit:g}. It must return an error, such as 1 - similarity: lower is better."
        )


def _require_candidates(plain: Conversion, request: PrecisionRequest) -> None:
    if plain.candidates:
        return
    for name, (cause, why) in plain.fixed.items():
        if cause == "untested":
            raise UsageError(f"No node can be converted safely. For {name!r}, {why}. Add samples that run it.")
    what = "weights" if request.weights_only or request.to == "int8-dynamic" else "nodes"
    raise UsageError(f"The model has no {what} outside bodies that can be {TITLES[request.to]}. Use it as it is.")


def _require_side_b_to_work(session: Session, plain: KeepTrial) -> None:
    b, failed = session.pair.b, next((example for example, result in plain.results.items() if result.failure), None)
    if failed and (failure := session.runner.run(b, whole(session.graph, failed.feeds)).failure):
        if failure.kind == "timeout":
            raise CannotRun(f"{b} gives {failure.message} even on the float32 model. Raise {setting('timeout')}.")
        raise CannotRun(
            f"{b} cannot run even the float32 model: {failure.message[:400].rstrip('.')}. Name the backend "
            f"that will run it with {setting('b')}, or find the cause with {command('bisect', f'MODEL --b {b}')}."
        )


def _finish(base: MixedModel, session: Session, source: FloatModel, search: KeepSearch, trial: KeepTrial) -> MixedModel:
    runner, b, graph, samples = session.runner, session.pair.b, session.graph, session.samples
    worst = max(trial.errors, key=lambda example: trial.errors[example])
    # In a context of its own nothing stops the conversion, without which all the work would be lost.
    case = Context().run(search.real.case, trial, worst)
    float32_bytes = graph.model.ByteSize() + weights.external_bytes(graph.model, graph.folder)
    mixed_bytes = _save(case, session, output.MIXED)
    result = conclusion.describe(base, search, trial, generated=any(sample.recipe for sample in samples))
    notes = [*dict.fromkeys(note for sample in samples for note in sample.notes), *trial.results[worst].notes]
    before = after = float32_error = arguments = None
    start = source.graph if source.changes else graph
    with suppress(Stopped), Scope(_deadline(session)), nullcontext() if b.backend.slow else overtime():
        session.progress.update("time both models")
        usual = sorted(trial.errors, key=lambda e: sum(map(math.prod, e.shapes)))[len(trial.errors) // 2]
        after = seconds_per_run(runner, b, replace(case, feeds=usual.feeds))
        before = seconds_per_run(runner, b, whole(graph, usual.feeds))
        if trial.errors[worst] > search.limit:
            float32_error = search.real.error(worst, runner.run(b, whole(graph, worst.feeds)))
    with suppress(Stopped), Scope(_deadline(session)):
        session.progress.update("convert again with the printed arguments")
        arguments = proven_arguments(result, trial, start, session)
    if source.changes and (result.keep or arguments):
        _save(Case(start.model, {}, start.folder), session, output.NAMED)
        result = replace(result, named_model=output.NAMED)
        notes.append(
            f"The nodes' names are those of {output.NAMED}. It is your model, but {'; '.join(source.changes)}."
        )
    if result.recipe and not (result.weights_only or arguments):
        notes.append(f"No arguments for {TOOLS.FUNCTIONS[result.to]} were shown to make this model, so none are given.")
    result = replace(
        result,
        result=output.MIXED,
        quantize_static=arguments if result.to == "int8" else None,
        quantize_dynamic=arguments if result.to == "int8-dynamic" else None,
        bytes=BeforeAndAfter(float32_bytes, mixed_bytes),
        seconds=BeforeAndAfter(before, after),
        float32=Footprint(float32_bytes, before),
        mixed=Footprint(mixed_bytes, after),
        narrow_weights=conclusion.narrow_weights(case.model),
    )
    return replace(
        result,
        reason=conclusion.why_unmet(result, search, trial, float32_error),
        warnings=tuple(conclusion.warnings(result, search, trial)),
        notes=(*notes, *conclusion.notes(result, search, trial), *note_on_sizes(session)),
    )


def _save(case: Case, session: Session, name: str) -> int:
    """Returns its size."""
    path = session.run.staging / name
    weights.save(case.model, case.folder, path)
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def _best_run_for_real(search: KeepSearch) -> KeepTrial | None:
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
            search.real.measure(trial.conversion, trial.keep, search.split.examples)
    return trial
