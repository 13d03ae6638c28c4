"""The command as a user runs it: exit codes, output, the output folder, and processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import onnx
import psutil
import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.cli.main import main
from bisect_nn.core.progress import Progress
from bisect_nn.report import terminal
from bisect_nn.report.folder import OutFolder
from tests.conftest import COMMAND
from tests.models import FIXTURES, chain, save


def test_the_demo(cli, tmp_path):
    done = cli(FIXTURES / "demo.onnx", "--a", "ort", "--b", "tvm")
    assert done.returncode == 1
    assert "Resize 'pyramid/down'" in done.stdout
    assert "bisect-nn-out/finding-1/repro.py (verified" in done.stdout
    assert done.stderr and all("left, " in line for line in done.stderr.splitlines())  # progress, and no chatter
    report = json.loads((tmp_path / "bisect-nn-out/report.json").read_text())
    assert (report["schema_version"], report["verdict"], report["nodes"] >= 100) == (1, "diverges", True)
    assert {"kind", "blame", "passes", "repro", "fingerprint", "nodes"} <= report["findings"][0].keys()
    checked = cli("check", "bisect-nn-out/finding-1", "--json")
    assert (checked.returncode, json.loads(checked.stdout)["agrees"]) == (1, False)
    assert cli("check", "bisect-nn-out/finding-1", "--b", "reference").returncode == 0


def test_json_is_alone_on_stdout_and_chatter_goes_to_the_log(cli, tmp_path):
    done = cli(FIXTURES / "faults/maxpool_indices.onnxtxt", "--json", "--no-shrink", "--out", "o")
    assert json.loads(done.stdout) == json.loads((tmp_path / "o/report.json").read_text())
    assert "Traceback" in (tmp_path / "o/backends.log").read_text()
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: model"),
        (["missing.onnx"], "missing.onnx"),
        (["m.onnx", "--b", "nope"], "no backend 'nope'"),
        (["m.onnx", "--jobs", "0"], "--jobs is 0"),
        (["m.onnx", "--rtol", "-1"], "--rtol is -1"),
        (["m.onnx", "--wat"], "--wat"),
        (["check", "m.onnx", "--jobs", "0"], "--jobs is 0"),
        (["triage", "m.onnx", "--memory", "0"], "--memory is 0"),
        (["triage", "m.onnx", "--b", "nope"], "no backend 'nope'"),
    ],
)
def test_bad_usage_is_one_line_and_exit_2(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(*chain(1, {}), tmp_path, "m")
    before = set(tmp_path.iterdir())
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert set(tmp_path.iterdir()) == before


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def full_disk():
    return open("/dev/full", "w")


@pytest.mark.parametrize(
    ("command", "stdout", "stderr", "status"),
    [
        ([], None, closed_pipe, 0),
        ([], closed_pipe, full_disk, 141),
        (["triage"], None, full_disk, 0),
        (["check", "--json"], full_disk, closed_pipe, 2),
        (["check", "--git-bisect"], full_disk, None, 255),
        (["--wat"], None, full_disk, 2),
    ],
)
def test_a_stream_that_takes_nothing_is_no_divergence(tmp_path, command, stdout, stderr, status):
    model, _ = save(*chain(1, {}), tmp_path)
    with (stdout or tempfile.TemporaryFile)() as out, (stderr or tempfile.TemporaryFile)() as err:
        done = subprocess.run([*COMMAND, *command, model, "--b", "ort:opt=off"], cwd=tmp_path, stdout=out, stderr=err)
    assert done.returncode == status


def test_a_fault_of_our_own_is_exit_4(monkeypatch, capsys):
    monkeypatch.setattr("bisect_nn.commands.bisect.find_faults", lambda *_: 1 / 0)
    assert main([str(FIXTURES / "demo.onnx"), "--b", "ort"]) == 4
    assert "fault of bisect-nn" in capsys.readouterr().err


def test_the_main_process_imports_no_backend_and_help_imports_no_numpy(tmp_path):
    def imported(*arguments):
        code = "import sys, contextlib; from bisect_nn.cli.main import main\n"
        code += "with contextlib.suppress(SystemExit): main(sys.argv[1:])\nprint(*sys.modules)"
        done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True)
        return set(done.stdout.splitlines()[-1].split())

    assert not {"numpy", "onnx", "rich"} & imported("--help")
    assert not {"tvm", "onnxruntime"} & imported(str(FIXTURES / "faults/reducel1_noop.onnxtxt"), "--no-shrink")


def processes_marked(mark):
    def is_marked(process):
        try:
            return process.environ().get("MARK") == mark
        except psutil.Error:
            return False

    return list(filter(is_marked, psutil.process_iter()))


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def start(command, **options):
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **options)


_WITH_FREQUENT_PROGRESS = """
from bisect_nn.report import terminal
terminal.PLAIN_LINE_SECONDS = 0.2
import bisect_nn.__main__
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_saves_the_smallest_slice_and_leaves_nothing_behind(tmp_path, number):
    model, _ = save(*chain(64, {0: "Cos", 63: "Sin"}), tmp_path)
    mark, scratch = uuid.uuid4().hex, tmp_path / "tmp"
    scratch.mkdir()
    flags = "--b", "planted:faults=Sin.hang", "--timeout", "2", "--out", tmp_path / "o"
    command = [sys.executable, "-c", _WITH_FREQUENT_PROGRESS, model, *flags]
    with start(command, env={**os.environ, "MARK": mark, "TMPDIR": str(scratch)}) as run:
        sizes = (int(found[1]) for line in run.stderr if (found := re.search(r"(\d+) nodes? left", line)))
        size = next(size for size in sizes if size < 64)
        assert len(processes_marked(mark)) > 1 and list(scratch.glob("bisect-nn-*"))
        run.send_signal(number)
        run.stderr.read()
    wait_until(lambda: not processes_marked(mark) and not list(scratch.glob("bisect-nn-*")))
    if number != signal.SIGKILL:
        report = json.loads((tmp_path / "o/report.json").read_text())
        assert (run.returncode, report["verdict"]) == (130, "unresolved")
        assert report["unresolved"]["reason"] == "the run was interrupted"
        saved = [node.op_type for node in onnx.load(tmp_path / "o/unresolved/model.onnx").graph.node]
        assert "Sin" in saved and len(saved) == len(report["unresolved"]["nodes"]) <= size


# The command, with a repro.py that hangs, an overtime that never ends by itself, and a word at each point of interest.
_WITH_ENDLESS_OVERTIME = """
import os, sys, time
import planted
from bisect_nn import Script
from bisect_nn import run
from bisect_nn.cli.main import main
from bisect_nn.report.folder import OutFolder
from bisect_nn.workers.runner import Runner
from bisect_nn.core.scope import Scope

def announce(owner, name, pause=0):
    usual = getattr(owner, name)
    def announced(*arguments):
        os.write(2, f"{name} {arguments[-1]}\\n".encode())
        time.sleep(pause)
        return usual(*arguments)
    setattr(owner, name, announced)

run.MOST_GRACE = 1e6
planted.Planted.script = lambda *_: Script("", "time.sleep(1e6)", stdlib=("time",))
announce(Runner, "script"), announce(Scope, "stop"), announce(OutFolder, "publish", float(sys.argv.pop()))
sys.exit(main())
"""


@pytest.mark.parametrize("presses", [2, 3])
def test_a_second_ctrl_c_ends_the_overtime_and_a_third_ends_the_run(tmp_path, presses):
    model, _ = save(*chain(2, {1: "Sin"}), tmp_path)
    arguments = [model, "--b", "planted:faults=Sin.values", "--no-shrink", "--out", tmp_path / "o"]
    with start([sys.executable, "-c", _WITH_ENDLESS_OVERTIME, *arguments, "1e6" if presses == 3 else "0"]) as run:
        try:
            for word in ("script", "stop the run was interrupted", "publish")[:presses]:
                next(line for line in run.stderr if line.startswith(word))
                run.send_signal(signal.SIGINT)
            assert run.wait(120) == 130
        finally:
            run.kill()
    if presses == 2:
        report = json.loads((tmp_path / "o/report.json").read_text())
        assert (report["unresolved"]["reason"], report["findings"]) == ("the run was interrupted", [])
    assert (tmp_path / "o").exists() == (presses == 2)


def test_the_budget_ends_a_search_as_unresolved(bisect):
    bisect(*chain(1, {}), b="planted")  # so that starting the workers takes none of the budget
    report = bisect(*chain(512, {0: "Sin"}), b="planted:faults=Sin.hang", timeout=1.5, budget=8)
    assert (report.verdict, report.exit_code, report.unresolved.reason) == ("unresolved", 3, "the budget ran out")
    assert report.unresolved.nodes[0].name == "n0" and len(report.unresolved.nodes) < 512
    assert (report.out / "unresolved/test_data_set_0/input_0.pb").exists()


def publish(out, files, protected=()):
    staging = out.with_name(uuid.uuid4().hex)
    for name, content in files.items():
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).write_text(content)
    with OutFolder(out) as folder:
        folder.protect(protected)
        folder.publish(staging)


def test_a_reused_folder_mixes_no_runs_and_keeps_the_users_files(tmp_path):
    out = tmp_path / "out"
    publish(out, {"report.json": "1", "finding-1/repro.py": "1", "finding-2/repro.py": "1"})
    (out / "finding-1/notes.txt").write_text("mine")
    publish(out, {"report.json": "2"})
    left = {str(path.relative_to(out)) for path in out.rglob("*")}
    assert left == {".bisect-nn.json", "report.json", "finding-1", "finding-1/notes.txt"}


def test_no_run_removes_what_an_earlier_one_delivered(warm, tmp_path, capsys):
    flags = {"b": "planted:faults=Sin.values", "shrink": False, "out": tmp_path}
    fixed = bisect_nn.fix(chain(2, {1: "Sin"})[0], **flags).fix.parts[0].model
    delivered = (tmp_path / fixed).read_bytes()
    for _ in range(2):
        bisect_nn.bisect(chain(1, {})[0], **flags)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "agree"
    assert not (tmp_path / fixed).exists() and not (tmp_path / "finding-1").exists()
    assert (tmp_path / "earlier/1" / fixed).read_bytes() == delivered
    assert (tmp_path / "earlier/1/finding-1/repro.py").exists() and (tmp_path / "earlier/2/report.json").exists()
    assert str(tmp_path / "earlier/1") in capsys.readouterr().err


def test_a_result_is_neither_true_nor_false_and_assert_agree_names_the_node(warm, tmp_path):
    flags = {"b": "planted:faults=Sin.values", "shrink": False, "out": tmp_path}
    report = bisect_nn.assert_agree(chain(1, {})[0], **flags)
    with pytest.raises(TypeError, match="assert_agree"):
        bool(report)
    with pytest.raises(AssertionError, match=r"(?s)Sin 'n1'.*finding-1/repro\.py"):
        bisect_nn.assert_agree(chain(2, {1: "Sin"})[0], **flags)


def test_a_folder_refuses_to_lose_anything(tmp_path):
    out = tmp_path / "out"
    publish(out, {"finding-1/model.onnx": "1", "finding-1/repro.py": "1"})
    with pytest.raises(UsageError, match="would be moved"):
        publish(out, {"report.json": "2"}, protected=[out / "finding-1/model.onnx"])
    with OutFolder(out), pytest.raises(UsageError, match="Another run"):
        publish(out, {"report.json": "2"})
    (out / "report.json").write_text("mine")
    with pytest.raises(UsageError, match="did not write"):
        publish(out, {"report.json": "2"})
    (out / "finding-1/repro.py").write_text("edited")
    with pytest.raises(UsageError, match="changed since"):
        publish(out, {"other": "2"})
    assert (out / "report.json").read_text() == "mine"


@pytest.mark.parametrize("files", [["report.json"], {"report.json": 1}, {"a\0": ""}, None])
def test_a_damaged_manifest_is_refused_and_nothing_is_removed(tmp_path, files):
    publish(tmp_path / "out", {"report.json": "1"})
    (tmp_path / "out/.bisect-nn.json").write_text(json.dumps({"schema_version": 1, "files": files}))
    with pytest.raises(UsageError, match=r"bisect-nn\.json is damaged"):
        publish(tmp_path / "out", {"other": "2"})
    assert (tmp_path / "out/report.json").read_text() == "1"


def test_nothing_is_written_through_a_link_in_the_folder(tmp_path):
    for name in "out", "mine":
        (tmp_path / name).mkdir()
    (tmp_path / "out/bugs").symlink_to("../mine")
    with pytest.raises(UsageError, match="through a link"):
        publish(tmp_path / "out", {"bugs/repro.py": "1"})
    assert not list((tmp_path / "mine").iterdir())


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_check_leads_git_bisect_to_the_commit_that_broke_it(bisect, tmp_path):
    """The project under test is a TVM pipeline. Commit 3 does not load, and commit 5 breaks Relu."""
    good, bad = (
        "def pipeline(module):\n    return module\n",
        (Path(__file__).parents[1] / "plugins/leaky_pipeline.py").read_text(),
    )
    (repo := tmp_path / "repo").mkdir()

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(
            ["git", *identity, *arguments], cwd=repo, capture_output=True, text=True, check=True
        ).stdout

    git("init", "-q")
    for number in range(7):
        source = "import not_built_yet\n" if number == 3 else good if number < 5 else bad
        (repo / "passes.py").write_text(f"{source}# {number}\n")
        git("add", "passes.py")
        git("commit", "-qm", f"commit {number}")
    report = bisect(*chain(2, {1: "Relu"}), b=f"tvm:pipeline={repo}/passes.py:pipeline", shrink=False)
    git("bisect", "start", "HEAD", "HEAD~6")
    git(
        "bisect",
        "run",
        *COMMAND,
        "check",
        report.out / "finding-1",
        "--b",
        "tvm:pipeline=passes.py:pipeline",
        "--git-bisect",
    )
    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "commit 5"
    assert "# skip: " in git("bisect", "log")


def test_assert_agree_keeps_its_workers_and_leaves_nothing_when_it_passes(tmp_path, monkeypatch):
    def servers():
        return {child.pid for child in psutil.Process().children()} - before

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, before = chain(2, {1: "Sin"})[0], {child.pid for child in psutil.Process().children()}
    bisect_nn.assert_agree(model, "ort:opt=off", "ort")
    first = servers()
    bisect_nn.assert_agree(model, "ort", "ort:opt=basic")
    assert servers() == first and len(first) == 1 and not any(tmp_path.iterdir())
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    bisect_nn.assert_agree(model, "ort:opt=off", "ort")
    assert len(servers() - first) == len(servers()) == 1
    bisect_nn.assert_agree(model, "ort", "planted")  # a plugin's code may be edited
    assert not servers() and not any(tmp_path.iterdir())


def test_a_long_wait_shows_how_far_the_work_is(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "PLAIN_LINE_SECONDS", 0.01)
    with terminal.ProgressLine() as line:
        line(Progress("compare", 0, 2, "input 3"))
        said = ""
        while "compare" not in said:
            said += capsys.readouterr().err
    assert "compare: input 3, 2 compiles" in said
