"""`fix` from end to end. What it writes is run here, without bisect-nn."""

import itertools
import json
import runpy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import bisect_nn
from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.fix import output, remedies, repair, workflow
from bisect_nn.commands.fix.output import headline
from bisect_nn.commands.fix.site import always, rewrite
from bisect_nn.core.settings import Settings
from bisect_nn.graph import walk
from bisect_nn.report.terminal import show
from bisect_nn.workers.sharing import reusing
from tests import models
from tests.commands.fix.test_fix_rewrites import run as run_unoptimised
from tests.conftest import open_session, run_script
from tests.models import text_model
from tests.plain_run import run_ort, run_tvm

PLAIN = "ort:opt=off"
RNG = np.random.default_rng(7)


@pytest.fixture
def fix(pool, tmp_path):
    numbers = itertools.count()

    def run(model, inputs=None, keep=None, **settings):
        with reusing(pool):
            out = tmp_path / f"out-{next(numbers)}"
            return workflow.fix(model, inputs=inputs, keep=keep, shrink=False, out=out, **settings)

    return run


@pytest.fixture
def planted(fix):
    return lambda model, faults, inputs=None, **more: fix(model, inputs, a=PLAIN, b=f"planted:faults={faults}", **more)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def written(report):
    return [onnx.load(report.out / part.model) for part in report.fix.parts]


def used(report):
    return [change.rewrite for change in report.fix.changes]


def assert_same(original, fixed, feeds, run=lambda model, feeds: run_unoptimised(model, feeds).values()):
    for expected, actual in zip(run_unoptimised(original, feeds).values(), run(fixed, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_two_real_faults_on_two_sides_give_one_model_that_is_right_on_both(fix):
    model, feeds, culprits = models.host("lppool_ceil", "ort_transpose_matvec", blocks=0)
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.doc_string = "a model"
    report = fix(model, feeds)
    (fixed,) = written(report)
    assert (report.fix.status, report.exit_code, report.fix.proof.new_inputs) == ("fixed", 0, 3)
    assert [(change.finding, change.kept) for change in report.fix.changes] == [(1, "a"), (2, "b")]
    new = {name: normal(*value.shape) for name, value in feeds.items()}
    assert_same(model, fixed, new, run_ort)
    assert_same(model, fixed, new, run_tvm)
    onnx.checker.check_model(fixed, full_check=True)
    for field in "metadata_props", "doc_string", "opset_import":
        assert getattr(fixed, field) == getattr(model, field)
    assert (fixed.graph.input, fixed.graph.output) == (model.graph.input, model.graph.output)
    changed = {node.name for node in model.graph.node if node not in fixed.graph.node}
    assert changed == {culprits[0][0], culprits[1][1]} and changed <= {node.name for node in fixed.graph.node}
    assert sum(change.cost.nodes for change in report.fix.changes) == len(fixed.graph.node) - len(model.graph.node)
    assert sum(change.cost.bytes for change in report.fix.changes) == fixed.ByteSize() - model.ByteSize()
    assert "MatmulTransposeFusion" in report.fix.options[0]


def test_the_command_fixes_the_demo_and_its_page_lists_the_change(cli, tmp_path, open_page):
    before = (models.FIXTURES / "demo.onnx").read_bytes()
    done = cli("fix", models.FIXTURES / "demo.onnx", "--no-shrink")
    assert done.returncode == 0 and "Resize 'pyramid/down': written as weighted sums" in done.stdout
    report = json.loads((tmp_path / "bisect-nn-out/report.json").read_text())
    assert (report["verdict"], report["exit_code"], report["fix"]["status"]) == ("diverges", 0, "fixed")
    assert [(part["model"], part["side"]) for part in report["fix"]["parts"]] == [("fixed/model.onnx", "both")]
    assert (tmp_path / "bisect-nn-out/finding-1/repro.py").exists()
    assert (models.FIXTURES / "demo.onnx").read_bytes() == before
    page = open_page(tmp_path / "bisect-nn-out/fix.html")
    assert "pyramid/down" in page.inner_text("#changes") and "+5" in page.inner_text("#changes")
    assert "3 new ones" in page.inner_text(".proof")


def test_a_model_that_agrees_needs_no_fix(tmp_path):
    stages = []
    report = bisect_nn.fix(*models.cnn()[:1], b=PLAIN, out=tmp_path / "out", progress=stages.append)
    assert (report.fix.status, report.exit_code, report.fix.parts) == ("not_needed", 0, ())
    assert stages and not (tmp_path / "out/fixed").exists()
    with pytest.raises(bisect_nn.UsageError, match="--keep"):
        bisect_nn.fix(models.FIXTURES / "demo.onnx", keep="tvm")


def test_undecided_blame_names_the_side_that_is_kept_and_the_user_can_choose(fix):
    model, feeds = models.fault("convtranspose_output_shape")
    by_default, chosen = fix(model, feeds), fix(model, feeds, keep="b")
    assert by_default.findings[0].blame == "undecided"
    for report, kept in (by_default, "ort"), (chosen, "tvm"):
        assert f"gives on ort and tvm what the original gives on {kept}. Which side is right" in headline(report)
    assert headline(fix(*models.fault("reducel1_noop"))) == "Fixed: one model that is right on ort and tvm"
    assert "the result of ort was kept" in by_default.fix.notes[0] and "--keep b" in by_default.fix.notes[0]
    assert_same(model, written(by_default)[0], feeds)
    assert (chosen.fix.status, chosen.fix.changes[0].kept, chosen.fix.proof.against) == ("fixed", "b", "tvm")
    np.testing.assert_allclose(run_ort(written(chosen)[0], feeds)[0], run_tvm(model, feeds)[0], atol=1e-4)


NO_RANGE = "Range.error+Loop.error"  # its function body is a Loop
RANGE = """g (float[batch, seq] x) => (float[batch, seq] y) <int64 zero = {0}, int64 one = {1}> {
    s = Shape(x)
    n = Gather(s, one)
    r = Range(zero, n, one)
    f = Cast<to=1>(r)
    y = Add(x, f)
}"""


def declared(model):
    return [dim.dim_param or dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]


def test_a_range_over_an_open_dim_is_counted_at_run_time(planted):
    report = planted(model := text_model(RANGE), NO_RANGE, {"x": normal(2, 5)})
    assert (report.fix.status, used(report), report.fix.pinned) == ("fixed", ["work_out_sizes"], {})
    assert report.fix.proof.other_sizes == ("batch", "seq") and len(report.fix.proof.sizes) >= 3
    assert_same(model, written(report)[0], {"x": normal(7, 11)})


def test_a_cure_for_one_size_is_partial_until_shapes_accepts_it(planted, capsys):
    model = text_model(
        "g (float[batch, seq] x) => (float[batch, seq] y) <int64 k = {1}> { c = CumSum(x, k) y = Neg(c) }"
    )
    report = planted(model, "CumSum.values", feeds := {"x": normal(2, 5)})
    assert (report.fix.status, report.exit_code, report.fix.pinned) == ("partial", 1, {"seq": 5})
    assert (report.fix.parts[0].model, declared(written(report)[0])) == ("one-size/model.onnx", ["batch", 5])
    assert_same(model, written(report)[0], {"x": normal(7, 5)})
    show(output.describe(report))
    assert "--shapes x:2x5" in " ".join(capsys.readouterr().out.split())
    accepted = planted(model, "CumSum.values", feeds, shapes=report.fix.accept_with.split()[1])
    assert (accepted.fix.status, accepted.exit_code, declared(written(accepted)[0])) == ("fixed", 0, [2, 5])
    either = planted(model, "CumSum.values", [feeds, {"x": normal(2, 6)}])
    assert (either.fix.status, either.fix.pinned) == ("split", {})


def test_a_size_that_depends_on_the_data_is_never_folded(planted):
    # Shuffling keeps the count of non-zeros, so only the analysis stands between this and a wrong model.
    model = text_model(
        RANGE.replace("s = Shape(x)", "z = NonZero(x) s = Shape(z)").replace(
            "y = Add(x, f)", "t = ReduceSum(f) y = Add(x, t)"
        )
    )
    report = planted(model, NO_RANGE, {"x": normal(2, 5)})
    assert (report.fix.status, report.fix.pinned) == ("fixed", {})
    assert_same(model, written(report)[0], {"x": np.maximum(normal(2, 5), 0)})


def test_a_real_export_error_is_cured(fix):
    model = text_model(
        """g (float[1, 3, h, 28] x) => (float[1, a, b] y) <int64 p = {14}, int64[1] m = {-1}, int64[1] one = {1}> {
            s = Shape<start=2, end=3>(x)
            n = Squeeze(s)
            q = Div(n, p)
            r = Reshape(q, m)
            shape = Concat<axis=0>(one, r, m)
            y = Reshape<allowzero=1>(x, shape)
        }""",
        opset=20,
    )
    report = fix(model, {"x": normal(1, 3, 28, 28)})
    assert (report.findings[0].kind, report.fix.status, report.fix.pinned) == ("error", "fixed", {})
    assert_same(model, written(report)[0], {"x": normal(1, 3, 42, 28)}, run_tvm)


def test_the_specs_body_is_written_with_constants_that_tvm_takes(fix):
    report = fix(model := text_model("g (float[64] x) => (float[64] y) { y = Shrink<lambd=-0.5, bias=0.25>(x) }"))
    assert (report.fix.status, used(report)) == ("fixed", ["expand_definition"])
    assert_same(model, written(report)[0], {"x": normal(64)}, run_tvm)


def test_a_constant_that_is_written_as_a_number_becomes_a_tensor(fix):
    model = text_model("g (float[8] x) => (float[8] y) { k = Constant<value_float=0.5>() m = Mul(x, k) y = Add(m, k) }")
    report = fix(model)
    assert (report.fix.status, used(report)) == ("fixed", ["fold"])


SPLIT = """g (float[n, 4] x) => (float[n, 4] y, float[n, 4] early) <int64[1] two = {2}> {
    early = Abs(x)
    s = Shape(early)
    t = Sin(early)
    u = Neg(t)
    y = Reshape(u, s)
}"""


def test_a_split_ties_only_the_faulty_node_and_its_script_runs_alone(planted, tmp_path):
    model = text_model(SPLIT)
    report = planted(model, "Sin.values", {"x": normal(3, 4)})
    assert (report.fix.status, report.exit_code) == ("split", 0)
    assert [part.side for part in report.fix.parts] == ["both", "a", "both"]
    ops = [[node.op_type for node in part.graph.node] for part in written(report)]
    assert ops == [["Abs"], ["Sin"], ["Shape", "Neg", "Reshape"]]
    np.savez(tmp_path / "in.npz", x=(x := normal(6, 4)))
    alone = "import runpy, sys; sys.modules['bisect_nn'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    script = report.out / report.fix.script
    subprocess.run([sys.executable, "-c", alone, script, "in.npz", "out.npz"], cwd=tmp_path, check=True)
    for name, expected in run_unoptimised(model, {"x": x}).items():
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")[name], expected)


def test_the_runner_of_a_split_compiles_once_for_all_sizes(fix, monkeypatch):
    import tvm

    model = text_model("g (float[n, 2, 2] x) => (float[n] y) { d = Det(x) y = Neg(d) }")  # TVM lacks Det
    report = fix(model, {"x": normal(3, 2, 2)})
    assert report.fix.status == "split" and report.fix.proof.compiled_once == ("b",)
    compiles, original = [], tvm.compile
    monkeypatch.setattr(tvm, "compile", lambda *args, **more: compiles.append(1) or original(*args, **more))
    runner = runpy.run_path(str(report.out / report.fix.script))["Model"]()
    for feeds in ({"x": normal(n, 2, 2)} for n in (2, 5, 1)):
        assert_same(model, None, feeds, lambda _, feeds: runner(feeds).values())
    assert len(compiles) == 1


def test_light_nodes_join_the_tied_ones_where_that_saves_parts(planted):
    b = models.Builder()
    y = b.op("MatMul", b.input((2, 8)), b.const(normal(8, 8)))
    y = b.op("Sin", b.op("Neg", b.op("Sin", b.op("Abs", b.op("Sin", y)))))
    report = planted(b.model(b.op("MatMul", y, b.const(normal(8, 8)))), "Sin.values")
    assert [(part.side, part.nodes) for part in report.fix.parts] == [("both", 1), ("a", 5), ("both", 1)]


def test_each_part_runs_under_the_interpreter_of_its_release(fix, tmp_path):
    other = tmp_path / "other-python"
    other.write_text(f'#!/bin/sh\necho started >> {tmp_path}/starts\nexec {sys.executable} "$@"\n')
    other.chmod(0o755)
    model, feeds = text_model(SPLIT), {"x": normal(3, 4)}
    report = fix(model, feeds, a="planted", b=f"planted:faults=Sin.values,python={other}", keep="a")
    script = runpy.run_path(str(report.out / report.fix.script))
    assert [python for _, python, *_ in script["PARTS"]] == [str(other), sys.executable, str(other)]
    (tmp_path / "starts").unlink()
    runner = script["Model"]()
    for _ in range(2):
        assert_same(model, None, feeds, lambda _, feeds: runner(feeds).values())
    assert (tmp_path / "starts").read_text().split() == ["started"] * 2


def test_a_rewriter_is_run_without_its_wrong_pass(fix):
    pytest.importorskip("onnxslim")
    b = models.Builder()
    y = b.op("Conv", b.op("Identity", b.input((2, 4, 4, 4))), b.const(normal(4, 4, 3, 3)), pads=[1] * 4)
    y = b.op("Mul", y, b.const(np.float32([1, -2, 3, 0.5]).reshape(1, 1, 4, 1)))  # folded as if it scaled channels
    model = b.model(b.op("Tanh", y))
    report = fix(model, a=PLAIN, b="ort:rewrite=onnxslim")
    (fixed,) = written(report)
    assert (report.fix.status, used(report)) == ("fixed", ["leave_out_passes"])
    assert report.findings[0].passes[0] in report.fix.changes[0].summary
    assert [node.op_type for node in fixed.graph.node] == ["Conv", "Mul", "Tanh"]  # its other passes have run
    assert_same(model, fixed, {name: normal(2, 4, 4, 4) for name in b.feeds})


def test_a_side_whose_rewriter_failed_has_no_time_before_and_no_folder_in_its_name(fix):
    pytest.importorskip("onnxslim")
    b = models.Builder()
    y = b.op("Conv", b.input((1, 2, 2, 2)), b.const(normal(2, 2, 1, 1)))
    model = b.model(b.op("Tanh", b.op("Mul", y, b.const(normal(1, 1, 2, 1, 1)))))
    report = fix(model, a=PLAIN, b="ort:rewrite=onnxslim")
    assert (used(report), report.fix.proof.seconds_before["b"]) == (["leave_out_passes"], None)
    assert parse_spec("ort:rewrite=onnxslim,version=0.1.77").without_rewriter.public == "ort"


BRANCHES = """g (float[8] x) => (float[8] y) <float far = {1e6}> {
    s = Relu(x)
    m = ReduceMax<keepdims=0>(x)
    c = Less(m, far)
    y = If<then_branch = t () => (float[8] p) { p = Neg(s) }, else_branch = e () => (float[8] q) { q = Relu(x) }>(c)
}"""


def test_a_faulty_node_in_an_arm_that_no_input_takes_is_not_left(planted):
    report = planted(model := text_model(BRANCHES), "Relu.values", {"x": normal(8)})
    assert report.fix.status == "fixed"
    assert "Relu" not in {node.op_type for node in walk.nested_nodes(written(report)[0].graph.node)}
    assert_same(model, written(report)[0], {"x": np.abs(normal(8)) * 1e7})


@pytest.mark.slow
def test_a_decoder_with_a_cache_is_fixed_for_one_compile(fix):
    report = fix(models.FIXTURES / "gpt2-tiny.onnx")
    assert (report.fix.status, report.fix.pinned, report.fix.proof.compiled_once) == ("fixed", {}, ("b",))
    assert any(0 in sizes.values() for sizes in report.fix.proof.sizes)  # an empty cache


def test_a_random_op_is_tied_and_the_rest_is_still_checked(planted):
    model = text_model("g (float[4] x) => (float[4] y) { a = Abs(x) r = RandomNormalLike(a) y = Add(a, r) }")
    report = planted(model, "RandomNormalLike.unsupported")
    assert (report.fix.status, report.fix.proof.error) == ("split", 0)
    assert not written(report)[1].graph.node[0].attribute


def test_a_split_that_leaves_nothing_for_the_other_side_is_no_fix(planted):
    report = planted(text_model("g (float[4] x) => (float[4] y) { y = Sin(x) }"), "Sin.values")
    assert (report.fix.status, report.exit_code, report.fix.parts) == ("failed", 1, ())
    assert "every node" in report.fix.uncured[0]


def test_a_fault_that_only_new_inputs_show_is_cured_too(fix):
    # TVM turns a NaN into 0. The given order of values makes none, and nearly every other order does.
    model = text_model(
        """g (float[1, 4, 8, 8] x, float[32] p, float[32] q) => (float[1, 4, 8, 8] y, float[32] z) {
            y = ReduceL1<noop_with_empty_axes=1>(x)
            d = Sub(p, q)
            r = Sqrt(d)
            z = Relu(r)
        }"""
    )
    p = normal(32)
    report = fix(model, {"x": normal(1, 4, 8, 8), "p": p, "q": p - 0.1})
    assert (report.fix.status, len(report.findings), report.fix.proof.guiding_inputs) == ("fixed", 1, 2)
    assert [(change.finding, change.nodes[0].op_type) for change in report.fix.changes] == [
        (1, "ReduceL1"),
        (None, "Relu"),
    ]


def remembering(answer):
    """An unsound rewrite, which passes on the slice."""
    return rewrite("remembers the answer", "Sin", when=always)(
        lambda site: site.op("Add", site.op("Mul", site.input(), 0), answer)
    )


def test_a_change_that_both_sides_agree_on_but_alters_the_model_is_not_called_fixed(planted, monkeypatch):
    x = normal(16)
    monkeypatch.setattr(remedies, "REWRITES", [remembering(np.sin(x))])
    report = planted(text_model("g (float[16] x) => (float[16] y) { t = Sin(x) y = Neg(t) }"), "Sin.values", {"x": x})
    assert (report.fix.status, report.exit_code, report.fix.proof) == ("partial", 1, None)
    assert "on the original" in report.fix.uncured[0]
    assert [part.model for part in report.fix.parts] == ["unproven/model.onnx"]


def test_a_random_op_is_no_excuse_for_a_wrong_change(planted, monkeypatch):
    x = normal(16)
    monkeypatch.setattr(remedies, "REWRITES", [remembering(np.sin(x))])
    model = text_model("g (float[16] x) => (float[16] y) { t = Sin(x) r = RandomNormalLike(x) y = Add(t, r) }")
    assert planted(model, "Sin.values+RandomNormalLike.unsupported", {"x": x}).fix.status == "partial"


def test_a_result_that_is_wrong_at_another_size_is_not_fixed(planted, monkeypatch):
    def unsound(site):
        return site.op("Add", site.op("Max", site.input(), 0), np.zeros(site.input().shape[-1], np.float32))

    monkeypatch.setattr(remedies, "REWRITES", [rewrite("forgets that it needs a size", "Relu", when=always)(unsound)])
    model = text_model("g (float[n, m] x) => (float[n, m] y) { y = Relu(x) }")
    report = planted(model, "Relu.values", {"x": normal(2, 3)})
    assert (report.fix.status, report.fix.pinned, declared(written(report)[0])) == ("partial", {"m": 3, "n": 2}, [2, 3])


def test_an_old_opset_is_converted_when_no_rewrite_helps(fix, monkeypatch):
    monkeypatch.setattr(remedies, "REWRITES", [])
    model = text_model(
        "g (float[1, 2, 3, 3] x) => (float[1, 2, 6, 6] y) { y = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x) }", 7
    )
    report = fix(model)
    assert (report.fix.status, used(report)) == ("fixed", ["convert_opset"])
    assert_same(model, written(report)[0], {"x": normal(1, 2, 3, 3)})


@pytest.mark.parametrize(
    ("text", "rewrites"),
    [
        (
            """g (float[8] x, bool c) => (float[8] y) { y = If<
                then_branch = t () => (float[8] p) { p = Relu(x) },
                else_branch = e () => (float[8] q) { q = Neg(x) }>(c) }""",
            ["elementwise_formula"],
        ),
        (
            """g (float[8] x, bool c) => (float[8] y) { y = local.f(x) }
            <domain: "local", opset_import: ["" : 18]> f (p) => (q) { r = Relu(p) q = Add(r, p) }""",
            ["expand_function", "elementwise_formula"],
        ),
    ],
    ids=["branch", "function"],
)
def test_a_node_inside_a_body_is_cured(planted, text, rewrites):
    model, feeds = text_model(text), {"x": normal(8), "c": np.array(True)}
    report = planted(model, "Relu.values", feeds)
    assert report.fix.status == "fixed" and used(report) == rewrites
    assert_same(model, written(report)[0], feeds)


def test_weights_that_were_external_stay_external_and_the_users_files_stay_as_they_were(planted, tmp_path):
    b = models.Builder()
    model = b.model(b.op("Relu", b.op("MatMul", b.input((2, 96)), b.const(normal(96, 96)))))
    (tmp_path / "in").mkdir()
    onnx.save(model, tmp_path / "in/m.onnx", save_as_external_data=True, location="w.bin")
    before = {path.name: path.read_bytes() for path in (tmp_path / "in").iterdir()}
    report = planted(tmp_path / "in/m.onnx", "Relu.values")
    assert {path.name: path.read_bytes() for path in (tmp_path / "in").iterdir()} == before
    assert (
        (report.out / "fixed/model.onnx").stat().st_size < 2000 < (report.out / "fixed/model.onnx.data").stat().st_size
    )
    assert_same(onnx.load(tmp_path / "in/m.onnx"), written(report)[0], b.feeds)


def test_the_script_of_a_split_finds_external_weights(planted, tmp_path):
    b = models.Builder()
    model = b.model(b.op("Neg", b.op("Einsum", b.input((2, 96)), b.const(normal(96, 96)), equation="ij,jk->ik")))
    expected = run_unoptimised(model, b.feeds)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    report = planted(tmp_path / "m.onnx", "Einsum.values")
    assert (report.out / "fixed/part-1.onnx.data").exists()
    for name, actual in runpy.run_path(str(report.out / report.fix.script))["Model"]()(b.feeds).items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-4)


def test_errors_that_hide_behind_each_other_are_folded_at_once(planted, monkeypatch):
    monkeypatch.setattr(repair, "ROUNDS_BEFORE_SIMPLIFYING", 1)
    # The second error shows only once the first one's node is a Constant.
    model = text_model(RANGE.replace("y = Add(x, f)", "g = Sin(f) y = Add(x, g)"))
    report = planted(model, f"{NO_RANGE}+Constant>Cast>Sin.other", {"x": normal(2, 5)}, shapes="x:2x5")
    assert (report.fix.status, report.fix.pinned) == ("fixed", {"batch": 2, "seq": 5})
    assert [(change.finding, change.nodes[-1].op_type) for change in report.fix.changes] == [
        (1, "Range"),
        (None, "Sin"),
    ]
    assert "still fails" in report.fix.changes[1].cures
    assert_same(model, written(report)[0], {"x": normal(2, 5)})


def test_a_stop_gives_no_model(pool, tmp_path):
    def stop_at_the_proof(progress):
        if progress.stage == "run the whole result":
            session.scope.stop("the budget ran out")

    model, settings = models.chain(3, {1: "Relu"})[0], Settings(PLAIN, "planted:faults=Relu.values", shrink=False)
    with open_session(pool, settings, model, listener=stop_at_the_proof, out=tmp_path / "out") as session:
        report = session.run.finish(workflow.search_and_fix(session))
    assert (report.fix.status, report.fix.parts) == ("failed", ())
    assert "budget" in report.fix.uncured[0] and (tmp_path / "out/finding-1").exists()


def test_a_search_that_has_used_half_the_budget_hands_over_and_later_rounds_do_the_rest(pool, tmp_path):
    model = models.chain(5, {1: "Relu", 3: "Abs"}, shape=(8, 8))[0]
    settings = Settings(PLAIN, "planted:faults=Relu.error+Abs.values", budget=1000, shrink=False)
    with open_session(pool, settings, model) as session:
        session.run = replace(session.run, started=session.run.started - 600)
        report = session.run.finish(workflow.search_and_fix(session))
    assert (report.fix.status, len(report.findings), report.rest_agrees) == ("fixed", 1, False)
    assert [change.finding for change in report.fix.changes] == [1, None]


def test_names_stay_plain_text(planted, open_page, capsys):
    name = "<script>alert(1)</script>[red]\x1b[2J'\"\n"
    b = models.Builder()
    report = planted(b.model(b.op("Neg", b.op("Sin", b.input((4,), name), name=name), name=name + "2")), "Sin.values")
    show(output.describe(report))
    assert "[red]\\x1b" in capsys.readouterr().out
    assert "<script>" in open_page(report.out / "fix.html").inner_text("#changes")
    compile((report.out / report.fix.script).read_text(), "run.py", "exec")


def test_ops_that_hide_a_nan_from_each_other_are_all_cured_in_one_round(fix):
    model = text_model("g (float[3] x) => (float[3] y) { a = Relu(x) b = Sin(a) c = Relu(b) d = Cos(c) y = Relu(d) }")
    report = fix(model, {"x": np.float32([1, np.nan, -1])})
    assert [len(finding.places) for finding in report.findings] == [3]
    assert (report.fix.status, [change.finding for change in report.fix.changes]) == ("fixed", [1, 1, 1])


def test_it_starts_from_the_findings_of_a_search_of_the_same_model_and_inputs(warm, tmp_path):
    model, inputs = models.save(*models.fault("ort_layernorm_pow4"), tmp_path)
    flags = {"a": PLAIN, "b": "ort", "inputs": inputs, "out": tmp_path / "out"}

    def is_searched(**changes):
        bisect_nn.bisect(model, **flags)
        stages = []
        report = bisect_nn.fix(model, **flags | changes, progress=lambda progress: stages.append(progress.stage))
        assert report.fix.status == "fixed" and run_script(report.out / "finding-1").returncode == 1
        assert "Next:" not in (report.out / "report.html").read_text()
        return "confirm" in stages

    assert not is_searched()
    assert is_searched(rtol=0.01)
    feeds = {name: 2 * value for name, value in np.load(inputs).items()}
    assert is_searched(inputs=feeds)


@pytest.mark.parametrize("gate", ["Mul(x, g)", "Relu(z)"])
def test_a_place_that_the_sample_leaves_at_zero_is_fixed_too(fix, gate):
    model = text_model(f"""g (float[1,2,6,6] x, float[1,2,6,6] z, bool[1] on) => (float[1,2,4,4] y)
        <float[4] s = {{1, 1, 0.75, 0.75}}> {{
        g = Cast<to=1>(on)
        a = Resize<mode="linear">(x, "", s)
        gated = {gate}
        b = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(gated, "", s)
        y = Add(a, b)
    }}""")
    feeds = {"x": normal(1, 2, 6, 6), "z": -abs(normal(1, 2, 6, 6)), "on": np.array([False])}
    report = fix(model, feeds, keep="b")
    assert report.fix.status == "fixed" and "--keep does not apply, as tvm is wrong" in report.fix.notes[0]
    awake = feeds | {"z": normal(1, 2, 6, 6), "on": np.array([True])}
    np.testing.assert_allclose(run_tvm(written(report)[0], awake), run_ort(model, awake), atol=1e-5)


def test_places_of_one_form_share_their_trial(fix):
    reports = [fix(*models.host(*["lppool_ceil"] * count, blocks=0)[:2]) for count in (1, 5)]
    assert [(each.fix.status, len(each.fix.changes)) for each in reports] == [("fixed", 1), ("fixed", 5)]
    assert reports[1].compiles["b"] < reports[0].compiles["b"] + 4


HIDDEN = """g (float[1,2,6,6] x, bool[1] m) => (float[1,2,4,4] y, float[1,2,4,4] z) <float[4] s = {1, 1, 0.75, 0.75}> {
    y = Resize<mode="linear">(x, "", s)
    other = Resize<mode="nearest">(x, "", s)
    z = Where(m, other, y)
}"""


def test_a_fault_that_a_flag_hides_is_fixed_too(fix):
    model, feeds = text_model(HIDDEN), {"x": normal(1, 2, 6, 6), "m": np.array([False])}
    report, shown = fix(model, feeds), feeds | {"m": np.array([True])}
    assert report.fix.status == "fixed" and len(report.findings) == 1
    np.testing.assert_allclose(run_tvm(written(report)[0], shown), run_ort(model, shown), atol=1e-5)


@pytest.mark.parametrize(("flag", "changed"), [("m", {"Sin", "Cos"}), ("never", {"Sin"})])
def test_a_hidden_fault_without_a_rewrite_is_brought_out_or_named(fix, monkeypatch, flag, changed):
    monkeypatch.setattr(remedies, "REWRITES", ())
    model = text_model(f"""g (float[8] x, bool[1] m) => (float[8] z) <bool[1] never = {{0}}> {{
        y = Sin(x)
        other = Cos(x)
        z = Where({flag}, other, y)
    }}""")
    feeds = {"x": normal(8), "m": np.array([False])}
    made = fix(model, feeds, a=PLAIN, b="slowplanted:faults=Sin.values+Cos.values").fix
    assert {node.op_type for change in made.changes for node in change.nodes} == changed
    assert any("Cos" in note and "left as it is" in note for note in made.notes) == ("Cos" not in changed)


def test_a_fusion_fault_behind_a_where_is_fixed_too(fix):
    model = text_model("""g (float[1,4,8,8] x, bool flag) => (float[1,4,8] y, float[1,4,8] z)
        <float[8] v = {1, 2, 3, 4, 5, 6, 7, 8}, float h = {0.5}> {
        s = Sin(x)
        u = Transpose<perm=[0,1,3,2]>(x)
        n = Mul(u, h)
        fused = MatMul(n, v)
        t0 = Transpose<perm=[0,1,3,2]>(s)
        y = MatMul(t0, v)
        z = Where(flag, fused, y)
    }""")
    feeds = {"x": normal(1, 4, 8, 8), "flag": np.array(False)}
    report, shown = fix(model, feeds, a=PLAIN, b="ort"), feeds | {"flag": np.array(True)}
    assert report.fix.status == "fixed" and [change.finding for change in report.fix.changes] == [1, None]
    np.testing.assert_allclose(run_ort(written(report)[0], shown)[1], run_unoptimised(model, shown)["z"], atol=1e-5)


GATED_AT_ODD_SIZES = """g (float[1,1,H,W] x, bool skip) => (float[1,1,1,1] z, float[1,1,A,B] y)
    <float[4] half = {1, 1, 0.5, 0.5}, float[4] s = {1, 1, 0.7, 0.7}> {
    y = Resize<mode="linear">(x, "", s)
    small = Resize<mode="linear">(x, "", half)
    kept = Mul(small, small)
    peak = ReduceMax(x)
    gated = Where(skip, peak, kept)
    z = ReduceMean(gated)
}"""


def test_a_gated_fault_that_needs_another_size_is_fixed_too(fix):
    model = text_model(GATED_AT_ODD_SIZES)
    report = fix(model, {"x": normal(1, 1, 16, 16), "skip": np.array(True)})
    shown = {"x": normal(1, 1, 13, 21), "skip": np.array(False)}
    assert report.fix.status == "fixed"
    np.testing.assert_allclose(run_tvm(written(report)[0], shown)[0], run_ort(model, shown)[0], atol=1e-5)


def test_a_place_that_the_sample_gives_a_symmetric_matrix_is_fixed_too(fix):
    model = text_model("""g (float[8,8] k, float[8,8] j, int64 mode) => (float[8] y)
        <float[8] v = {1, 2, 3, 4, 5, 6, 7, 8}> {
        t = Transpose<perm=[1,0]>(k)
        z = MatMul(t, v)
        flag = Cast<to=9>(mode)
        eye = EyeLike(j)
        pose = Where(flag, j, eye)
        u = Transpose<perm=[1,0]>(pose)
        w = MatMul(u, v)
        y = Add(z, w)
    }""")
    feeds = {"k": normal(8, 8), "j": normal(8, 8), "mode": np.array(0)}
    report, shown = fix(model, feeds, a=PLAIN, b="ort"), feeds | {"mode": np.array(1)}
    np.testing.assert_allclose(run_ort(written(report)[0], shown)[0], run_unoptimised(model, shown)["y"], atol=1e-4)
