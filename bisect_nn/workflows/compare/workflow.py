"""`bisect_nn.compare`."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

import onnx

from bisect_nn.errors import UsageError
from bisect_nn.graph.inputs import InputsArgument, input_files
from bisect_nn.progress import Progress
from bisect_nn.report.folder import OutFolder
from bisect_nn.results import SIDES
from bisect_nn.runtimes.spec import TRUSTED, Spec, parse_spec
from bisect_nn.scope import Scope
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.tensors.compare import Tolerance
from bisect_nn.tensors.shapes import ShapesArgument
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from bisect_nn.workflows.compare import output
from bisect_nn.workflows.compare.comparer import Comparer, Request
from bisect_nn.workflows.compare.dumps import dump_path
from bisect_nn.workflows.compare.results import Comparison

PathArgument = str | os.PathLike[str]
PROGRESS_SECONDS = 0.2
# After Ctrl-C, or at the end of the budget, this is the time to measure what the sides have given.
LEAST_GRACE, MOST_GRACE = 5.0, 20.0


def compare(
    model: PathArgument | onnx.ModelProto,
    a: str = "ort",
    b: str | None = None,
    inputs: InputsArgument = None,
    *,
    model_b: PathArgument | onnx.ModelProto | None = None,
    map: PathArgument | None = None,
    shapes: ShapesArgument = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    input_layout: str = "NCHW",
    out: PathArgument | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Comparison:
    """Set every tensor of `model` side by side. The arguments are the flags of `bisect-nn compare`.

    `b` defaults to tvm, or to `a` when there is a `model_b`. The files go to `out`, or to a new temporary folder;
    see `Comparison.out`. Raises UsageError for bad input. After Ctrl-C the table so far is saved before
    KeyboardInterrupt goes on.
    """
    started = time.monotonic()
    settings = Settings(a, b or (Settings.b if model_b is None else a), seed, rtol, atol, "auto", timeout, budget)
    if input_layout.upper() not in ("NCHW", "NHWC"):
        raise UsageError(f"There is no input layout {input_layout!r}. Use NCHW or NHWC.")
    specs = zip(SIDES, (settings.a, settings.b), strict=True)
    request = Request(
        model=_as_path(model),
        sides={side: dump_path(spec) or parse_spec(spec) for side, spec in specs},
        model_b=None if model_b is None else _as_path(model_b),
        corrections=None if map is None else Path(map),
        inputs=inputs,
        shapes=shapes,
        seed=seed,
        tolerance=Tolerance(rtol, atol),
        out=Path(out or tempfile.mkdtemp(prefix="bisect-nn-compare-")),
    )
    protected = input_files([model, model_b, *request.sides.values()], inputs)
    with Pool(jobs) as pool, OutFolder(request.out, protected, output.NAMES, request.corrections) as folder:
        pool.warm([TRUSTED, *(spec for spec in request.sides.values() if isinstance(spec, Spec))])
        comparer = Comparer(request, Runner(pool, timeout))
        reserve = min(MOST_GRACE, 0.2 * (budget or math.inf))
        deadline = None if budget is None else started + budget - reserve
        with Scope(deadline, max(LEAST_GRACE, reserve)) as scope, scope.interruptible():
            running = scope.start(comparer.run)
            while True:  # a compile may take minutes, and the listener still hears that the run is alive
                if progress:
                    progress(comparer.progress)
                if wait([running], PROGRESS_SECONDS).done:
                    break
        found, staging = running.result(), Path(tempfile.mkdtemp(dir=pool.scratch))
        comparison = output.write_files(staging, found, comparer.links, comparer.sample.feeds, input_layout.upper())
        folder.publish(staging)
    if scope.was_interrupted:
        raise KeyboardInterrupt
    return comparison


def _as_path(model: PathArgument | onnx.ModelProto) -> Path | onnx.ModelProto:
    return model if isinstance(model, onnx.ModelProto) else Path(model)
