"""Runs the runtime's own quantiser with the arguments that the summary would print, to see if they make the result."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from bisect_nn.commands.precision import output
from bisect_nn.commands.precision.conversion import TOOLS
from bisect_nn.commands.precision.int8 import RANGES, Int8
from bisect_nn.commands.precision.ranges import compiled_once
from bisect_nn.commands.precision.results import MixedModel
from bisect_nn.commands.precision.trials import KeepTrial
from bisect_nn.core.errors import UsageError
from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.load import load_graph
from bisect_nn.onnx_search.session import Session


def proven_arguments(result: MixedModel, trial: KeepTrial, start: Graph, session: Session) -> dict[str, Any] | None:
    """The arguments, if the model that they make of `start` gives the trial's values on side b, on every sample."""
    runner, b, conversion = session.runner, session.pair.b, trial.conversion
    folder = Path(tempfile.mkdtemp(dir=runner.scratch))
    if not isinstance(conversion, Int8) or not (arguments := conversion.arguments(result.keep, folder)):
        return None
    source, target, script = folder / "source.onnx", folder / "again.onnx", folder / "convert.py"
    weights.save(start.model, start.folder, source)
    script.write_text(TOOLS.script(result.to, source, target, output.code(arguments)))
    if runner.script(script, runner.timeout)[0] != 0:
        return None
    try:
        again = load_graph(target, runner.scratch)
    except UsageError:
        return None
    for example, measured in trial.results.items():
        got = runner.run(b, compiled_once(b, Case(again.model, example.feeds, again.folder)))
        if got.failure or measured.failure or compare_all(measured.outputs, got.outputs, EXACT):
            return None
    if (folder / RANGES).exists():
        shutil.copyfile(folder / RANGES, session.run.staging / RANGES)
    return arguments
