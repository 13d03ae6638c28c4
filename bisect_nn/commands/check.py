"""`bisect_nn.check`: whether a model or a repro folder still mismatches. There is no search."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bisect_nn.commands.repro_folder import ModelOrRepro, ReproFolder
from bisect_nn.core.errors import CannotRun, Stopped, Stuck
from bisect_nn.core.results import SIDES, BackendInfo, CommandResult, Dims, Mismatch, SideName, Tried
from bisect_nn.core.settings import DEFAULT_TIMEOUT
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.core.tolerance import has_numbers
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search import rounds
from bisect_nn.onnx_search.probe.noise import look_closer
from bisect_nn.onnx_search.probe.pair import REPEATS_WHEN_UNSTEADY, Outcome, Pair
from bisect_nn.onnx_search.session import ModelArgument, Session
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.script import require_nothing_beside
from bisect_nn.report.files import write_json
from bisect_nn.run import Listener, PathArgument, open_run

SKIP_COMMIT = 125
RESULT = "check.json"


@dataclass(frozen=True)
class Check(CommandResult):
    """`check.json`, field for field."""

    answer = "agrees"

    agrees: bool
    exit_code: int
    mismatch: Mismatch | None
    same_fault: bool | None  # as the repro recorded; None without a mismatch or a repro
    backends: dict[SideName, BackendInfo]
    inputs: str  # where the values came from
    notes: tuple[str, ...]
    schema_version: int = 1
    dims: Dims | None = None  # the sizes at which it mismatches; None for the given inputs
    tried: tuple[Tried, ...] = ()


def check(
    model: ModelArgument | Any,
    a: str | None = None,
    b: str | None = None,
    inputs: InputsArgument | Any = None,
    *,
    export_options: Mapping[str, Any] | None = None,
    shapes: ShapesArgument = None,
    python: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    jobs: int | None = None,
    git_bisect: bool = False,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> Check:
    """Say whether `model`, which may be a repro folder, mismatches. The arguments are the flags of `bisect-nn check`.

    `model` may also be a PyTorch module, "FILE.py:FUNCTION", or a repro.py, which is then run.
    The sides and the tolerance default to the folder's own, else as usual. Nothing is written without `out`.
    Raises UsageError for bad input, and when nothing can be compared.
    """
    given, request = ModelOrRepro(model, inputs, shapes), Request(model, inputs, shapes, export_options=export_options)
    flags = {"a": a, "b": b, "seed": seed, "rtol": rtol, "atol": atol, "timeout": timeout, "python": python}
    if request.is_pytorch:
        from bisect_nn.commands import check_pytorch

        require_nothing_beside(model, b=b, inputs=inputs, shapes=shapes, rtol=rtol, atol=atol)
        flags |= dict(zip(SIDES, request.sides(a, b), strict=True))
    settings = given.settings("check", flags | {"jobs": jobs, "out": out, "git_bisect": git_bisect})
    with open_run(settings, out, [RESULT] if out else [], progress) as run:
        try:
            if request.is_pytorch:
                found = check_pytorch.checked(run, request)
                result = Check(not found.mismatch, int(bool(found.mismatch)), same_fault=None, **vars(found))
            else:
                result = check_in(given.load(run), given.repro, git_bisect, beyond=not (given.repro or git_bisect))
        except Stopped:  # half a check says nothing
            raise KeyboardInterrupt from None
        write_json(run.staging / RESULT, result)
        return run.finish(result)


def check_in(
    session: Session, repro: ReproFolder | None = None, git_bisect: bool = False, beyond: bool = False
) -> Check:
    """With `beyond`, inputs that agree are not taken for the whole model. A history of one fault must do without that,
    since another fault at another size would pass for it. Raises CannotRun when nothing can be compared.
    """
    mismatch, dims, same_fault = _first_mismatch(session, repro), None, None
    if beyond and mismatch is None:
        mismatch, dims = _mismatch_beyond_the_samples(session)
    if repro and mismatch:
        side = mismatch.side and repro.as_recorded(mismatch.side, session.settings)
        same_fault = repro.is_same_fault(replace(mismatch, side=side))
    return Check(
        agrees=mismatch is None,
        exit_code=SKIP_COMMIT if git_bisect and same_fault is False else int(mismatch is not None),
        mismatch=mismatch,
        same_fault=same_fault,
        backends=session.backends,
        inputs=session.sample.source,
        notes=(*session.sample.notes, *session.notes, *session.untested),
        dims=dims,
        tried=tuple(session.tried),
    )


def _first_mismatch(session: Session, repro: ReproFolder | None) -> Mismatch | None:
    if repro and repro.is_unsteady:  # one good run of such a fault proves nothing
        session.pair = replace(session.pair, repeats=2 * REPEATS_WHEN_UNSTEADY)
    session.start_backends()
    session.pair = repro.as_compiled(session.pair) if repro else session.pair
    graph, pair = session.graph, session.pair
    could_show = repro is not None and repro.about.kind is not None  # a repro has shown its fault on these inputs
    for sample in session.samples:
        outcome = session.confirm(sample)
        session.note_tried(rounds.Round(graph, sample, pair), outcome)
        could_show = could_show or not outcome.agrees or any(map(has_numbers, outcome.results["a"].outputs.values()))
        if outcome.differs and graph.random:
            try:
                values = pair.believed.record(graph, sample.feeds, session.runner).values
            except Stuck as reason:
                raise CannotRun(
                    f"The model's random ops cannot be given the same values on both sides: {reason}"
                ) from None
            if not (rest := set(graph.operators) - graph.random):
                continue
            outcome = pair.judge(cut(graph, rest, values))
        if mismatch := _mismatch_in(outcome, pair):
            return mismatch
    if not could_show:
        raise CannotRun(
            "Every output is empty or NaN on both sides, so no fault could have shown. "
            "Give other --inputs, or run the search, which also judges the inner tensors."
        )
    return None


def _mismatch_beyond_the_samples(session: Session) -> tuple[Mismatch | None, Dims | None]:
    """On a second run, at other sizes, or compiled with the open dims left symbolic."""
    first = rounds.Round(session.graph, session.samples[0], session.pair)
    session.progress.update("try other sizes")
    other_sizes = (each for group in rounds.at_other_sizes(first, is_noisy=False) for each in group)
    for each in (*rounds.second_runs(first, first.judge()), *other_sizes):
        outcome = each.judge()
        if outcome.testable and not (outcome.differs and session.graph.random):
            session.note_tried(each, outcome)
            if mismatch := _mismatch_in(outcome, each.pair):
                return mismatch, each.dims
    return None, None


def _mismatch_in(outcome: Outcome, pair: Pair) -> Mismatch | None:
    try:
        return ((outcome.agrees and look_closer(outcome, pair)) or outcome).mismatch
    except Stuck as reason:
        raise CannotRun(f"A part of an output differs, and {reason}.") from None
