"""Models for tests and benchmarks. `python -m tests.models` writes fixtures/demo.onnx."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"


def text_model(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}')


def fault(name):
    """A small model from fixtures/faults, with its inputs."""
    path = FIXTURES / "faults" / f"{name}.onnxtxt"
    model = onnx.parser.parse_model(path.read_text())
    rng = np.random.default_rng(0)
    feeds = {e.name: rng.normal(size=dims(e)).astype(dtype(e)) for e in model.graph.input}
    return model, feeds | (dict(np.load(path.with_suffix(".npz"))) if path.with_suffix(".npz").exists() else {})


def dims(entry):
    return [d.dim_value for d in entry.type.tensor_type.shape.dim]


def dtype(entry):
    return helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type)


class Builder:
    def __init__(self, seed=0, opset=18):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.constants, self.feeds = [], [], {}

    def input(self, value, name=None):
        name = name or f"input{len(self.feeds) or ''}"
        self.feeds[name] = self.rng.normal(size=value).astype(np.float32) if isinstance(value, tuple) else value
        return name

    def const(self, value, dtype=np.float32):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"weight{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, channels_in, channels_out, k=3, name=None, **attributes):
        weight = self.rng.normal(size=(channels_out, channels_in, k, k)) * np.sqrt(1.5 / (channels_in * k * k))
        bias = self.rng.normal(size=channels_out) * 0.1
        return self.op(
            "Conv",
            x,
            self.const(weight),
            self.const(bias),
            name=name,
            pads=[k // 2] * 4,
            kernel_shape=[k, k],
            **attributes,
        )

    def block(self, x, channels):
        y = self.conv(self.op("Relu", self.conv(x, channels, channels)), channels, channels, 1)
        return self.op("Relu", self.op("Add", self.op("Mul", x, self.const(0.7)), y))

    def graft(self, name, x, muted=False):
        """Put a fault from fixtures/faults on a side branch of `x`. Returns the joined tensor, and its nodes' names."""
        model, feeds = fault(name)
        prefix = f"{name}_{len(self.nodes)}_"
        graph = onnx.compose.add_prefix(model, prefix).graph
        drift = self.op("Mul", self.op("ReduceMean", x, keepdims=0), self.const(0))
        for entry in graph.input:
            own = self.input(feeds[entry.name.removeprefix(prefix)])
            self.op("Add", own, self.op("Cast", drift, to=entry.type.tensor_type.elem_type))
            self.nodes[-1].output[0] = entry.name
        for k, node in enumerate(graph.node):
            node.name = f"{prefix}{k}"
        self.nodes += graph.node
        self.constants += graph.initializer
        for entry in graph.output:
            weights = self.const(self.rng.uniform(0.5, 1.5, dims(entry)) * (not muted) / 8)
            weighted = self.op("Mul", self.op("Cast", entry.name, to=onnx.TensorProto.FLOAT), weights)
            x = self.op("Add", x, self.op("ReduceSum", weighted, keepdims=0))
        return x, [node.name for node in graph.node]

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in self.feeds.items()
        ]
        graph = helper.make_graph(
            self.nodes, "model", inputs, [onnx.ValueInfoProto(name=n) for n in outputs], self.constants
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        del model.graph.value_info[:]
        return model


def host(*faults, muted=(), seed=0, blocks=2, opset=18):
    """A small CNN with real faults grafted in. Returns the model, its inputs and each cause's node names."""
    b = Builder(seed, opset)
    x, culprits = b.conv(b.input((1, 3, 8, 8)), 3, 4), []
    for name in (*muted, *faults):
        x, names = b.graft(name, b.block(x, 4), muted=len(culprits) < len(muted))
        culprits.append(names)
    for _ in range(blocks):
        x = b.block(x, 4)
    return b.model(x), b.feeds, culprits[len(muted) :]


def chain(length, ops_at, shape=(2, 3)):
    """Bounded elementwise ops in a row, with other op types at some positions. Node k is named nK."""
    b = Builder()
    x = b.input(shape)
    for k in range(length):
        x = b.op(ops_at.get(k, "Neg"), x, name=f"n{k}")
    return b.model(x), b.feeds


def cnn(blocks=2, channels=8, size=12):
    b = Builder()
    x = b.op("Relu", b.conv(b.input((1, 3, size, size)), 3, channels))
    for _ in range(blocks):
        x = b.block(x, channels)
    return b.model(x), b.feeds


def demo():
    """A feature pyramid whose lower level is resized by 0.75, which TVM gets wrong."""
    b = Builder()
    x = b.conv(b.input((1, 3, 22, 22), "image"), 3, 8, name="stem")
    for level in range(2):
        for _ in range(9):
            x = b.block(x, 8)
        if level == 0:
            x = b.op("Resize", x, "", b.const([1, 1, 0.75, 0.75]), name="pyramid/down", mode="linear")
    pooled = b.op("Flatten", b.op("GlobalMaxPool", x))
    b.op("MatMul", pooled, b.const(b.rng.normal(size=(8, 10))), name="head")
    b.nodes[-1].output[0] = "logits"
    return b.model("logits")


def quantised(model, feeds, path, **options):
    """A copy made by ONNX Runtime's static quantiser."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    samples = iter([feeds])
    reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(samples, None)})()
    quantize_static(onnx.ModelProto.FromString(model.SerializeToString()), path, reader, **options)
    return path


def save(model, feeds, folder, stem="model"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / f"{stem}.onnx")
    np.savez(folder / f"{stem}.npz", **feeds)
    return folder / f"{stem}.onnx", folder / f"{stem}.npz"


if __name__ == "__main__":
    onnx.save(demo(), FIXTURES / "demo.onnx")
