"""The bodies of If and Loop nodes that no sample runs. Nothing is known of their values, so they stay in float32."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx

from bisect_nn.core.store import TENSOR, LazyValue, fetch_tensor
from bisect_nn.graph import walk
from bisect_nn.graph.index import Graph
from bisect_nn.onnx_search.probe.telling_inputs import Branch, if_holders

MOVES_VALUES = {"Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather"}


def other_flags(graph: Graph, samples: Sequence[Mapping[str, LazyValue]]) -> Iterator[dict[str, LazyValue]]:
    """The other value of each boolean input that all samples set alike. Exports choose branches with those."""
    for name in samples[0] if if_holders(graph) else ():
        values = [feeds[name] for feeds in samples]
        is_flag = all(isinstance(value, TENSOR) and value.dtype == bool and value.size == 1 for value in values)
        if is_flag and len({fetch_tensor(value).item() for value in values}) == 1:
            yield {name: np.asarray(~fetch_tensor(values[0]))}


def loops_entered(graph: Graph, values: Mapping[str, LazyValue]) -> Iterator[Branch]:
    """The Loop bodies that ran on the sample with these tensors. Each is a branch, since it may run no times."""
    for node in graph.nodes:
        if node.op_type == "Loop" and all(fetch_tensor(values[t]).item() > 0 for t in node.input[:2] if t in values):
            yield node.name, "body"


def untested_nodes(graph: Graph, taken: Collection[Branch]) -> dict[str, str]:
    """The names of the nodes whose values the samples do not show, and why."""
    found: dict[int, str] = {}
    for i, node in enumerate(graph.nodes):
        if node.op_type == "If" and node.input[0] in graph.static - graph.open_conditions:
            continue  # no input can take its other branch
        holders = [n for n in walk.nested_nodes([node]) if n.op_type == "If" or (n is node and n.op_type == "Loop")]
        for holder in holders:
            label, bodies = holder.name or holder.output[0], {a.name: a.g for a in holder.attribute}
            shown = {t for name, body in bodies.items() if (label, name) in taken for t in walk.captures(body)}
            for name in (name for name in bodies if (label, name) not in taken):
                own = set(walk.captures(bodies[name])) - shown - graph.static
                if own or _makes_floats(bodies[name]):
                    which = f"the {name} of '{label}', which no sample runs"
                    found |= dict.fromkeys(graph.descendants([i], graph.operators), f"it follows {which}")
                    found |= dict.fromkeys(_feeding_only(graph, i, own - set(node.input)), f"it feeds only {which}")
                    found[i] = f"it holds {which}"
    return {graph.nodes[i].name: why for i, why in found.items()}


def _makes_floats(body: onnx.GraphProto) -> bool:
    """False for one that only passes on values, as exporters write for a `squeeze`."""
    stored = (*body.initializer, *(attribute.t for node in body.node for attribute in node.attribute))
    computes = any(node.op_type not in {*MOVES_VALUES, "Constant"} for node in body.node)
    return computes or any(tensor.data_type == tensor.FLOAT for tensor in stored)


def _feeding_only(graph: Graph, node: int, captured: Collection[str]) -> set[int]:
    """The nodes whose results reach no output but through these captures of `node`."""
    needed, unneeded = set(graph.outputs), set()
    for i in reversed(range(len(graph.nodes))):
        if needed.isdisjoint(graph.writes[i]):
            unneeded.add(i)
        else:
            needed.update(name for name in graph.reads[i] if i != node or name not in captured)
    return unneeded.intersection(graph.all_ancestors([node]))
