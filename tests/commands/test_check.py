"""`check`, and repro folders that were edited or come from a stranger."""

import json
import shutil

import numpy as np
import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.cli.main import main
from bisect_nn.commands.check import check_in
from bisect_nn.commands.repro_folder import ReproFolder
from bisect_nn.core.settings import Settings
from tests.conftest import open_session
from tests.models import FIXTURES, chain, text_model

OLD_VALUES = FIXTURES / "baseline-v1/bugs/a0ca043e7d52c1a1"
OLD_ERROR = FIXTURES / "baseline-v1-import-errors/bugs/c619058a3abb8678"


@pytest.fixture
def edited(tmp_path):
    def edit(**fields):
        folder = shutil.copytree(OLD_VALUES, tmp_path / "repro", dirs_exist_ok=True)
        (folder / "repro.json").write_text(json.dumps(json.loads((folder / "repro.json").read_text()) | fields))
        return folder

    return edit


@pytest.fixture
def git_status(pool):
    def status(folder, a="ort", b="tvm"):
        repro = ReproFolder.open(folder)
        with open_session(pool, Settings(a, b), repro.model, repro.inputs) as session:
            return check_in(session, repro, git_bisect=True).exit_code

    return status


@pytest.mark.parametrize(
    "spec",
    [
        "cmd:run=mark",
        "cmd:run =mark",
        " cmd : run\t= mark",
        "ort:opt=off, python\n=mark",
        "ort:version=1.20.0 --index-url mark",
        "cmd:run=mark,version=1.0",
        "ort:custom_ops =mark",
        "ort:config.session.x=mark",
        "ort:opt=off\n,run",
        "tvm:pipeline=mark.py:pipeline",
        "tvm:tuning=mark",
        'tvm:target={"kind":"llvm"}',
        "openvino:device=mark.so",
        "planted:faults=Sin.crash",
        "ort:an_option_of_next_year=1",
        "../mark",
    ],
)
def test_a_folder_chooses_no_option_that_is_not_known_to_be_harmless(edited, spec):
    with pytest.raises(UsageError, match="Give --b"):
        bisect_nn.check(edited(b=spec))


@pytest.mark.parametrize(
    "spec", ["reference", "ort:disable=A+B,opt=basic,threads=2", "tvm:mcpu=x86-64-v3,pipeline=fused"]
)
def test_a_folder_may_choose_harmless_options(edited, spec):
    assert ReproFolder.open(edited(b=spec.replace("=", " = "))).spec("b", "tvm") == spec


@pytest.mark.parametrize(
    "fields",
    [
        {"atol": True},
        {"rtol": "0.1"},
        {"kind": ["values"]},
        {"kind": "wrong"},
        {"b": 3},
        {"mismatch": {"kind": "error", "failure": {"kind": "error", "stage": "run", "message": None}}},
        {"schema_version": True},
    ],
)
def test_a_field_of_the_wrong_type_is_named(edited, fields):
    with pytest.raises(UsageError, match=rf"repro\.json is damaged: .*{next(iter(fields))}"):
        bisect_nn.check(edited(**fields))


def test_a_newer_format_is_refused_and_an_editors_byte_order_mark_is_not(edited):
    with pytest.raises(UsageError, match="newer"):
        ReproFolder.open(edited(schema_version=99, kind={}))
    stored = edited(schema_version=1, kind="values") / "repro.json"
    stored.write_text(stored.read_text(), encoding="utf-8-sig")
    assert ReproFolder.open(stored.parent).about == ReproFolder.open(OLD_VALUES).about


def test_a_repro_that_has_lost_its_inputs_does_not_agree(edited):
    shutil.rmtree((folder := edited(b="ort:opt=off")) / "test_data_set_0")
    with pytest.raises(UsageError, match="lost its inputs"):
        bisect_nn.check(folder)


def test_outputs_that_show_nothing_do_not_agree(pool):
    model, inputs = text_model("g (float[2] x) => (float[2] y) { y = Log(x) }"), {"x": np.float32([-1, -2])}
    with (
        open_session(pool, Settings(b="ort:opt=off"), model, inputs) as session,
        pytest.raises(UsageError, match="NaN"),
    ):
        check_in(session)


def test_git_bisect_marks_only_the_recorded_fault_as_bad(bisect, git_status):
    report = bisect(*chain(2, {1: "Sin"}), b="planted:faults=Sin.error", shrink=False)
    faults = {"Sin.error": 1, "Sin.other": 125, "Sin.crash": 125, "Sin.values": 125, "Cos.error": 0}
    assert {each: git_status(report.out / "finding-1", b=f"planted:faults={each}") for each in faults} == faults


def test_the_sides_of_a_repro_may_be_swapped(bisect, git_status):
    report = bisect(*chain(2, {1: "Sin"}), b="planted:faults=Sin.crash", shrink=False)
    assert git_status(report.out / "finding-1", "planted:faults=Sin.crash", "ort") == 1
    assert git_status(report.out / "finding-1", "planted:faults=Sin.crash", "planted") == 125


def test_repro_folders_of_format_1_still_lead_git_bisect(git_status):
    assert (git_status(OLD_VALUES), git_status(OLD_ERROR)) == (1, 1)
    assert git_status(OLD_ERROR, b="planted:faults=Div.error") == 125


def test_the_command_skips_a_commit_and_writes_only_when_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "missing.onnx", "--git-bisect"]) == 255
    arguments = ["check", str(OLD_ERROR), "--b", "planted:faults=Div.error"]
    assert (main([*arguments, "--git-bisect"]), list(tmp_path.iterdir())) == (125, [])
    assert " left, " in capsys.readouterr().err
    assert main([*arguments, "--json", "--out", "out"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "out/check.json").read_text())
    assert (printed["agrees"], printed["same_fault"]) == (False, False)


def test_a_model_agrees_only_if_it_does_at_other_sizes(warm):
    pool = text_model(
        'g (float[1,2,L] x) => (float[1,2,M] y) {y = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[3], strides=[3]>(x)}'
    )
    inputs = {"x": np.random.default_rng(0).normal(size=(1, 2, 15)).astype(np.float32)}
    result = bisect_nn.check(pool, inputs=inputs)
    assert not result.agrees and result.dims["L"] % 3 and result.tried[0].dims == {"L": 15}
    assert bisect_nn.check(pool, inputs=inputs, shapes="x:1x2x15").agrees
    assert bisect_nn.check(pool, inputs=inputs, git_bisect=True).agrees


def test_a_repro_of_a_symbolic_compile_is_checked_so_under_any_sides(warm, tmp_path):
    constants = "<int64[1] last = {-1}, int64[1] end = {-4611686018427387904}>"
    model = text_model(f"g (float[N,L] x) => (float[N,L] y) {constants} {{ y = Slice(x, last, end, last, last) }}")
    report = bisect_nn.bisect(model, inputs={"x": np.float32([[1, 2, 3], [4, 5, 6]])}, shrink=False, out=tmp_path)
    assert report.findings[0].dims == "symbolic"
    assert bisect_nn.check(tmp_path / "finding-1", "ort:opt=off", "tvm").same_fault
