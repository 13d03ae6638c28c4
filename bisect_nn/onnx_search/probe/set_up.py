"""A side that refuses the opset, is set up wrongly or is given too little time fails on every op. None is at fault."""

import numpy as np
from onnx import helper

from bisect_nn.core.errors import CannotRun, Stuck
from bisect_nn.core.interface import setting
from bisect_nn.core.results import SIDES
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import declare, empty_like
from bisect_nn.graph.walk import opset_of
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.steadiness import require_steady
from bisect_nn.onnx_search.probe.symptom import Symptom


def require_comparable(outcome: Outcome, graph: Graph, pair: Pair) -> None:
    """For a run of the whole model. Raises CannotRun."""
    if not outcome.testable:
        failures = [(pair.spec(side), outcome.results[side].failure) for side in SIDES]
        said = " ".join(f"{spec} says: {failure.message[:400]}." for spec, failure in failures if failure)
        is_slow = any(failure and failure.kind == "timeout" for _, failure in failures)
        fix = f"Raise {setting('timeout')}." if is_slow else "Check the model and its inputs."
        raise CannotRun(f"Neither side can run the model, so there is nothing to compare. {said} {fix}")
    if outcome.mismatch and outcome.mismatch.kind in ("error", "crash", "timeout"):
        _require_some_model_to_work(Symptom.of(outcome.mismatch), graph, pair)


def _require_some_model_to_work(symptom: Symptom, graph: Graph, pair: Pair) -> None:
    assert symptom.side is not None and symptom.failure is not None
    spec, x = pair.spec(symptom.side), np.zeros(1, np.float32)
    for op_type, *inputs in ("Relu", "x"), ("Add", "x", "x"):  # both need a kernel, and one may be the fault
        model, node = empty_like(graph), helper.make_node(op_type, inputs, ["y"])
        model.graph.CopyFrom(helper.make_graph([node], "header", [declare("x", x)], [declare("y", x)]))
        case = Case(model, {"x": x}, graph.folder)
        if not symptom.matches_failure(pair.runner.run(spec, case, symptom.last_stage).failure):
            return
    if symptom.kind == "timeout":
        raise CannotRun(
            f"{spec} gives {symptom.failure.message} even for a lone Relu or Add node. Raise {setting('timeout')}."
        )
    try:
        require_steady(pair, case, symptom)
    except Stuck:  # it fails only now and then, which the search reports
        return
    raise CannotRun(
        f"{spec} fails even on a lone Relu or Add node of IR version {model.ir_version} and opset "
        f"{opset_of(model)}, so no op is at fault. Check its set-up, or convert the model to a version that "
        f"it reads. It says: {symptom.failure.message[-400:]}"
    )
