"""`bisect_nn.check`: whether a model or a repro folder still mismatches. It locates nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bisect_nn.commands.check_result import Check
from bisect_nn.commands.repro_folder import ModelOrRepro, ReproFolder
from bisect_nn.core.errors import CannotRun, Stopped, Stuck
from bisect_nn.core.results import SIDES, Mismatch
from bisect_nn.core.settings import DEFAULT_TIMEOUT, SKIP_COMMIT
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.core.tolerance import has_numbers
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.graph.slicing import cut
from bisect_nn.onnx_search import rounds
from bisect_nn.onnx_search.method import judge
from bisect_nn.onnx_search.probe.noise import look_closer
from bisect_nn.onnx_search.probe.pair import REPEATS_WHEN_UNSTEADY, Outcome, Pair
from bisect_nn.onnx_search.session import ModelArgument, Session
from bisect_nn.pytorch.request import Request
from bisect_nn.report.files import write_json
from bisect_nn.run import Listener, PathArgument, open_run
from bisect_nn.search.verdict import Judgement

RESULT = "check.json"


def check(
    model: ModelArgument | Any,
    a: str | None = None,
    b: str | None = None,
    inputs: InputsArgument | Any = None,
    *,
    onnx: PathArgument | None = None,
    export_options: Mapping[str, Any] | None = None,
    grad: bool = False,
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
    given, request = (
        ModelOrRepro(model, inputs, shapes),
        Request(model, inputs, shapes, onnx, export_options=export_options, has_default_side=b is None),
    )
    flags = {"a": a, "b": b, "seed": seed, "rtol": rtol, "atol": atol, "timeout": timeout, "python": python}
    if request.is_pytorch:
        from bisect_nn.commands import check_pytorch
        from bisect_nn.pytorch.script import require_nothing_beside

        require_nothing_beside(model, b=b, inputs=inputs, shapes=shapes, rtol=rtol, atol=atol)
        flags |= dict(zip(SIDES, request.sides(a, b), strict=True))
    settings = given.settings("check", flags | {"jobs": jobs, "out": out, "git_bisect": git_bisect})
    settings = replace(settings, grad=grad)
    with open_run(settings, out, [RESULT] if out else [], progress) as run:
        try:
            if request.is_pytorch:
                result = check_pytorch.checked(run, request)
            elif given.repro or git_bisect:
                result = check_in(given.load(run), given.repro, git_bisect)
            else:
                result = _checked(session := given.load(run), judge(session))
        except Stopped:  # half a check says nothing
            raise KeyboardInterrupt from None
        write_json(run.staging / RESULT, result)
        return run.finish(result)


def check_in(session: Session, repro: ReproFolder | None = None, git_bisect: bool = False) -> Check:
    """Checks the given inputs alone, for the history of one fault: another at another size would pass for it.

    Raises CannotRun when nothing can be compared.
    """
    mismatch = _first_mismatch(session, repro)
    result = _checked(session, Judgement("diverges" if mismatch else "agree", mismatch))
    if not (repro and mismatch):
        return result
    side = mismatch.side and repro.as_recorded(mismatch.side, session.settings)
    is_same = repro.is_same_fault(replace(mismatch, side=side))
    return replace(result, same_fault=is_same, exit_code=SKIP_COMMIT if git_bisect and not is_same else 1)


def _checked(session: Session, found: Judgement) -> Check:
    notes = (*session.sample.notes, *session.notes, *session.untested)
    return Check.of(found, session.pair.tolerance, session.backends, session.sample.source, notes, tuple(session.tried))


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


def _mismatch_in(outcome: Outcome, pair: Pair) -> Mismatch | None:
    try:
        return ((outcome.agrees and look_closer(outcome, pair)) or outcome).mismatch
    except Stuck as reason:
        raise CannotRun(f"A part of an output differs, and {reason}.") from None
