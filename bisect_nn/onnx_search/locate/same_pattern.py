"""Finds the other places in a graph that are built like a given set of nodes."""

from collections.abc import Callable, Hashable, Iterable, Mapping

from bisect_nn.core.bisection import Fails
from bisect_nn.core.store import TENSOR, LazyValue
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.onnx_search.probe.prober import Prober


def signature(graph: Graph, node: int, values: Mapping[str, LazyValue]) -> Hashable:
    """A node's op, attributes and dtypes."""
    proto = graph.nodes[node]
    attributes = sorted(attribute.SerializeToString() for attribute in proto.attribute)
    dtypes = []
    for name in (*proto.input, *proto.output):
        literal, value = graph.literal(name), values.get(name)
        dtypes.append(literal.data_type if literal is not None else value.dtype if isinstance(value, TENSOR) else None)
    return proto.op_type, proto.domain, tuple(attributes), tuple(dtypes)


def failing_places(prober: Prober, nodes: Nodes, among: Iterable[int], fails: Fails) -> tuple[Nodes, ...]:
    """`nodes`, and the places like it that fail too, in graph order."""
    others = same_pattern(
        prober.graph, nodes, among, lambda node: signature(prober.graph, node, prober.recording.values)
    )
    return tuple(sorted([nodes, *(place for k, place in enumerate(others) if fails(place, *others[k + 1 : k + 9]))]))


def same_pattern(graph: Graph, nodes: Nodes, among: Iterable[int], kind_of: Callable[[int], Hashable]) -> list[Nodes]:
    """Disjoint sets in `among` with the same kinds of node, and the same wiring."""
    free, found, anchor = set(among) - set(nodes), [], graph.nodes[nodes[-1]].op_type
    for start in sorted(i for i in free if graph.nodes[i].op_type == anchor):
        if start in free and (place := _match(graph, nodes, start, free, kind_of)):
            found.append(place)
            free -= set(place)
    return found


def _match(graph: Graph, nodes: Nodes, start: int, free: set[int], kind_of: Callable[[int], Hashable]) -> Nodes | None:
    """Walks back from the last node, so it finds only sets that all lead into one node."""
    image = {nodes[-1]: start}
    for node in reversed(nodes):
        if image.get(node) not in free or kind_of(node) != kind_of(image[node]):
            return None
        for own, theirs in zip(graph.reads[node], graph.reads[image[node]], strict=False):
            parent, match = graph.producer.get(own), graph.producer.get(theirs, -1)
            if parent in nodes and image.setdefault(parent, match) != match:
                return None
    return tuple(sorted(image.values())) if len(set(image.values())) == len(nodes) else None
