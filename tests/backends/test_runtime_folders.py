"""A runtime is one folder, or one entry point, and nothing else knows of it."""

import json
import re

import onnx
import pytest

import bisect_nn
from bisect_nn import UsageError
from bisect_nn.backends import registry
from bisect_nn.backends.spec import harmless_options, is_harmless
from bisect_nn.core.scope import Scope
from bisect_nn.web.sides import OfferedSides
from tests.conftest import named
from tests.models import ROOT, chain

SOURCE = ROOT / "bisect_nn"
# The defaults, and the messages for a model file in another tool's format.
MAY_NAME_ANY = {SOURCE / "core/settings.py", SOURCE / "core/formats.py"}


def mentions_of(name, kind):
    """A name that is an ordinary word counts only as a spec."""
    if name in ("cmd", "reference"):
        return rf"""["']{name}["']|\b{name}:\w+="""
    words = {name, kind.title.removesuffix(" Lite"), kind.package, getattr(kind.distribution, "name", "")}
    return rf"(?i)(?<![a-z])({'|'.join(map(re.escape, filter(None, words)))})(?![a-z])"


@pytest.mark.parametrize("name", registry.folders())
def test_no_runtime_is_named_outside_its_folder(name):
    pattern, home = re.compile(mentions_of(name, registry.built_in()[name])), SOURCE / "backends" / name
    files = [path for path in SOURCE.rglob("*.*") if path.suffix != ".pyc" and path not in MAY_NAME_ANY]
    found = [
        (path.is_relative_to(home), f"{path.relative_to(ROOT)}:{number}")
        for path in files
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if pattern.search(line)
    ]
    assert [place for is_home, place in found if not is_home] == []
    assert found


@pytest.mark.parametrize("name", ["toy", "plaintoy"])
def test_an_entry_point_is_all_that_a_runtime_needs(name, bisect, warm, tmp_path):
    model, feeds = chain(3, {1: "Sin"})
    report = bisect(model, feeds, b=f"{name}:gain=1.5", shrink=False)
    assert (named(report), report.findings[0].blame) == ([["n1"]], "b")

    repro = report.out / "finding-1"
    checked = bisect_nn.check(repro)
    assert (checked.backends["b"].spec, checked.same_fault) == (f"{name}:gain=1.5", True)
    about = json.loads((repro / "repro.json").read_text())
    (repro / "repro.json").write_text(json.dumps(about | {"b": f"{name}:firmware=./theirs.so"}))
    with pytest.raises(UsageError, match="Give --b"):
        bisect_nn.check(repro)

    with Scope() as scope:
        assert str(OfferedSides([], None, scope).with_options(name, {"gain": "2"})) == f"{name}:gain=2"
    assert "what it multiplies by" in harmless_options(name)["gain"].hint


def test_triage_takes_such_a_runtime(tmp_path):
    (tmp_path / "models").mkdir()
    onnx.save(chain(1, {0: "Sin"})[0], tmp_path / "models/m.onnx")
    (bug,) = bisect_nn.triage(tmp_path / "models", b="toy:gain=1.5", jobs=1, out=tmp_path / "out").bugs
    assert bug.title == "Sin gives wrong values on Toy"


def test_a_value_of_an_untyped_option_is_harmless_only_if_it_names_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").touch()
    (tmp_path / "7").touch()
    values = ["fast", "1e-3", "-2.5", "A+B", "true", "theirs", "A+theirs", "7", "sh", "a.so", "a/b", "~", "a,b=c"]
    assert [value for value in values if is_harmless("plaintoy", "firmware", value)] == values[:5]
    assert not any(is_harmless(name, key, "1") for name in ("ort", "plaintoy") for key in ("python", "version", "x"))
