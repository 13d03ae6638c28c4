"""torch.compile as a side: real faults of its three stages, and planted ones in a backend of the user's own."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bisect_nn
from bisect_nn.core.errors import UsageError
from tests.pytorch.models import built, image, marked, places, small
from tests.pytorch.test_page import errors_along_the_calls

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("ignore")]

DEMO = Path(__file__).parents[2] / "fixtures/demo_compile.py"
INDUCTOR, AOT, DYNAMO, OWN = (f"pytorch:compile={name}" for name in ("inductor", "aot_eager", "eager", "own"))
# It goes wrong only where it gets both operators in one graph, as a fusion does.
BACKEND = """
import os, time

class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient / 2)

def planted(graph, inputs):
    for node in graph.graph.nodes:
        if node.target == "sin" and node.args[0].target == "tanh":
            {fault}
    graph.recompile()
    return graph
"""
WRONG, NEARLY = 'node.target = "cos"', "lambda x: x.sin() * (1 + 2e-7)"
DROPS_A_BOUND = '        node.args = node.args[:2] if node.target == "clamp" else node.args\n'
FUSED = "x = x.sin() + 1\ny = x.tanh()\nx = y.sin()  # here\n"


def planted(lines, fault=WRONG, **more):
    source = small(lines, "{}", **more) + BACKEND.format(fault=fault)
    return source.replace("return net.eval()", "return torch.compile(net.eval(), backend=planted)")


def calling(function):
    return f'node.op, node.target = "call_function", {function}'


def saved(source, folder):
    (folder / "model.py").write_text(source)
    return f"{folder / 'model.py'}:build"


def test_a_compiled_module_is_its_own_side_b(search):
    report = search(source := planted(f"{FUSED}return x * 2"))
    assert places(report) == [("compiler", *marked(source))] and report.backends["b"].spec == OWN
    assert report.findings[0].exported_from[0].endswith(f"model.py:{marked(source)[0] - 1}")


@pytest.mark.parametrize("seed", range(3))
def test_each_of_two_faults_is_found_wherever_it_lies(search, seed):
    lines = [f"x = x.cos() * {k + 2} - x" for k in range(12)]
    for k in np.random.default_rng(seed).choice(12, 2, replace=False):
        lines[k] = f"x = x.tanh().sin() * {k + 2} - x  # here"
    report = search(source := planted("\n".join([*lines, "return x"]).replace("cos() *", "neg() /")))
    assert sorted(places(report)) == [("compiler", line) for line in marked(source)]


SEEN = {
    "an argument": planted("y.copy_(x.tanh().sin())  # here\nreturn x * 2", y="R(2, 5, 4)"),
    "a buffer": planted(
        "self.b.add_(x.tanh().sin())  # here\nreturn x * 2", setup="net.register_buffer('b', R(2, 5, 4))"
    ),
    "a dtype": planted("return x.tanh().sin()  # here", calling("lambda x: x.sin().double()")),
    "behind a label": planted("y = x.tanh().sin()  # here\nreturn (y + 9 * x).sum(-1) > 99"),
    "behind a break": planted(f"x = x + x.sum().item()\n{FUSED}return x * 2"),
    "another size": planted("return x.tanh().sin()  # here", calling("lambda x: x.sin() * (len(x) < 3)")),
}


@pytest.mark.parametrize("source", SEEN.values(), ids=SEEN)
def test_all_that_a_caller_sees_is_compared(search, source):
    assert places(search(source)) == [("compiler", *marked(source))]


def test_a_wrong_gradient_is_named_at_its_forward_line(search):
    source = planted(f"{FUSED}return x * 2", calling("lambda x: Halved.apply(x.sin())"))
    assert search(source).verdict == "agree"
    report = search(source, grad=True)
    assert places(report) == [("compiler", *marked(source))] and "wrong gradient" in report.findings[0].title


def test_rounding_is_noise_and_the_nearer_side_is_named(search):
    report = search(planted("return (x.tanh().sin() - x.tanh().neg().sin().neg() + 1e-6) * 1e6", calling(NEARLY)))
    assert (report.verdict, report.exit_code) == ("noise", 0) and "float64" in report.noise.summary
    exact = "node.op, node.target, node.args = 'call_function', lambda x: x.double().tanh().sin(), node.args[0].args"
    report = search(planted("y = x.tanh().sin()\nreturn ((y + 1e4) - 1e4).float()", exact))
    assert report.verdict == "noise" and "compiled module is the nearer" in report.noise.summary


def test_a_gradient_that_is_only_rounding_excuses_no_other(search):
    lines = f"x = (x + self.shift).softmax(-1)\n{FUSED}return x * 2"
    fault = calling("lambda x: x.sin().detach() + (x.sin() - x.sin().detach()) * 1.1")
    source = planted(lines, fault, setup="net.shift = nn.Parameter(R(1))")
    assert places(search(source, grad=True)) == [("compiler", *marked(source))]


@pytest.mark.parametrize(
    ("fault", "kind"), [("raise KeyError('no')", "error"), ("os.abort()", "crash")], ids=["error", "crash"]
)
def test_a_compile_that_fails_has_its_line(tmp_path, fault, kind):
    source = planted("x = x.tanh().sin()  # here\nreturn x * 2", fault)
    report = bisect_nn.bisect(saved(source, tmp_path), out=tmp_path / "out")
    assert places(report) == [("compiler", *marked(source))] and report.findings[0].kind == kind


FALLING_BACK = {
    "recompiles": small("self.n += 1\nreturn x * len(str(self.n)) + self.n", "{}", "net.n = 0"),
    "disabled": small("return torch.compiler.disable(lambda x: x.sin().cos())(x)", "{}"),
}


@pytest.mark.parametrize("source", FALLING_BACK.values(), ids=FALLING_BACK)
def test_eager_mode_on_both_sides_proves_nothing(search, source):
    report = search(source, b=DYNAMO)
    assert report.exit_code == 3 and "eager mode" in report.unresolved.reason


def test_training_mode_has_equal_draws_and_leaves_the_module_as_it_was(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(), torch.nn.BatchNorm1d(6))
    report = bisect_nn.assert_agree(net, inputs=(torch.randn(8, 4),), b=AOT, grad=True, out=tmp_path)
    assert report.tried and net[0].weight.grad is None and net[2].num_batches_tracked == 0


def test_a_function_with_a_module_in_its_closure(tmp_path):
    layer = torch.nn.Linear(4, 4)

    def shifted(x):
        y = layer(x)
        y.unfold(1, 1, 2).mul_(3)
        return y

    (finding,) = bisect_nn.bisect(shifted, inputs=(torch.randn(2, 4),), b=AOT, out=tmp_path).findings
    assert (finding.stage, finding.pytorch.code) == ("translation", "y.unfold(1, 1, 2).mul_(3)")


UNFOLD = small("x = x * 1.2345\nx.unfold(2, 1, 2).mul_(3)  # here\nreturn x.sin()", "{}")
ROUNDED = small("secret = x * 10 / round(x.shape[1], -1)  # here\nreturn secret.sin()", "{}", x="R(2, 13, 4)")


def test_a_fault_of_dynamo_on_the_second_call(tmp_path):
    for length in 13, 17:
        np.savez(tmp_path / f"{length}.npz", x=image(2, length, 4))
    inputs = [tmp_path / "13.npz", tmp_path / "17.npz"]
    report = bisect_nn.bisect(saved(ROUNDED, tmp_path), b=AOT, inputs=inputs, out=tmp_path / "out")
    assert places(report) == [("capture", *marked(ROUNDED))] and report.findings[0].call == 2
    script = report.out / "finding-1/repro.py"
    assert "secret" not in script.read_text() and bisect_nn.check(script).exit_code == 1


BLOCKS = """
import torch
from torch import nn

class Odd(nn.Module):
    def forward(self, x):
        return x + torch.Tensor(x[0].size()).fill_(0.25).sum()

class Net(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x).tanh() * 2 + 1)).tanh() * 2 + 1

def build():
    return Net(nn.Linear(4, 4), Odd(), nn.Linear(4, 4)), (torch.ones(2, 4),)
"""


@pytest.mark.parametrize(
    ("source", "side", "change"),
    [
        (UNFOLD, AOT, "eager_lines"),
        (planted(f"{FUSED}return x * 2"), None, "eager_lines"),
        (BLOCKS, AOT, "eager_module"),
    ],
    ids=["lines", "own backend", "module"],
)
def test_fix_leaves_the_smallest_part_to_eager_mode(tmp_path, source, side, change):
    given = built(source, tmp_path / "model.py")
    report = bisect_nn.fix(**given, b=side, out=tmp_path / "out")
    assert report.fix.status == "fixed" and [each.rewrite for each in report.fix.changes] == [change]
    assert report.fix.proof.seconds.keys() == {"a", "b"} and report.fix.proof.seconds_before["b"] > 0
    model, x = given["model"], torch.randn(3, *given["inputs"][0].shape[1:] or (4,))
    expected = getattr(model, "_orig_mod", model)(x)
    torch.testing.assert_close(runpy.run_path(report.out / "fixed/apply.py")["apply"](model)(x), expected)


def test_check_and_triage(tmp_path):
    function = saved(UNFOLD, tmp_path)
    assert bisect_nn.check(**built(UNFOLD, tmp_path / "model.py"), b=AOT).exit_code == 1
    (bug,) = bisect_nn.triage([function], b=AOT, grad=True, out=tmp_path / "out").bugs
    assert "AOTAutograd" in bug.title


def test_the_demo_on_inductor_leaves_the_users_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "cache"))
    report = bisect_nn.fix(f"{DEMO}:build", b=INDUCTOR, out=tmp_path / "out", shrink=False)
    (finding,) = report.findings
    assert (finding.stage, finding.pytorch.line, finding.pytorch.module) == ("compiler", 14, "1") and finding.passes
    assert [each.rewrite for each in report.fix.changes] == ["without_pass"] and not cache.exists()
    assert (report.out / "finding-1/issue.md").read_text().startswith("# [torch.compile] Inductor gives")


def test_a_fused_fault_of_inductor_has_a_script_that_runs_alone(search, tmp_path):
    report = search(source := small("best = (x[0].t() * 3).argmin()  # here\nreturn x + best", "{}"), b=INDUCTOR)
    assert places(report) == [("compiler", *marked(source))] and report.findings[0].passes == ("lowering argmin",)
    done = subprocess.run([sys.executable, report.out / "finding-1/repro.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "REPRODUCED" in done.stdout


def test_a_missing_compiler_is_the_users_to_mend(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match=r"Install g\+\+"):
        bisect_nn.bisect(saved(small("return x + 1", "{}"), tmp_path), b=INDUCTOR, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "said"), [({"b": "pytorch:compile=nope"}, "has no backend 'nope'"), ({"grad": True}, "no gradients")]
)
def test_bad_usage(search, flags, said):
    with pytest.raises(UsageError, match=said):
        search(small("return x + 1"), **flags)


def test_draws_of_python_and_numpy_are_the_same_on_both_sides(search):
    source = small("return (x * float(np.random.beta(2, 2)) + random.random()).tanh().sin()", "{}")
    assert search("import random" + source, b=DYNAMO).verdict == "agree"


def test_a_module_that_differs_from_itself_is_unresolved(search):
    report = search("import os" + small("return x.sin().cos() * int(os.urandom(3).hex(), 16)", "{}"), b=DYNAMO)
    assert report.verdict == "unresolved" and "differs from itself" in report.unresolved.reason


def test_an_error_of_some_percent_is_no_rounding_in_bfloat16(search):
    lines = f"{FUSED}return (x * 1.1 + 0.3).exp().log()"
    report = search(source := planted(lines, calling("lambda x: x.sin() * 1.06"), x="R(2, 5, 4).bfloat16()"))
    assert places(report) == [("compiler", *marked(source))]


def test_an_output_that_the_next_call_writes_into(search):
    reusing = "lambda x, kept={}: kept.setdefault(x.shape, x.clone()).copy_(x.sin())"
    assert search(planted(f"{FUSED}return x", calling(reusing))).exit_code


def test_an_error_in_a_running_graph_has_its_line(search):
    lines = "try:\n    x = torch.linalg.cholesky(-x @ x.mT)  # here\nexcept RuntimeError:\n    pass\nreturn x"
    assert places(search(source := small(lines, "{}"), b=DYNAMO)) == [("capture", *marked(source))]


def test_the_id_that_a_table_pads_with_is_tried(search):
    lines = "return F.embedding(x, self.table, padding_idx=7).tanh()  # here"
    source = planted(lines, "pass", x="T([[3, 41, 9], [30, 12, 20]])", setup="net.table = nn.Parameter(R(50, 4))")
    source = source.replace("    graph.recompile()", "        node.kwargs = {}\n    graph.recompile()")
    assert places(search(source, grad=True)) == [("compiler", *marked(source))]


def test_a_clamp_that_the_example_does_not_reach(search):
    source = planted("y = (x / 4).clamp(-8.0, 8.0)  # here\nreturn y + 1", "pass")
    source = source.replace("    graph.recompile()", DROPS_A_BOUND + "    graph.recompile()")
    assert places(search(source)) == [("compiler", *marked(source))]


def test_a_cast_to_float64_that_changes_strides_excuses_nothing(search):
    lines = "self.gates.mul_(0.9)\nreturn x + torch.as_strided_copy(self.gates, (4,), (2,))  # here"
    report = search(source := small(lines, "{}", 'net.register_buffer("gates", R(32)[::2])'), b=AOT)
    assert places(report) == [("translation", *marked(source))]


def test_a_wrong_result_beside_a_right_one_of_zero(search):
    lines = """for k in range(3):
    y = F.layer_norm(x, (4,))
    if k == 1:
        y = y + torch.func.grad(lambda z: Reversed.apply(z).square().sum())(y)  # here
    x = x + y * 0.5
return x.sin()"""
    reversing = """
class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 0.5)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: -gradient)
"""
    report = search(source := small(lines, "{}") + reversing, b=DYNAMO)
    assert {line for _, line in places(report)} <= {*marked(source), source.count("\n")} and report.findings


def test_inductors_own_random_ops_must_keep_their_dtype(search):
    report = search(
        small("return torch.normal(x.half(), torch.zeros_like(x))", "{}", x="R(1)"), b=INDUCTOR, shapes={"x": (1,)}
    )
    assert report.verdict == "unresolved" and "dtype" in report.unresolved.reason


def test_the_page_shows_the_error_from_the_line_at_fault_on(search):
    report = search(planted(f"{FUSED}return x * 2"))
    errors = errors_along_the_calls(report.out / "report.html")
    assert errors[0] == 0 and errors[-1] > 0.01
