"""Shows the tensors that a later op ignores on a sample, and no others, so that what makes them is still fused."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from bisect_nn.core.errors import Stuck
from bisect_nn.core.store import TENSOR, Values, fetch_tensor
from bisect_nn.core.tolerance import is_float, is_uniform
from bisect_nn.graph import walk
from bisect_nn.graph.index import Graph
from bisect_nn.graph.slicing import untyped
from bisect_nn.onnx_search.probe.pair import Pair

_MAY_IGNORE = {"Where", "Mul", "Max", "Min", "Clip", "Relu"}


def masked_on(graph: Graph, feeds: Values, pair: Pair) -> list[str]:
    with suppress(Stuck):
        if not graph.random and any(node.op_type in _MAY_IGNORE for node in graph.nodes):
            return masked_tensors(graph, pair.believed.record(graph, feeds, pair.runner).values)
    return []


def masked_tensors(graph: Graph, values: Values) -> list[str]:
    """Those whose reader gives one value throughout, or another of its operands. `values` has every tensor of a run."""
    readers = (i for i in sorted(graph.ops_leading_to(graph.outputs)) if graph.nodes[i].op_type in _MAY_IGNORE)
    return list(dict.fromkeys(name for i in readers for name in _ignored_by(graph, i, values)))


def _ignored_by(graph: Graph, node: int, values: Values) -> Iterator[str]:
    computed = [name for name in graph.reads[node] if name in graph.producer and name not in graph.static]
    if not computed or not isinstance(held := values.get(graph.writes[node][0]), TENSOR) or not is_float(held.dtype):
        return
    result = fetch_tensor(held)
    shaped = (name for name in graph.reads[node] if getattr(values.get(name), "shape", None) == result.shape)
    taken = [name for name in shaped if graph.reads[node][1:] and np.array_equal(fetch_tensor(values[name]), result)]
    for name in computed if taken or is_uniform(result) else ():
        is_data = isinstance(value := values.get(name), TENSOR) and is_float(value.dtype) and not is_uniform(value)
        if is_data and name not in taken and name not in graph.output_names:
            yield name


def showing(graph: Graph, names: Sequence[str]) -> Graph:
    model = walk.copy_of(graph.model)
    model.graph.output.extend(map(untyped, names))
    return Graph(model, graph.folder)
