"""MetaSchedule databases, on the real TVM."""

import shutil

import pytest

from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from bisect_nn.backends.tvm.tuning import RECORDS, WORKLOADS, compile_tuned, fuse_as_tuned, open_database
from bisect_nn.graph.case import Case
from tests.conftest import named
from tests.models import Builder


def tuned_model(width=10):
    b = Builder()
    x = b.op("MatMul", b.op("Softmax", b.input((4, 6))), b.const(b.rng.normal(size=(6, width))), name="first")
    x = b.op("MatMul", b.op("Softmax", x), b.const(b.rng.normal(size=(width, 3))), name="second")
    return b.model(b.op("Relu", x, name="relu")), b.feeds


def split(schedule, loops):
    schedule.split(loops[0], [None, 2])


def halve(schedule, loops):
    schedule.unsafe_set_dtype(schedule.get_sblock("matmul"), 0, "float16")


def bind(schedule, loops):
    schedule.bind(loops[0], "threadIdx.x")


def write_database(folder, records, model=None, pipeline="zero", block="matmul", target="llvm"):
    """`records` gives each kernel's records, as schedules with their seconds. They are written as the tuner does."""
    import tvm
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import Schedule
    from tvm.s_tir import meta_schedule as ms

    target = tvm.target.Target({"kind": "llvm", "num-cores": 1} if target == "llvm" else target)
    folder.mkdir()
    tuner = {"total_trials": 0, "target": target, "work_dir": str(folder)} if pipeline != "zero" else {}
    fused = tvm.relax.get_pipeline(pipeline, **tuner)(from_onnx(model or tuned_model()[0]))
    database = ms.database.JSONDatabase(work_dir=str(folder))
    for task in sorted(ms.relax_integration.extract_tasks(fused, target), key=lambda task: task.task_name):
        for change, seconds in records(task.task_name) if block.partition("_")[0] in task.task_name else ():
            module = task.dispatched[0]
            schedule = Schedule(module)
            change(schedule, schedule.get_loops(schedule.get_sblock(block)))
            arguments = ms.arg_info.ArgInfo.from_entry_func(module, False)
            record = ms.database.TuningRecord(
                schedule.trace, database.commit_workload(module), [seconds], target, arguments
            )
            database.commit_tuning_record(record)
    return folder


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Three records for each MatMul kernel: one that failed to run, a slow one and the fastest."""
    return write_database(tmp_path_factory.mktemp("sound") / "db", lambda _: [(bind, 1e10), (split, 2), (split, 1)])


@pytest.mark.parametrize(("spoil", "kind"), [(halve, "values"), (bind, "error")])
def test_a_bad_record_is_traced_to_the_models_kernel_and_left_out(bisect, tmp_path, spoil, kind):
    spoilt = [(split, 3), (spoil, 1), (spoil, 2)]
    database = write_database(tmp_path / "db", lambda name: spoilt if "relu" in name else [(split, 1)])
    records = (database / RECORDS).read_text().splitlines()
    report = bisect(*tuned_model(), a="tvm:pipeline=fused", b=f"tvm:tuning={database}")
    (finding,) = report.findings
    assert (named(report), finding.kind, finding.passes) == ([["second", "relu"]], kind, ("MetaScheduleApplyDatabase",))
    assert finding.repro_elements == 4 * 10 + 10 * 3
    (note,) = finding.notes
    assert all(part in note for part in ("kernel fused_matmul1_relu ", "on line 2 ", "(line 3)"))
    assert "2 of 4 kernels were tuned" in report.notes[0] and "the whole model agrees" in report.notes[1]
    assert (report.out / "tuning-without-bad-records" / RECORDS).read_text().splitlines() == [records[0], records[3]]
    assert (database / RECORDS).read_text().splitlines() == records


def test_two_places_of_one_bug_each_lose_their_own_record(bisect, tmp_path):
    b = Builder()
    x = b.input((4, 6))
    for rows, columns in (6, 5), (5, 3):
        x = b.op("MatMul", b.op("Softmax", x), b.const(b.rng.normal(size=(rows, columns))))
    model = b.model(x)
    database = write_database(tmp_path / "db", lambda _: [(bind, 1), (split, 2)], model)
    report = bisect(model, b.feeds, a="ort", b=f"tvm:tuning={database}", shrink=False)
    notes = " ".join(note for finding in report.findings for note in finding.notes)
    assert "kernel matmul takes the tuning record on line 1" in notes
    assert "kernel matmul1 takes the tuning record on line 3" in notes
    assert "less 2 of its records. With it the whole model agrees" in report.notes[1]


def test_each_kernel_has_the_line_of_the_record_that_tvm_takes(runner, sound):
    result = runner.run(parse_spec(f"tvm:tuning={sound}"), Case(*tuned_model(), runner.scratch))
    assert result.coverage.records == {"fused_matmul1_relu": [3, 2], "matmul": [6, 5]}


@pytest.mark.parametrize("pipeline", ["static_shape_tuning", "zero"])
def test_records_apply_whether_or_not_the_tuner_decomposed_batchnorm(runner, tmp_path, pipeline):
    b = Builder()
    x = b.conv(b.input((1, 2, 4, 4)), 2, 2)
    x = b.op("BatchNormalization", x, *(b.const(b.rng.uniform(1, 2, size=2)) for _ in range(4)))
    model = b.model(b.op("Relu", x))
    database = write_database(tmp_path / "db", lambda _: [(split, 1)], model, pipeline, "conv2d_nchw")
    result = runner.run(parse_spec(f"tvm:tuning={database}"), Case(model, b.feeds, runner.scratch))
    (kernel,) = result.coverage.records
    assert (result.failure, "relu" in kernel) == (None, pipeline != "zero")


def test_a_database_that_applies_to_nothing_is_refused(bisect, sound):
    for _ in "compiled", "remembered":
        with pytest.raises(UsageError, match=r"none of this model's 4 kernels.*input shapes"):
            bisect(*tuned_model(width=11), b=f"tvm:tuning={sound}")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (RECORDS, lambda text: text[:-20], "Line 6 of .* is not JSON"),
        (RECORDS, lambda text: "", "no record that was measured"),
        (WORKLOADS, lambda text: '["1", "AAAA"]\n', "This TVM cannot read the database"),
    ],
)
def test_a_damaged_database_is_no_ops_fault(bisect, sound, tmp_path, name, damage, message):
    shutil.copytree(sound, tmp_path / "db")
    (tmp_path / "db" / name).write_text(damage((sound / name).read_text()))
    with pytest.raises(UsageError, match=message):
        bisect(*tuned_model(), b=f"tvm:tuning={tmp_path / 'db'}")


def test_on_cuda_records_come_before_the_default_schedules(tmp_path, monkeypatch):
    """Scheduling needs no device."""
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    cuda = {"kind": "cuda", "arch": "sm_90", "max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
    mark = [(lambda schedule, loops: schedule.annotate(loops[0], "from_a_record", 1), 1)]
    folder = write_database(tmp_path / "db", lambda name: mark * ("relu" in name), target=cuda)
    target, database = tvm.target.Target(cuda), open_database(str(folder))
    monkeypatch.setattr(tvm, "compile", lambda module, **_: module)
    module = compile_tuned(fuse_as_tuned(from_onnx(tuned_model()[0]), target, database)[0], target, database)
    assert "from_a_record" in module["fused_matmul1_relu"].script()
    assert "threadIdx" in module["matmul"].script()


def test_an_autotvm_log_is_refused_with_the_reason(tmp_path):
    (tmp_path / "tuned.log").write_text('{"input": ["llvm", "conv2d_NCHWc.x86", []], "config": {"index": 1}}\n')
    for path in tmp_path, tmp_path / "tuned.log":
        with pytest.raises(UsageError, match="for Relay"):
            parse_spec(f"tvm:tuning={path}")
