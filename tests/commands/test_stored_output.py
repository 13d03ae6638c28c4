"""What earlier commits wrote opens whole. Each folder in fixtures/stored is named for the commit that wrote it, with

bisect-nn models/matvec.onnxtxt --a ort --b ort:opt=off --out out
bisect-nn triage models --a ort --b ort:opt=off --out night

ac48bc1 also holds a store of `serve`, and what these wrote. Folders were taken out of the paths in their logs.

bisect-nn modules.py:pooled --out module-out
bisect-nn triage modules.py:pooled modules.py:clamped modules.py:rolled modules.py:frozen --b ort --out modules-night
"""

import json
import shutil
from pathlib import Path

import pytest

import bisect_nn
from bisect_nn.commands.repro_folder import ReproFolder
from bisect_nn.report.folder import OutFolder
from tests.models import FIXTURES

SIDES = {"a": "ort", "b": "ort:opt=off"}


@pytest.fixture(params=["2d996f3", "87f87e8", "ac48bc1"])
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / "stored" / request.param, tmp_path / "stored")


def test_an_output_folder_is_checked_and_reused(stored, warm):
    out = stored / "out"
    with OutFolder(out) as folder:
        assert folder.is_whole()
    assert ReproFolder.open(out / "finding-1").about.suspect == "a"
    result = bisect_nn.check(out / "finding-1", git_bisect=True)
    assert (result.exit_code, result.same_fault, result.backends["b"].spec) == (1, True, SIDES["b"])
    with pytest.raises(TypeError, match=r"result\.agrees"):
        bool(result)
    (out / "mine.txt").write_text("kept")
    assert bisect_nn.bisect(stored / "models/matvec.onnxtxt", "ort:opt=off", "reference", out=out).verdict == "agree"
    assert (out / "earlier/1/finding-1/repro.py").exists() and (out / "mine.txt").read_text() == "kept"


def test_a_baseline_stays_known_in_its_own_folder(stored):
    night = stored / "night"
    (then,) = json.loads((night / "triage.json").read_text())["bugs"]
    result = bisect_nn.triage(stored / "models", **SIDES, baseline=night, out=night, shrink=False)
    (bug,) = result.bugs
    with pytest.raises(TypeError):
        bool(result)
    assert (result.exit_code, bug.status, bug.models, bug.unmatched) == (0, "known", ("matvec.onnxtxt",), ())
    assert then["fingerprint"] in bug.fingerprints and (night / bug.repro / "repro.py").is_file()
    assert len(list((night / "models").iterdir())) == 1


def test_a_repro_that_blames_side_b_still_does():
    assert [ReproFolder.open(repro).about.suspect for repro in FIXTURES.glob("baseline-v1*/bugs/*")] == ["b"] * 4


def test_the_pytorch_bugs_of_a_baseline_stay_known(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored/ac48bc1", tmp_path / "stored"))
    with OutFolder(Path("module-out")) as folder:
        assert folder.is_whole()
    assert bisect_nn.check("module-out/finding-1/repro.py").exit_code == 1
    functions = [f"modules.py:{name}" for name in ("pooled", "clamped", "rolled", "frozen")]
    result = bisect_nn.triage(functions, b="ort", baseline="modules-night", out="modules-night", shrink=False)
    assert (result.exit_code, [bug.status for bug in result.bugs]) == (0, ["known"] * 4)
