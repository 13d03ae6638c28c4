import numpy as np
import pytest
from onnx import helper, numpy_helper

from bisect_nn.backends.spec import BELIEVED_SIDE, REFERENCE
from bisect_nn.graph.inputs import resolve_inputs
from bisect_nn.graph.load import load_graph
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.accepted_inputs import accepted_sample
from tests.models import text_model


def model(inputs, body, **weights):
    """A tuple stands for a float weight of that shape, and a list for int64 values."""
    built = text_model(f"g ({inputs}) => (float y) {{ {body} }}")
    built.graph.output[0].type.tensor_type.ClearField("shape")
    for name, value in weights.items():
        array = np.ones(value, np.float32) if isinstance(value, tuple) else np.array(value, np.int64)
        built.graph.initializer.append(numpy_helper.from_array(array, name))
    return built


CACHED = "k = Concat<axis=1>(cache, x)  y = Mul(k, mask)"
POSITIONS = "n = Shape<start=1>(k)  m = Squeeze(n)  r = Range(zero, m, one)  p = Gather(table, r)"
MANY_CACHES = ", ".join(f"float[?,2,?,4] c{k}" for k in range(6))
# Each model, with what must hold of the inputs that are found.
MODELS = {
    "dims that add up": (
        model("float[b,s0] x, float[b,s1] cache, float[b,s2] mask", CACHED),
        lambda x, cache, mask: mask.shape[1] == x.shape[1] + cache.shape[1] and min(x.size, cache.size) > 1,
    ),
    "one new token, and no names": (
        model("float[1,1] x, float[?,?] cache, float[?,?] mask", CACHED),
        lambda x, cache, mask: mask.size == cache.size + 1 > 2,
    ),
    "a sum under a position limit": (
        model(
            "float[b,u] x, float[b,v] cache, float[b,w] mask",
            f"k = Concat<axis=1>(cache, x)  z = Mul(k, mask)  {POSITIONS}  y = Add(z, p)",
            table=(10,),
            zero=0,
            one=1,
        ),
        lambda x, cache, mask: mask.size == x.size + cache.size <= 10,
    ),
    "many caches without names": (
        model(
            f"float[1,2,1,4] x, {MANY_CACHES}, float[1,1,?,1] mask",
            " ".join(f"k{k} = Concat<axis=2>(c{k}, x)" for k in range(6))
            + " s = Sum(k0, k1, k2, k3, k4, k5) y = Mul(s, mask)",
        ),
        lambda mask, c0, c5, **_: mask.size == c0.shape[2] + 1 == c5.shape[2] + 1 > 2,
    ),
    "sides in whole patches": (
        model("float[n,3,h,w] x", "y = SpaceToDepth<blocksize=13>(x)"),
        lambda x: x.shape == (1, 3, 234, 234),
    ),
    "sides that survive six halvings": (
        model(
            "float[n,1,h,w] x",
            "p = MaxPool<kernel_shape=[64,64], strides=[64,64]>(x) c = Cast<to=1>(s)"
            ' u = Resize(p, "", c) y = Add(u, x)',
            s=[1, 1, 64, 64],
        ),
        lambda x: x.shape[2] == x.shape[3] and x.shape[2] % 64 == 0,
    ),
    "one image size": (
        model(
            "float[?,3,?,?] x",
            "c = Conv<strides=[2,2]>(x, k)  f = Flatten(c)  y = MatMul(f, w)",
            k=(2, 3, 2, 2),
            w=(2 * 16 * 16, 4),
        ),
        lambda x: x.shape[:2] == (1, 3) and (x.shape[2] // 2) * (x.shape[3] // 2) == 256,
    ),
    "channels without a name": (
        model("float[?,?,4,4] x", "y = Conv(x, k)", k=(2, 5, 1, 1)),
        lambda x: x.shape == (1, 5, 4, 4),
    ),
    "patches that match a position table": (
        model(
            "float[n,1,h,w] x",
            "c = Conv<strides=[14,14]>(x, k)  f = Flatten(c)  t = Concat<axis=1>(token, f)  y = Add(t, table)",
            token=(1, 1),
            k=(1, 1, 14, 14),
            table=(25 * 25 + 1,),
        ),
        lambda x: x.shape == (1, 1, 350, 350),
    ),
    "audio longer than its windows": (
        model(
            "float[b,1,t] x", "c = Conv<strides=[5]>(x, k)  d = Conv<strides=[5]>(c, k) y = Conv(d, k)", k=(1, 1, 10)
        ),
        lambda x: x.size >= 280,
    ),
    "a window and a state, refused inside a branch": (
        model(
            "float[?,?] x, float[1,?,2] state",
            """yes = Cast<to=9>(zero)  y = If(yes) <then_branch = a () => (float[] p) { p = Identity(state) },
            else_branch = b () => (float[] q) { u = Unsqueeze(x, axes)  c = Conv<strides=[100]>(u, k)
                t = Transpose<perm=[2,0,1]>(c)  all, q = RNN<hidden_size=2>(t, w, r, "", "", state) }>""",
            zero=0,
            axes=[1],
            k=(3, 1, 100),
            w=(1, 2, 3),
            r=(1, 2, 2),
        ),
        lambda x, state: x.shape[0] == state.shape[1] == 1 and x.shape[1] >= 100,
    ),
    "indices that are shifted first": (
        model("int64[1,32] ids", "i = Add(ids, two)  y = Gather(table, i)", table=(4, 2), two=2),
        lambda ids: set(ids.flat) == {0, 1},
    ),
    "an input that holds a shape": (
        model("float[5,7] x, int64[2] size", "y = Reshape(x, size)"),
        lambda x, size: size.tolist() == [5, 7],
    ),
    "an input with one valid value": (
        model("float[8] x, int64 rate", "d = Sub(rate, wanted)  y = Gather(x, d)", wanted=16000),
        lambda x, rate: rate == 16000,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_inputs_are_found_with_one_compile(runner, tmp_path, name):
    graph = load_graph(MODELS[name][0], tmp_path)
    (default,) = resolve_inputs(graph, None, None, 0)
    found = accepted_sample(graph, default, runner, [])
    assert MODELS[name][1](**found.feeds), found.notes
    assert runner.compiles.total() == 1 and "The model refused the default" in found.notes[-1]
    assert runner.run(BELIEVED_SIDE, whole(graph, found.feeds)).failure is None


def test_what_the_user_gave_stays_and_the_note_gives_the_rest(runner, tmp_path):
    graph, x = load_graph(MODELS["dims that add up"][0], tmp_path), np.ones((2, 5), np.float32)
    found = accepted_sample(graph, resolve_inputs(graph, {"x": x}, "mask:2x12", 0)[0], runner, [])
    assert found.feeds["x"] is x and found.notes[-1].endswith("(s1=7), as with --shapes cache:2x7")
    assert sum("--shapes" in note for note in found.notes) == 1
    settled = resolve_inputs(graph, {"x": x}, "mask:2x12,cache:2x3", 0)[0]
    assert accepted_sample(graph, settled, runner, []) is None


def test_other_inputs_do_not_hide_a_fault_of_the_believed_runner(runner, tmp_path):
    """The annotations are stale, so ONNX Runtime reuses a buffer that is too small, unless the input is long."""
    stale = model("float[n] x, int64[m] picks", "a = Sin(x)  b = Sin(a)  c = Gather(b, picks)  y = Cos(c)")
    stale.graph.value_info.extend(helper.make_tensor_value_info(name, 1, ["n"]) for name in "abc")
    graph = load_graph(stale, tmp_path)
    (default,) = resolve_inputs(graph, None, "picks:32", 0)
    assert accepted_sample(graph, default, runner, [BELIEVED_SIDE]).feeds["x"].size >= 32
    assert accepted_sample(graph, default, runner, [BELIEVED_SIDE, REFERENCE]) is None
    graph = load_graph(MODELS["indices that are shifted first"][0], tmp_path)
    assert accepted_sample(graph, resolve_inputs(graph, None, None, 0)[0], runner, [BELIEVED_SIDE, REFERENCE])


def test_names_that_show_a_sum_need_no_search(tmp_path):
    graph = load_graph(model("float[b,seq] x, float[b,past] cache, float[b,total] mask", CACHED), tmp_path)
    assert "(b=1, seq=16, past=16, total=32)" in resolve_inputs(graph, None, None, 0)[0].notes[0]
    assert resolve_inputs(graph, None, "x:1x3", 0)[0].feeds["mask"].shape == (1, 19)


@pytest.mark.parametrize("body", ["y = Neg(x)", "y = Unheard(x)", "y = Gather(table, far)"])
def test_nothing_is_tried_where_the_inputs_are_not_at_fault(runner, tmp_path, monkeypatch, body):
    graph = load_graph(model("float[n,m] x", body, table=(2,), far=[9]), tmp_path)
    runs, run = [], runner.run
    monkeypatch.setattr(runner, "run", lambda *arguments: runs.append(1) or run(*arguments))
    assert accepted_sample(graph, resolve_inputs(graph, None, None, 0)[0], runner, []) is None
    assert len(runs) == 1
