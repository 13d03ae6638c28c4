"""A cut makes outputs of tensors that its own nodes read too. A fault that needs that is not the user's."""

from onnx import helper

from bisect_nn.graph import walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.probe.pair import Outcome, Pair
from bisect_nn.probe.symptom import Symptom, names_in


def with_new_outputs_copied(case: Case, graph: Graph) -> Case:
    """Each such tensor then has one more reader, as it has in `graph`. The same case when there is none."""
    read = {name for node in case.model.graph.node for name in walk.reads(node)}
    new = read.intersection(case.outputs) - graph.output_names
    if not new:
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
    return copied.testable and not Symptom.of(outcome.mismatch, names_in(case)).matches(copied.mismatch)
