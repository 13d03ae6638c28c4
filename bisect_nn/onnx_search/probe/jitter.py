"""Rewrites a model so that each rounding op errs a little, differently on each run."""

import zlib
from collections.abc import Mapping

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from bisect_nn.core.store import TENSOR, LazyValue
from bisect_nn.graph import ops, walk
from bisect_nn.graph.case import Case
from bisect_nn.search.rounding import SWAY

JITTER: dict[int, float] = {helper.np_dtype_to_tensor_dtype(np.dtype(name)): sway for name, sway in SWAY.items()}
ABSOLUTE_JITTER = 4e-7


def jittered(case: Case, values: Mapping[str, LazyValue]) -> Case | None:
    """None when nothing in the case rounds. `values` gives the types that inference cannot."""
    model = onnx.inliner.inline_local_functions(case.model) if case.model.functions else walk.copy_of(case.model)
    types = _types(model)
    for node in model.graph.node:
        for name in (*node.input, *node.output):
            if isinstance(value := values.get(name), TENSOR):
                types[name] = helper.np_dtype_to_tensor_dtype(value.dtype)
    if not walk.opset_of(model) > 1:
        model.opset_import.append(helper.make_opsetid("", 13))
    rewriter = _Rewriter(types)
    rewriter.rewrite(model.graph, is_body=False)
    return Case(model, case.feeds, case.folder) if rewriter.count else None


def narrows(node: onnx.NodeProto, types: Mapping[str, int]) -> bool:
    """Whether it casts to a coarser float. The model spells that rounding out, so only a tie may fall either way."""
    if node.op_type not in ("Cast", "CastLike"):
        return False
    return JITTER.get(types.get(node.output[0], 0), 0) > JITTER.get(types.get(node.input[0], 0), 1)


def _types(model: onnx.ModelProto) -> dict[str, int]:
    try:
        inferred = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError:
        inferred = model.graph
    graphs = [inferred, *(body for node in walk.nested_nodes(inferred.node) for body in walk.subgraphs(node))]
    types = {e.name: e.type.tensor_type.elem_type for g in graphs for e in (*g.input, *g.value_info, *g.output)}
    return types | {tensor.name: tensor.data_type for g in graphs for tensor in g.initializer}


class _Rewriter:
    def __init__(self, types: dict[str, int]) -> None:
        self.types, self.count = types, 0

    def rewrite(self, graph: onnx.GraphProto, is_body: bool) -> None:
        read = {name for node in graph.node for name in walk.reads(node)}
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            for body in walk.subgraphs(node):
                self.rewrite(body, is_body=True)
            # An error in a sum or a division is as if the input had been slightly different.
            slot = 0 if narrows(node, self.types) or node.op_type in ops.ACCUMULATING else ops.tie_operand(node)
            if slot is not None and slot < len(node.input) and self.types.get(node.input[slot]) in JITTER:
                source, element = node.input[slot], self.types[node.input[slot]]
                node.input[slot] = self._fresh()
                is_sum = node.op_type in ops.ACCUMULATING  # which a good kernel does in float32 at least
                size = min(JITTER[element], JITTER[TensorProto.FLOAT]) if is_sum else JITTER[element]
                nodes += self._shake(source, node.input[slot], element, size, 0)
            nodes.append(node)
            for k, name in enumerate(node.output):
                element = self.types.get(name, 0)
                # The tolerance already allows for the rounding of a final result.
                if element in JITTER and (name in read or is_body) and node.op_type in ops.ROUNDING:
                    node.output[k] = self._fresh()
                    absolute = ABSOLUTE_JITTER * (node.op_type in ops.SATURATING and element != TensorProto.DOUBLE)
                    nodes += self._shake(node.output[k], name, element, JITTER[element], absolute)
        walk.set_nodes(graph, nodes)

    def _fresh(self) -> str:
        self.count += 1
        return f"bisect_nn/jitter/{self.count}"

    def _shake(self, source: str, target: str, element: int, size: float, absolute: float) -> list[onnx.NodeProto]:
        nodes: list[onnx.NodeProto] = []

        def op(op_type: str, *inputs: str, **attributes: object) -> str:
            nodes.append(helper.make_node(op_type, inputs, [self._fresh()], **attributes))  # type: ignore[arg-type]
            return nodes[-1].output[0]

        def noise(like: str, bound: float) -> str:
            seed = float(zlib.crc32(str(self.count).encode()) % (1 << 24))
            return op("RandomUniformLike", like, low=-bound, high=bound, seed=seed)

        wide = TensorProto.DOUBLE if element == TensorProto.DOUBLE else TensorProto.FLOAT
        x = source if wide == element else op("Cast", source, to=wide)
        one = op("Constant", value=numpy_helper.from_array(np.ones((), helper.tensor_dtype_to_np_dtype(wide))))
        shaken = op("Mul", x, op("Add", noise(x, size), one))
        if absolute:
            shaken = op("Add", shaken, noise(x, absolute))
        if wide != element:
            op("Cast", shaken, to=element)
        nodes[-1].output[0] = target
        return nodes
