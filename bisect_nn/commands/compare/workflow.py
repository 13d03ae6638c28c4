"""`bisect_nn.compare`."""

from concurrent.futures import wait
from pathlib import Path

import onnx

from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.compare import output
from bisect_nn.commands.compare.comparer import Comparer
from bisect_nn.commands.compare.corrections import MAPPING, Unmapped, where_to_correct, write_mapping
from bisect_nn.commands.compare.dumps import dump_path
from bisect_nn.commands.compare.feeds import LAYOUTS, GivenInputs
from bisect_nn.commands.compare.results import Comparison
from bisect_nn.commands.compare.sources import CompareRequest
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import SIDES
from bisect_nn.core.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.core.shapes import ShapesArgument
from bisect_nn.graph.inputs import InputsArgument, input_files
from bisect_nn.run import Listener, PathArgument, open_run

PROGRESS_SECONDS = 0.2


def compare(
    model: PathArgument | onnx.ModelProto,
    a: str = Settings.a,
    b: str | None = None,
    inputs: InputsArgument = None,
    *,
    model_b: PathArgument | onnx.ModelProto | None = None,
    map: PathArgument | None = None,
    shapes: ShapesArgument = None,
    python: str | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    budget: float | None = None,
    jobs: int | None = None,
    input_layout: str | None = None,
    out: PathArgument | None = None,
    progress: Listener | None = None,
) -> Comparison:
    """Set every tensor of `model` side by side. The arguments are the flags of `bisect-nn compare`.

    `b` defaults to `a` when there is a `model_b`. The files go to `out`, or to a new temporary folder;
    see `Comparison.out`. Raises UsageError for bad input. After Ctrl-C the table so far is saved before
    KeyboardInterrupt goes on.
    """
    b = b or (Settings.b if model_b is None else a)
    settings = Settings(a, b, seed, rtol, atol, timeout=timeout, budget=budget, python=python, jobs=jobs)
    given = GivenInputs(inputs, shapes, seed, input_layout.upper() if input_layout else None)
    if given.layout not in (None, *LAYOUTS):
        raise UsageError(f"There is no input layout {input_layout!r}. Use NCHW or NHWC.")
    specs = zip(SIDES, (settings.a, settings.b), strict=True)
    sides = {side: dump_path(spec) or parse_spec(spec) for side, spec in specs}
    corrections = None if map is None else Path(map)
    with open_run(settings, out, output.NAMES, adopted=corrections) as run:
        run.protect(input_files([model, model_b, *sides.values()], inputs))
        request = CompareRequest(_as_path(model), sides, _as_path(model_b) if model_b else None, corrections, given)
        comparer = Comparer(request, run)
        running = run.scope.start(comparer.run)
        while True:  # a compile may take minutes, and the listener still hears that the run is alive
            if progress:
                progress(comparer.progress)
            if wait([running], PROGRESS_SECONDS).done:
                break
        try:
            found = running.result()
        except Unmapped as problems:
            if corrections is None or corrections.resolve() != (run.out / MAPPING).resolve():
                write_mapping(run.staging / MAPPING, comparer.table.links)
                run.finish(None)
            raise Unmapped(f"{problems}\nCorrect the sources in {where_to_correct(run.out)}.") from None
        return run.finish(
            output.write_files(run.staging, found, comparer.table.links, comparer.table.sample.feeds, given.layout)
        )


def _as_path(model: PathArgument | onnx.ModelProto) -> Path | onnx.ModelProto:
    return model if isinstance(model, onnx.ModelProto) else Path(model)
