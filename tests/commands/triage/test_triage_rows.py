"""When a saved row is reused. One warm child makes all the rows."""

import itertools
import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.triage.child import build_stamp, why_unstampable
from bisect_nn.commands.triage.collection import collect
from bisect_nn.commands.triage.machines import Local
from bisect_nn.commands.triage.rows import row_for
from bisect_nn.core.errors import Stopped
from bisect_nn.core.scope import OUT_OF_BUDGET
from bisect_nn.core.settings import Settings
from bisect_nn.onnx_search.diagnose import diagnosis
from bisect_nn.onnx_search.session import Session
from tests.models import FIXTURES, Builder, chain, fault, save

SIDES = ("ort:opt=off", "ort")


@pytest.fixture(scope="module")
def machine():
    with closing(Local(2, 0)) as local:
        yield local


@pytest.fixture
def make(machine, tmp_path):
    nights = itertools.count()

    def made(known=(), builds=None, run=machine.run, **settings):
        (task,) = collect([str(tmp_path / "models")], replace(Settings(*SIDES), **settings))
        builds = builds or [machine.installed(task.settings.a, task.settings.b)[0].stamp]
        return row_for(
            task, tmp_path / "out", tmp_path / f"earlier/{next(nights)}", builds, known, SimpleNamespace(run=run)
        )

    return made


def test_a_row_is_redone_when_its_inputs_settings_or_build_change(make, tmp_path):
    model, feeds = chain(2, {})
    save(model, feeds, tmp_path / "models")
    assert [make().is_reused, make().is_reused] == [False, True]
    save(model, {name: -value for name, value in feeds.items()}, tmp_path / "models")
    assert [make().is_reused, make(builds=["another"]).is_reused, make(seed=1).is_reused] == [False] * 3


def test_a_failed_row_is_retried_and_even_a_small_weight_file_counts(make, tmp_path):
    builder, weights = Builder(), tmp_path / "models/m.data"
    model = builder.model(builder.op("Mul", builder.input((4,)), builder.const(np.ones(4))))
    weights.parent.mkdir()
    onnx.save(model, tmp_path / "models/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    weights.rename(tmp_path / "away")
    assert make().row.verdict == "error"
    (tmp_path / "away").rename(weights)
    assert [make().row.verdict, make().is_reused] == ["agree", True]
    weights.write_bytes(bytes(16))
    assert not make().is_reused


def test_a_model_that_changed_during_its_run_leaves_no_saved_row(make, machine, tmp_path):
    def run(*arguments):
        reply = machine.run(*arguments)
        save(*chain(3, {}), tmp_path / "models")
        return reply

    save(*chain(2, {}), tmp_path / "models")
    assert make(run=run).row.judged
    assert not list(tmp_path.glob("out/models/*/row.json"))


def test_a_row_depends_on_the_baseline_and_on_its_own_files(make, tmp_path):
    save(*fault("ort_transpose_matvec"), tmp_path / "models")
    (shrunk,) = make().row.findings
    (unshrunk,) = make(known=[shrunk.fingerprint]).row.findings
    assert make(known=[shrunk.fingerprint, "another"]).is_reused
    assert make().row.findings[0].elements == shrunk.elements < unshrunk.elements

    (script := tmp_path / "out" / shrunk.repro / "repro.py").unlink()
    assert (make().is_reused, script.exists()) == (False, True)
    script.write_text("mine")
    beside = make()
    assert (beside.is_reused, beside.row.verdict, script.read_text()) == (False, "diverges", "mine")
    (stored := (tmp_path / "out" / beside.row.report).with_name("row.json")).write_text(json.dumps({"row": True}))
    assert (make().row.verdict, stored.read_text()) == ("diverges", '{"row": true}')


def test_a_row_that_was_not_judged_is_not_kept(make, tmp_path):
    save(*chain(2, {}), tmp_path / "models")
    assert not make(budget=1e-6).row.judged
    assert not make(budget=1e-6).is_reused


def test_a_fingerprint_that_the_budget_cut_short_is_not_final(make, warm, tmp_path, monkeypatch):
    sessions = []

    def run_out_of_budget(_):
        sessions[0].scope.stop(OUT_OF_BUDGET)
        raise Stopped(OUT_OF_BUDGET)

    load = Session.load
    monkeypatch.setattr(Session, "load", lambda *arguments: sessions.append(load(*arguments)) or sessions[0])
    monkeypatch.setattr(diagnosis, "find_essence", run_out_of_budget)
    save(*fault("ort_transpose_matvec"), tmp_path / "models")
    row = make(run=lambda work, *arguments: work(*arguments)).row
    assert (row.verdict, row.judged, [hit.final for hit in row.findings]) == ("diverges", False, [False])


def test_a_side_that_cannot_be_stamped_is_never_reused(make, tmp_path):
    save(*chain(2, {}), tmp_path / "models")
    assert [(each.row.verdict, each.is_reused) for each in (make(b="planted"), make(b="planted"))] == [
        ("agree", False)
    ] * 2
    pipeline = FIXTURES.parent / "tests/plugins/leaky_pipeline.py"
    for spec in (
        "cmd:run=true",
        f"tvm:pipeline={pipeline}:pipeline",
        f"ort:config.session.a_folder={tmp_path}",
        "ort:provider=CUDA",
    ):
        assert why_unstampable(parse_spec(spec)), spec
    for spec in "ort:provider=CPU", "tvm:pipeline=fused", f"ort:python={sys.executable}":
        assert not why_unstampable(parse_spec(spec)), spec


def test_a_build_counts_the_runtimes_variables_and_no_others(runner, monkeypatch):
    sides = list(map(parse_spec, SIDES))
    before = build_stamp(runner, sides)
    monkeypatch.setitem(os.environ, "JOB_NUMBER", "2")
    assert build_stamp(runner, sides) == before
    monkeypatch.setitem(os.environ, "ORT_SOME_SWITCH", "1")
    assert build_stamp(runner, sides) not in (before, None)
