"""`bisect_nn.releases`."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bisect_nn.commands.releases.answer import History, HistoryReader
from bisect_nn.commands.releases.output import RESULT, add_to_issue
from bisect_nn.commands.releases.script_trials import ScriptTrials
from bisect_nn.commands.releases.trials import ReleaseSearch, Trials
from bisect_nn.commands.repro_folder import ModelOrRepro
from bisect_nn.core.errors import Stopped, UsageError
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.core.settings import DEFAULT_TIMEOUT
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.graph.inputs import InputsArgument, input_files
from bisect_nn.onnx_search.session import ModelArgument
from bisect_nn.pytorch.request import is_pytorch
from bisect_nn.pytorch.script import is_script, require_nothing_beside
from bisect_nn.report.files import write_json
from bisect_nn.run import Listener, PathArgument, open_run


def releases(
    model: ModelArgument,
    a: str | None = None,
    b: str | None = None,
    inputs: InputsArgument = None,
    *,
    of: SideName | None = None,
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

    A repro.py from PyTorch is run. Its side a is torch, and side b the package that converts the module.

    The arguments are the flags of `bisect-nn releases`. Releases come from the user's package index, and stay in a
    cache. `releases.json` goes to `out`, or to a new temporary folder, and a repro's issue.md gets the answer.
    Raises UsageError for bad input. After Ctrl-C what was tried is saved before KeyboardInterrupt goes on.
    """
    if of not in (None, *SIDES):
        raise UsageError(f"There is no side {of!r}. Give --of a or --of b.")
    if is_pytorch(model) and not is_script(model):
        raise UsageError("releases follows one fault. Run bisect-nn on the module, and give a finding's repro.py.")
    require_nothing_beside(model, a=a, b=b, inputs=inputs, shapes=shapes, rtol=rtol, atol=atol)
    given = ModelOrRepro(model, inputs, shapes)
    flags = {"a": a, "b": b, "seed": seed, "rtol": rtol, "atol": atol, "timeout": timeout, "python": python}
    settings = given.settings("releases", flags | {"budget": budget, "jobs": jobs, "of": of, "all": all, "out": out})
    repro = given.repro
    side = of or (repro.as_recorded(repro.about.suspect, settings) if repro else "b")
    kind = ScriptTrials if is_script(model) else Trials
    trials = kind(replace(settings, budget=None), side, given, progress)  # the budget is for all releases together
    _ = trials.distribution  # refuses a backend that has no releases, before any work
    with open_run(settings, out, [RESULT]) as run, closing(trials.cache):
        run.protect(input_files([repro.model if repro else model], inputs))
        search, stop_reason = ReleaseSearch(trials), None
        try:
            search.run(tries_all=all)
        except Stopped as reason:
            stop_reason = str(reason)
        history = HistoryReader(search, stop_reason).history(run.out, trials.check_command)
        history = _with_issue(history, trials.repro_folder / "issue.md") if trials.repro_folder else history
        write_json(run.staging / RESULT, history)
        return run.finish(history)


def _with_issue(history: History, path: Path) -> History:
    if history.exit_code or not os.path.lexists(path):
        return history
    try:
        add_to_issue(path, history)
    except UsageError as error:
        return replace(history, notes=(*history.notes, f"issue.md was left as it is: {str(error).rstrip('.')}."))
    return replace(history, issue=path)
