"""Tells a rewriter's fault from one of the runtime behind it, by running the file that the tool wrote elsewhere."""

import onnx

from bisect_nn.backends.spec import REFERENCE
from bisect_nn.core.results import SideName
from bisect_nn.graph.case import Case
from bisect_nn.onnx_search.probe.noise import matches
from bisect_nn.onnx_search.probe.pair import Outcome, Pair


def is_rewritten_wrongly(outcome: Outcome, side: SideName, pair: Pair) -> bool | None:
    """Whether the tool changed the model's meaning. None where the judges conflict, or none can run the original."""
    case, runner = outcome.case, pair.runner
    written = runner.ask_about(pair.spec(side), "rewritten", case)
    if written is None:  # the tool itself raised, crashed or hung
        return True if outcome.results[side].failure else None
    model = onnx.ModelProto.FromString(written.read_bytes())
    feeds = {entry.name: case.feeds[entry.name] for entry in model.graph.input if entry.name in case.feeds}
    after = Case(model, feeds, written.parent)
    verdicts = set()
    for judge in pair.believed.spec, REFERENCE:
        old, new = runner.run(judge, case), runner.run(judge, after)
        if old.failure or (new.failure and (new.failure.kind == "unsupported" or judge == REFERENCE)):
            continue  # it may only lack an op
        if new.failure or len(new.outputs) != len(old.outputs):
            return True
        verdicts.add(not matches(case, old.outputs, dict(zip(old.outputs, new.outputs.values(), strict=True)), pair))
    return verdicts.pop() if len(verdicts) == 1 else None
