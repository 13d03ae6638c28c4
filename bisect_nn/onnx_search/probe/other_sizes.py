"""Asks a runtime which other sizes an ONNX model takes. It may run a size that the model has no answer for."""

import numpy as np
import onnx
from onnx import helper

from bisect_nn.backends.spec import Spec
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import Values, fetch_tensor
from bisect_nn.core.tolerance import has_numbers
from bisect_nn.graph import ops
from bisect_nn.graph.case import AtAnyShape
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import cannot_grow, open_dims
from bisect_nn.graph.slicing import SHAPE_OF, showing_shapes, whole
from bisect_nn.search.sizes import Sizer
from bisect_nn.search.values import time_limit
from bisect_nn.workers.runner import Runner


def other_sizes(graph: Graph, sample: Sample, runner: Runner, spec: Spec, most: int = 6) -> list[Sample]:
    """Resizes `sample`, as far as `spec` runs that, with numbers in the outputs and no window that overhangs."""
    if not (dims := open_dims(graph, sample)):
        return []
    windows = [node for node in graph.nodes if node.op_type in ops.WINDOWED]
    shown = {name for node in windows for name in node.input[:2] if name}
    model = showing_shapes(whole(graph, sample.feeds), shown).model
    given = runner.run(spec, AtAnyShape(model, sample.feeds, graph.folder), remember=False)
    if given.failure:
        return []

    def flaws(outputs: Values) -> set[str]:
        empty = {name for name in graph.outputs if not has_numbers(outputs[name])}
        return empty | {node.output[0] for node in windows if _overhangs(node, outputs)}

    timeout, known_flaws = min(runner.timeout, time_limit(given.seconds[0])), flaws(given.outputs)

    def takes(other: Sample) -> bool:
        result = runner.run(spec, AtAnyShape(model, other.feeds, graph.folder), timeout=timeout, remember=False)
        return not result.failure and flaws(result.outputs) <= known_flaws

    return list(Sizer(sample, dims, takes, cannot_grow(graph)).samples(most))


def _overhangs(node: onnx.NodeProto, outputs: Values) -> bool:
    def shape(name: str) -> list[int]:
        return fetch_tensor(outputs[name + SHAPE_OF]).tolist()

    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    sides = np.array(shape(node.input[0])[2:])
    kernel = np.array(given.get("kernel_shape") or (shape(node.input[1])[2:] if node.input[1:] else 1))
    if given.get("auto_pad", b"").startswith(b"SAME") or not sides.size:
        return False
    padding = np.reshape(given.get("pads") or [0, 0], (2, -1)).sum(0)
    return bool((sides + padding < (kernel - 1) * np.array(given.get("dilations") or 1) + 1).any())
