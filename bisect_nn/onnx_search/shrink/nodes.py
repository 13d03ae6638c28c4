"""Leaves out of a node what does not matter: attributes, optional inputs, run-time operands and an unusual dtype."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph import edit, ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.slicing import add_constant
from bisect_nn.onnx_search.shrink.problem import Problem


def drop_attributes(problem: Problem) -> None:
    optional = [each for each in edit.optional_attributes(problem.case) if not _picks_the_algorithm(problem, each)]
    if len(optional) > 2 and problem.attempt([edit.without_attributes(problem.case, optional)]):
        return
    problem.attempt_each(partial(_without, attribute) for attribute in optional)


def _without(attribute: tuple[int, str], case: Case) -> list[Case | None]:
    return [edit.without_attributes(case, [attribute])]


def _picks_the_algorithm(problem: Problem, attribute: tuple[int, str]) -> bool:
    """Under another mode a wrong result is another bug, or the same one at some sizes only."""
    index, name = attribute
    is_mode = any(
        a.name == name and a.type == onnx.AttributeProto.STRING for a in problem.case.model.graph.node[index].attribute
    )
    if not is_mode or name == "auto_pad" or not problem.best.differs:
        return False
    case = edit.without_attributes(problem.case, [attribute])
    if case is None or not problem.runs(case):
        return True
    results = zip(problem.run_quickly(problem.case), problem.run_quickly(case), strict=True)
    return any(before.failure or compare_all(before.outputs, after.outputs, EXACT) for before, after in results)


def needed_attributes(problem: Problem) -> set[tuple[str, str]]:
    """The op and name of each that `drop_attributes` has left, since the case runs without it and loses the fault."""
    case = problem.case
    return {
        (case.model.graph.node[index].op_type, name)
        for index, name in edit.optional_attributes(case)
        if not _picks_the_algorithm(problem, (index, name))
        and any(each and problem.runs(each) for each in _without((index, name), case))
    }


def without_each(attributes: Collection[tuple[str, str]], case: Case) -> Iterator[Case | None]:
    for index, name in edit.optional_attributes(case):
        if (case.model.graph.node[index].op_type, name) in attributes:
            yield edit.without_attributes(case, [(index, name)])


def drop_optional_inputs(problem: Problem) -> None:
    case = problem.case
    given = {*case.feeds, *(tensor.name for tensor in case.model.graph.initializer)}
    slots = [
        (index, slot)
        for index, node in enumerate(case.model.graph.node)
        for slot, name in reversed(list(enumerate(node.input)))
        if name in given and ops.is_optional_input(node, slot, case.model)
    ]
    problem.attempt_each(partial(_without_input, index, slot) for index, slot in slots)


def _without_input(index: int, slot: int, case: Case) -> list[Case | None]:
    try:
        gs.logger.G_LOGGER.severity = gs.logger.G_LOGGER.ERROR  # it warns on stdout of each dtype that NumPy lacks
        graph = gs.import_onnx(walk.copy_of(case.model))
        inputs = graph.nodes[index].inputs
        inputs[slot] = gs.Variable.empty()
        while inputs and inputs[-1].is_empty():
            inputs.pop()
        model = gs.export_onnx(graph.cleanup(remove_unused_graph_inputs=True), ir_version=case.model.ir_version)
    except Exception:  # graphsurgeon cannot hold every model, and a candidate can be done without
        return []
    for field in "producer_name", "producer_version", "doc_string":
        model.ClearField(field)
    is_whole = len(model.graph.node) == len(case.model.graph.node)
    return [edit.rebuilt(model, case.feeds, case, keeps_dynamic=True)] if is_whole else []


def freeze_integer_inputs(problem: Problem) -> None:
    case = problem.case
    names = [
        name
        for name, value in case.feeds.items()
        if isinstance(value, np.ndarray) and value.dtype == np.int64 and any(slot for _, slot in edit.uses(case, name))
    ]
    problem.attempt_each(partial(_frozen, name) for name in names)


def _frozen(name: str, case: Case) -> list[Case | None]:
    model, feeds = walk.copy_of(case.model), dict(case.feeds)
    model.graph.input.remove(next(entry for entry in model.graph.input if entry.name == name))
    add_constant(model, name, np.asarray(feeds.pop(name)))
    return [edit.rebuilt(model, feeds, case, keeps_dynamic=True)] if feeds else []


def prefer_float32(problem: Problem) -> None:
    case, arrays = problem.case, edit.arrays_of(problem.case)
    data = [arrays[node.input[0]].dtype for node in case.operators if node.input and node.input[0] in arrays]
    if data and data[0].kind not in "OUS" and (wide := edit.retyped(case, lambda dtype: dtype == data[0], np.float32)):
        problem.attempt([edit.rebuilt(wide.model, wide.feeds, case, keeps_dynamic=True)])
