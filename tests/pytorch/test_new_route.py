"""A route is one file. With toy_route.py in a copy of the package, every command serves it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bisect_nn
from tests.pytorch.models import marked

pytest.importorskip("torch")

MODELS = """
import torch

ANY_LENGTH = {"dynamic_shapes": {"x": {1: "length"}}}


class Sums(torch.nn.Module):
    def forward(self, x):
        x = torch.sigmoid(x + 3)
        total = x.cumsum(1)  # here
        return torch.sin(total) + x


class Chaos(torch.nn.Module):
    def forward(self, x):
        x = torch.sigmoid(x)
        for _ in range(24):
            x = x * 3.9 * (1 - x)
        return x


def short():
    return Sums(), (torch.randn(16, 6),)


def any_length():
    return Sums(), (torch.randn(16, 6),), ANY_LENGTH


def chaos():
    return Chaos(), (torch.randn(4, 8),)
"""
SIDE = "--b", "pytorch:clip=6.5"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    copy = shutil.copytree(Path(bisect_nn.__file__).parent, folder / "bisect_nn")
    shutil.copy(Path(__file__).with_name("toy_route.py"), copy / "pytorch/routes")
    (folder / "models.py").write_text(MODELS)

    def run(*words):
        command = [sys.executable, "-m", "bisect_nn", *words, *SIDE, "--json"]
        done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True)
        assert done.stdout, done.stderr.decode()
        return json.loads(done.stdout), folder, done.stderr.decode()

    return run


def test_it_gets_other_sizes_a_proof_a_repro_a_page_and_a_log(run):
    report, folder, log = run("models.py:any_length", "--verbose")
    (finding,) = report["findings"]
    assert (finding["pytorch"]["line"], finding["stage"]) == (*marked(MODELS), "runtime")
    assert finding["dims"]["length"] > 6 and "the whole model is right" in finding["effect"]["summary"]
    assert finding["shrunk"] and finding["repro_elements"] <= 16
    assert subprocess.run([sys.executable, folder / "bisect-nn-out/finding-1/repro.py"]).returncode == 1
    assert "total = x.cumsum(1)" in (folder / "bisect-nn-out/report.html").read_text()
    assert "the stage runtime is the first to show the error" in log


@pytest.mark.parametrize(("function", "verdict", "code"), [("chaos", "noise", 0), ("any_length", "diverges", 1)])
def test_it_gets_check(run, function, verdict, code):
    result = run("check", f"models.py:{function}")[0]
    assert (result["verdict"], result["exit_code"]) == (verdict, code)


def test_it_gets_triage(run):
    result = run("triage", "models.py:short", "models.py:any_length", "models.py:chaos")[0]
    verdicts = {row["name"].partition(":")[2]: row["verdict"] for row in result["models"]}
    assert verdicts == {"short": "agree", "any_length": "diverges", "chaos": "noise"}
    assert len(result["bugs"]) == 1
