"""The calls into MindSpore Lite. Each function stands alone, since its source goes into `repro.py`.

Those that `in_process` is given run under the user's interpreter, which may be Python 3.7 without onnx.
"""

import inspect
import os
import re
import signal
import subprocess
import textwrap
from typing import Any


def spell_out_convs(model: Any) -> Any:
    """Write out each Conv's defaults, without which the converter fails. Returns whether any were missing."""
    import onnx

    ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    ranks.update({entry.name: len(entry.type.tensor_type.shape.dim) for entry in model.graph.input})
    changed = False
    for node in model.graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            given = {attribute.name: attribute for attribute in node.attribute}
            rank = len(given["kernel_shape"].ints) if "kernel_shape" in given else ranks.get(node.input[1], 2) - 2
            for key, value in {"strides": [1] * rank, "dilations": [1] * rank, "group": 1}.items():
                if value and key not in given:
                    node.attribute.append(onnx.helper.make_attribute(key, value))
                    changed = True
    return changed


def fit_ends(model: Any, shapes: Any) -> Any:
    """Give the model static and used inputs, distinct outputs, and at least one kernel, as the runtime needs.

    Returns, for each original output, the input or output that holds it now, and its type.
    """
    import onnx

    def reads(graph: Any) -> Any:
        bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        own = {name for node in graph.node for name in node.input} | {entry.name for entry in graph.output}
        return own.union(*map(reads, bodies))

    graph, wanted = model.graph, []
    typed = onnx.shape_inference.infer_shapes(model).graph
    kinds = {entry.name: entry.type.tensor_type.elem_type for entry in (*typed.input, *typed.value_info, *typed.output)}
    origin, holder = {name: name for name in shapes}, {name: name for name in shapes}
    for index, node in enumerate(graph.node):
        node.name = node.name or f"{node.op_type}_unnamed_{index}"
        keeps_type = node.op_type == "Cast" and kinds.get(node.input[0], -1) == kinds.get(node.output[0])
        if keeps_type or (node.op_type in ("Identity", "Dropout") and len(node.output) == 1):  # the converter drops it
            origin[node.output[0]] = origin.get(node.input[0], node.input[0])
    for entry in list(graph.output):
        root = origin.get(entry.name, entry.name)
        wanted.append((holder.get(root, entry.name), entry.type.tensor_type.elem_type))
        if root in holder:
            graph.output.remove(entry)
        holder.setdefault(root, entry.name)
    used = reads(graph)
    while idle := [node for node in graph.node if node.output[0] in origin and node.output[0] not in used]:
        for node in idle:
            graph.node.remove(node)
        used = reads(graph)
    for entry in list(graph.input):
        if entry.name not in used:
            graph.input.remove(entry)
        elif entry.name in shapes:
            kind = entry.type.tensor_type.elem_type
            entry.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[entry.name]))
    if not used & set(shapes):
        graph.node.append(onnx.helper.make_node("Relu", ["spare_input"], ["spare_output"], "spare"))
        graph.input.append(onnx.helper.make_tensor_value_info("spare_input", onnx.TensorProto.FLOAT, [1]))
        graph.output.append(onnx.helper.make_tensor_value_info("spare_output", onnx.TensorProto.FLOAT, [1]))
    return wanted


def checked(command: Any, folder: Any, libraries: Any = ()) -> Any:
    """Run a program. Its first logged error is the cause: the later ones only pass it up."""
    paths = os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")]))
    environment = dict(os.environ, LD_LIBRARY_PATH=paths, GLOG_v="3", GLOG_logtostderr="1")
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    print(done.stderr, end="", flush=True)
    if done.returncode < 0:  # its crash is this side's crash
        signal.raise_signal(-done.returncode)
    if done.returncode:
        logged = re.findall(r"(?m)^\[ERROR\][^]]*\] (?!IsConvNode)(.*)", done.stderr)  # good models log that one
        lacks = [line for line in logged if re.search("(?i)unsupported|not support|can't find kernel", line)]
        causes = dict.fromkeys(logged[:1] + lacks[:1]) or done.stderr.strip().splitlines()[-1:]
        raise RuntimeError(
            "; ".join(re.sub(r"^(\w+)\]", r"\1:", c) for c in causes) or f"exit status {done.returncode}"
        )
    return done.stdout


def in_process(python: Any, folder: Any, function: Any, *arguments: Any) -> Any:
    source = f"Any = object\n{textwrap.dedent(inspect.getsource(function))}\n{function.__name__}(*{arguments!r})"
    return checked([python, "-c", source], folder)


def convert(optimize: Any, layout: Any) -> Any:
    import mindspore_lite as lite

    converter = lite.Converter()
    converter.save_type = lite.ModelType.MINDIR_LITE
    converter.optimize = optimize
    converter.input_format = lite.Format[layout]
    converter.convert(lite.FmkType.ONNX, "model.onnx", "model")


def predict(names: Any) -> Any:
    import mindspore_lite as lite
    import numpy

    model, context = lite.Model(), lite.Context()
    context.target = ["cpu"]
    model.build_from_file("model.ms", lite.ModelType.MINDIR_LITE, context)
    inputs = model.get_inputs()
    for tensor in inputs:
        value = numpy.load(f"input_{names.index(tensor.name)}.npy")
        if value.ndim == 4 and list(value.shape) != list(tensor.shape):
            raise RuntimeError(f"the converted model wants an input of {tensor.shape}, not {value.shape}")
        tensor.set_data_from_numpy(numpy.ascontiguousarray(value, tensor.dtype.name.lower()))
    outputs = model.predict(inputs)
    numpy.savez("outputs.npz", [tensor.name for tensor in outputs], *[tensor.get_data_to_numpy() for tensor in outputs])


def convert_with_program(package: Any, folder: Any, optimize: Any, layout: Any) -> Any:
    tools = os.path.join(package, "tools", "converter")
    flags = ["--fmk=ONNX", "--modelFile=model.onnx", "--outputFile=model", "--saveType=MINDIR_LITE"]
    flags += [f"--optimize={optimize}", f"--inputDataFormat={layout}"]
    checked([os.path.join(tools, "converter", "converter_lite"), *flags], folder, [os.path.join(tools, "lib")])


def predict_with_library(library: Any, names: Any) -> Any:
    """Run the model through the C API: the `benchmark` program prints only the first values of an output."""
    import ctypes

    import numpy

    lite, pointer, size = ctypes.CDLL(library), ctypes.c_void_p, ctypes.c_size_t
    dtypes = {30: "?", 32: "i1", 33: "i2", 34: "i4", 35: "i8", 37: "u1", 38: "u2", 39: "u4", 40: "u8"}
    dtypes.update({42: "f2", 43: "f4", 44: "f8"})

    class TensorList(ctypes.Structure):
        _fields_ = (("count", size), ("handles", ctypes.POINTER(pointer)))

    def call(name: Any, returns: Any, *arguments: Any) -> Any:
        getattr(lite, name).restype = returns
        result = getattr(lite, name)(*arguments)
        return pointer(result) if returns is pointer else result

    def memory_of(tensor: Any) -> Any:
        rank = size()
        dims = call("MSTensorGetShape", ctypes.POINTER(ctypes.c_int64), tensor, ctypes.byref(rank))[: rank.value]
        raw = ctypes.c_char * call("MSTensorGetDataSize", size, tensor)
        data = raw.from_address(call("MSTensorGetMutableData", pointer, tensor).value or 0)
        return numpy.frombuffer(data, dtypes[call("MSTensorGetDataType", ctypes.c_int, tensor)]).reshape(dims)

    def by_name(tensors: Any) -> Any:
        handles = map(pointer, tensors.handles[: tensors.count])
        return [(call("MSTensorGetName", ctypes.c_char_p, tensor).decode(), memory_of(tensor)) for tensor in handles]

    model, context, outputs = call("MSModelCreate", pointer), call("MSContextCreate", pointer), TensorList()
    call("MSContextAddDeviceInfo", None, context, call("MSDeviceInfoCreate", pointer, 0))  # the CPU
    if call("MSModelBuildFromFile", ctypes.c_int, model, b"model.ms", 0, context):
        raise RuntimeError("MSModelBuildFromFile failed")
    inputs = call("MSModelGetInputs", TensorList, model)
    for name, memory in by_name(inputs):
        memory[...] = numpy.load(f"input_{names.index(name)}.npy")
    if call("MSModelPredict", ctypes.c_int, model, inputs, ctypes.byref(outputs), None, None):
        raise RuntimeError("MSModelPredict failed")
    results = by_name(outputs)
    numpy.savez("outputs.npz", [name for name, _ in results], *[value for _, value in results])


def infer(python: Any, folder: Any, names: Any, wanted: Any, layout: Any, feeds: Any, *predictor: Any) -> Any:
    """Run the converted model. It holds int64 and float16 in 32 bits, so such outputs get their declared type back."""
    import numpy as np
    import onnx

    held = {"spare_input": np.zeros(1, np.float32), **feeds}
    for position, value in enumerate(held.values()):
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise NotImplementedError("MindSpore Lite takes only tensors of NumPy's number types")
        if value.dtype == np.int64 and not np.array_equal(value, value.astype(np.int32)):
            raise NotImplementedError("MindSpore Lite holds int64 in 32 bits, and an input does not fit")
        is_moved = layout == "NHWC" and value.ndim == 4  # every such input is, though it still reports NCHW
        np.save(os.path.join(folder, f"input_{position}.npy"), value.transpose(0, 2, 3, 1) if is_moved else value)
    in_process(python, folder, *predictor, list(held))
    with np.load(os.path.join(folder, "outputs.npz")) as saved:
        given, *values = saved.values()
    if len(values) != len(names):
        raise RuntimeError(f"the converted model has {len(values)} outputs, and the original has {len(names)}")
    order = given if sorted(given) == sorted(names) else names  # a name is surer than a position, where all survive
    held.update({name: values[k] for k, name in enumerate(order)})
    restored = {(onnx.TensorProto.INT64, "int32"): np.int64, (onnx.TensorProto.FLOAT16, "float32"): np.float16}
    return [held[name].astype(restored.get((kind, held[name].dtype.name), held[name].dtype)) for name, kind in wanted]
