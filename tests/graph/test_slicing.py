from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import EXACT, compare_all
from bisect_nn.graph import weights
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.slicing import cut, whole
from bisect_nn.onnx_search.probe.injection import Injector
from bisect_nn.onnx_search.probe.recording import Believed
from tests.models import Builder, text_model

BELIEVED = Believed.beside([])


def random_model(seed):
    """Every tensor in `pool` is float[2,4]. Names repeat or are missing, and the nodes are shuffled."""
    rng = np.random.default_rng(seed)
    opset = int(rng.choice([7, 9, 11, 13, 17, 21, 25, 28]))
    nodes, initializers, functions, pool = [], [], [], ["x"]

    def op(op_type, *inputs, outputs=1, **attributes):
        names = [f"t{len(nodes)}_{k}" for k in range(outputs)]
        nodes.append(helper.make_node(op_type, inputs, names, rng.choice(["", "same", names[0]]), **attributes))
        return names[0] if outputs == 1 else names

    def const(value):
        if value.dtype == np.float32 and rng.random() < 0.3:
            return op("Constant", value=numpy_helper.from_array(value))
        initializers.append(numpy_helper.from_array(value, f"c{len(initializers)}"))
        return initializers[-1].name

    def pick():
        return pool[rng.integers(len(pool))]

    def body(op_type, inputs=(), passed=()):
        """Reads a tensor from outside."""
        tag = f"b{rng.integers(1 << 30)}"
        own = [helper.make_tensor_value_info(tag + name, kind, shape) for name, kind, shape in inputs]
        inner = [helper.make_node("Identity", [own[k].name], [f"{tag}p{k}"]) for k in passed]
        inner.append(helper.make_node(op_type, [own[-1].name if own else pick(), pick()], [tag]))
        outputs = [helper.make_value_info(f"{tag}p{k}", own[k].type) for k in passed]
        return helper.make_graph(inner, tag, own, [*outputs, helper.make_tensor_value_info(tag, 1, [2, 4])])

    def through(element):
        """The values are 0 and 1, so it is exact whether or not a runtime skips the casts."""
        bits = op("Cast", op("Cast", op("Relu", pick()), to=TensorProto.BOOL), to=TensorProto.FLOAT)
        return op("Cast", op("Cast", bits, to=element), to=TensorProto.FLOAT)

    def call():
        if not functions:
            inner = [helper.make_node("Tanh", ["p"], ["q"])]
            functions.append(helper.make_function("local", "F", ["p"], ["q"], inner, [helper.make_opsetid("", opset)]))
        return op("F", pick(), domain="local")

    def split():
        sizes = {"num_outputs": 2} if opset >= 18 else {}
        return op("Concat", *op("Split", pick(), outputs=2, axis=1, **sizes)[::-1], axis=1)

    state = [("i", TensorProto.INT64, []), ("c", TensorProto.BOOL, []), ("s", TensorProto.FLOAT, [2, 4])]
    makers = [
        (7, lambda: op("Tanh", pick())),
        (7, lambda: op("Sub", pick(), pick())),
        (7, lambda: op("Mul", pick(), op("Neg", const(rng.normal(size=4).astype(np.float32))))),
        (7, lambda: op("Reshape", pick(), op("Shape", pick()))),
        (7, lambda: op("Dropout", pick(), outputs=2)[0]),
        (7, split),
        (7, lambda: through(rng.choice([TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BOOL]).item())),
        (13, lambda: through(TensorProto.BFLOAT16)),
        (11, lambda: op("Clip", pick(), "", const(np.array(0.5, np.float32)))),
        (11, lambda: op("SequenceAt", op("SequenceConstruct", pick(), pick()), const(np.array(1)))),
        (11, lambda: op("If", const(np.array(rng.random() < 0.5)), then_branch=body("Add"), else_branch=body("Sub"))),
        (11, lambda: op("Loop", const(np.array(2)), const(np.array(True)), pick(), body=body("Add", state, [1]))),
        (
            11,
            lambda: op(
                "ReduceSum", op("Scan", pick(), num_scan_inputs=1, body=body("Mul", [("r", 1, [4])])), keepdims=0
            ),
        ),
        (17, call),
    ]
    available = [make for since, make in makers if since <= opset]
    for _ in range(12):
        pool.append(op("Add", available[rng.integers(len(available))](), pick()))
    rng.shuffle(nodes)
    ir_version = 3 if opset == 7 else 10
    listed = [t for t in initializers if ir_version == 3 or rng.random() < 0.3]
    inputs = [helper.make_tensor_value_info("x", 1, ["n", 4])]
    inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in listed]
    outputs = [helper.make_tensor_value_info(name, 1, [2, 4]) for name in dict.fromkeys([pool[-1], pool[5]])]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    graph = helper.make_graph(nodes, "random", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, functions=functions)


@settings(max_examples=24)
@given(seed=st.integers(0, 2**32))
def test_any_slice_is_valid_and_gives_the_recorded_values(seed, runner):
    graph = load_graph(random_model(seed), runner.scratch)
    feeds = resolve_inputs(graph, None, "x:2x4", seed)[0].feeds
    values = BELIEVED.record(graph, feeds, runner).values
    assert compare_all(runner.run(BELIEVED.spec, whole(graph, feeds)).outputs, values, EXACT) is None
    rng = np.random.default_rng(seed)
    for share in 0.05, 0.2, 0.5, 0.5, 0.8, 1:
        nodes = [i for i in graph.operators if rng.random() < share] or graph.operators[:1]
        case = cut(graph, nodes, values)
        onnx.checker.check_model(case.model, full_check=True)
        outputs = runner.run(BELIEVED.spec, case).outputs
        assert outputs and compare_all(outputs, values, EXACT) is None


def test_a_recording_that_cannot_run_slices_is_completed_from_its_own_tensors(runner):
    model = text_model("m (float[2] x) => (float[2] y) { a = Neg(x)  b = Abs(a)  y = Add(b, a) }")
    believed = replace(BELIEVED, recorded={"b": np.float32([10, 20])})
    values = believed.record(load_graph(model, runner.scratch), {"x": np.float32([1, 2])}, runner).values
    assert [fetch_tensor(values[name]).tolist() for name in "aby"] == [[-1, -2], [10, 20], [9, 18]]


@pytest.mark.parametrize(("adds", "one", "both"), [(False, [6, 6], [4, 4]), (True, [4, 2], [5, 3])])
def test_one_compile_takes_an_error_in_any_of_several_tensors(adds, one, both, runner):
    model = text_model("m (float[2] x) => (float[2] y) { a = Neg(x)  b = Identity(a)  y = Add(b, a) }")
    graph, three = load_graph(model, runner.scratch), np.float32([3, 3])
    values = BELIEVED.record(graph, {"x": np.float32([1, 2])}, runner).values
    injector = Injector(graph, values, ["a", "b"], runner, BELIEVED.spec, adds=adds)
    runs = injector.baseline, injector.run({"a": three}), injector.run({"a": three, "b": np.float32([1, 1])})
    assert [fetch_tensor(run.outputs["y"]).tolist() for run in runs] == [[-2, -4], one, both]


def test_what_follows_from_shapes_stays_constant_and_data_stays_an_input(runner):
    model = text_model("""m (float[2,3] x, int64[2] s) => (float[2,3] y, float[2,3] z) {
        shape = Shape(x)  t = Neg(x)  y = Reshape(t, shape)  given = Abs(s)  z = Expand(t, given) }""")
    graph = load_graph(model, runner.scratch)
    values = BELIEVED.record(graph, {"x": np.ones((2, 3), np.float32), "s": np.array([2, 3])}, runner).values
    case = cut(graph, [2, 4], values)
    assert list(case.feeds) == ["t", "given"]
    assert [tensor.name for tensor in case.model.graph.initializer] == ["shape"]


def test_external_weights_stay_on_disk_until_a_slice_is_saved(runner, tmp_path):
    b = Builder()
    first = b.op("MatMul", b.input((1, 128)), b.const(b.rng.normal(size=(128, 128))))
    model = b.model(b.op("MatMul", first, b.const(b.rng.normal(size=(128, 128)))))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    graph = load_graph(tmp_path / "m.onnx", runner.scratch)
    values = BELIEVED.record(graph, b.feeds, runner).values
    case = cut(graph, [1], values)
    assert case.model.ByteSize() < 1000
    assert compare_all(runner.run(BELIEVED.spec, case).outputs, values, EXACT) is None
    weights.save(case.model, case.folder, tmp_path / "slice.onnx")
    assert numpy_helper.to_array(onnx.load(tmp_path / "slice.onnx").graph.initializer[0]).shape == (128, 128)
    assert (tmp_path / "w.bin").stat().st_nlink == 1


def test_a_reversed_chain_of_50000_nodes_needs_no_recursion(tmp_path):
    nodes = [helper.make_node("Neg", [f"t{k}"], [f"t{k + 1}"]) for k in reversed(range(50_000))]
    ends = [[helper.make_tensor_value_info(name, 1, [1])] for name in ("t0", "t50000")]
    graph = load_graph(helper.make_model(helper.make_graph(nodes, "long", *ends)), tmp_path)
    assert graph.writes[0] == ("t1",)
    assert len(graph.ancestors(49_999, graph.operators)) == 49_999
