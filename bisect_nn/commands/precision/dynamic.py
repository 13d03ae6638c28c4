"""Dynamic int8 models: weights are stored in 8 bits, and each activation's range is found as the model runs."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from bisect_nn.commands.precision.conversion import TOOLS, drop_unused, original_name, rename_reads
from bisect_nn.commands.precision.int8 import Int8, Int8Recipe
from bisect_nn.commands.precision.ranges import Ranges
from bisect_nn.graph import walk, weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph

_WEIGHT_SLOTS = {"Conv": 1, "Gather": 0, "Gemm": 1, "LSTM": 1, "MatMul": 1}


class DynamicInt8(Int8):
    """Dynamic int8. No node's form depends on its neighbours, so each is quantised once, and trials join them."""

    def __init__(self, graph: Graph, ranges: Ranges, recipe: Int8Recipe) -> None:
        super().__init__(graph, ranges, recipe)
        self._pieces: dict[str, onnx.GraphProto] = {}
        for node in graph.nodes:
            if node.op_type in _WEIGHT_SLOTS and node.input[_WEIGHT_SLOTS[node.op_type]] in ranges.weights:
                self.offer(node.name, _obstacle(node))

    def arguments(self, keep: Collection[str], folder: Path) -> dict[str, Any]:
        excluded = TOOLS.dynamic_exclusions(node for node in self.graph.nodes if node.name in keep)
        return {"nodes_to_exclude": excluded, **self._settings}

    @property
    def _settings(self) -> dict[str, bool]:
        return {"per_channel": self.recipe.per_channel, "reduce_range": self.recipe.reduce_range}

    def quantises(self, node: onnx.NodeProto, tensor: str, role: str) -> bool:
        return role != "output" and tensor in node.input[: 2 + (node.op_type == "LSTM")]

    def convert(self, graph: Graph, keep: Collection[str]) -> Case:
        model, narrow = walk.copy_of(graph.model), set(self.candidates) - set(keep)
        nodes, stored = [], dict[str, TensorProto]()
        for node in graph.nodes:
            if node.name not in narrow:
                nodes.append(node)
                continue
            if node.name not in self._pieces:
                self._pieces[node.name] = self._quantise(node.name)
            piece = onnx.GraphProto(node=self._pieces[node.name].node)
            renamed = {original_name(name): name for name in node.output}
            for inner in piece.node:
                inner.output[:] = [renamed.get(name, name) for name in inner.output]
            nodes += piece.node
            stored |= {tensor.name: tensor for tensor in self._pieces[node.name].initializer}
        walk.set_nodes(model.graph, nodes)
        model.graph.initializer.extend(stored.values())
        drop_unused(model)
        for domain in {node.domain for node in nodes} - {"", *(entry.domain for entry in model.opset_import)}:
            model.opset_import.append(helper.make_opsetid(domain, 1))
        return Case(model, {}, graph.folder)

    def _quantise(self, name: str) -> onnx.GraphProto:
        """Its new weights are named for their contents, so that nodes that shared a weight still do."""
        graph = self.graph
        node = next(node for node in graph.nodes if node.name == name)
        reads, writes = walk.reads(node), list(filter(None, node.output))

        def declared(tensor: str) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(tensor, TensorProto.FLOAT if tensor in self._ranges else 0, None)

        fed = [declared(tensor) for tensor in reads if tensor not in graph.initializers]
        own = [graph.initializers[tensor] for tensor in reads if tensor in graph.initializers]
        alone = helper.make_graph([node], name, fed, list(map(declared, writes)), own)
        model = helper.make_model(alone, ir_version=graph.model.ir_version, opset_imports=graph.model.opset_import)
        model = TOOLS.dynamically_quantised(weights.with_weights(model, graph.folder), **self._settings)
        piece, renamed = model.graph, {}
        for tensor in piece.initializer:
            digest = hashlib.sha1(tensor.SerializeToString()).hexdigest()[:8]
            renamed[tensor.name] = f"{tensor.name}_{digest}"
            tensor.name = renamed[tensor.name]
        renamed |= {t: f"{name}/{t}" for inner in piece.node for t in inner.output if t and t not in writes}
        for k, inner in enumerate(piece.node):
            rename_reads(inner, renamed)
            inner.output[:] = [renamed.get(tensor, tensor) for tensor in inner.output]
            inner.name = f"{name}/{inner.op_type}_{k}"
        walk.set_nodes(piece, Graph(model, graph.folder).nodes)
        return weights.spill(model, graph.folder / "dynamic.bin").graph


def _obstacle(node: onnx.NodeProto) -> str | None:
    plain = {"alpha": 1, "beta": 1, "transA": 0} if node.op_type == "Gemm" else {}
    odd = [a.name for a in node.attribute if a.name in plain and helper.get_attribute_value(a) != plain[a.name]]
    return f"the quantiser takes no Gemm with {odd[0]}" if odd else None
