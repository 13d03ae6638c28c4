#!/usr/bin/env python3.7
"""Runs an ONNX model on MindSpore Lite 2.0: run_mindspore_lite.py model.onnx inputs.npz outputs.npz

It needs Python 3.7 with mindspore-lite, onnx and numpy. Point the first line at that interpreter.
"""

import os
import sys
import tempfile

import mindspore_lite as lite
import numpy as np
import onnx
from onnx import helper


def prepare(model, feeds):
    """The converter needs static input shapes, and a Conv's defaults spelled out."""
    ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    for entry in model.graph.input:
        if entry.name in feeds:
            shape = feeds[entry.name].shape
            entry.CopyFrom(helper.make_tensor_value_info(entry.name, entry.type.tensor_type.elem_type, shape))
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"node_{index}"
        if node.op_type == "Conv":
            ones = [1] * (ranks.get(node.input[1], 4) - 2)
            given = {attribute.name for attribute in node.attribute}
            defaults = {"strides": ones, "dilations": ones, "group": 1}
            node.attribute.extend(helper.make_attribute(k, v) for k, v in defaults.items() if k not in given)


def convert(model, folder):
    source = os.path.join(folder, "model.onnx")
    onnx.save(model, source)
    converter = lite.Converter()
    converter.save_type = lite.ModelType.MINDIR_LITE
    # Without this, 4-D inputs become NHWC while they still report NCHW.
    converter.input_format = lite.Format.NCHW
    converter.convert(lite.FmkType.ONNX, source, os.path.join(folder, "model"))
    return os.path.join(folder, "model.ms")


def main(model_path, inputs_path, outputs_path):
    model, feeds = onnx.load(model_path), dict(np.load(inputs_path))
    prepare(model, feeds)
    runtime, context = lite.Model(), lite.Context()
    context.target = ["cpu"]
    with tempfile.TemporaryDirectory() as folder:
        runtime.build_from_file(convert(model, folder), lite.ModelType.MINDIR_LITE, context)
    inputs = runtime.get_inputs()
    for tensor in inputs:
        value = feeds[tensor.name]
        tensor.set_data_from_numpy(np.ascontiguousarray(value, tensor.dtype.name.lower()))
    results = [tensor.get_data_to_numpy() for tensor in runtime.predict(inputs)]
    outputs = {}
    for k, entry in enumerate(model.graph.output):
        is_index = entry.type.tensor_type.elem_type == onnx.TensorProto.INT64  # computed in 32 bits
        outputs[entry.name] = results[k].astype(np.int64) if is_index else results[k]
    np.savez(outputs_path, **outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
