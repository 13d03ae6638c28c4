"""Reduces the bodies of If, Loop and Scan, for a fault that needs the control flow around it."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import onnx

from bisect_nn.core.errors import UsageError
from bisect_nn.core.store import TENSOR, LazyValue, fetch, fetch_tensor
from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph import edit, walk
from bisect_nn.graph.bodies import bodies
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import untyped
from bisect_nn.onnx_search.shrink import body_edits
from bisect_nn.onnx_search.shrink.body_edits import InnerValues, name_of
from bisect_nn.onnx_search.shrink.problem import Problem


def reduce_bodies(problem: Problem) -> None:
    if not _owners(problem.case):
        return
    problem.attempt_each(partial(_with_few_trips, name_of(n)) for n in _owners(problem.case) if n.op_type == "Loop")
    _empty_bodies(problem)
    _drop_outputs(problem)
    inner_ifs = [name_of(node) for node in _inner_nodes(problem.case) if node.op_type == "If"]
    problem.attempt_each(partial(_inlined, problem, name) for name in inner_ifs)
    _remove_nodes(problem, bypass=False)
    _drop_outputs(problem)
    _remove_nodes(problem, bypass=True)
    problem.attempt([body_edits.with_constants_outside(problem.case)])


def _owners(case: Case) -> list[onnx.NodeProto]:
    return [node for node in walk.nested_nodes(case.model.graph.node) if node.op_type in ("If", "Loop", "Scan")]


def _inner_nodes(case: Case) -> Iterator[onnx.NodeProto]:
    for body in (body for node in case.model.graph.node for body in walk.subgraphs(node)):
        yield from walk.nested_nodes(body.node)


def _with_few_trips(name: str, case: Case) -> Iterator[Case | None]:
    for loop in (node for node in _owners(case) if name_of(node) == name):
        most = edit.trips_of(loop, case)
        yield from (body_edits.with_trips(name, trips, case) for trips in (2, 4) if trips + 1 < most)


def _drop_outputs(problem: Problem) -> None:
    names = dict.fromkeys([*problem.case.outputs, *(name for node in _owners(problem.case) for name in node.output)])
    problem.attempt_each(partial(body_edits.without_output, name) for name in names if name)


def _inlined(problem: Problem, name: str, case: Case) -> Iterator[Case]:
    """Wrong results come from the branch that ran, so only that one may take the If's place."""
    for inlined in filter(None, (body_edits.with_branch_inlined(name, branch, case) for branch in (0, 1))):
        if problem.runs(inlined):
            runs = zip(problem.run_quickly(case), problem.run_quickly(inlined), strict=True)
            if not problem.best.differs or any(not compare_all(old.outputs, new.outputs, EXACT) for old, new in runs):
                yield inlined


def _empty_bodies(problem: Problem) -> None:
    """All at once, and then one by one. What is left should run, since only that shows later edits to be valid."""
    case, names = problem.case, set(_removable(problem.case))
    if names:
        values, needed = _inner_values(problem), _ending_loops(case)
        idle = [branch for _, branch in _idle_branches(case)]
        groups = [{name_of(node) for node in body.node} for body in (*idle, *edit.graphs(case.model)[1:])]
        groups = [group - needed for group in (set().union(*groups), *groups) if group & names]
        problem.attempt_each(partial(body_edits.without_nodes, group, values, False) for group in groups)
    for flipped in with_idle_branches_taken(problem.case):
        if not _idle_branches(flipped):
            problem.attempt([flipped])


def _idle_branches(case: Case) -> list[tuple[str, onnx.GraphProto]]:
    """Of the outermost Ifs whose condition is given, each branch that computes something and does not run."""
    ifs = [node for node in case.model.graph.node if node.op_type == "If"]
    arrays = edit.arrays_of(case) if ifs else {}
    return [
        (node.input[0], branch.g)
        for node in ifs
        for branch in node.attribute
        if node.input[0] in arrays and (branch.name == "then_branch") != arrays[node.input[0]].all()
        if any(inner.op_type not in ("Identity", "Constant") for inner in branch.g.node)
    ]


def with_idle_branches_taken(case: Case) -> list[Case]:
    conditions = dict.fromkeys(name for name, _ in _idle_branches(case))
    flipped = (edit.with_arrays(case, {name: np.array(~edit.arrays_of(case)[name])}) for name in conditions)
    return list(filter(None, flipped))


def _remove_nodes(problem: Problem, bypass: bool) -> None:
    """In ever shorter runs."""
    if not (names := _removable(problem.case)):
        return
    values, length = _inner_values(problem), len(names) + 1
    while length > 1:
        names = _removable(problem.case)
        length = max(1, min(length, len(names)) // 2)
        runs = (set(names[k : k + length]) for k in range(0, len(names), length))
        problem.attempt_each(partial(body_edits.without_nodes, run, values, bypass) for run in runs)


def _removable(case: Case) -> list[str]:
    """Not constants, which go with their readers, nor the copies that end a body, nor what ends a loop."""
    ends = {entry.name for graph in edit.graphs(case.model) for entry in graph.output}
    needed = _ending_loops(case)
    return [
        name_of(node)
        for node in _inner_nodes(case)
        if node.op_type != "Constant" and not (node.op_type == "Identity" and name_of(node) in ends)
        if name_of(node) not in needed
    ]


def _ending_loops(case: Case) -> set[str]:
    needed = {name for loop in edit.open_loops(case) for name in _behind_condition(loop)}
    return {name_of(node) for node in _inner_nodes(case) if not needed.isdisjoint(node.output)}


def _behind_condition(loop: onnx.NodeProto) -> set[str]:
    """All that a loop's condition depends on, in this iteration or an earlier one."""
    (body,) = walk.subgraphs(loop)
    sources = {state.name: [end.name] for state, end in zip(body.input[1:], body.output, strict=False)}
    for node in walk.nested_nodes(body.node):
        ends = [entry.name for inner in walk.subgraphs(node) for entry in inner.output]
        sources |= {name: [*walk.reads(node), *ends] for name in node.output}
    queue = [body.output[0].name]
    for name in queue:
        queue += sources.pop(name, [])
    return set(queue)


def _inner_values(problem: Problem) -> InnerValues:
    values = InnerValues()
    _record(problem, Graph(problem.case.model, problem.case.folder), problem.case.feeds, values)
    return values


def _record(problem: Problem, graph: Graph, feeds: Mapping[str, LazyValue], values: InnerValues) -> None:
    """Runs the graph with every tensor exposed, and then each of its bodies on its own."""
    model = walk.copy_of(graph.model)
    del model.graph.output[:]
    model.graph.output.extend(map(untyped, graph.producer))
    for dim in (dim for entry in model.graph.input for dim in entry.type.tensor_type.shape.dim):
        dim.Clear()  # with exact sizes, an optimiser can find fault with a branch that never runs
    results = problem.run_in_time(Case(model, feeds, graph.folder)) if graph.producer else []
    seen = {**feeds, **next((result.outputs for result in results or () if not result.failure), {})}
    values.arrays |= {name: fetch_tensor(value) for name, value in seen.items() if isinstance(value, TENSOR)}
    values.static |= graph.static
    for index, node in enumerate(graph.nodes):
        with suppress(UsageError, KeyError):  # a body that cannot stand alone, or whose inputs are not known
            opened = bodies(graph, index, seen, lambda _: None) if walk.subgraphs(node) else ()
            for body, fed in itertools.islice(opened, 2):
                _record(problem, body, {name: fetch(value) for name, value in fed.items()}, values)
        for branch in walk.subgraphs(node) if node.op_type == "If" else ():  # one that did not run may be unable to
            for entry, outer in zip(branch.output, node.output, strict=False):
                if outer in values.arrays:
                    values.arrays.setdefault(entry.name, values.arrays[outer])
