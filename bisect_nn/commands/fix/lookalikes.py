"""Finds the places that are built like a faulty one, and whose values in the recorded run may have hidden the fault."""

from collections.abc import Hashable, Iterator

import numpy as np

from bisect_nn.commands.fix.known import Knowledge
from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor, identity
from bisect_nn.core.tolerance import is_blank, is_float, widened
from bisect_nn.graph.index import Nodes
from bisect_nn.graph.weights import INLINE_BYTES
from bisect_nn.onnx_search.locate.same_pattern import same_pattern, signature


def dormant_places(knowledge: Knowledge, faulty: Nodes) -> Iterator[tuple[Nodes, dict[str, LazyValue]]]:
    """Each comes with other values: the numbers that showed the fault where they fit, or else some from their range."""
    graph, rng = knowledge.graph, np.random.default_rng(0)
    shown = [np.where(np.isfinite(widened(x)), x, np.zeros_like(x)) for x in _float_inputs(knowledge, faulty).values()]
    numbers = np.concatenate([[0], *(widened(each).ravel() for each in shown)])
    for place in same_pattern(graph, faulty, graph.operators, lambda node: graph.nodes[node].op_type):
        own = _float_inputs(knowledge, place)
        if own and [(x.shape, x.dtype) for x in own.values()] == [(x.shape, x.dtype) for x in shown]:
            yield place, dict(zip(own, shown, strict=True))
        elif flat := {name: value for name, value in own.items() if _is_flat(value)}:
            low, high = numbers.min(), numbers.max()
            yield place, {name: rng.uniform(low, high, value.shape).astype(value.dtype) for name, value in flat.items()}


def _float_inputs(knowledge: Knowledge, place: Nodes) -> dict[str, np.ndarray]:
    graph = knowledge.graph
    names = (name for i in place for name in graph.reads[i] if graph.producer.get(name) not in place)
    held = {name: knowledge.values.get(name) for name in names if name not in graph.static}
    return {name: fetch_tensor(v) for name, v in held.items() if isinstance(v, TENSOR) and v.size and is_float(v.dtype)}


def _is_flat(value: np.ndarray) -> bool:
    """Whether it is one value throughout, or along some axis."""
    return is_blank(value) or any((value == value.take([0], k)).all() for k, n in enumerate(value.shape) if n > 1)


def form_of(knowledge: Knowledge, node: int) -> Hashable:
    """Equal for nodes that differ only in their names, their data and their large weights."""
    graph = knowledge.graph

    def operand(name: str) -> Hashable:
        value = knowledge.held(name) if name else None
        if not isinstance(value, TENSOR):
            return name
        is_fixed = name in graph.static
        return value.shape, is_fixed, is_fixed and value.nbytes <= INLINE_BYTES and identity(fetch_tensor(value))

    proto = graph.nodes[node]
    used = tuple(name in graph.used_writes(node) for name in proto.output)
    return signature(graph, node, knowledge.values), tuple(map(operand, proto.input)), used
