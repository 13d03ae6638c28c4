"""Needs an NVIDIA GPU with TF32, and onnxruntime-gpu or TVM with cuda-bindings. Run with `-m slow`."""

import shutil
from importlib.util import find_spec

import numpy as np
import pytest

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.graph.case import Case
from tests.backends.test_tuning import tuned_model, write_database
from tests.conftest import named, run_script
from tests.models import Builder, cnn, fault, text_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA GPU")]
needs_tvm = pytest.mark.skipif(not find_spec("tvm"), reason="TVM is not installed")


@pytest.fixture
def cuda():
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    return "ort:provider=CUDA"


def test_tf32_is_named_with_its_switch(bisect, cuda):
    b = Builder()
    model = b.model(
        b.op("Relu", b.op("MatMul", b.input((128, 256)), b.const(b.rng.normal(size=(256, 128))), name="mm"))
    )
    report = bisect(model, b.feeds, a="ort", b=cuda)
    (finding,) = report.findings
    assert (named(report), finding.blame, '"use_tf32": "0"' in finding.workaround) == ([["mm"]], "b", True)
    assert "The cause is TF32" in finding.notes[-1] and "the whole model agrees" in report.notes[-1]
    assert "onnxruntime-gpu" in report.backends["b"].version
    assert run_script(report.out / finding.repro).returncode == 1
    assert bisect(model, b.feeds, a="ort", b=f"{cuda},provider.use_tf32=0").verdict == "agree"


def test_nodes_that_fall_to_the_cpu_are_counted_or_refused(bisect, cuda):
    model = text_model("m (float[2,2] x) => (float y) { t = Relu(x)  y = Det(t) }")
    assert "CUDAExecutionProvider ran 1, and CPUExecutionProvider ran 1" in " ".join(
        bisect(model, b=cuda, a="ort").notes
    )
    with pytest.raises(UsageError, match="runs no node"):
        bisect(text_model("m (float[2,2] x) => (float y) { y = Det(x) }"), a="ort", b=cuda)


def probe_after_an_illegal_address(runner, spec, node):
    """The node reads x at a place that k gives, unchecked."""
    model = text_model(f"m (float[1,4] x, int64[1] k) => (float[1,?] y) {{ y = {node} }}")
    x = np.float32([[1, 2, 3, 4]])
    wild, sound = (
        runner.run(parse_spec(spec), Case(model, {"x": x, "k": np.int64([k])}, runner.scratch)) for k in (2**30, 2)
    )
    assert "illegal" in wild.failure.message.lower()
    assert sound.failure is None


def test_onnx_runtime_goes_on_after_an_illegal_address(runner, cuda):
    probe_after_an_illegal_address(runner, cuda, "ReverseSequence <batch_axis = 0, time_axis = 1> (x, k)")


@needs_tvm
def test_tvm_goes_on_after_an_illegal_address(runner):
    probe_after_an_illegal_address(runner, "tvm:target=cuda", "Gather <axis = 1> (x, k)")


@needs_tvm
def test_tvm_agrees_on_a_healthy_model_and_an_importer_bug_is_found(bisect):
    assert bisect(*cnn(1), b="tvm:target=cuda").verdict == "agree"
    (finding,) = bisect(*fault("convtranspose_output_shape"), b="tvm:target=cuda").findings
    assert (finding.blame, finding.origin) == ("b", "importer or kernel")


@needs_tvm
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_tuning_records_run_on_the_gpu(bisect, tmp_path, is_spoilt):
    def schedule_for(name):
        def change(schedule, loops):
            if "relu" in name:
                if is_spoilt:
                    schedule.unsafe_set_dtype(schedule.get_sblock("matmul"), 0, "float16")
                last = schedule.get_output_blocks(schedule.get_sblock("root"))[0]
                schedule.bind(schedule.get_loops(last)[0], "threadIdx.x")
            schedule.bind(loops[0], "threadIdx.x")

        return [(change, 1)]

    database = write_database(tmp_path / "db", schedule_for, target="nvidia/nvidia-h100")
    report = bisect(*tuned_model(), a="ort", b=f"tvm:target=cuda,tuning={database}")
    assert "2 of 4 kernels were tuned" in " ".join(report.notes)
    assert (report.verdict, named(report)) == (("diverges", [["second", "relu"]]) if is_spoilt else ("agree", []))
