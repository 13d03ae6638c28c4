import json
import os
import shlex
import socket
import subprocess
from dataclasses import replace

import pytest

import bisect_nn
from bisect_nn.commands.releases.answer import HistoryReader, UnjudgedReleases
from bisect_nn.commands.releases.output import headline
from bisect_nn.commands.releases.trials import BuildTrial, ReleaseSearch, Trials, number_of
from bisect_nn.commands.repro_folder import ModelOrRepro, ReproFolder
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import Mismatch
from bisect_nn.core.settings import Settings
from bisect_nn.report.folder import OutFolder
from tests.conftest import COMMAND, run_script
from tests.models import chain, fault
from tests.toy_index import GOOD, WRONG, ToyIndex, raising

BROKEN = raising("the shape is lost")


@pytest.fixture
def index(tmp_path, monkeypatch):
    return ToyIndex(tmp_path, monkeypatch)


def history_of(index, releases, own, **flags):
    for version, source in releases.items():
        index.publish(version, source)
    index.build(*own)
    return bisect_nn.releases(index.model, "reference", "mini", out=index.model.parent / "out", **flags)


def bounds(history):
    return history.last_good, history.first_bad, history.first_fixed


def test_only_the_same_symptom_is_bad_and_skips_leave_a_named_gap(index):
    index.publish("1.2", GOOD, needs=["absent"])
    releases = {"1.0": GOOD, "1.1": "import absent", "1.3": BROKEN, "1.4": raising("no such kernel"), "1.5": GOOD}
    history = history_of(index, releases, own=("1.3", BROKEN))
    assert bounds(history) == ("1.0", "1.3", "1.5") and history.advice == "Upgrade to 1.5 or later."
    skipped = {t.version: t.reason.partition(":")[0] for t in history.tried if t.result == "skipped"}
    assert skipped == {"1.1": "does not load", "1.2": "does not install", "1.4": "fails in another way"}
    with pytest.raises(TypeError):
        bool(history)
    assert history.gaps == (UnjudgedReleases("first_bad", ("1.1", "1.2")), UnjudgedReleases("first_fixed", ("1.4",)))


def test_with_a_good_build_the_latest_fault_counts_and_a_refused_opset_is_none(index):
    releases = {"1.0": raising("opset 18 is too new") + "\nruns_nothing = True", "1.1": WRONG, "1.2": GOOD}
    history = history_of(index, releases, own=("1.2", GOOD))
    assert bounds(history) == (None, "1.1", "1.2") and history.exit_code == 0
    assert history.tried[0].reason.startswith("cannot read the model's opset")
    assert history.advice == "Your build is good. Require 1.2 or later."


def test_a_source_build_that_is_bad_alone_gets_a_git_bisect_line_that_runs(index, tmp_path):
    history = history_of(index, {"1.0": GOOD}, own=("1.1.dev12+g1a2b", WRONG))
    assert bounds(history) == ("1.0", None, None) and history.exit_code == 0 and history.own.version == "1.1.dev12"
    start, run = history.git_bisect
    assert start == "git bisect start HEAD v1.0"
    (tools := tmp_path / "bin").mkdir()
    for name, line in {"make": ":", "bisect-nn": f'{shlex.join(COMMAND)} "$@"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)
    path = os.pathsep.join([str(tools), os.path.dirname(COMMAND[0]), os.environ["PATH"]])
    step = run.removeprefix("git bisect run ")
    assert subprocess.run(step, shell=True, cwd=tools, env=os.environ | {"PATH": path}).returncode == 1


def test_the_answer_goes_into_the_issue_and_the_cache_serves_offline(index, cli, tmp_path, monkeypatch):
    for version, source in {"1.0": GOOD, "1.1": WRONG}.items():
        index.publish(version, source)
    report = bisect_nn.bisect(index.model, "reference", "mini:version=1.1", shrink=False, out=tmp_path / "found")
    folder = report.out / report.findings[0].repro
    issue = folder / "issue.md"
    before = issue.read_text()
    assert run_script(folder).returncode == 1 and "environments" not in before
    with pytest.raises(UsageError, match=r"bisect-nn releases .* --b mini:version=1\.1$"):
        bisect_nn.releases(folder)

    done = cli("releases", folder, "--b", "mini:version=1.1")
    assert done.returncode == 0 and "Pin 1.0, and file the bug." in done.stdout
    assert "installing toy-runtime 1.0" in done.stderr
    assert issue.read_text().startswith(before.rstrip()) and "last good 1.0, first bad 1.1" in issue.read_text()
    with OutFolder(report.out):  # it refuses a folder that was edited
        pass

    issue.write_text(issue.read_text() + "My own words.\n")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        index.settings.write_text(f"[global]\nindex-url = http://127.0.0.1:{deaf.getsockname()[1]}/simple")
        bisect_nn.releases(folder, b="mini:version=1.1", out=tmp_path / "offline")
    answer = json.loads((tmp_path / "offline/releases.json").read_text())
    assert (answer["last_good"], answer["first_bad"]) == ("1.0", "1.1") and "only the cache" in answer["notes"][0]
    assert issue.read_text().count("### Releases") == 1 and issue.read_text().endswith("My own words.\n")
    with pytest.raises(UsageError, match="changed since"), OutFolder(report.out):
        pass


def test_no_fault_and_no_time_are_no_answer(index):
    healthy = history_of(index, {"0.9": BROKEN + "\nruns_nothing = True", "1.0": GOOD}, own=("1.0", GOOD))
    stopped = history_of(index, {}, own=("1.0", WRONG), budget=1e-6)
    assert (healthy.exit_code, stopped.exit_code) == (3, 3) and bounds(healthy) == bounds(stopped) == (None,) * 3
    assert "budget" in stopped.advice


def test_an_upgrade_that_runs_no_model_at_all_is_bad(index):
    dead = BROKEN + "\nruns_nothing = True"
    assert bounds(history_of(index, {"1.0": GOOD, "1.1": dead}, own=("1.1", dead))) == ("1.0", "1.1", None)


@pytest.mark.parametrize(
    ("results", "own", "advice"),
    [
        ("gbb", "1.0 g", "Do not upgrade to 1.1: pin 1.0, and run bisect-nn"),
        ("gbs", "1.1 b", "Pin 1.0, and try 1.2, which could not be judged, before you"),
        ("bss", "1.2 g", "Your build is good, so keep it."),
        ("bbb", "1.2 b", "No release is known to be good"),
        ("sbb", "1.2 b", "first bad 1.1 or earlier"),
        ("gbg", "1.0 g", "To upgrade, go straight to 1.2"),
        ("bgb", "1.0 b", "Upgrade to 1.1, and pin it: the fault is back in 1.2."),
        ("bgg", "1.3.dev1 b", "Your build has the fault, and the release 1.2 does not."),
    ],
)
def test_the_advice_says_only_what_was_shown(results, own, advice, tmp_path):
    did = {
        "g": BuildTrial(""),
        "b": BuildTrial("", mismatch=Mismatch("values")),
        "s": BuildTrial("does not load", skip="skipped"),
    }
    build, result = own.split()
    trials = Trials(Settings(), "b", ModelOrRepro("model.onnx"))
    search = ReleaseSearch(
        trials, replace(did[result], build=build), ["1.0", "1.1", "1.2"], dict(enumerate(map(did.get, results)))
    )
    history = HistoryReader(search, None).history(tmp_path, [])
    assert advice in f"{headline(history)}. {history.advice}"


def slim(index, version, op):
    """A rewriter that turns the model's node into `op`. The last one is also the user's own."""
    source = f"def slim(model):\n    model.graph.node[0].op_type = {op!r}\n    return model\n"
    index.wheel("onnxslim", version, {"onnxslim.py": source})
    (index.site / "onnxslim.py").write_text(source)
    (index.site / "onnxslim-0.dist-info").mkdir(exist_ok=True)
    (index.site / "onnxslim-0.dist-info/METADATA").write_text(f"Name: onnxslim\nVersion: {version}\n")


def test_behind_a_rewriter_its_releases_vary(index):
    for version, op in {"1.0": "Neg", "1.2": "Neg", "1.1": "Abs"}.items():
        slim(index, version, op)
    history = bisect_nn.releases(index.model, "reference", "reference:rewrite=onnxslim")
    assert (history.package, history.own.version, *bounds(history)) == ("onnxslim", "1.1", "1.0", "1.1", "1.2")


def test_a_rewriter_is_not_blamed_for_the_runtimes_history(index):
    slim(index, "1.0", "Neg")
    index.publish("2.0", GOOD)
    index.publish("2.1", WRONG)
    index.build("2.1", WRONG)
    history = bisect_nn.releases(index.model, "reference", "mini:rewrite=onnxslim")
    assert (history.package, *bounds(history)) == ("toy-runtime", "2.0", "2.1", None)
    assert "without onnxslim too" in history.notes[0] and "rewrite=" not in history.git_bisect[1]


def test_a_side_that_stays_must_run_the_model(index):
    index.build("1.0", BROKEN)
    with pytest.raises(UsageError, match=r"the shape is lost.*Give --of a"):
        bisect_nn.releases(index.model, "mini", "ort", out=index.model.parent / "out")


@pytest.mark.parametrize("kind", ["values", "shape", "error"])
def test_the_blamed_side_is_read_from_the_folder(bisect, kind):
    planted = f"planted:faults=Sin.{kind}"
    report = bisect(*chain(1, {0: "Sin"}), a=planted, b="ort:opt=off", shrink=False)
    repro = ReproFolder.open(report.out / report.findings[0].repro)
    assert repro.about.suspect == repro.as_recorded("a", Settings(planted, "ort")) == "a"
    assert repro.as_recorded("a", Settings("ort", planted)) == "b"


@pytest.mark.parametrize(
    ("build", "number"),
    [
        ("0.28.dev12+g1a2b3c, commit 1a2b3c", "0.28.dev12"),
        ("0.27.0.post1", "0.27.0.post1"),
        ("2024.6.0-17404-4c0f47d-releases/2024/6", "2024.6.0"),
        ("1.32.0, commit 1a2b, after onnxslim 0.1.99", "0.1.99"),
        ("nightly", "None"),
    ],
)
def test_a_builds_number_is_read_from_its_name(build, number):
    assert str(number_of(build)) == number


@pytest.mark.slow
def test_a_fault_that_tvm_has_fixed(tmp_path):
    model, feeds = fault("lppool_p1")
    history = bisect_nn.releases(model, inputs=feeds, out=tmp_path)
    assert (history.last_bad, history.first_fixed) == ("0.25.0.post1", "0.26.0")
    assert history.fixed_by == "https://github.com/apache/tvm/compare/v0.25.0.post1...v0.26.0"


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["ort:version=1.18.1", "openvino:version=2024.3.0", "tvm:version=0.25.0"])
def test_old_releases_run_with_their_companions(spec):
    model, feeds = chain(1, {0: "Sin"})
    result = bisect_nn.check(model, "reference", spec, feeds)
    assert result.agrees and result.backends["b"].version.startswith(spec.partition("=")[2])
