"""What a cut itself brings about: fusions that the model never gets, and outputs that it does not have. A fault that
needs either is not the model's.
"""

from collections.abc import Callable
from dataclasses import replace

from onnx import helper

from bisect_nn.core.results import SIDES
from bisect_nn.core.tolerance import compare_all
from bisect_nn.graph import walk
from bisect_nn.graph.case import Case, names_in
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.symptom import Symptom


def invents_a_fusion(outcome: Outcome, model: Callable[[], Case], pair: Pair) -> bool:
    """Whether a side's optimiser changes this slice's result, with an op that it does not make of `model`."""
    for side in SIDES:
        spec, result, case = pair.spec(side), outcome.results[side], outcome.case
        if spec == spec.unoptimised or result.failure or (made := pair.runner.optimised_ops(spec, case)) is None:
            continue
        new = {op_type for _, op_type in made} - {node.op_type for node in walk.nested_nodes(case.model.graph.node)}
        if not new:
            continue
        plain = pair.runner.run(spec.unoptimised, case)
        if plain.failure or not compare_all(plain.outputs, result.outputs, pair.tolerance):
            continue
        in_model = pair.runner.optimised_ops(spec, model())
        if in_model is not None and not new <= {op_type for _, op_type in in_model}:
            return True
    return False


def _new_outputs(case: Case, graph: Graph) -> set[str]:
    """Tensors that the slice's own nodes read too."""
    read = {name for node in case.model.graph.node for name in walk.reads(node)}
    return read.intersection(case.outputs) - graph.output_names


def with_new_outputs_copied(case: Case, graph: Graph) -> Case:
    """Each such tensor then has one more reader, as it has in `graph`. The same case when there is none."""
    if not (new := _new_outputs(case, graph)):
        return case
    model = walk.copy_of(case.model)
    for entry in (entry for entry in model.graph.output if entry.name in new):
        model.graph.node.append(helper.make_node("Identity", [entry.name], [f"{entry.name}/bisect_nn/copy"]))
        entry.name = model.graph.node[-1].output[0]
    return Case(model, case.feeds, case.folder)


def needs_a_new_output(outcome: Outcome, graph: Graph, pair: Pair) -> bool:
    """For a slice of `graph` that mismatches."""
    assert outcome.mismatch is not None
    if (case := with_new_outputs_copied(outcome.case, graph)) is outcome.case:
        return False
    copied = pair.judge(case)
    if outcome.differs:
        return copied.agrees
    symptom, side = Symptom.of(outcome.mismatch, names_in(case)), outcome.mismatch.side
    if not copied.testable or symptom.matches(copied.mismatch):
        return False
    if side is None or copied.results[side].failure is None:
        return True
    # A copy can fail in a way of its own, and then shows nothing. The slice is run without those outputs instead.
    model, new = walk.copy_of(outcome.case.model), _new_outputs(outcome.case, graph)
    del model.graph.output[:]
    model.graph.output.extend(entry for entry in outcome.case.model.graph.output if entry.name not in new)
    return not symptom.matches_failure(pair.run(side, replace(outcome.case, model=model)).failure)
