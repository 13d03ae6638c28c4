"""Each backend and option on the real runtime. Tests marked slow build or need a second environment."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
import zipfile
from dataclasses import replace
from textwrap import indent

import numpy as np
import onnx
import pytest

from bisect_nn import Job, UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.graph import weights
from bisect_nn.graph.case import AtAnyShape, Case
from tests.conftest import PLUGINS, named, run_script
from tests.models import ROOT, Builder, chain, cnn, fault, host, text_model

EXAMPLES = ROOT / "docs/examples"


def test_the_list_of_backends(cli):
    backends = {backend["name"]: backend for backend in json.loads(cli("backends", "--json").stdout)["backends"]}
    assert backends["tvm"]["version"].startswith("0.")
    assert "opt" in backends["ort"]["options"]
    assert backends["cmd"]["available"] and backends["planted"]["available"]


def test_a_missing_backend_gets_its_install_command(cli, tmp_path):
    (tmp_path / "hide").mkdir()
    (tmp_path / "hide/openvino.py").write_text("raise ImportError('not here')")
    listed = cli("backends", env={**os.environ, "PYTHONPATH": str(tmp_path / "hide")}).stdout
    assert "openvino  missing" in listed
    assert "pip install openvino" in listed


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ort:provider=CUDA", "has no CUDAExecutionProvider"),
        (f"ort:custom_ops={__file__}", "refuses these options"),
        ("tvm:target=cuda", "no cuda device|does not know the target"),
        ("tvm:target=abacus", "does not know the target"),
        ("tvm:mcpu=abacus", "does not know mcpu"),
        (f"tvm:pipeline={PLUGINS}/leaky_pipeline.py:nothing", "defines no function"),
        ("ort:disable=ConstantFolding+DivMulFusoin", "no pass DivMulFusoin to disable. The nearest are 'DivMulFusion'"),
        ("ort:disable=GeluFusion", "no pass GeluFusion to disable.*'GeluFusionL1'"),  # its name in older releases
        ("ort:rewrite=onnxslim,disable=Nothing", "no pass Nothing"),
        ("tvm:pipeline=fused,disable=FuseOp", "no pass FuseOp to disable. The nearest are 'FuseOps'"),
        (f"tvm:pipeline={PLUGINS}/leaky_pipeline.py:pipeline,disable=FuseConvRelu", "no pass FuseConvRelu"),
        ("openvino:device=NPU", "has no device NPU"),
    ],
)
def test_what_is_not_available_is_refused(runner, spec, message):
    with pytest.raises(UsageError, match=message):
        runner.version(parse_spec(spec))


@pytest.mark.parametrize(
    "spec",
    [
        "ort:opt=basic,disable=DivMulFusion+GemmActivationFusion",
        "ort:disable=DoubleQDQPairsRemover,config.session.disable_double_qdq_remover=1",
        "tvm:disable=FuseOps+StaticPlanBlockMemory",
        f"tvm:pipeline={PLUGINS}/leaky_pipeline.py:after_conv,disable=FuseConvRelu",
    ],
)
def test_a_pass_that_exists_can_be_disabled(runner, spec):
    assert runner.version(parse_spec(spec))


def test_ort_options_reach_the_session_and_the_script(bisect):
    model, feeds = fault("ort_double_qdq")
    for cure in "opt=off", "disable=DoubleQDQPairsRemover", "config.session.disable_double_qdq_remover=1":
        assert bisect(model, feeds, a="ort:opt=off", b=f"ort:{cure}").verdict == "agree"
    spec = "ort:opt=basic,threads=1,provider=CPU,disable=ConstantFolding,config.session.x64quantprecision=1"
    script = (bisect(model, feeds, a="ort:opt=off", b=spec).out / "finding-1/repro.py").read_text()
    assert all(
        part in script for part in ("ORT_ENABLE_BASIC", "num_threads = 1", "ConstantFolding", "x64quantprecision")
    )


def test_the_ops_that_really_run_are_listed(runner):
    b = Builder()
    x = b.op("Gemm", b.input((2, 80)), b.const(b.rng.normal(size=(80, 80))))
    case = Case(weights.spill(b.model(b.op("Relu", x)), runner.scratch / "weights"), b.feeds, runner.scratch)
    assert runner.optimised_ops(parse_spec("ort"), case) == [("com.microsoft", "FusedGemm")]
    assert runner.optimised_ops(parse_spec("ort:opt=off"), case) == [("", "Gemm"), ("", "Relu")]
    assert runner.optimised_ops(parse_spec("reference"), case) is None


def test_listing_the_ops_copies_no_weights(tmp_path, monkeypatch):
    b = Builder()
    model = weights.spill(b.model(b.op("MatMul", b.input((2, 80)), b.const(np.ones((80, 80))))), tmp_path / "weights")
    backend, load, written = parse_spec("ort").backend, onnx.load, []

    def measure_and_load(path, **options):
        written.extend(file.stat().st_size for file in path.parent.iterdir())
        return load(path, **options)

    monkeypatch.setattr(onnx, "load", measure_and_load)
    backend.load()
    assert backend.optimised_ops(Job(model, tmp_path, {}, str, str, tmp_path)) == [("", "MatMul")]
    assert 0 < sum(written) < (tmp_path / "weights").stat().st_size


def test_a_side_names_the_users_code_that_it_loads():
    specs = "ort", "tvm:pipeline=fused", f"ort:custom_ops={__file__}", f"tvm:pipeline={__file__}:f"
    assert [parse_spec(spec).backend.user_code for spec in specs] == [(), (), (__file__,), (__file__,)]


def test_a_version_names_its_build(runner):
    import onnxruntime
    import tvm._version

    assert runner.version(parse_spec("tvm")) == f"{tvm.__version__}, commit {tvm._version.commit_id[1:10]}"
    version, commit = runner.version(parse_spec("ort")).split(", commit ")
    assert (version, f"git-commit-id={commit}," in onnxruntime.get_build_info()) == (onnxruntime.__version__, True)


def test_a_provider_that_runs_no_node_is_refused(bisect, runner):
    with pytest.raises(UsageError, match="AzureExecutionProvider runs no node"):
        bisect(*chain(3, {0: "Sin"}), b="ort:provider=Azure")
    result = runner.run(parse_spec("ort:provider=Azure,opt=off"), Case(*chain(3, {0: "Sin"}), runner.scratch))
    assert result.notes == ("AzureExecutionProvider ran 0, and CPUExecutionProvider ran 3 of the 3 nodes.",)


def test_onnx_runtimes_switches_go_with_the_provider_and_the_ops():
    def switches(spec, *op_types):
        return [option for switch in parse_spec(spec).switches(op_types) for option in switch.options]

    assert switches("ort", "Sin") == switches("ort:provider=CUDA,provider.use_tf32=0", "MatMul") == []
    assert switches("ort", "QLinearConv")[0] == "config.session.x64quantprecision"
    assert switches("ort:provider=CUDA", "MatMul") == ["provider.use_tf32"]
    script = parse_spec("ort:provider=CUDA,provider.use_tf32=0").backend.script(cnn()[0])
    assert "providers=[('CUDAExecutionProvider', {'use_tf32': '0'})]" in script.body


def test_a_switch_that_cures_is_the_workaround(bisect):
    report = bisect(*chain(2, {1: "Sin"}), b="device:faults=Sin.values", shrink=False)
    (finding,) = report.findings
    assert (finding.workaround, finding.origin) == ("exact()", "unknown")  # none of its passes was switched off
    assert finding.notes == ("The cause is a planted shortcut.",)
    assert report.notes == ("Side b has the switch exact(). With it the whole model agrees.",)


def test_a_worker_is_replaced_after_a_device_error(runner):
    spec = parse_spec("device:faults=Sin.error")
    assert "planted error" in runner.run(spec, Case(*chain(1, {0: "Sin"}), runner.scratch)).failure.message
    assert runner.run(spec, Case(*chain(1, {0: "Cos"}), runner.scratch)).failure is None


def test_a_set_up_is_tested_with_ops_that_need_a_kernel(bisect):
    with pytest.raises(UsageError, match="no op is at fault"):
        bisect(*chain(2, {1: "Sin"}), b="planted:faults=Sin.error+Relu.error+Add.error")
    assert named(bisect(*chain(2, {1: "Relu"}), b="planted:faults=Relu.error", shrink=False)) == [["n1"]]


def test_a_custom_op_library(bisect):
    library = importlib.util.find_spec("onnxruntime_extensions").submodule_search_locations[0]
    library = next(os.path.join(library, name) for name in os.listdir(library) if name.endswith(".so"))
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18, "ai.onnx.contrib" : 1]>
        m (float[4] x) => (float[4] y) { t = Neg(x)  [custom] n, p = ai.onnx.contrib.NegPos(t)  y = Sub(n, p) }""")
    report = bisect(model, a=f"ort:custom_ops={library}", b="ort")
    assert (named(report), report.findings[0].kind) == ([["custom"]], "unsupported")


def test_the_stock_tvm_options_agree_on_a_healthy_model(bisect):
    mcpu = "x86-64" if os.uname().machine == "x86_64" else "generic"
    assert bisect(*cnn(1), b=f"tvm:pipeline=fused,mcpu={mcpu},disable=FoldConstant,target=llvm").verdict == "agree"


@pytest.mark.parametrize(
    ("options", "optional"), [("", set()), ("pipeline=fused,disable=FoldConstant,mcpu=generic", {"FuseOps"})]
)
def test_tvms_options_reach_the_compile(tmp_path, options, optional):
    import tvm

    ran, targets = set(), set()

    @tvm.instrument.pass_instrument
    class Onlooker:
        def run_before_pass(self, _, info):
            ran.add(info.name)
            targets.add(str(tvm.target.Target.current()))

    backend, job = parse_spec(f"tvm:{options}").backend, Job(chain(1, {0: "Sin"})[0], tmp_path, {}, str, str, tmp_path)
    backend.build(backend._import(job), job, Onlooker())
    assert ran & {"FuseOps", "FoldConstant"} == optional
    assert ('"generic"' in " ".join(targets)) == bool(options)


def test_the_example_pipeline_fuses_and_is_right(bisect):
    from tvm.relax.frontend.onnx import from_onnx

    model, feeds = cnn(1)
    module = runpy.run_path(EXAMPLES / "fuse_conv_bias_relu.py")["pipeline"](from_onnx(model))
    assert any("conv2d" in var.name_hint and "relu" in var.name_hint for var in module.get_global_vars())
    assert bisect(model, feeds, b=f"tvm:pipeline={EXAMPLES}/fuse_conv_bias_relu.py:pipeline").verdict == "agree"


def test_a_faulty_rewrite_is_traced_to_the_fused_nodes_and_the_pass(bisect, tmp_path):
    report = bisect(
        *cnn(1, channels=2, size=4), a="tvm", b=f"tvm:pipeline={PLUGINS}/leaky_pipeline.py:after_conv", shrink=False
    )
    (finding,) = report.findings
    assert ([n.op_type for n in finding.nodes], finding.passes, finding.blame) == (
        ["Conv", "Relu"],
        ("FuseConvRelu",),
        "b",
    )
    assert (len(finding.places), "disabled_pass=['FuseConvRelu']" in finding.workaround) == (2, True)
    zipfile.ZipFile(report.out / "finding-1/repro.zip").extractall(tmp_path / "elsewhere")
    assert run_script(tmp_path / "elsewhere").returncode == 1


def test_disable_reaches_a_pass_that_is_called_directly(bisect):
    spec = f"tvm:pipeline={PLUGINS}/leaky_pipeline.py:pipeline,disable=LeakEveryRelu"
    model = text_model(
        "m (float[4] x) => (float[4] y) { t = Relu(x)  n = Neg(t)  [l1] y = ReduceL1 <noop_with_empty_axes = 1> (n) }"
    )
    assert named(bisect(model, b=spec, shrink=False)) == [["l1"]]


def test_openvino(bisect):
    assert bisect(*cnn(), b="openvino:device=CPU,precision=f32").verdict == "agree"
    assert bisect(*cnn(1), b="openvino:device=AUTO,precision=f32").verdict == "agree"
    model = text_model("m (int64[2] x, float[1] unused) => (int64[2] y) { t = Neg(x)  [add] y = Add(t, t) }")
    report = bisect(model, {"x": np.array([2**30 + 5, 1])}, b="openvino")  # it computes int64 in 32 bits
    assert (named(report), report.findings[0].blame) == ([["add"]], "b")


@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4"])
def test_openvino_takes_and_gives_types_that_numpy_lacks(runner, name):
    element, x = getattr(onnx.TensorProto, name), np.float32([1, 2, 3, 4, 6])
    narrow = x.astype(onnx.helper.tensor_dtype_to_np_dtype(element))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        m (float[5] x, {name.lower()}[5] n) => ({name.lower()}[5] y, float[5] z)
        {{ y = Cast <to = {element}> (x)  z = Cast <to = 1> (n) }}""")
    outputs = runner.run(parse_spec("openvino"), Case(model, {"x": x, "n": narrow}, runner.scratch)).outputs
    np.testing.assert_array_equal(outputs["y"].load(), narrow, strict=True)
    np.testing.assert_array_equal(outputs["z"].load(), x, strict=True)


def test_openvino_in_float32_does_not_quantise_activations(bisect):
    """By default, on a CPU with VNNI, it rounds the input of a MatMul to int8 where the weights are quantised."""
    b = Builder()
    weight = b.const(b.rng.integers(-127, 127, (128, 64)), np.int8)
    weight = b.op("DequantizeLinear", weight, b.const(b.rng.uniform(size=64)), axis=1)
    model = b.model(b.op("MatMul", b.input((2, 128)), weight))
    assert bisect(model, b.feeds, a="ort:opt=off", b="openvino:precision=f32").verdict == "agree"


def test_openvino_runs_at_its_own_defaults_and_says_which(runner):
    spec = parse_spec("openvino")
    assert spec.backend.config == {} and runner.version(spec).endswith((", in f32", ", in bf16", ", in f16"))
    assert [switch.options for switch in spec.switches(["MatMul"])] == [{"precision": "f32"}]
    assert runner.run(spec.with_options(spec.one_thread.options), Case(*cnn(1), runner.scratch)).failure is None


def test_one_compile_with_symbolic_dims_serves_every_size(runner):
    spec = parse_spec("tvm").symbolic
    assert (str(spec), spec.symbolic, parse_spec("ort").symbolic) == ("tvm:dims=symbolic", None, None)
    model = text_model("m (float[?,?] x, float[-1] v) => (float[?,?] y, float[?] z) { y = Neg(x)  z = Abs(v) }")
    for rows in 1, 4:
        feeds = {"x": np.ones((rows, 3), np.float32), "v": -np.ones(rows + 1, np.float32)}
        outputs = runner.run(spec, AtAnyShape(model, feeds, runner.scratch)).outputs
        np.testing.assert_array_equal(outputs["y"].load(), -feeds["x"], strict=True)
    assert runner.compiles[spec] == 1


@pytest.mark.parametrize("spec", ["ort", "reference", "tvm", "tvm:dims=symbolic", "openvino:precision=f32,threads=1"])
def test_a_scripts_compile_is_run_once_for_many_runs(spec):
    model = text_model("m (float[?,?] x) => (float[?,?] y) { y = Neg(x) }")
    script, x = parse_spec(spec).backend.script(model), np.ones((2, 3), np.float32)
    names = {"model": model, "feeds": {"x": x}, "np": np, "onnx": onnx, "os": os, "sys": sys}
    exec("\n".join([script.setup, script.imports, script.compile, "def run(feeds):", indent(script.run, " ")]), names)
    assert "return" in script.run and script.compile
    for scale in 2, 3:
        np.testing.assert_array_equal(names["run"]({"x": scale * x})[0], -scale * x, strict=True)


@pytest.fixture
def bare_environment():
    """Without the switch that conftest.py sets for the tests' own imports."""
    return {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}


# Stands in for ONNX Runtime, which reads the switch as it is imported.
SPY = "import os; print('switch:', os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True); os._exit(0)"


def test_onnx_runtime_is_never_imported_with_its_telemetry_on(bisect, tmp_path, bare_environment):
    report = bisect(*fault("ort_double_qdq"), a="ort:opt=off", b="ort", shrink=False)
    (tmp_path / "onnxruntime.py").write_text(SPY)
    options = {"env": {**bare_environment, "PYTHONPATH": f"{tmp_path}:{ROOT}"}}
    load = "from bisect_nn.backends.ort.backend import OnnxRuntime; OnnxRuntime.load()"
    assert subprocess.check_output([sys.executable, "-c", load], text=True, **options) == "switch: 1\n"
    assert run_script(report.out / "finding-1", **options).stdout == "switch: 1\n"


def test_openvino_never_loads_its_telemetry():
    script = parse_spec("openvino").backend.script(cnn()[0])
    for code in (
        "from bisect_nn.backends.openvino.backend import *; OpenVino.load()",
        f"{script.setup}\n{script.imports}",
    ):
        listing = [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"]
        modules = subprocess.check_output(listing, text=True).split()
        assert "openvino" in modules and "openvino_telemetry" not in modules


PROGRAM = """#!{python}
import os, sys, numpy as np, onnx, onnxruntime as ort
model = onnx.load(sys.argv[1])
if any(node.op_type == "Cos" for node in model.graph.node):
    {on_cos}
for node in model.graph.node:
    node.op_type = "Tan" if node.op_type == "Sin" else node.op_type
values = ort.InferenceSession(model.SerializeToString()).run(None, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], **dict(zip((entry.name for entry in model.graph.output), values)))
"""


@pytest.mark.parametrize(
    ("op", "on_cos", "kind"),
    [("Sin", "pass", "values"), ("Cos", "sys.exit('no such kernel')", "error"), ("Cos", "os.abort()", "crash")],
)
def test_any_command(bisect, tmp_path, op, on_cos, kind):
    program = tmp_path / "my runtime; echo"
    program.write_text(PROGRAM.format(python=sys.executable, on_cos=on_cos))
    program.chmod(0o755)
    report = bisect(*chain(2, {1: op}), b=f"cmd:run={program}", shrink=False)
    assert (named(report), report.findings[0].kind) == ([["n1"]], kind)


def test_the_example_plugin_installs_and_is_searched(cli, tmp_path):
    install = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, *install, EXAMPLES / "plugin"], check=True, capture_output=True)
    onnx.save(chain(1, {0: "Sin"})[0], tmp_path / "m.onnx")
    done = cli("m.onnx", "--b", "rounded:digits=1", "--json", env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert json.loads(done.stdout)["findings"][0]["blame"] == "b"


@pytest.mark.parametrize(("planted", "kind"), [("values", "values"), ("error", "error"), ("crash", "crash")])
def test_another_interpreter_gets_the_search_and_the_script(bisect, tmp_path, planted, kind):
    (tmp_path / "other/bin").mkdir(parents=True)
    python = tmp_path / "other/bin/python"
    python.write_text(f'#!/bin/sh\necho started >> {tmp_path}/starts\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    report = bisect(*chain(2, {1: "Sin"}), b=f"planted:faults=Sin.{planted},python={python}")
    assert (named(report), report.findings[0].kind) == ([["n1"]], kind)
    assert (tmp_path / "starts").read_text().count("started") == 2  # the fork server, and the script's child
    archive = zipfile.ZipFile(report.out / "finding-1/repro.zip")
    assert not any(str(tmp_path).encode() in archive.read(name) for name in archive.namelist())
    archive.extractall(tmp_path / "elsewhere")
    assert "B_PYTHON" in run_script(tmp_path / "elsewhere").stdout


def test_one_compile_serves_new_input_values(runner):
    (model, feeds), spec = chain(2, {}), parse_spec("tvm")
    for scale in 1, 2, 3:
        case = Case(model, {"input": feeds["input"] * scale}, runner.scratch)
        np.testing.assert_array_equal(runner.run(spec, case).outputs["n1_out"].load(), case.feeds["input"])
    assert runner.compiles[spec] == 1


def test_a_full_disk_is_no_backends_fault(runner, monkeypatch):
    case = Case(text_model("m () => (float[1] y) <float[1] c = {1}> { y = Neg(c) }"), {}, runner.scratch)
    exchange = runner._exchange

    def to_a_full_disk(spec, work, *rest):
        return exchange(spec, replace(work, args=(*work.args[:2], "/dev/full", *work.args[3:])), *rest)

    monkeypatch.setattr(runner, "_exchange", to_a_full_disk)
    with pytest.raises(UsageError, match="The disk is full"):
        runner.run(parse_spec("ort"), case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "name"),
    [("apache-tvm==0.25.0 apache-tvm-ffi==0.1.12", "lppool_p1"), ("apache-tvm==0.26.0", "pad_axes")],
)
def test_an_older_tvm_against_todays(bisect, tmp_path, packages, name):
    subprocess.run([os.environ.get("OLD_PYTHON", sys.executable), "-m", "venv", tmp_path / "old"], check=True)
    subprocess.run([tmp_path / "old/bin/pip", "install", "-q", "onnx", *packages.split()], check=True)
    model, feeds, culprits = host(name)
    report = bisect(model, feeds, a="tvm", b=f"tvm:python={tmp_path}/old/bin/python")
    assert (named(report), report.findings[0].blame) == (culprits, "b")
    assert run_script(report.out / "finding-1").returncode == 1
    assert bisect(*cnn(), b=f"tvm:python={tmp_path}/old/bin/python").compiles["b"] == 1  # it can be watched


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.16.3", "1.18.0", "1.20.1", "1.21.0"])
def test_an_old_onnx_runtime_finds_its_weights_and_places_its_nodes(runner, version):
    b = Builder()  # the optimiser reads a Conv's weights by another path than a kernel does
    scaled = b.op("Conv", b.input((1, 32, 4, 4)), b.const(b.rng.normal(size=(32, 32, 3, 3))))
    model = b.model(b.op("Mul", scaled, b.const(b.rng.normal(size=(32, 1, 1)))))
    case = Case(weights.spill(model, runner.scratch / "weights"), b.feeds, runner.scratch)
    result = runner.run(parse_spec(f"ort:version={version},provider=Azure"), case)
    assert (result.failure, "runs no node" in result.coverage.untested) == (None, True)


@pytest.mark.slow
def test_an_old_onnx_runtime_that_refuses_the_ir_version_gets_no_finding(bisect):
    b = Builder()
    model = b.model(b.op("MatMul", b.input((2, 80)), b.const(b.rng.normal(size=(80, 80)))))
    model.ir_version = 10
    with pytest.raises(UsageError, match="even on a lone Relu or Add node of IR version 10"):
        bisect(model, b.feeds, b="ort:version=1.17.3")


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", ",precision=f32"])
def test_an_openvino_before_2024_is_given_only_the_properties_that_it_knows(runner, options):
    result = runner.run(parse_spec(f"openvino:version=2023.3.0{options}"), Case(*cnn(1), runner.scratch))
    assert result.failure is None
