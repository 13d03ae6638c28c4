"""What every route from a module has. A subclass gives `options` or `takes`, `stages` and `script`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.backends.protocol import Option, Script
from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import BackendInfo, Failure, Mismatch, SideName
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.side import Side, mismatch_of
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.pytorch.inputs import OpenAxes, dims_among, open_axes
from bisect_nn.pytorch.projects import PyTorchIssueForm
from bisect_nn.pytorch.sides import ModuleSide
from bisect_nn.search.stages import Culprit, Route, Stage

if TYPE_CHECKING:  # the module's process imports routes too, and may lack what this needs
    from bisect_nn.run import Run

MOST_SMALL_ELEMENTS = 200_000


class ModuleRoute(Route):
    options: ClassVar[tuple[Option, ...]] = ()  # that it adds to the side `pytorch`
    a: ModuleSide
    template = "torch_repro.py.jinja"
    spec_a = "pytorch"
    notes: Sequence[str] = ()  # on what is compared

    def __init__(self, a: ModuleSide, spec: Spec, run: "Run", file: Path | None = None) -> None:
        """`spec` is side b, and `file` an export that the user has already."""
        super().__init__(a)
        self.spec, self.run, self.file = spec, run, file

    @classmethod
    def takes(cls, spec: Spec) -> bool:
        """Whether it leads to this side b."""
        return spec.name == "pytorch" and any(option.key in spec.options for option in cls.options)

    @classmethod
    def prepare(cls, spec: Spec, run: "Run", file: Path | None) -> None:
        """Checks the request and starts what takes time, before the module is loaded."""
        if file:
            raise UsageError(f"{spec.public} takes the module without ONNX. Leave out --onnx, or give another --b.")

    @classmethod
    def side_a(cls, a: ModuleSide, grad: bool) -> ModuleSide:
        if grad:
            raise UsageError(
                "An export has no gradients. Leave out --grad, or give a side such as pytorch:compile=inductor."
            )
        return a

    def mismatch_in(self, a: ModuleSide, b: Side, tolerance: Tolerance) -> Mismatch | None:
        """How two sides of an excerpt differ."""
        return mismatch_of(a.outputs(a.example), b.outputs(a.example), tolerance)

    def shows(self, stage: Stage, a: ModuleSide, like: Mismatch, strict: bool = False) -> Mismatch | None:
        """How an excerpt goes wrong, unless in another way, such as by a wrong dtype beside a wrong shape."""
        found = self.mismatch_in(a, stage.side_of(a), Tolerance(by_parts=True))
        if found is None or found.side == "a" or bool(found.failure) != bool(like.failure):
            return None
        if found.failure and like.failure:
            return found if self.is_same_failure(like.failure, found.failure) else None
        return found if found.kind == like.kind or (not strict and "dtype" not in (found.kind, like.kind)) else None

    def most_crops(self, stage: Stage) -> int | None:
        """How many smaller versions of an excerpt are worth their compiles."""
        return None

    def script(self, stage: Stage, excerpt: ModuleSide, fails_in: str) -> Script:
        """Writes this stage's side for a repro. The body has `module`, `example` and `feeds`, and returns arrays.

        `fails_in` is the stage of the failure, where the fault is one.
        """
        raise NotImplementedError

    def issue_form(self, culprit: Culprit) -> IssueForm:
        return PyTorchIssueForm()

    def tool_of(self, excerpt: ModuleSide) -> object:
        """What a fingerprint knows the tool by."""
        return sorted(self.spec.options.items())

    @cached_property
    def builds(self) -> dict[SideName, BackendInfo]:
        a = BackendInfo("pytorch", self.spec_a, self.a.description.version)
        return {"a": a, "b": BackendInfo(self.spec.name, self.spec.public, self.version_of_b())}

    @property
    def stage_names(self) -> set[str]:
        return {stage.name for stage in self.stages}

    def compiles(self) -> int:
        return self.run.runner.compiles[self.spec]

    def version_of_b(self) -> str:
        return self.a.description.version

    @property
    def nodes(self) -> int:
        """The size of the file that was made, if any was."""
        return 0

    @property
    def names_in_file(self) -> Mapping[str, str]:
        """Side b's name for each argument, where it has one of its own."""
        return {}

    @property
    def dims_in_file(self) -> Mapping[str, Sequence[int | str]]:
        return {}

    @cached_property
    def axes(self) -> OpenAxes:
        return open_axes(self.a.description.arguments, self.a.description.example, self.dims_in_file)

    @property
    def namings(self) -> list[dict[str, str]]:
        """The ways in which the user may call the arguments."""
        usual = {each.name: each.name for each in self.a.description.arguments}
        return [
            usual,
            usual | dict(self.names_in_file),
            {each.name: each.own_name for each in self.a.description.arguments},
        ]

    def open_dims(self, sample: Sample) -> list[Dim]:
        return dims_among(self.axes, sample)

    def most_sizes(self) -> int:
        return 3 if self.b.is_slow or self.a.description.elements > MOST_SMALL_ELEMENTS else 6

    def is_same_failure(self, own: Failure, other: Failure) -> bool:
        return Symptom(own.kind, "b", own).matches_failure(replace(other, stage=own.stage))
