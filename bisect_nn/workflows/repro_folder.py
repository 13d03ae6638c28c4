"""A repro folder as `check`, `triage` and `releases` read it. It may come from a stranger."""

import os
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bisect_nn.errors import UsageError
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph
from bisect_nn.probe.symptom import Symptom, names_in
from bisect_nn.report.files import read_stored
from bisect_nn.report.repro import REPRO_VERSION
from bisect_nn.results import Kind, Mismatch

_WORD, _WORDS = r"[\w-]+", r"\w+(\+\w+)*"
# The options that a folder may set, with their values. None names a file or a program, or installs anything.
HARMLESS_OPTIONS = {
    "ort": {
        "opt": _WORD,
        "provider": _WORD,
        "threads": r"\d{1,3}",
        "disable": _WORDS,
        "provider.use_tf32": "[01]",
        "provider.device_id": r"\d{1,3}",
    },
    "tvm": {"target": _WORD, "mcpu": _WORD, "pipeline": "default|fused", "disable": r"[\w.]+(\+[\w.]+)*"},
    "openvino": {"device": r"(?i:CPU|GPU|NPU|AUTO)(\.\d+)?", "precision": _WORD},
    "mslite": {"opt": _WORD, "layout": _WORD},
}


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
        return cls(path, read_stored(path / "repro.json", About, REPRO_VERSION, "Get the folder again."))

    @property
    def model(self) -> Path:
        return self.path / "model.onnx"

    @property
    def inputs(self) -> Path | None:
        return self.path if (self.path / "test_data_set_0").is_dir() else None

    def require_inputs(self, graph: Graph) -> None:
        """A fault may need its very values, so generated ones would pass it off as gone."""
        if graph.inputs and self.inputs is None and self.about != About():
            raise UsageError("The repro has lost its inputs, test_data_set_0. Get the folder again, or give --inputs.")

    @property
    def tolerance(self) -> dict[str, float]:
        return {key: value for key in ("rtol", "atol") if (value := getattr(self.about, key)) is not None}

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
        harmless = HARMLESS_OPTIONS.get(name, {})
        if not re.fullmatch(r"[\w.-]+", name) or not all(
            key in harmless and re.fullmatch(harmless[key], value) for key, _, value in options
        ):
            raise UsageError(
                f"Side {side} of this repro was {stored[:200]}. A folder may not choose such options, "
                f"which could run or load anything. Give --{side}."
            )
        return name + ":" * bool(options) + ",".join(map("".join, options))

    @property
    def is_unsteady(self) -> bool:
        return self.about.kind == "nondeterministic"

    def is_same_fault(self, mismatch: Mismatch, names: Container[str] = ()) -> bool:
        """As the folder recorded. `names` are those of the model that gave `mismatch`, where it is another one."""
        recorded = self.about.mismatch or (Mismatch(self.about.kind) if self.about.kind else None)
        if recorded is None:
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
