"""What the search needs to know about ONNX's operators."""

import onnx
from onnx import defs

from bisect_nn.graph import walk

RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
# Their outputs depend on a shape alone, which a compiler knows in advance.
READS_SHAPE_ONLY = {"Shape", "Size"}

# Each output is computed from a window of the first input.
WINDOWED = {"Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool"}
SCATTERS = {"Scatter", "ScatterElements", "ScatterND"}

# They round to a grid, so a tie may fall either way. The value is the float input that moves the tie.
QUANTISING = {"QuantizeLinear": 0, "DynamicQuantizeLinear": 0, "QLinearConv": 1, "QLinearMatMul": 1, "QGemm": 1}
# They add many terms, in an order that each backend chooses.
ACCUMULATING = {
    *("Conv", "ConvTranspose", "DeformConv", "MatMul", "Gemm", "Einsum", "Attention", "Det", "DFT", "STFT", "CumSum"),
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"),
    *("AveragePool", "GlobalAveragePool", "LpPool", "GlobalLpPool", "Softmax", "LogSoftmax", "LRN", "Sum", "Mean"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization", "RMSNormalization"),
    *("LpNormalization", "MeanVarianceNormalization", "RNN", "GRU", "LSTM"),
}
# Their float results are rounded or approximated. Every other op is taken to be exact.
ROUNDING = ACCUMULATING | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "ReduceProd", "DequantizeLinear"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Softplus", "Softsign", "Gelu", "Mish", "Elu", "Selu", "Celu"),
    *("LeakyRelu", "PRelu", "Resize", "GridSample", "RoiAlign", "RotaryEmbedding"),
}
# Approximated to an absolute error, which is far more than an ulp near zero.
SATURATING = {"Tanh", "Sigmoid", "Erf", "Gelu", "Softplus", "Mish", "Swish", "Elu", "Selu", "Celu", "Sin", "Cos"}


def tie_operand(node: onnx.NodeProto) -> int | None:
    """The slot of the float input that decides a quantising node's rounding."""
    return QUANTISING.get(node.op_type, 1 if node.op_type.startswith("QLinear") else None)


def reduces(scatter: onnx.NodeProto) -> bool:
    """Whether a scatter has a reduction. Only then may it write to one place twice."""
    return any(a.name == "reduction" and a.s != b"none" for a in scatter.attribute)


def may_race(node: onnx.NodeProto) -> bool:
    """Whether the data decides where it writes, so that two threads can meet."""
    return node.op_type in (*SCATTERS, "MaxUnpool")


def schema_of(node: onnx.NodeProto, model: onnx.ModelProto) -> defs.OpSchema | None:
    domain = "" if node.domain == "ai.onnx" else node.domain
    try:
        return defs.get_schema(node.op_type, walk.opset_of(model, domain), domain)
    except defs.SchemaError:
        return None


def formal_input(node: onnx.NodeProto, slot: int, model: onnx.ModelProto) -> defs.OpSchema.FormalParameter | None:
    schema = schema_of(node, model)
    return schema.inputs[min(slot, len(schema.inputs) - 1)] if schema and schema.inputs else None


def is_optional_input(node: onnx.NodeProto, slot: int, model: onnx.ModelProto) -> bool:
    formal = formal_input(node, slot, model)
    return formal is not None and formal.option == defs.OpSchema.FormalParameterOption.Optional


def is_narrow(model: onnx.ModelProto) -> bool:
    """Whether the model quantises, or holds 16-bit floats."""
    halves, nodes = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16), list(walk.nested_nodes(model.graph.node))
    types = [tensor.data_type for tensor in walk.tensors(model)]
    types += [entry.type.tensor_type.elem_type for entry in model.graph.input]
    types += [a.i for node in nodes if node.op_type == "Cast" for a in node.attribute if a.name == "to"]
    quantises = any(tie_operand(node) is not None or node.op_type == "DequantizeLinear" for node in nodes)
    return quantises or any(element in halves for element in types)
