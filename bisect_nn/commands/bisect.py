"""`bisect_nn.bisect`."""

from collections.abc import Mapping
from typing import Any

from bisect_nn.core.results import Report
from bisect_nn.core.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.onnx_search.method import find_faults
from bisect_nn.onnx_search.session import ModelArgument, Session
from bisect_nn.pytorch.request import Request
from bisect_nn.report.folder import BISECT_NAMES
from bisect_nn.run import Listener, PathArgument, open_run


def bisect(
    model: ModelArgument | Any,
    a: str | None = None,
    b: str | None = None,
    inputs: InputsArgument | Any = None,
    *,
    onnx: PathArgument | None = None,
    b_inputs: InputsArgument = None,
    export_options: Mapping[str, Any] | None = None,
    grad: bool = False,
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

    `model` may also be "FILE.py:FUNCTION", or a PyTorch module. A module's example goes in `inputs`, and its
    options for `torch.onnx.export` in `export_options`. Side a is then the module itself.

    The report and repros go to `out`, or to a new temporary folder; see `Report.out`. Raises
    UsageError for bad input. After Ctrl-C the results so far are saved before KeyboardInterrupt goes on.
    """
    request = Request(model, inputs, shapes, onnx, b_inputs, export_options, b is None)
    settings = Settings(*request.sides(a, b), seed, rtol, atol, strategy, timeout, budget, shrink, python, jobs, grad)
    with open_run(settings, out, BISECT_NAMES, progress) as run:
        if request.is_pytorch:
            from bisect_nn.pytorch.method import bisect_module

            return run.finish(bisect_module(run, request))
        return run.finish(find_faults(Session.load(run, model, inputs, shapes)))
