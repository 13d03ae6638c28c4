"""`bisect_nn.releases`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bisect_nn.environments import release_cache
from bisect_nn.errors import Stopped, UsageError
from bisect_nn.graph.inputs import InputsArgument, input_files
from bisect_nn.progress import Progress
from bisect_nn.report.files import write_json
from bisect_nn.results import SIDES, Side, other
from bisect_nn.run.opening import Listener, PathArgument, open_run
from bisect_nn.run.session import ModelArgument
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.tensors.files import read_proto_value
from bisect_nn.tensors.shapes import ShapesArgument, parse_shapes
from bisect_nn.tensors.store import fetch_tensor, tensors_in
from bisect_nn.workflows.releases.answer import Answer
from bisect_nn.workflows.releases.output import RESULT, add_to_issue
from bisect_nn.workflows.releases.results import History
from bisect_nn.workflows.releases.trials import Search, Trials
from bisect_nn.workflows.repro_folder import ReproFolder


def releases(
    model: ModelArgument,
    a: str | None = None,
    b: str | None = None,
    inputs: InputsArgument = None,
    *,
    of: Side | None = None,
    all: bool = False,
    shapes: ShapesArgument = None,
    python: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> History:
    """Find which releases of one side have the fault of `model`, which may be a repro folder.

    The arguments are the flags of `bisect-nn releases`. Releases come from the user's package index, and stay in a
    cache. `releases.json` goes to `out`, or to a new temporary folder, and a repro's issue.md gets the answer.
    Raises UsageError for bad input. After Ctrl-C what was tried is saved before KeyboardInterrupt goes on.
    """
    if of not in (None, *SIDES):
        raise UsageError(f"There is no side {of!r}. Give --of a or --of b.")
    repro = None
    if not isinstance(model, onnx.ModelProto) and Path(model).is_dir():
        repro = ReproFolder.open(Path(model))
        a, b = a or repro.spec("a", Settings.a, bool(python)), b or repro.spec("b", Settings.b, bool(python))
        rtol, atol = repro.about.rtol if rtol is None else rtol, repro.about.atol if atol is None else atol
    a, b = a or Settings.a, b or Settings.b
    settings = Settings(a, b, seed, rtol, atol, timeout=timeout, budget=budget, python=python, jobs=jobs)
    side = of or (blamed_side(repro, settings) if repro else "b")
    source, values = (repro.model, repro.inputs if inputs is None else inputs) if repro else (model, inputs)
    with open_run(settings, out, [RESULT]) as run:
        run.protect(input_files([source], values))
        pool = run.runner.pool
        trials = Trials(pool, replace(settings, budget=None), side, source, values, shapes, repro)
        _ = trials.spec.at_release("0").distribution  # refuses a backend that has no releases, before any work
        pool.announce = lambda stage: progress(Progress(stage, 0, trials.compiles)) if progress else None
        search, stop_reason = Search(trials), None
        with release_cache.hold():
            try:
                search.run(tries_all=all)
            except Stopped as reason:
                stop_reason = str(reason)
            history = Answer(search, stop_reason).history(run.out, _check_command(model, inputs, trials))
        history = _with_issue(history, repro.path / "issue.md") if repro else history
        write_json(run.staging / RESULT, history)
        return run.finish(history)


def _with_issue(history: History, path: Path) -> History:
    if history.exit_code or not os.path.lexists(path):
        return history
    try:
        add_to_issue(path, history)
    except UsageError as error:
        return replace(history, notes=(*history.notes, f"issue.md was left as it is, since {error}."))
    return replace(history, issue=path)


def _check_command(model: ModelArgument, inputs: InputsArgument, trials: Trials) -> list[str]:
    """The same test, of whatever the user has built. Empty for arrays or a model that no file holds."""
    given = [] if inputs is None else list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    files = [os.fspath(source) for source in (model, *given) if isinstance(source, str | os.PathLike)]
    if len(files) <= len(given):
        return []
    settings, spec = trials.settings, trials.spec
    built = spec.with_options({"python": "python"} | {key: value for key, value in spec.items if key != "version"})
    flags: Mapping[str, object] = {
        other(trials.of): getattr(settings, other(trials.of)),
        trials.of: built,
        "seed": settings.seed or None,
        "rtol": settings.rtol,
        "atol": settings.atol,
        "timeout": None if settings.timeout == DEFAULT_TIMEOUT else settings.timeout,
    }
    shapes = [f"{name}:[{','.join(map(str, dims))}]" for name, dims in parse_shapes(trials.shapes).items()]
    pairs = [*flags.items(), *(("inputs", file) for file in files[1:]), *(("shapes", shape) for shape in shapes)]
    words = [word for flag, value in pairs if value is not None for word in (f"--{flag}", str(value))]
    return ["bisect-nn", "check", files[0], *words, "--git-bisect"]


def blamed_side(repro: ReproFolder, settings: Settings) -> Side:
    """Under the user's order of the sides, which may be the reverse of the folder's."""
    then = [(spec or "").partition(":")[0] for spec in (repro.about.a, repro.about.b)]
    now = [spec.partition(":")[0] for spec in (settings.a, settings.b)]
    side = _as_recorded(repro)
    return other(side) if now != then and now[::-1] == then else side


def _as_recorded(repro: ReproFolder) -> Side:
    """repro.json names only a side that fails. For a wrong result, the stored output is the other side's."""
    mismatch = repro.about.mismatch
    if mismatch is None or mismatch.side or mismatch.difference is None:
        return (mismatch and mismatch.side) or "b"
    difference = mismatch.difference
    with suppress(UsageError, DecodeError, ValueError, IndexError):
        outputs = onnx.ModelProto.FromString(repro.model.read_bytes()).graph.output
        position = [entry.name for entry in outputs].index(difference.tensor)
        stored = read_proto_value(repro.path / "test_data_set_0" / f"output_{position}.pb", outputs[position].type)
        shown = set()
        for tensor in map(fetch_tensor, tensors_in(stored)):
            layout = {"shape": list(tensor.shape), "dtype": tensor.dtype.name}
            shown.add(str(layout[difference.kind] if difference.kind in layout else tensor[difference.index]))
        if difference.b in shown and difference.a not in shown:
            return "a"
    return "b"
