"""Each rewrite keeps its op's meaning: on random nodes and data, and at every size that it did not pin."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from scipy.special import expit

from bisect_nn.commands.fix.building import NotApplicable, require
from bisect_nn.commands.fix.curing import converted, other_opsets
from bisect_nn.commands.fix.known import Knowledge
from bisect_nn.commands.fix.patch import patched
from bisect_nn.commands.fix.rewrites import formulas, neutral, resizing, windows
from bisect_nn.commands.fix.rewrites.table import REWRITES
from bisect_nn.commands.fix.site import Site
from bisect_nn.core.tolerance import Tolerance, compare_all
from bisect_nn.graph.index import Graph
from bisect_nn.graph.sizes import dynamic_dims
from bisect_nn.graph.slicing import cut
from tests.commands.fix import nodes as fix_nodes
from tests.models import text_model

SEPARATORS = [neutral.separate(0, kind) for kind in neutral.NEUTRAL_OPS]


def compiled(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, quiet = ort.InferenceSession(model.SerializeToString(), options), ort.RunOptions()
    quiet.log_severity_level = 4
    names = [entry.name for entry in model.graph.output]
    return lambda feeds: dict(zip(names, session.run(None, feeds, quiet), strict=True))


def run(model, feeds):
    return compiled(model)(feeds)


def attempt(model, feeds):
    try:
        return run(model, feeds)
    except Exception:
        return None


def knowledge_of(model, feeds):
    graph = Graph(model, Path())
    names = [name for i in graph.operators for name in graph.used_writes(i)]
    values = attempt(cut(graph, graph.operators, feeds, names, typed_outputs=False).model, feeds)
    dims = dynamic_dims(graph, feeds)
    return values and Knowledge(graph, feeds | values, dims, frozenset(dims))


def rewritten(rewrite, model, feeds, may_pin=False):
    """The model with its last node rewritten, and the dims that may still vary."""
    knowledge, node = knowledge_of(model, feeds), model.graph.node[-1]

    def evaluate(x):
        require(outputs := attempt(model, feeds | {node.input[0]: x}))
        return outputs[node.output[0]]

    try:
        require(knowledge)
        site = Site(knowledge, len(model.graph.node) - 1, evaluate=evaluate, may_pin=may_pin)
        patch = rewrite.apply(site)
    except NotApplicable:
        return None, ()
    pins = knowledge.pins_for(site.facts)
    return (None, ()) if pins is None else (patched(model, [patch]), [d for d in knowledge.dims if d not in pins])


def resized(feeds, sizes):
    result = dict(feeds)
    for dim, size in sizes.items():
        for name, axis in dim.axes:
            result[name] = result[name].take(np.arange(size), axis, mode="wrap")
    return result


def trials(op_type, feeds, free, rng):
    """Other values, extreme ones, and then each open dim at other sizes, 0 and 1 among them."""
    yield "given", feeds
    for how in "shuffled", "large", "infinite":
        yield how, fix_nodes.other_values(op_type, feeds, how, rng)
    for dim in free:
        for size in {0, 1, 2, dim.size + 1, 2 * dim.size + 3} - {dim.size}:
            if fix_nodes.is_defined(op_type, sized := resized(feeds, {dim: size})):
                yield "resized", fix_nodes.other_values(op_type, sized, "shuffled", rng)
    if fix_nodes.is_defined(op_type, sized := resized(feeds, {dim: dim.size + 2 for dim in free})):
        yield "resized", sized


def exactly(node):
    """Far below 0, ONNX Runtime's own results for these have lost their digits."""
    if node.op_type == "Sigmoid":
        return expit
    if node.op_type == "Gelu" and any(a.s == b"tanh" for a in node.attribute):
        return lambda x: x * expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))
    return None


def assert_keeps_the_meaning(model, new, inputs):
    """Where the original gives NaN, as for 0 times infinity, a rewrite may give what the spec means."""
    original, changed = compiled(model), compiled(new)
    for how, feeds in inputs:
        try:
            expected = original(feeds)
        except Exception:
            continue
        if function := exactly(model.graph.node[-1]):
            expected = {name: function(np.float64(feeds["x0"])).astype(y.dtype) for name, y in expected.items()}
        actual = changed(feeds)
        for name, value in expected.items() if how == "infinite" else ():
            if value.dtype.kind == "f" and value.shape == actual[name].shape:
                actual[name] = np.where(np.isnan(value), value, actual[name])
        difference = compare_all(expected, actual, Tolerance(factor=20 if how == "large" else 1))
        assert difference is None, f"{how}: {feeds}\n{onnx.printer.to_text(model)}\n{onnx.printer.to_text(new)}"


@pytest.mark.parametrize("rewrite", [neutral.fold, *REWRITES, *SEPARATORS], ids=lambda rewrite: rewrite.name)
def test_a_rewrite_keeps_the_meaning(rewrite, capsys):
    op_types, applied = sorted(fix_nodes.SUITED.get(rewrite.name) or rewrite.op_types), 0
    for seed in range(max(16, 4 * len(op_types)) * fix_nodes.EFFORT):
        rng, op_type = np.random.default_rng(seed), op_types[seed % len(op_types)]
        model, feeds = fix_nodes.draw(op_type, rng)
        new, free = rewritten(rewrite, model, feeds, may_pin=rng.random() < 0.3)
        if new is not None:  # so the original has its kernels, and a missing one is the rewrite's fault
            onnx.checker.check_model(new)
            assert_keeps_the_meaning(model, new, trials(op_type, feeds, free, rng))
            applied += 1
    assert applied and not capsys.readouterr().out  # graphsurgeon prints its warnings there


@pytest.mark.parametrize("op_type", ["Abs", "Round", "Sign"])
def test_a_zero_keeps_its_sign(op_type):
    """It shows as soon as something divides by it."""
    model = text_model(f"g (float[n] x) => (float[n] y) {{ y = {op_type}(x) }}")
    feeds = {"x": np.array([-0.0, 0.0, -0.3, -0.5, 0.3, -1.5, np.inf, -np.inf], "f")}
    new, _ = rewritten(formulas.elementwise_formula, model, feeds)
    assert run(new, feeds)["y"].tobytes() == run(model, feeds)["y"].tobytes()


@pytest.mark.parametrize(("op_type", "x"), [("Sigmoid", -20), ('Gelu<approximate="tanh">', -4)])
def test_an_activation_keeps_its_digits_near_zero(op_type, x):
    model, feeds = text_model(f"g (float[1] x) => (float[1] y) {{ y = {op_type}(x) }}", 20), {"x": np.float32([x])}
    new, _ = rewritten(formulas.elementwise_formula, model, feeds)
    np.testing.assert_allclose(run(new, feeds)["y"], exactly(model.graph.node[0])(np.float64(x)), rtol=1e-5)


@pytest.mark.parametrize("rewrite", [windows.spell_window, windows.pool_by_comparing], ids=lambda each: each.name)
def test_ceil_mode_adds_no_window_to_valid_padding(rewrite):
    pool = 'MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1, auto_pad="VALID">'
    model = text_model(f"g (float[1,1,n] x) => (float[1,1,?] y) {{ y = {pool}(x) }}")
    new, _ = rewritten(rewrite, model, {"x": np.ones((1, 1, 7), "f")})
    assert run(new, {"x": np.arange(6, dtype="f").reshape(1, 1, 6)})["y"].tolist() == [[[2, 4]]]


def test_an_affine_grid_holds_at_a_batch_or_a_height_of_one():
    def feeds(*size):
        return {"theta": np.random.default_rng(0).standard_normal((size[0], 2, 3), "f"), "size": np.array(size)}

    text = "g (float[n,2,3] theta, int64[4] size) => (float[n,?,?,2] y) {{ y = AffineGrid{}(theta, size) }}"
    model, aligned = (text_model(text.format(how), 20) for how in ("", "<align_corners=1>"))
    made = [rewritten(rewrite, model, feeds(2, 1, 3, 4))[0] for rewrite in REWRITES if "AffineGrid" in rewrite.op_types]
    assert made
    for new in made:
        assert_keeps_the_meaning(model, new, [("resized", feeds(*size)) for size in ((1, 1, 3, 4), (2, 1, 1, 2))])
    assert rewritten(resizing.affine_grid_formula, aligned, feeds(2, 1, 3, 4))[0] is None


def test_a_nearest_resize_keeps_a_tie():
    model = text_model("""g (float[n] x) => (float[2] y) <int64[1] sizes = {2}> {
        y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="round_prefer_ceil">(x, "", "", sizes)
    }""")
    new, _ = rewritten(resizing.resize_by_gathering, model, {"x": np.ones(4, "f")})
    assert run(new, {"x": np.arange(7, dtype="f")})["y"].tolist() == [0, 4]  # 3.5, rounded up


def test_a_cubic_resize_keeps_an_infinity_in_its_channel():
    model = text_model("""g (float[n,c,h,w] x) => (float[1,2,5,5] y) <int64[4] sizes = {1,2,5,5}> {
        y = Resize<mode="cubic">(x, "", "", sizes) }""")
    x = np.ones((1, 2, 4, 4), "f")
    new, _ = rewritten(resizing.resize_by_gathering, model, {"x": x})
    x[0, 0, 1, 1] = np.inf
    np.testing.assert_allclose(run(new, {"x": x})["y"][0, 1], 1, rtol=1e-5)


@given(st.sampled_from(["Softmax", "Pad", "Squeeze", "ReduceL1", "Clip"]), st.integers(0, 2**32))
@settings(max_examples=20)
def test_another_opset_keeps_the_meaning_and_the_ends(op_type, seed):
    model, feeds = fix_nodes.draw(op_type, np.random.default_rng(seed))
    expected, own = attempt(model, feeds) or reject(), model.opset_import[0].version
    new = converted(model, other_opsets(model.graph.node[-1], own)[0]) or reject()
    assert new.opset_import[0].version != own
    assert (new.graph.input, new.graph.output) == (model.graph.input, model.graph.output)
    assert compare_all(expected, run(new, feeds), Tolerance()) is None


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("own", "target"), [(13, 12), (12, 13)])
def test_no_opset_is_taken_in_which_an_axis_means_something_else(op_type, own, target):
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)}
    for axis in "", "<axis=1>", "<axis=-1>":
        model = text_model(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ y = {op_type}{axis}(x) }}", own)
        new = converted(model, target)
        assert new is None or compare_all(run(model, feeds), run(new, feeds), Tolerance()) is None
    assert new is not None or (op_type, target) == ("Hardmax", 12)  # the converter has no such step
