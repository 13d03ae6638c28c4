"""A repro folder as `check`, `triage` and `releases` read it. It may come from a stranger."""

import os
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from bisect_nn.errors import UsageError
from bisect_nn.graph.case import Case
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.probe.symptom import Symptom, names_in
from bisect_nn.report.files import read_stored
from bisect_nn.report.repro import REPRO_VERSION
from bisect_nn.results import Kind, Mismatch, Side, other
from bisect_nn.run.opening import Run
from bisect_nn.run.session import ModelArgument, Session
from bisect_nn.runtimes.spec import is_harmless
from bisect_nn.settings import Settings
from bisect_nn.tensors.shapes import ShapesArgument


@dataclass(frozen=True)
class About:
    """`repro.json`. A bare folder in ONNX's test layout has none, and gets the defaults."""

    schema_version: int = REPRO_VERSION
    a: str | None = None
    b: str | None = None
    rtol: float | None = None
    atol: float | None = None
    kind: Kind | None = None
    mismatch: Mismatch | None = None
    suspect: Side = "b"  # the blamed side, where there is one


def _migrated(about: About, script: Path) -> About:
    """Version 1 has no `suspect`. For a wrong result only its script tells, which passes side a first to `same`."""
    if about.schema_version > 1:
        return about
    blames_a = script.is_file() and b"same(actual, expected)" in script.read_bytes()
    return replace(about, suspect=(about.mismatch and about.mismatch.side) or ("a" if blames_a else "b"))


@dataclass(frozen=True)
class ReproFolder:
    path: Path
    about: About

    @classmethod
    def open(cls, path: Path) -> "ReproFolder":
        if not (path / "model.onnx").is_file():
            raise UsageError(f"{path} has no model.onnx. Give a model, or a folder such as bisect-nn-out/finding-1.")
        if not os.path.lexists(path / "repro.json"):
            return cls(path, About())
        about = read_stored(path / "repro.json", About, REPRO_VERSION, "Get the folder again.")
        return cls(path, _migrated(about, path / "repro.py"))

    @property
    def model(self) -> Path:
        return self.path / "model.onnx"

    @property
    def inputs(self) -> Path | None:
        return self.path if (self.path / "test_data_set_0").is_dir() else None

    def spec(self, side: str, default: str, has_interpreter: bool = False) -> str:
        """Put together again from the parts that were vetted, so that no other reading of the text can be run.

        With `has_interpreter`, the user's --python stands in for the one that the folder recorded.
        """
        stored = getattr(self.about, side)
        if stored is None:
            return default
        name, _, rest = (part.strip() for part in stored.partition(":"))
        options = [[part.strip() for part in item.partition("=")] for item in rest.split(",") if item]
        options = [option for option in options if not (has_interpreter and option[0] == "python")]
        if not re.fullmatch(r"[\w.-]+", name) or not all(is_harmless(name, key, value) for key, _, value in options):
            raise UsageError(
                f"Side {side} of this repro was {stored[:200]}. A folder may not choose such options, "
                f"which could run or load anything. Give --{side}."
            )
        return name + ":" * bool(options) + ",".join(map("".join, options))

    def as_recorded(self, side: Side, settings: Settings) -> Side:
        """The user may give the sides in the reverse of the folder's order. This maps either order to the other."""
        then = [(spec or "").partition(":")[0] for spec in (self.about.a, self.about.b)]
        now = [spec.partition(":")[0].strip() for spec in (settings.a, settings.b)]
        return other(side) if now != then and now[::-1] == then else side

    @property
    def is_unsteady(self) -> bool:
        return self.about.kind == "nondeterministic"

    def is_same_fault(self, mismatch: Mismatch, names: Container[str] = ()) -> bool:
        """As the folder recorded. `names` are those of the model that gave `mismatch`, where it is another one."""
        if (recorded := self.about.mismatch) is None:
            return True
        # An error's words tell it on either side, and the user may have swapped them.
        side = None if recorded.kind == "error" else recorded.side
        return Symptom(recorded.kind, side, recorded.failure, self._names).matches(mismatch, names)

    def is_same_fault_as(self, another: "ReproFolder") -> bool:
        return another.about.mismatch is not None and self.is_same_fault(another.about.mismatch, another._names)

    @cached_property
    def _names(self) -> set[str]:
        try:
            return names_in(Case(onnx.ModelProto.FromString(self.model.read_bytes()), {}, self.path))
        except DecodeError:
            raise UsageError(f"The model {self.model} is truncated or not ONNX. Get the folder again.") from None


@dataclass(frozen=True)
class ModelOrRepro:
    """A repro folder brings its own inputs, sides and tolerance, which serve where the user gives none."""

    model: ModelArgument
    inputs: InputsArgument = None
    shapes: ShapesArgument = None

    @cached_property
    def repro(self) -> ReproFolder | None:
        if isinstance(self.model, onnx.ModelProto) or not Path(self.model).is_dir():
            return None
        return ReproFolder.open(Path(self.model))

    def settings(self, a: str | None, b: str | None, rtol: float | None, atol: float | None, **rest: Any) -> Settings:
        if repro := self.repro:
            has_python = bool(rest.get("python"))
            a, b = a or repro.spec("a", Settings.a, has_python), b or repro.spec("b", Settings.b, has_python)
            rtol, atol = repro.about.rtol if rtol is None else rtol, repro.about.atol if atol is None else atol
        return Settings(a or Settings.a, b or Settings.b, rtol=rtol, atol=atol, **rest)

    def load(self, run: Run) -> Session:
        if self.repro is None:
            return Session.load(run, self.model, self.inputs, self.shapes)
        inputs = self.repro.inputs if self.inputs is None else self.inputs
        session = Session.load(run, self.repro.model, inputs, self.shapes)
        # A fault may need its very values, so generated ones would pass it off as gone.
        if session.graph.inputs and inputs is None and self.repro.about != About():
            raise UsageError("The repro has lost its inputs, test_data_set_0. Get the folder again, or give --inputs.")
        return session
