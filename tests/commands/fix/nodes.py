"""Random one-node models, with every input dim dynamic, for the rewrites' property tests."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.models import text_model

# Raise it for a longer hunt.
EFFORT = int(os.environ.get("BISECT_NN_TEST_EFFORT", "1"))
# For the rewrites that take any op, or suit only some forms of their ops.
SUITED = {
    "fold": ["Shape", "Size", "Constant"],
    "separate": ["Relu", "Mod", "Softmax", "MaxPool"],
    "drop_unused_outputs": ["LayerNormalization", "MaxPool"],
    "count_axes_forwards": ["Softmax", "ReduceL1", "Gather", "Unsqueeze", "Squeeze", "OneHot", "Split", "Flatten"],
    "spell_defaults": ["Softmax", "LeakyRelu", "Conv", "Resize", "Gemm", "ReduceL2"],
    "cast_result": ["ReduceMean", "MaxPool", "Equal"],
    "reshape_result": ["ReduceMean", "MaxPool", "Add"],
    "widen": ["Mod", "Add", "Where", "Less", "Softmax", "ArgMax", "Gather", "ReduceMax", "Pow", "Clip"],
    "choose_among_floats": ["Where", "Max", "Equal", "Gather", "Pad", "ArgMax", "Transpose", "ReduceMin"],
    "expand_function": ["Call"],
    "expand_definition": ["HardSwish", "Shrink", "Softsign", "LessOrEqual", "GreaterOrEqual", "Swish"],
    "gather_elements": ["Pad", "Slice", "Tile", "Transpose", "Trilu", "DepthToSpace", "Resize", "Upsample", "Expand"],
    "weigh_along_axes": ["Resize", "AveragePool", "Upsample", "Conv"],
    "weigh_all_at_once": ["Resize", "AveragePool", "ConvTranspose", "Conv", "GridSample"],
}


class Dice:
    def __init__(self, rng):
        self.rng, self.opset, self.outputs, self.used = rng, 19, 1, None

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value):
        return self.pick(None, value)

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def shape(self, rank=None):
        return self.ints(1, 4, rank or self.pick(1, 2, 3))

    def data(self, shape, dtype="float32", nan=False):
        """Halves, so that there are ties and zeros."""
        values = self.rng.integers(0 if dtype[0] in "ub" else -9, 2 if dtype == "bool" else 10, shape)
        array = np.array(values / 2 if dtype[0] == "f" else values).astype(dtype)
        if nan and dtype[0] == "f" and self.pick(0, 1):
            array.flat[0] = np.nan
        return array

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def axes(self, rank):
        return [int(k) - rank * self.pick(0, 1) for k in self.rng.permutation(rank)[: self.pick(1, 2)]]


def const(value, dtype=None):
    return None if value is None else numpy_helper.from_array(np.array(value, dtype))


def elementwise(d, op):
    d.opset = {"Gelu": 20, "Swish": 24}.get(op, d.opset)
    x = d.data(d.shape(), nan=op in ("Relu", "Clip", "IsNaN", "LeakyRelu", "Abs"))
    alpha = (
        {"alpha": d.maybe(0.75)} if op in ["LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Celu", "Selu"] else {}
    )
    bounds = [d.maybe(const(v, "f")) for v in d.ints(-2, 2, 2)] if op == "Clip" else []
    own = {"Shrink": {"lambd": d.pick(-0.5, 1.0), "bias": 0.25}, "Gelu": {"approximate": d.maybe("tanh")}}
    return [x, *bounds], own.get(op, alpha)


def broadcasting(d, op):
    dtypes = ["bool"] if op in ("And", "Or", "Xor") else ["uint8"] if op.startswith("Bit") else ["float32", "int32"]
    dtype, shape = d.pick(*dtypes[: 1 if op in ("Sum", "Mean", "Pow", "PRelu") else 2]), d.shape()
    dtype = "int32" if op == "Mod" else dtype
    small = [d.pick(n, 1) for n in shape[d.pick(0, 1) :]]
    a, b = d.data(shape, dtype, nan=op in ("Max", "Min")), d.data(small, dtype)
    b = np.where(b == 0, 3, b).astype(dtype) if op in ("Div", "Mod") else b
    b = const(d.pick(1, 2, 3, 5), dtype) if op == "Pow" else d.pick(b, const(b))
    attributes = {"Mod": {"fmod": d.maybe(1)}, "BitShift": {"direction": "RIGHT"}}.get(op, {})
    return [*[d.data(small, "bool")] * (op == "Where"), a, b], attributes


def reduction(d, op):
    x = d.data(
        d.shape(),
        d.pick("float32", "int32") if op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin") else "float32",
    )
    x, axes = np.abs(x) + 1 if op == "ReduceLogSum" else x, d.maybe(d.axes(x.ndim))
    if op.startswith("Arg"):
        x = x.astype(d.pick("float32", "int32"))
        return [x], {"axis": d.axis(x.ndim), "keepdims": d.maybe(0), "select_last_index": d.pick(0, 1, 1)}
    d.opset = d.pick(11, 18)
    if d.opset == 11:
        return [x], {"axes": axes, "keepdims": d.maybe(0)}
    return [x, const(axes)], {"keepdims": d.maybe(0), "noop_with_empty_axes": d.maybe(1)}


def window(d, op):
    count = d.pick(1, 2)
    x, kernel = d.data([d.pick(1, 2), 2, *d.ints(d.pick(1, 5), 7, count)]), d.ints(1, 3, count)
    if op.startswith("Global"):
        return [x], {"p": d.maybe(3) if op == "GlobalLpPool" else None}
    mode = d.pick(None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    given = {"auto_pad": mode, "strides": d.maybe(d.ints(1, 3, count))}
    given |= {} if mode else {"pads": d.maybe(d.ints(0, 1, 2 * count)), "dilations": d.maybe(d.ints(1, 2, count))}
    if "Conv" in op:
        group = d.pick(1, 2)
        shape = [2, 2 // group, *kernel]
        if op == "ConvInteger":
            zeros = [d.maybe(const(3, "uint8")), const(2, "uint8")]
            return [d.data(x.shape, "uint8"), const(d.data(shape, "uint8")), *zeros], given | {"group": group}
        if op == "QLinearConv":
            x, weight = d.data(x.shape, "uint8"), const(d.data(shape, "uint8"))
            operands = [x, *quantised(0.5, 3), weight, *quantised(0.25, 4), *quantised(0.37, 100)]
            return [*operands, d.maybe(const(d.data([2], "int32")))], given | {"group": group}
        if op == "ConvTranspose" and not mode and given["strides"]:
            given["output_padding"] = d.maybe([stride - 1 for stride in given["strides"]])
            given["output_shape"] = d.pick(None, None, (np.array(x.shape[2:]) * given["strides"] - 1).tolist())
        return [x, const(d.data(shape)), d.maybe(const(d.data([2])))], given | {"group": group}
    if op == "MaxPool":
        d.outputs, d.used = d.pick((1, 1), (2, 1), (2, 2), (2, 2))
    own = {"MaxPool": {"storage_order": d.maybe(1)}, "AveragePool": {"count_include_pad": d.maybe(1)}}
    return [x], given | own.get(op, {"p": d.pick(1, 2, 3)}) | {
        "kernel_shape": kernel,
        "ceil_mode": None if mode else d.maybe(1),
    }


def normalising(d, op):
    x = d.rng.normal(size=[d.pick(1, 2), 4, *d.ints(2, 3, 2)]).astype("f")
    d.opset, axis = {"RMSNormalization": 23, "GroupNormalization": 21}.get(op, 19), d.axis(4)
    if op.endswith("max"):
        d.opset = d.pick(11, 13)
        return [d.data(x.shape)], {"axis": d.maybe(axis)}
    if op in ("LayerNormalization", "RMSNormalization"):
        shape = x.shape[axis:][d.pick(0, -1) :]
        d.outputs, d.used = d.pick((1, 1), (3, 1), (3, 3)) if op[0] == "L" else (1, 1)
        return [x, const(d.data(shape)), d.maybe(const(d.data(shape))) if op[0] == "L" else None], {"axis": axis}
    if op == "LpNormalization":
        return [x], {"axis": axis, "p": d.pick(1, 2)}
    if op == "MeanVarianceNormalization":
        return [x], {"axes": d.maybe([1, 3])}
    if op == "LRN":
        return [x], {"size": d.pick(1, 3, 5), "alpha": d.maybe(0.5), "bias": d.maybe(2.0)}
    weights = [const(np.abs(d.data([4]))) for _ in range(4 if op == "BatchNormalization" else 2)]
    return [x, *weights], {"epsilon": d.maybe(0.1), "num_groups": 2 if op == "GroupNormalization" else None}


def quantised(scale, zero):
    return const(scale, "f"), const(zero, "uint8")


def quantising(d, op):
    if op == "MatMulInteger":
        return [
            d.data([2, 3, 4], "uint8"),
            d.data([4, 2], "uint8"),
            const(3, "uint8"),
            d.maybe(const([1, 2], "uint8")),
        ], {}
    if op == "QLinearMatMul":
        a, b = d.data([3, 4], "uint8"), d.data([4, 2], "uint8")
        return [a, *quantised(0.5, 3), b, *quantised(0.25, 4), *quantised(0.37, 100)], {}
    x, axis = d.data([4, 4], "float32" if op == "QuantizeLinear" else "uint8"), d.axis(2)
    d.opset, (shape, block) = 21, d.pick(([], None), ([4], None), ([2, 4] if axis % 2 == 0 else [4, 2], 2))
    scale = d.rng.choice([1, 0.25, 1 / 64], shape)
    return [x, const(scale, "f"), d.maybe(const(d.data(shape, "uint8")))], {"axis": axis, "block_size": block}


def resizing(d, op):
    x, mode = d.data([d.pick(1, 2), 2, *d.ints(3, 6, 2)]), d.pick("nearest", "linear", "cubic")
    if op == "Upsample":
        d.opset = 7
        return [x], {"mode": d.pick("nearest", "linear"), "scales": [1.0, 1.0, 2.0, d.pick(1.0, 3.0)]}
    if op == "AffineGrid":
        d.opset, count = 20, d.pick(2, 3)
        size = np.array([d.pick(1, 2), 1, *d.ints(1, 3, count)])
        return [d.data([size[0], count, count + 1]), const(size)], {"align_corners": d.maybe(1)}
    if op == "GridSample":
        return [x[:1], const(d.rng.uniform(-1.2, 1.2, [1, 2, 3, 2]), "f")], {}
    how = d.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize")
    roi = const([0, 0, 0.2, 0.1, 1, 1, 1.3, 0.9], "f") if how.startswith("tf") else None
    attributes = {"mode": mode, "coordinate_transformation_mode": how, "extrapolation_value": roi and 3.0}
    antialias = None if mode == "nearest" or roi else d.maybe(1)
    attributes |= {"antialias": antialias, "nearest_mode": d.pick(None, "floor", "ceil", "round_prefer_ceil")}
    if d.pick(0, 0, 1):
        return [x, roi, None, const([*x.shape[:2], *d.ints(1, 9, 2)])], attributes
    return [x, roi, const([1, 1, d.pick(0.75, 1.3, 2), d.pick(0.5, 2.5)], "f")], attributes


def indexing(d, op):
    x, axis = d.data([3, 3], d.pick("float32", "int32")), d.axis(2)
    if op == "OneHot":
        return [np.array(d.ints(-4, 3, (2, 3))), const(4), const([0.5, 2], "f")], {"axis": d.axis(3)}
    rows = np.array([[0, -1, 1], [-1, 1, -3]])
    indices = {"GatherND": rows.T, "ScatterND": rows.T, "ScatterElements": rows if axis % 2 == 0 else rows.T}.get(
        op, rows
    )
    updates = d.data(indices.shape[: -1 if op == "ScatterND" else None], x.dtype.name) if "Scatter" in op else None
    return [x, indices, updates], {
        "axis": None if op.endswith("ND") else axis,
        "reduction": "add" if "Scatter" in op else None,
    }


def moving(d, op):
    x, axis = d.data(d.ints(3, 4, 3), d.pick("float32", "int32")), d.axis(3)
    if op == "Pad":
        axes, mode = d.maybe(d.axes(3)), d.pick("constant", "edge", "reflect", "wrap")
        pads = d.ints(-1 if mode == "constant" else 0, 2, 2 * len(axes or x.shape))
        return [x, const(pads), d.maybe(const(7, x.dtype)), const(axes)], {"mode": mode}
    if op == "Split":
        d.outputs, sizes = 2, d.maybe([1, x.shape[axis] - 1])
        return [x, const(sizes)], {"axis": axis, "num_outputs": None if sizes else 2}
    if op == "Squeeze":
        x = d.pick(x[:1, :, :1], x[0, 0, :1])
        return [x, d.maybe(const([d.pick(0, -1)]))], {}
    return {
        "Slice": (
            [x, *(const([n]) for n in (d.pick(-1, -3, 1, 9), d.pick(-(2**62), -2, 0, 9), axis, d.pick(-2, -1, 2)))],
            {},
        ),
        "Tile": ([x, const(d.ints(1, 2, 3))], {}),
        "Expand": ([x[:, :1], const([2, 1, 3, 1])], {}),
        "Transpose": ([x], {"perm": d.maybe([1, 0, 2])}),
        "Trilu": ([x, const(d.pick(-1, 0, 1, 5))], {"upper": d.maybe(0)}),
        "DepthToSpace": ([d.data([1, 8, 2, 3])], {"blocksize": 2, "mode": d.maybe("CRD")}),
        "Reshape": ([x, const([0, -1])], {}),
        "Flatten": ([x], {"axis": axis}),
        "Unsqueeze": ([x, const(d.axes(4))], {}),
        "CumSum": ([x.astype("f"), const(axis)], {"exclusive": d.maybe(1), "reverse": d.maybe(1)}),
        "Shape": ([x], {"start": d.maybe(1), "end": d.maybe(-1)}),
        "Size": ([x], {}),
    }[op]


def multiplying(d, op):
    if op == "MatMul":
        return [d.data(d.pick([3], [2, 3], [2, 2, 3])), d.data(d.pick([3], [3], [2, 3, 2]))], {}
    given = {"transA": d.maybe(1), "transB": d.maybe(1), "alpha": d.maybe(0.5), "beta": d.maybe(2.0)}
    return [d.data([3, 3]), d.data([3, 3]), d.maybe(const(d.data([3])))], given


BODIES = {
    "If": """g (float[a, b] x) => (float[a, b] y) <int64[1] two = {2}> {
        s = Shape<start=1>(x)
        c = Greater(s, two)
        y = If<then_branch = t () => (float[a, b] p) { p = Neg(x) },
               else_branch = e () => (float[a, b] q) { q = Abs(x) }>(c)
    }""",
    "Loop": """g (float[a, b] x) => (float[a, b] y, float[3, a, b] z) <int64 n = {3}, bool go = {1}> {
        y, z = Loop<body = b (int64 i, bool c, float[a, b] v) => (bool d, float[a, b] w, float[a, b] f) {
            d = Identity(c)
            k = Cast<to=1>(i)
            f = Mul(v, k)
            w = Add(f, x)
        }>(n, go, x)
    }""",
    "Scan": """g (float[a, b] x) => (float y, float[a, b] z) <float zero = {0}> {
        y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1],
            body = b (float v, float[a] r) => (float w, float[a] f) {
                t = ReduceSum<keepdims=0>(r)
                w = Add(v, t)
                f = Mul(r, w)
        }>(zero, x)
    }""",
    "Constant": "g (float[a, b] x) => (float[a, b] y, int64[2] k) { y = Neg(x) k = Constant<value_ints=[2, 3]>() }",
    "Call": """g (float[a, b] x) => (float[a, b] y) { y = local.f<k=0.5>(x) }
        <domain: "local", opset_import: ["" : 18]>
        f <k> (p) => (q) { r = LeakyRelu<alpha: float = @k>(p) q = Add(r, p) }""",
}
FAMILIES = {
    broadcasting: "Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual "
    "Where PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor",
    quantising: "QuantizeLinear DequantizeLinear MatMulInteger QLinearMatMul",
    resizing: "Resize Upsample GridSample AffineGrid",
    indexing: "Gather GatherElements ScatterElements GatherND ScatterND OneHot",
    moving: "Pad Split Squeeze Slice Tile Expand Transpose Trilu DepthToSpace Reshape "
    "Flatten Unsqueeze CumSum Shape Size",
    multiplying: "MatMul Gemm",
}


def family_of(op):
    if op.startswith(("Reduce", "Arg")):
        return reduction
    if op.endswith(("Normalization", "max")) or op == "LRN":
        return normalising
    listed = (family for family, names in FAMILIES.items() if op in names.split())
    return window if "Pool" in op or "Conv" in op else next(listed, elementwise)


def in_dtype(op, opset, operands, dtype):
    """Those operands that share the first float32 one's type parameter."""
    formals = onnx.defs.get_schema(op, opset).inputs
    arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in operands]
    kinds = [formals[min(k, len(formals) - 1)].type_str for k in range(len(operands))]
    first = next((kind for kind, x in zip(kinds, arrays, strict=True) if x is not None and x.dtype == "f"), None)
    return [
        old if x is None or kind != first else x.astype(dtype) if x is old else const(x, dtype)
        for old, x, kind in zip(operands, arrays, kinds, strict=True)
    ]


def other_values(op, feeds, how, rng):
    """Shuffled. The first input may also be made large, or be given an infinity of each sign."""
    result = {name: rng.permutation(value.ravel()).reshape(value.shape) for name, value in feeds.items()}
    name, x = next(iter(result.items()))
    if x.dtype.kind == "f" and how == "large":
        # Squares overflow in float16, Exp does in float32, and a norm's mean swamps its variance.
        result[name] = np.asarray(x + 300 if op in ("LayerNormalization", "LpNormalization") else x * 80, x.dtype)
    elif x.dtype.kind == "f" and how == "infinite" and not op.endswith("Normalization"):
        # ONNX Runtime's MaxPool makes minus infinity finite, and its LogSoftmax gives numbers beside plus infinity.
        x.flat[0], x.flat[-1] = -np.inf if op == "LogSoftmax" else np.inf, np.inf if op == "MaxPool" else -np.inf
    elif x.dtype == np.int32 and how == "large" and op not in ("Add", "Sub", "Mul", "ReduceSum"):  # those overflow
        result[name] = np.asarray(x * (2**31 // 10), x.dtype)
    return result


def is_defined(op, feeds):
    """ONNX Runtime divides by zero on some empty tensors, of which the spec says nothing."""
    if op == "AffineGrid":  # its constant size holds the batch
        return False
    if family_of(op) is window:
        return all(all(value.shape[1:]) for value in feeds.values())
    return all(value.size for value in feeds.values()) or (
        op != "Scan" and family_of(op) not in (normalising, resizing)
    )


def draw(op, rng):
    """A model and its inputs. An array is an input, and a TensorProto a weight."""
    d = Dice(rng)
    if op in BODIES:
        return text_model(BODIES[op]), {"x": d.data(d.shape(2))}
    operands, attributes = family_of(op)(d, op)
    while operands[-1] is None:
        operands.pop()
    operands = in_dtype(op, d.opset, operands, d.pick("float32", "float32", "float16", "float64"))
    named = {f"x{k}": operand for k, operand in enumerate(operands) if operand is not None}
    feeds = {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
    weights = [numpy_helper.from_array(numpy_helper.to_array(t), n) for n, t in named.items() if n not in feeds]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in feeds.items()
    ]
    names, outputs = [f"x{k}" * (f"x{k}" in named) for k in range(len(operands))], [f"y{k}" for k in range(d.outputs)]
    node = helper.make_node(op, names, outputs, **attributes)
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=n) for n in outputs[: d.used]], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", d.opset)], ir_version=10)
    model = onnx.shape_inference.infer_shapes(model)
    for entry in model.graph.output:
        entry.type.tensor_type.shape.SetInParent()  # the checker wants one, and ONNX Runtime only warns
    return model, feeds
