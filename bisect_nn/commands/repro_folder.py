"""A repro folder as `check`, `triage` and `releases` read it. It may come from a stranger."""

import os
import re
import shlex
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from packaging.version import VERSION_PATTERN

from bisect_nn.backends import registry
from bisect_nn.backends.spec import find_backend, is_harmless, spec_text
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import REPRO_VERSION, SIDES, Kind, Mismatch, SideName, other
from bisect_nn.core.settings import Settings
from bisect_nn.core.shapes import ShapesArgument, parse_shapes
from bisect_nn.environments.active import active_python
from bisect_nn.graph.case import Case, names_in
from bisect_nn.graph.inputs import InputsArgument
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.session import ModelArgument, Session
from bisect_nn.report.files import read_stored
from bisect_nn.run import Run


@dataclass(frozen=True)
class About:
    """The contents of `repro.json`. A bare folder in ONNX's test layout has none, and gets the defaults."""

    schema_version: int = REPRO_VERSION
    a: str | None = None
    b: str | None = None
    rtol: float | None = None
    atol: float | None = None
    kind: Kind | None = None
    mismatch: Mismatch | None = None
    suspect: SideName = "b"  # the blamed side, where there is one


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
        if (path / "repro.py").is_file() and not any(os.path.lexists(path / n) for n in ("model.onnx", "repro.json")):
            raise UsageError(
                f"{path} is a repro from PyTorch, which is a program. bisect-nn runs only one that you name: "
                f"read {path / 'repro.py'}, and give that."
            )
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

    def spec(self, side: SideName, has_interpreter: bool = False) -> str:
        """A side's spec, rebuilt from the parts that were vetted, so that no other reading of the text can be run.

        The user's own interpreter stands in for a recorded one. A `version` is left in, for the user to confirm.
        """
        stored = getattr(self.about, side)
        if stored is None:
            return getattr(Settings, side)
        name, _, rest = (part.strip() for part in stored.partition(":"))
        options = [[part.strip() for part in item.partition("=")] for item in rest.split(",") if item]
        needs_interpreter = any(key == "python" for key, _, _ in options)
        options = [option for option in options if option[0] != "python"]
        is_vetted = re.fullmatch(r"[\w.-]+", name) and all(_is_vetted(name, key, value) for key, _, value in options)
        if needs_interpreter and is_vetted and name in registry.names():
            needs_interpreter = not has_interpreter and not active_python(find_backend(name)[1].package)
        if not is_vetted or needs_interpreter:
            raise UsageError(
                f"Side {side} of this repro was {stored[:200]}. A folder may not choose such options, which could run "
                f"or load anything. Give --{side}{', or --python, or activate that environment' if is_vetted else ''}."
            )
        return spec_text(name, ((key, value) for key, _, value in options))

    def as_recorded(self, side: SideName, settings: Settings) -> SideName:
        """Map a side between the user's order and the folder's, which may be the reverse."""
        then = [(spec or "").partition(":")[0] for spec in (self.about.a, self.about.b)]
        now = [spec.partition(":")[0].strip() for spec in (settings.a, settings.b)]
        return other(side) if now != then and now[::-1] == then else side

    def as_compiled(self, pair: Pair) -> Pair:
        """The pair with symbolic dims if the fault showed so, also where the user has named the sides anew."""
        symbolic, recorded = pair.symbolic or pair, re.split("[:,]", f"{self.about.a},{self.about.b}")
        added = {*symbolic.a.items, *symbolic.b.items} - {*pair.a.items, *pair.b.items}
        return symbolic if any("=".join(option) in recorded for option in added) else pair

    @property
    def is_unsteady(self) -> bool:
        return self.about.kind == "nondeterministic"

    def is_same_fault(self, mismatch: Mismatch, names: Container[str] = ()) -> bool:
        """Whether it is the recorded fault. `names` are those of the model that gave it, if that is another one."""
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


def _is_vetted(name: str, key: str, value: str) -> bool:
    if key == "version":
        return bool(re.fullmatch(VERSION_PATTERN, value, re.VERBOSE | re.IGNORECASE))
    return is_harmless(name, key, value)


@dataclass(frozen=True)
class ModelOrRepro:
    """A model, or a repro folder, whose inputs, sides and tolerance serve where the user gives none."""

    model: ModelArgument
    inputs: InputsArgument = None
    shapes: ShapesArgument = None

    @cached_property
    def repro(self) -> ReproFolder | None:
        if not isinstance(self.model, str | os.PathLike) or not Path(self.model).is_dir():
            return None
        return ReproFolder.open(Path(self.model))

    def settings(self, command: str, flags: Mapping[str, Any]) -> Settings:
        """The settings from the `flags` that the user gave to `command`, and else from the repro folder."""
        given = {name: value for name, value in flags.items() if value is not None}
        if repro := self.repro:
            stored = {side: repro.spec(side, "python" in given) for side in SIDES if side not in given}
            if installs := {side: spec for side, spec in stored.items() if re.search("[:,]version=", spec)}:
                how = shlex.join(self.command_line(command, installs | given)) or f"give {installs}"
                raise UsageError(f"A folder may not ask for an install. To run it on the release that it names: {how}")
            given = {"rtol": repro.about.rtol, "atol": repro.about.atol} | stored | given
        return Settings(**{name: value for name, value in given.items() if hasattr(Settings, name)})

    def command_line(self, command: str, flags: Mapping[str, object]) -> list[str]:
        """The command, less the flags that say nothing. Empty for arrays, or a model that no file holds."""
        inputs = [] if self.inputs is None else self.inputs if isinstance(self.inputs, list | tuple) else [self.inputs]
        if not all(isinstance(source, str | os.PathLike) for source in (self.model, *inputs)):
            return []
        shapes = [f"{name}:[{','.join(map(str, dims))}]" for name, dims in parse_shapes(self.shapes).items()]
        words = ["bisect-nn", command, str(self.model)]
        for name, value in (*(("inputs", x) for x in inputs), *(("shapes", x) for x in shapes), *flags.items()):
            if name in SIDES or (value is not None and value != getattr(Settings, name, False)):
                flag = "--" + name.replace("_", "-")
                words += [flag] if value is True else [flag, str(value)]
        return words

    def load(self, run: Run) -> Session:
        if self.repro is None:
            return Session.load(run, self.model, self.inputs, self.shapes)
        inputs = self.repro.inputs if self.inputs is None else self.inputs
        session = Session.load(run, self.repro.model, inputs, self.shapes)
        # A fault may need its very values, so generated ones would pass it off as gone.
        if session.graph.inputs and inputs is None and self.repro.about != About():
            raise UsageError("The repro has lost its inputs, test_data_set_0. Get the folder again, or give --inputs.")
        return session
