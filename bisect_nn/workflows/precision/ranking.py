"""Ranks the nodes by the harm that each does when it is the only narrow one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from bisect_nn.errors import Stuck
from bisect_nn.graph import walk
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import cut, declare
from bisect_nn.probe.recording import chunks
from bisect_nn.runtimes.spec import Spec
from bisect_nn.tensors.store import TENSOR, Held, fetch_tensor
from bisect_nn.workers.runner import Runner
from bisect_nn.workflows.precision.conversion import ALONE, Conversion, copy_of_node, drop_unused
from bisect_nn.workflows.precision.quality import output_errors, relative_errors
from bisect_nn.workflows.precision.ranges import Recorder
from bisect_nn.workflows.precision.trials import unconverted

# Each costs a run of the float32 model. The others, whose local errors are smaller, rank below them.
MOST_FOLLOWED = 400
_WHICH = "bisect_nn/which"


@dataclass(frozen=True)
class Suspect:
    local_error: float = 0.0  # of its own outputs, as a share of their root mean square
    harm: float = 0.0  # the same, of the model's outputs
    error_alone: float | None = None
    refusal: str | None = None  # what the backend says when it cannot run the narrow node


def suspects(
    conversion: Conversion, values: Mapping[str, Held], spec: Spec, runner: Runner, recorder: Recorder, is_refused: bool
) -> dict[str, Suspect]:
    """`values` are one sample's float32 tensors, and `spec` runs the narrow nodes.

    A node that fails alone counts only if the whole narrow model `is_refused`. Otherwise the cut is to blame.
    """
    graph, wanted = conversion.graph, set(conversion.candidates)
    nodes = [i for i, n in enumerate(graph.nodes) if n.name in wanted and not graph.static.issuperset(graph.writes[i])]
    found, narrow = dict.fromkeys(conversion.candidates, Suspect()), {}
    for part in chunks(graph, nodes):
        for i, outputs in _run_alone(conversion, part, values, spec, runner):
            if isinstance(outputs, str):
                found[graph.nodes[i].name] = Suspect(math.inf, math.inf, refusal=outputs) if is_refused else Suspect()
                continue
            local = max(relative_errors(fetch_tensor(values[t]), fetch_tensor(v))[1] for t, v in outputs.items())
            found[graph.nodes[i].name], narrow[i] = Suspect(local, error_alone=None if local else 0.0), outputs
    erring = sorted(
        (i for i in narrow if found[graph.nodes[i].name].local_error),
        key=lambda i: -found[graph.nodes[i].name].local_error,
    )
    followed = {i: narrow[i] for i in erring[:MOST_FOLLOWED]}
    for i, errors in _follow(graph, followed, values, recorder):
        suspect = found[graph.nodes[i].name]
        error, harm = errors or (None, suspect.local_error)
        found[graph.nodes[i].name] = replace(suspect, harm=harm, error_alone=error)
    return found


def _run_alone(
    conversion: Conversion, nodes: Sequence[int], values: Mapping[str, Held], spec: Spec, runner: Runner
) -> Iterator[tuple[int, dict[str, Held] | str]]:
    """Each node's narrow outputs from exact inputs, all in one compile, or else why the backend refuses it."""
    graph = conversion.graph
    shown = {i: [t for t in graph.used_writes(i) if isinstance(values.get(t), TENSOR)] for i in nodes}
    model = walk.copy_of(graph.model)
    for i in nodes:
        copy = copy_of_node(graph.nodes[i])
        copy.output[:] = [name and name + ALONE for name in copy.output]
        model.graph.node.append(copy)
    doubled = Graph(model, graph.folder)
    pending = [[i for i in nodes if shown[i]]]
    while pending and (part := pending.pop()):
        outputs = {t + ALONE: values[t] for i in part for t in shown[i]}
        case = cut(doubled, {doubled.producer[t] for t in outputs}, {**values, **outputs}, list(outputs))
        try:
            result = runner.run(spec, replace(conversion.convert(Graph(case.model, case.folder), ()), feeds=case.feeds))
        except Stuck as error:
            result = unconverted(error)
        if result.failure is None:
            yield from ((i, {t: result.outputs[t + ALONE] for t in shown[i]}) for i in part)
        elif len(part) == 1:
            if runner.run(spec, case).failure is None:
                yield part[0], result.failure.message
        else:
            by_type = defaultdict(list)
            for i in part:
                by_type[graph.nodes[i].op_type].append(i)
            pending += by_type.values() if len(by_type) > 1 else [part[: len(part) // 2], part[len(part) // 2 :]]


def _follow(
    graph: Graph, narrow: Mapping[int, Mapping[str, Held]], values: Mapping[str, Held], recorder: Recorder
) -> Iterator[tuple[int, tuple[float, float] | None]]:
    """Puts one node's narrow outputs at a time into the float32 model. None where that cannot be done."""
    patches = {
        i: dict(outputs) for i, outputs in narrow.items() if all(_can_replace(v, values[t]) for t, v in outputs.items())
    }
    yield from ((i, None) for i in narrow if i not in patches)
    case = _patchable(graph, patches, values)
    exact = {name: values[name] for name in graph.outputs if name in values}
    can_run = True
    for i in [-1, *patches] if patches else []:
        if not can_run:
            yield i, None
            continue
        with recorder.forgetful_runner() as runner:
            result = runner.run(recorder.specs[0], replace(case, feeds={**case.feeds, _WHICH: np.array(i, np.int32)}))
            if i < 0:  # no patch
                can_run = result.failure is None
            else:
                yield i, (math.inf, math.inf) if result.failure else output_errors(exact, result.outputs)


def _can_replace(narrow: Held, exact: Held) -> bool:
    if not (isinstance(narrow, TENSOR) and isinstance(exact, TENSOR)):
        return False
    return narrow.shape == exact.shape and narrow.dtype == exact.dtype == np.float32


def _patchable(graph: Graph, patches: Mapping[int, Mapping[str, Held]], values: Mapping[str, Held]) -> Case:
    model, feeds = walk.copy_of(graph.model), {name: values[name] for name in graph.inputs}
    body = model.graph
    del body.node[:]
    for i, node in enumerate(graph.nodes):
        body.node.append(node)
        own = patches.get(i, {})
        body.node[-1].output[:] = [f"{name}/exact{ALONE}" if name in own else name for name in node.output]
        body.initializer.append(helper.make_tensor(f"{_WHICH}/{i}", TensorProto.INT32, [], [i]))
        body.node.append(helper.make_node("Equal", [_WHICH, f"{_WHICH}/{i}"], [f"{_WHICH}/is/{i}"]))
        for name, value in own.items():
            body.input.append(declare(name + ALONE, value))
            feeds[name + ALONE] = value
            body.node.append(
                helper.make_node("Where", [f"{_WHICH}/is/{i}", name + ALONE, f"{name}/exact{ALONE}"], [name])
            )
    body.input.append(helper.make_tensor_value_info(_WHICH, TensorProto.INT32, []))
    drop_unused(model)
    return Case(model, feeds, graph.folder)
