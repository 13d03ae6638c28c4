"""Wraps a model so that some of its inputs and outputs travel as float32."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from bisect_nn.graph import walk

_SUFFIX = "/bisect_nn/float32"
Run = Callable[[dict[str, Any]], list[Any]]


def with_float32_ends(
    original: onnx.ModelProto, types: Mapping[str, str]
) -> tuple[onnx.ModelProto, Callable[[Run, dict[str, Any]], list[Any]]]:
    """`types` gives ONNX's type name for each such end. Returns the model, and how to call a run of it."""
    model, elements = walk.copy_of(original), {name: TensorProto.DataType.Value(t.upper()) for name, t in types.items()}
    graph = model.graph
    for entry in (entry for entry in graph.input if entry.name in types):
        graph.node.insert(0, helper.make_node("Cast", [entry.name + _SUFFIX], [entry.name], to=elements[entry.name]))
        entry.name += _SUFFIX
        entry.type.tensor_type.elem_type = TensorProto.FLOAT
    for entry in (entry for entry in graph.output if entry.name in types):
        graph.node.append(helper.make_node("Cast", [entry.name], [f"{entry.name}{_SUFFIX}/out"], to=TensorProto.FLOAT))
        entry.CopyFrom(onnx.ValueInfoProto(name=graph.node[-1].output[0]))

    def call(run: Run, feeds: dict[str, Any]) -> list[Any]:
        own = {name: value for name, value in feeds.items() if name not in types}
        own |= {name + _SUFFIX: value.astype(np.float32) for name, value in feeds.items() if name in types}
        return [
            value.astype(helper.tensor_dtype_to_np_dtype(elements[entry.name])) if entry.name in types else value
            for entry, value in zip(original.graph.output, run(own), strict=True)
        ]

    return model, call
