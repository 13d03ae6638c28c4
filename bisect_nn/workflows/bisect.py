"""`bisect_nn.bisect`."""

from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.report.folder import BISECT_NAMES
from bisect_nn.results import Report
from bisect_nn.run.method import find_faults
from bisect_nn.run.opening import Listener, PathArgument, open_run
from bisect_nn.run.session import ModelArgument, Session
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.tensors.shapes import ShapesArgument


def bisect(
    model: ModelArgument,
    a: str = Settings.a,
    b: str = Settings.b,
    inputs: InputsArgument = None,
    *,
    shapes: ShapesArgument = None,
    python: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    strategy: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    shrink: bool = True,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> Report:
    """Find why `model` differs between the backends `a` and `b`. The arguments are the command's flags.

    The report and repros go to `out`, or to a new temporary folder; see `Report.out`. Raises
    UsageError for bad input. After Ctrl-C the results so far are saved before KeyboardInterrupt goes on.
    """
    settings = Settings(a, b, seed, rtol, atol, strategy, timeout, budget, shrink, python, jobs)
    with open_run(settings, out, BISECT_NAMES, progress) as run:
        return run.finish(find_faults(Session.load(run, model, inputs, shapes)))
