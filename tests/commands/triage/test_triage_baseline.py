"""Baselines that are old, damaged, or from a stranger."""

import json
import os
import shutil

import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.commands.triage.bugs import Recheck, group, read_baseline
from bisect_nn.commands.triage.results import Bug, Hit, ModelRow
from tests.models import FIXTURES, chain, save, text_model

IMPORT_ERRORS = FIXTURES / "baseline-v1-import-errors"
REPRO = "bugs/a0ca043e7d52c1a1"


@pytest.fixture
def baseline(tmp_path):
    return shutil.copytree(FIXTURES / "baseline-v1", tmp_path / "baseline")


def edit(baseline, change):
    content = json.loads((baseline / "triage.json").read_text())
    change(content)
    (baseline / "triage.json").write_text(json.dumps(content))


def statuses(bugs):
    return [(bug.status, len(bug.models)) for bug in bugs]


def test_import_errors_in_a_baseline_of_format_1_stay_known_night_after_night(tmp_path):
    """That release cut the Range's repro so that it is another bug, and gave the Reshape's bug two fingerprints."""
    stored, last = {path.name for path in (IMPORT_ERRORS / "bugs").iterdir()}, IMPORT_ERRORS
    for night in "first", "second":
        result = bisect_nn.triage(IMPORT_ERRORS / "models", baseline=last, out=tmp_path / night, jobs=1)
        today = {hit.fingerprint for row in result.models for hit in row.findings}
        assert (result.exit_code, statuses(result.bugs)) == (0, [("known", 1)] * len(today))
        assert stored <= {fingerprint for bug in result.bugs for fingerprint in bug.fingerprints}
        last = result.out


def test_old_fingerprints_of_one_fault_become_one_known_bug(tmp_path):
    save(*chain(3, {1: "Sin"}), tmp_path / "models")
    options = {"b": "planted:faults=Sin.values", "jobs": 1}
    first = bisect_nn.triage(tmp_path / "models", **options, out=tmp_path / "first")
    (bug,) = first.bugs
    for name in "old1", "old2":
        shutil.copytree(first.out / bug.repro, first.out / "bugs" / name)
    edit(first.out, lambda run: run.update(bugs=[run["bugs"][0] | {"fingerprint": n} for n in ("old1", "old2")]))
    second = bisect_nn.triage(tmp_path / "models", **options, baseline=first.out, out=tmp_path / "second")
    assert (second.exit_code, statuses(second.bugs)) == (0, [("known", 1)])
    assert (second.bugs[0].fingerprint, second.bugs[0].aliases) == (bug.fingerprint, ("old1", "old2"))


def test_a_second_bug_in_a_known_op_is_new(tmp_path):
    def add(name, axis, shape):
        text = f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Concat<axis={axis}>(x) }}"
        (tmp_path / name).write_bytes(text_model(text).SerializeToString())

    options = {"b": "planted:faults=Concat.values", "jobs": 1, "shrink": False}
    add("first.onnx", 0, "3,4,5")
    then = bisect_nn.triage(tmp_path, **options, out=tmp_path / "then")
    add("larger.onnx", 0, "6,4")
    add("second.onnx", 1, "3,4,5")
    now = bisect_nn.triage(tmp_path, **options, baseline=then.out, out=tmp_path / "now")
    assert (now.exit_code, statuses(now.bugs)) == (1, [("known", 2), ("new", 1)])


def test_the_models_of_an_older_baseline_keep_their_bug_and_another_model_does_not(baseline, tmp_path):
    edit(baseline, lambda run: run["bugs"][0].update(models=["m", "n", "absent"]))
    (before,) = read_baseline(baseline, tmp_path / "copy")
    first, second, third = (before.fingerprint[:10] + end * 6 for end in "123")
    bugs = group([row("m", first), row("n", second), row("later", third)], tmp_path, [before], {})
    assert [(bug.status, bug.models, bug.unmatched) for bug in bugs] == [
        ("known", ("m", "n"), ("absent",)),
        ("new", ("later",), ()),
    ]
    assert bugs[0].fingerprint in bugs[1].note


def row(name, fingerprint, final=True):
    return ModelRow(name, "diverges", final, "", 0, None, (Hit(fingerprint, "", "values", "b", "", 9, final),))


def old(fingerprint):
    return Bug(fingerprint, "known", "", "values", "b", ("m",), "", 1)


def test_only_the_fingerprints_that_an_old_repro_gives_are_known(tmp_path):
    rows = [row("m", "today1"), row("n", "today2"), row("m", "unrelated")]
    fates = {"old": Recheck(reproduces=True, fingerprints=("today1", "today2"))}
    bugs = group(rows, tmp_path, [old("old")], fates)
    assert statuses(bugs) == [("known", 2), ("new", 1)]
    tomorrow = group(rows[1:2], tmp_path, bugs[:1], {})
    assert statuses(tomorrow) == [("known", 1)]


def test_a_fingerprint_that_is_not_final_is_new_only_when_no_bug_is_known(tmp_path):
    rows = [row("m", "half", final=False)]
    assert statuses(group(rows, tmp_path, [old("whole")], {})) == [("known", 0)]
    assert statuses(group(rows, tmp_path, [], {})) == [("new", 1)]


@pytest.mark.parametrize("lost", ["test_data_set_0", "test_data_set_0/input_0.pb", "repro.json", None])
def test_only_a_whole_repro_can_show_a_fix(baseline, tmp_path, lost):
    if lost:
        (baseline / REPRO / lost).rename(tmp_path / "away")
    model, _ = save(*chain(1, {}), tmp_path)
    (bug,) = bisect_nn.triage(model, b="ort:opt=off", baseline=baseline, out=tmp_path / "out").bugs
    assert (bug.status, "could not be run" in bug.note) == (("known", True) if lost else ("fixed", False))


@pytest.mark.parametrize("link", [f"{REPRO}/issue.md", f"{REPRO}/test_data_set_0", REPRO, "bugs"])
def test_no_link_in_a_baseline_is_followed(baseline, tmp_path, link):
    os.mkfifo(baseline / REPRO / "pipe")
    (baseline / link).rename(tmp_path / "local")
    (baseline / link).symlink_to(tmp_path / "local")
    (tmp_path / "latest").symlink_to(baseline)  # the user's own
    (bug,) = read_baseline(tmp_path / "latest", tmp_path / "copy/bugs")
    assert bug.repro == str(tmp_path / "copy" / REPRO)
    assert not os.path.lexists(tmp_path / "copy" / link)
    assert (tmp_path / "copy" / REPRO / "model.onnx").exists() == link.startswith(f"{REPRO}/")


def test_a_triage_json_that_is_a_link_is_refused(baseline, tmp_path):
    (baseline / "triage.json").rename(tmp_path / "local")
    (baseline / "triage.json").symlink_to(tmp_path / "local")
    with pytest.raises(UsageError, match="is a link"):
        read_baseline(baseline, tmp_path / "copy")


@pytest.mark.parametrize(
    "fields", [{"elements": "8"}, {"status": "open"}, {"title": None}, {"fingerprint": "../x"}, {"aliases": "ab"}]
)
def test_a_field_of_the_wrong_type_is_named(baseline, tmp_path, fields):
    edit(baseline, lambda run: run["bugs"][0].update(fields))
    with pytest.raises(UsageError, match=f"damaged: .*{next(iter(fields))}"):
        read_baseline(baseline, tmp_path / "copy")


def test_a_bug_that_only_a_stopped_run_saw_is_still_new(baseline, tmp_path):
    edit(baseline, lambda run: run.update(stopped="the run was interrupted"))
    assert read_baseline(baseline, tmp_path / "copy") == ()
