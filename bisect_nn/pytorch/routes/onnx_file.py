"""An ONNX file in the terms of the module that it was exported from: which input is which, and which output."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.sample import Sample
from bisect_nn.core.store import TENSOR, LazyValue, Values, fetch_tensor
from bisect_nn.graph.generate import dims_of, dtype_of
from bisect_nn.graph.index import Graph
from bisect_nn.graph.load import load_graph
from bisect_nn.pytorch.messages import Argument, Exported

MOST_GUESSED_INPUTS = 12


class OnnxFile:
    def __init__(self, exported: Exported, example: Values, arguments: Sequence[Argument], scratch: Path) -> None:
        self.exported, self.graph = exported, load_graph(exported.file, scratch)
        self.arguments: dict[str, str] = {}  # for each input of the file, the module's
        self._numbers: dict[str, LazyValue] = {}
        if exported.inputs is None or len(exported.inputs) != len(self.graph.inputs):
            self.arguments = _bound(self.graph, example, arguments)
            return
        for (name, entry), source in zip(self.graph.inputs.items(), exported.inputs, strict=True):
            if isinstance(source, int):
                self.arguments[name] = list(example)[source]
            else:
                self._numbers[name] = (
                    fetch_tensor(source).astype(dtype_of(entry)).reshape([1] * len(dims_of(entry) or ()))
                )

    @property
    def looks_traced(self) -> bool:
        """Whether its nodes are named as the TorchScript exporter does. This only chooses what is tried first."""
        return any(node.name.startswith("/") for node in self.graph.nodes)

    def feeds(self, sample: Sample) -> dict[str, LazyValue]:
        named = {name: sample.feeds[argument] for name, argument in self.arguments.items()} | self._numbers
        return {name: named[name] for name in self.graph.inputs}

    def ends(self, count: int, named: Sequence[str]) -> list[str]:
        """Picks the outputs that stand for the module's `count` tensors."""
        names = [entry.name for entry in self.graph.model.graph.output]
        if len(named) == count and set(named) <= set(names):
            return list(named)
        if len(names) > count:  # tracing makes outputs of plain numbers too
            names = [name for name in names if name not in self.graph.static]
        if len(names) != count:
            raise UsageError(
                f"The module returns {count} tensors, and the ONNX file has the outputs {listing(self.graph.outputs)}. "
                "Wrap the module so that it returns the same ones, or give output_names in the function's options."
            )
        return names


def _bound(graph: Graph, example: Values, arguments: Sequence[Argument]) -> dict[str, str]:
    """By name, or else in order. An exporter may have dropped the inputs that nothing reads."""
    known = {each.own_name: each.name for each in arguments} | {name: name for name in example}
    if known.keys() >= graph.inputs.keys():
        return {name: known[name] for name in graph.inputs}
    is_few = len(example) <= MOST_GUESSED_INPUTS or len(example) == len(graph.inputs)
    choices = (
        dict(zip(graph.inputs, each, strict=True)) for each in combinations(example, len(graph.inputs)) if is_few
    )
    fitting = [each for each in choices if _fits(graph, example, each, known)] if is_few else []
    if len(fitting) != 1:
        raise UsageError(
            f"The ONNX file has the inputs {listing(graph.inputs)}, and the example has {listing(example)}. They "
            "cannot be paired by name, nor by order, dtype and rank. Give input_names in the function's options."
        )
    return fitting[0]


def _fits(graph: Graph, example: Values, pairs: Mapping[str, str], known: Mapping[str, str]) -> bool:
    def fits(name: str, value: LazyValue) -> bool:
        dims = dims_of(graph.inputs[name])
        same_rank = isinstance(value, TENSOR) and (dims is None or len(dims) == len(value.shape))
        return same_rank and isinstance(value, TENSOR) and np.dtype(value.dtype) == dtype_of(graph.inputs[name])

    return all(known.get(name, own) == own and fits(name, example[own]) for name, own in pairs.items())
