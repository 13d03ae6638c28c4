"""Which tensors of an exported model are the results of which PyTorch module, as a forward hook would save them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import onnx

from bisect_nn.graph.index import Graph

_SCOPES = "pkg.torch.onnx.name_scopes"
_LATER_CALL = re.compile(r"_\d+(?=\.|$)")


def module_results(graph: Graph) -> dict[str, list[str]]:
    """By the names of `named_modules()`: the tensors that a module's nodes make for nodes outside it."""
    inside = [_modules_around(node) for node in graph.nodes]
    results = defaultdict(list)
    for index, modules in enumerate(inside):
        for name in (name for name in graph.writes[index] if name not in graph.static):
            readers = graph.consumers.get(name, ())
            for module in modules:
                if name in graph.output_names or any(module not in inside[reader] for reader in readers):
                    results[module].append(name)
    for module, names in list(results.items()):  # the tracing exporter calls the second run of `relu` `relu_1`
        if (first := _LATER_CALL.sub("", module)) != module and first in results:
            results[first] += names
    return dict(results)


def module_of(node: onnx.NodeProto) -> str:
    return next(reversed(_modules_around(node)), "")


def _modules_around(node: onnx.NodeProto) -> Sequence[str]:
    for entry in node.metadata_props:
        if entry.key == _SCOPES:  # a list as Python prints it, whose last item is the op
            return re.findall(r"'([^']*)'", entry.value)[:-1]
    return list(accumulate(node.name.split("/")[1:-1], _child)) if node.name.startswith("/") else []


def _child(parent: str, part: str) -> str:
    """The tracing exporter writes /layer1/layer1.0/conv1/Conv for a node of layer1.0.conv1."""
    head, dot, numbers = part.rpartition(".")
    return f"{parent}.{numbers}" if dot and f".{parent}".endswith(f".{head}") else f"{parent}.{part}"
