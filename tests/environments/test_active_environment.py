"""bisect-nn is installed apart, and the user's build is in the active environment."""

import json
import sys
import sysconfig
import venv

import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.backends.spec import parse_spec
from tests.conftest import run_script
from tests.models import chain, save
from tests.toy_index import GOOD, WRONG, ToyIndex


@pytest.fixture
def index(tmp_path, monkeypatch):
    return ToyIndex(tmp_path, monkeypatch)


@pytest.fixture
def active(tmp_path, monkeypatch):
    """Its site-packages, with a build of the toy runtime and nothing else."""
    venv.create(tmp_path / "work", symlinks=True)
    site = next(tmp_path.glob("work/lib/*/site-packages"))
    (site / "toy_runtime.py").write_text(f"__version__ = '9.dev1'\n{WRONG}\n")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "work"))
    return site


def test_the_active_build_is_tested_named_and_checked_again(index, active, cli, tmp_path, monkeypatch):
    (active / "numpy_and_onnx.pth").write_text(sysconfig.get_path("purelib"))
    done = cli(index.model, "--a", "reference", "--b", "mini", "--no-shrink")
    assert done.returncode == 1 and "9.dev1" in done.stdout
    repro = tmp_path / "bisect-nn-out/finding-1"
    assert json.loads((repro / "repro.json").read_text())["b"] == "mini:python=work"
    assert run_script(repro).returncode == 1
    again = cli("check", repro)
    assert again.returncode == 1 and "9.dev1" in again.stdout
    monkeypatch.delenv("VIRTUAL_ENV")
    with pytest.raises(UsageError, match="activate that environment"):
        bisect_nn.check(repro)


def test_only_a_runtime_that_it_has_and_no_named_one_is_taken_from_it(index, active, tmp_path, monkeypatch):
    (tmp_path / "tvm").mkdir()  # a clone in the working folder
    monkeypatch.chdir(tmp_path)
    assert parse_spec("mini").options["python"] == str(tmp_path / "work/bin/python")
    for spec in "ort", "tvm", "reference", "mini:version=1.0", f"mini:python={sys.executable}":
        assert str(parse_spec(spec)) == spec
    with pytest.raises(UsageError, match=f"needs numpy, onnx.*active.*--python {sys.executable}"):
        bisect_nn.check(index.model, "reference", "mini")


def test_a_repro_of_one_release_gives_the_command_that_checks_it(index, cli, tmp_path):
    index.publish("1.0", GOOD)
    (repro := tmp_path / "my repro").mkdir()
    index.model.rename(repro / "model.onnx")
    (repro / "repro.json").write_text(json.dumps({"schema_version": 2, "a": "reference", "b": "mini:version=1.0"}))
    done = cli("check", "my repro", "--seed", "3", "--git-bisect")
    assert done.stderr.endswith(": bisect-nn check 'my repro' --b mini:version=1.0 --seed 3 --git-bisect\n")


@pytest.mark.parametrize(("missing", "side"), [("tvm", "ort"), ("onnxruntime", "reference")])
def test_a_runtime_that_is_no_side_need_not_import(missing, side, cli, tmp_path, monkeypatch):
    (tmp_path / f"{missing}.py").write_text("import os; os.abort()" if missing == "tvm" else "raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    model, _ = save(*chain(3, {1: "Sin"}), tmp_path)
    b = "planted:faults=Sin.values" if side == "ort" else "reference"
    assert cli(model, "--a", side, "--b", b, "--no-shrink").returncode == (side == "ort")
