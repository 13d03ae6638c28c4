import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from functools import partial
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from onnx import helper, numpy_helper

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.commands.triage import machines
from bisect_nn.commands.triage.child import recheck
from bisect_nn.commands.triage.collection import Finder, collect
from bisect_nn.core.settings import Settings
from tests.cli.test_command import start, wait_until
from tests.conftest import COMMAND, run_script
from tests.models import FIXTURES, ROOT, Builder, chain, host, save, text_model

FAULTS = "planted:faults=Sin.values+Cos.crash"


@pytest.fixture
def models(tmp_path):
    for k, ops in enumerate([{1: "Sin"}, {2: "Sin", 4: "Cos"}, {}, {3: "Sin"}, {0: "Cos"}, {}]):
        save(*chain(6 + k, ops), tmp_path / "models" / f"group{k % 2}", f"m{k}")
    return tmp_path / "models"


def install_nightly(site, *faults):
    """A planted backend that names its runtime, so that its rows can be reused. Its faults are in its source."""
    (site / "nightly-1.dist-info").mkdir(parents=True, exist_ok=True)
    (site / "nightly-1.dist-info/METADATA").write_text("Name: nightly\nVersion: 1\n")
    (site / "nightly-1.dist-info/entry_points.txt").write_text("[bisect_nn.backends]\nnightly = nightly:Nightly\n")
    (site / "nightly.py").write_text(
        "import planted\nclass Nightly(planted.Planted):\n"
        f"    name, package, faults = 'nightly', 'onnxruntime', {list(faults)}\n"
    )


@pytest.fixture
def nightly(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return partial(install_nightly, tmp_path / "site")


@pytest.fixture
def triage(cli, tmp_path):
    def run(*arguments, out="out"):
        done = cli("triage", *arguments, "--out", out)
        assert done.returncode in (0, 1, 3), done.stderr
        return json.loads((tmp_path / out / "triage.json").read_text()) | {
            "status": done.returncode,
            "log": done.stderr,
        }

    return run


def bugs_of(result):
    return [(bug["title"].split()[0], bug["status"], len(bug["models"])) for bug in result["bugs"]]


def test_the_nightly_example_uploads_nothing_of_the_users(triage, tmp_path):
    workflow = (ROOT / "docs/examples/nightly.yml").read_text()
    (pattern,) = re.findall(r"upload-artifact.*?path: (.*?)\n", workflow, re.DOTALL)
    weight = np.float32(0.7310586) + np.arange(8, dtype="f")
    model = text_model("g (float[1,8] secret_x) => (float[8] y) { [secret] y = ReduceL1<noop_with_empty_axes=1>(t) }")
    model.graph.node.insert(0, helper.make_node("Mul", ["secret_x", "secret_w"], ["t"]))
    model.graph.initializer.append(numpy_helper.from_array(-weight, "secret_w"))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    save(model, {"secret_x": np.ones((1, 8), "f")}, tmp_path / "models", "secret")

    def uploaded():
        return [file for path in tmp_path.glob(pattern) for file in (path, *path.rglob("*")) if file.is_file()]

    def is_private(file):
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            contents = list(map(zipfile.ZipFile(file).read, zipfile.ZipFile(file).namelist()))
        return any(mark in each for each in contents for mark in (b"secret", b"0.73105", (-weight).tobytes()[:4]))

    triage("models", out="triage")
    assert sorted(file.name for file in uploaded()) == ["issue.md", "repro.py", "repro.zip"]
    assert not any(map(is_private, uploaded())) and is_private(next(tmp_path.glob("triage/**/unshrunk/model.onnx")))
    shutil.copytree(tmp_path / "triage", tmp_path / "baseline")
    triage("models", "--baseline", "baseline", out="triage")  # a known bug is not shrunk again
    assert uploaded() and not any(map(is_private, uploaded()))
    triage("models", "--no-shrink", out="triage")
    assert is_private(next(tmp_path.glob("triage/bugs/*/repro.zip"))) and not uploaded()


def test_real_faults_are_grouped_whatever_the_host(triage, tmp_path):
    for seed, faults in enumerate([["reducel1_noop"], ["ort_transpose_matvec", "reducel1_noop"], []]):
        save(*host(*faults, seed=seed, blocks=1)[:2], tmp_path / "models", f"m{seed}")
    first = triage("models")
    assert (first["status"], bugs_of(first)) == (1, [("ReduceL1", "new", 2), ("Transpose", "new", 1)])
    assert run_script(tmp_path / "out" / first["bugs"][0]["repro"]).returncode == 1


def test_new_known_and_fixed(triage, models, tmp_path, open_page):
    (models / "broken<b>.onnx").write_bytes(b"nonsense")
    first = triage(models, "--b", FAULTS, out="monday")
    assert (first["status"], bugs_of(first)) == (1, [("Sin", "new", 3), ("Cos", "new", 2)])
    suite = ElementTree.parse(tmp_path / "monday/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["7", "4", "1"]
    assert "2 new bugs, 0 known, 0 fixed" in (tmp_path / "monday/summary.md").read_text()
    page = open_page(tmp_path / "monday/index.html")
    assert "broken<b>.onnx" in page.inner_text("#models")
    page.click("#models a >> nth=0")
    assert page.inner_text("#verdict").endswith("1 finding")

    same = triage(models, "--b", FAULTS, "--baseline", "monday", out="tuesday")
    assert (same["status"], bugs_of(same)) == (3, [("Sin", "known", 3), ("Cos", "known", 2)])
    report = json.loads((tmp_path / "tuesday" / same["models"][1]["report"]).with_suffix(".json").read_text())
    assert not report["findings"][0]["shrunk"]
    assert same["bugs"][0]["elements"] == first["bugs"][0]["elements"] == 1

    shutil.rmtree(tmp_path / "monday")
    healthy = triage(
        models / "group0/m2.onnx", "--b", "planted:faults=Cos.crash", "--baseline", "tuesday", out="wednesday"
    )
    assert (healthy["status"], bugs_of(healthy)) == (0, [("Cos", "known", 0), ("Sin", "fixed", 0)])
    back = triage(models / "group0/*0.onnx", "--b", FAULTS, "--baseline", "wednesday", out="thursday")
    assert (back["status"], bugs_of(back)) == (1, [("Sin", "new", 1), ("Cos", "known", 0)])


def test_a_second_night_keeps_the_first_with_its_reports(tmp_path):
    def files(folder):
        paths = (path for path in folder.rglob("[!.]*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    for name in "changes", "leaves", "breaks":
        save(*chain(1, {0: "Sin"}), tmp_path / "models", name)
    options = {"b": FAULTS, "jobs": 1, "shrink": False, "out": tmp_path / "out"}
    first = files(bisect_nn.triage(tmp_path / "models", **options).out)
    save(*chain(1, {}), tmp_path / "models", "changes")
    (tmp_path / "models/leaves.onnx").unlink()
    (tmp_path / "models/breaks.onnx").write_bytes(b"nonsense")
    assert not bisect_nn.triage(tmp_path / "models", **options).bugs
    assert files(tmp_path / "out/earlier/1") == first and len(list((tmp_path / "out/models").iterdir())) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_shows_no_old_summary_keeps_its_baseline_and_resumes(triage, models, nightly, number):
    """The output folder is its own baseline, so removing the old triage.json would lose the known bug."""
    out = models / "out"
    nightly("Sin.values", "Tan.hang")
    triage(models / "group0/m0.onnx", "--b", "nightly", out=out)
    save(*chain(2, {1: "Tan"}), models / "last", "hangs")
    arguments = [models, "--b", "nightly", "--baseline", out, "--jobs", "1"]
    with start([*COMMAND, "triage", *arguments, "--out", out]) as run:
        next(line for line in run.stderr if line.startswith("[6/7]"))
        run.send_signal(number)
    left = json.loads((out / "triage.json").read_text())
    is_saved = number == signal.SIGINT
    assert run.returncode == (130 if is_saved else -number)
    assert (left["exit_code"], bool(left["stopped"]), bugs_of(left)) == (3, True, [("Sin", "known", 3 * is_saved)])
    assert [row["judged"] for row in left["models"]] == [is_saved] * 6 + [False]

    shutil.rmtree(models / "last")
    save(*chain(3, {}), models / "group0", "m0")
    (models / "group1/m5.onnx").unlink()
    (out / "models/killed-at-once").mkdir()
    (out / "models/killed_sooner_onnx-3245023e").mkdir()
    for name in ".bisect-nn.lock", "..bisect-nn.json.1.partial":
        (out / "models/killed-at-once" / name).touch()
    resumed = triage(*arguments, out=out)
    assert (resumed["status"], bugs_of(resumed)) == (0, [("Sin", "known", 2)])
    assert (resumed["log"].count("from the last run"), len(list((out / "models").iterdir()))) == (4, 5)


def test_a_hanging_or_greedy_model_costs_only_its_own_row(triage, tmp_path):
    for stem, op in ("hangs", "Sin"), ("greedy", "Cos"), ("fine", "Neg"):
        save(*chain(2, {1: op}), tmp_path / "models", stem)
    (tmp_path / "all.toml").write_text("""
        [[models]]
        path = "models/hangs.onnx"
        budget = 2
        [[models]]
        path = "models/[fg]*.onnx"
        [[models]]
        path = "models/gone.onnx"
    """)
    result = triage("all.toml", "--b", "planted:faults=Sin.hang+Cos.memory", "--memory", "0.5")
    assert [row["verdict"] for row in result["models"]] == ["unresolved", "agree", "diverges", "error"]


def test_a_child_that_overruns_is_killed_and_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(machines, "KILL_AFTER_SECONDS", 0)
    machine, before = machines.Local(1, 0), set(psutil.Process().children())
    machine.installed("ort", "reference")
    (child,) = set(psutil.Process().children()) - before
    child.suspend()  # so that it cannot end by itself when its channel closes
    with pytest.raises(UsageError, match=r"no result in 0\.5 s"):
        machine.run(recheck, tmp_path, Settings(budget=0.5), False)
    assert not child.is_running()
    assert machine.installed("ort", "reference")[0].versions[0] == bisect_nn.__version__
    machine.close()


def test_a_manifest_and_inputs_beside_models(tmp_path):
    for name in (
        "a/x.onnx",
        "a/x.npz",
        "a/inputs.npz",
        "a/y.onnx",
        "b/model.onnx",
        "b/test_data_set_0/input_0.pb",
        "c/z.onnxtxt",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = {
        task.name: [os.path.basename(path) for path in task.inputs] for task in collect([str(tmp_path)], Settings())
    }
    assert found == {
        "a/x.onnx": ["x.npz"],
        "a/y.onnx": ["inputs.npz"],
        "b/model.onnx": ["test_data_set_0"],
        "c/z.onnxtxt": [],
    }
    manifest = tmp_path / "m.toml"
    text = "[defaults]\natol = 1\n[[models]]\npath = 'a\\x.onnx'\nrtol = 0.5\n"
    text += "inputs = {x = 'a/x.npz'}\nshapes = {x = [1, 2]}\n"
    manifest.write_text(text, encoding="utf-8-sig")
    (task,) = collect([str(manifest)], Settings())
    assert (task.inputs, task.shapes, task.settings) == (
        (f"x={tmp_path}/a/x.npz",),
        {"x": (1, 2)},
        Settings(rtol=0.5, atol=1),
    )
    for old, new, message in (
        ("rtol", "tol", "no key 'tol'"),
        ("0.5", "'0.5'", "without quotes"),
        ("'a/x.npz'", "3", "inputs is .* Give a file in quotes"),
        ("[1, 2]", "[true]", "shapes is"),
        ("[[models]]", "[model]", "has .*models"),
    ):
        manifest.write_text(text.replace(old, new))
        with pytest.raises(UsageError, match=message):
            collect([str(manifest)], Settings())


@pytest.mark.parametrize("path", ["zoo", "zoo/**/*.onnx", "zoo/**"])
def test_links_to_folders_are_followed_and_loops_are_survived(tmp_path, path):
    for name in "zoo/real/a.onnx", "disk/deep/b.onnx":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {"alias": "real", "linked": "../disk", "linked/back": "../zoo", "loop": ".", "x": "y", "y": "x"}
    for name, target in (links | {"unmounted": "../nowhere"}).items():
        (tmp_path / "zoo" / name).symlink_to(target)
    finder = Finder()
    found = collect([f"{tmp_path}/{path}"], Settings(), finder)
    assert [task.name for task in found] == ["real/a.onnx", "linked/deep/b.onnx"]
    assert list(finder.missed) == [tmp_path / "zoo/unmounted"]


def test_a_model_over_the_users_tolerance_fails_the_run(tmp_path):
    rng, model = np.random.default_rng(0), Builder()
    product = model.op("MatMul", model.input((8, 64)), model.const(rng.normal(size=(64, 64)) * 1000))
    save(model.model(model.op("Sin", product)), model.feeds, tmp_path / "models")
    heard = []
    result = bisect_nn.triage(tmp_path / "models", rtol=1e-3, atol=1e-3, out=tmp_path / "out", progress=heard.append)
    assert (result.exit_code, result.bugs, result.models[0].verdict) == (1, (), "noise")
    assert ElementTree.parse(result.out / "junit.xml").find("*/*/failure") is not None
    assert "### Over your tolerance" in (result.out / "summary.md").read_text()
    assert [(each.nodes_left, each.compiles > 0) for each in heard] == [(0, True)]


@pytest.fixture
def cluster(tmp_path):
    """A scheduler on loopback. Returns its address, its process and a function that starts a worker."""
    with ExitStack() as stack:

        def launch(module, *arguments, **environment):
            command = [
                sys.executable,
                "-m",
                f"distributed.cli.{module}",
                "--host",
                "127.0.0.1",
                "--no-dashboard",
                *arguments,
            ]
            command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", tmp_path / "scheduler.json"]
            process = stack.enter_context(
                subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | environment, cwd="/")
            )
            stack.callback(process.kill)
            return process

        scheduler = launch("dask_scheduler", "--port", "0")
        wait_until(
            lambda: (tmp_path / "scheduler.json").exists() and (tmp_path / "scheduler.json").read_text().endswith("}")
        )
        from distributed import Client

        client = stack.enter_context(Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False))

        def worker(**environment):
            count = len(client.nthreads())
            process = launch(
                "dask_worker", "--nthreads", "1", "--no-nanny", "--local-directory", tmp_path, **environment
            )
            client.wait_for_workers(count + 1, timeout=60)
            return process

        yield client.scheduler.address, scheduler, worker


def test_a_dask_run_survives_a_killed_worker_and_refuses_other_versions(cluster, models, tmp_path, cli):
    address, _, start_worker = cluster
    doomed, _ = start_worker(), start_worker()
    arguments = ["triage", models, "--b", FAULTS, "--scheduler", address, "--out", tmp_path / "out"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if line.startswith("[1/6]"))
        doomed.kill()
        run.stderr.read()
    result = json.loads((tmp_path / "out/triage.json").read_text())
    assert (run.returncode, bugs_of(result)) == (1, [("Sin", "new", 3), ("Cos", "new", 2)])
    assert all(row["judged"] for row in result["models"])
    assert run_script(tmp_path / "out" / result["bugs"][0]["repro"]).returncode == 1
    start_worker(PLANTED_VERSION="2")
    refused = cli(*arguments)
    assert (refused.returncode, "same versions" in refused.stderr) == (2, True)


def test_a_standing_dask_worker_tests_todays_backend(nightly, cluster, triage, models):
    address, _, start_worker = cluster
    nightly()
    worker = psutil.Process(start_worker().pid)
    arguments = [models / "group0/m0.onnx", "--b", "nightly", "--scheduler", address]
    assert triage(*arguments)["status"] == 0
    assert not worker.children()
    nightly("Sin.values")
    assert bugs_of(triage(*arguments)) == [("Sin", "new", 1)]


@pytest.mark.parametrize("lost", ["worker", "scheduler"])
def test_a_lost_cluster_ends_the_run_with_the_finished_rows(cluster, tmp_path, monkeypatch, lost):
    address, scheduler, start_worker = cluster
    doomed = {"worker": start_worker(), "scheduler": scheduler}[lost]
    for k in range(6):
        save(*chain(2, {1: "Tan" if k > 2 else "Sin"}), tmp_path / "models", f"m{k}")

    def kill(_):
        monkeypatch.setattr(machines, "LOST_AFTER_SECONDS", 2)
        doomed.kill()

    options = {"b": "planted:faults=Sin.values+Tan.hang", "scheduler": address, "out": tmp_path / "out"}
    result = bisect_nn.triage(tmp_path / "models", **options, progress=kill)
    assert (result.exit_code, "Dask" in result.stopped, len(result.bugs)) == (3, True, 1)
    assert 1 <= sum(row.judged for row in result.models) <= 3
    assert json.loads((tmp_path / "out/triage.json").read_text())["stopped"] == result.stopped


def test_a_stored_baseline_of_format_1_still_opens(triage, tmp_path):
    shutil.copy(FIXTURES / "faults/resize_fractional_linear.onnxtxt", tmp_path)
    result = triage("resize_fractional_linear.onnxtxt", "--baseline", FIXTURES / "baseline-v1")
    assert (result["status"], bugs_of(result)) == (0, [("Resize", "known", 1)])


def test_a_manifest_may_have_accents_under_an_ascii_locale_but_may_not_be_empty(cli, tmp_path):
    save(*chain(1, {}), tmp_path / "modèles")
    manifest = tmp_path / "list.toml"
    manifest.write_text('[[models]]\npath = "modèles/model.onnx"\ninputs = "modèles/model.npz"\nname = "été"')
    plain = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = cli("triage", manifest, "--b", "ort:opt=off", "--json", env=plain)
    assert [(row["name"], row["verdict"]) for row in json.loads(done.stdout)["models"]] == [("été", "agree")]
    manifest.write_text("# nothing yet")
    with pytest.raises(UsageError, match=r"list.toml is empty. Add a \[\[models\]\] table"):
        collect([str(manifest)], Settings())
