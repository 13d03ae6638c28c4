"""What a triage run found. `triage.json` is a `Triage`, field for field, and is read back as one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from bisect_nn.core.results import BackendInfo, CommandResult, SideName
from bisect_nn.pytorch.request import is_pytorch

TRIAGE_VERSION = 1
Fingerprint = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_]{1,64}\Z")]  # it names a folder


@dataclass(frozen=True)
class Hit:
    """A finding in one model."""

    fingerprint: Fingerprint
    title: str
    kind: str
    blame: str
    repro: str  # a folder, relative to triage.json
    elements: int
    final: bool = True  # False when the budget ended first, so that the bug may have another fingerprint
    is_anonymous: bool = False  # its repro holds no value, name or file of the user's


@dataclass(frozen=True)
class ModelRow:
    name: str
    verdict: str  # a report's verdict, or "error" when there is no report
    judged: bool  # False when a bug could hide in what was not covered
    message: str
    seconds: float
    report: str | None = None  # report.html, relative to triage.json
    findings: tuple[Hit, ...] = ()
    over_tolerance: bool = False  # no op is at fault, but the outputs differ by more than the user allows


@dataclass(frozen=True)
class Bug:
    fingerprint: Fingerprint
    status: Literal["new", "known", "fixed"]
    title: str
    kind: str
    blame: str
    models: tuple[str, ...]
    repro: str
    elements: int
    note: str = ""
    aliases: tuple[Fingerprint, ...] = ()  # other fingerprints that this bug has or had
    # Models that hit it under an older kind of fingerprint, and have not been judged since.
    unmatched: tuple[str, ...] = ()
    is_anonymous: bool = False

    @property
    def fingerprints(self) -> set[str]:
        return {self.fingerprint, *self.aliases}


@dataclass(frozen=True)
class Triage(CommandResult):
    summary: str
    exit_code: int
    backends: dict[SideName, BackendInfo]
    bugs: tuple[Bug, ...]  # most models first
    models: tuple[ModelRow, ...]
    stopped: str | None = None  # why the run did not finish
    notes: tuple[str, ...] = ()
    fingerprint_version: int = 1
    out: Path = field(default=Path(), metadata={"json": False})
    schema_version: int = TRIAGE_VERSION

    @property
    def sides(self) -> str:
        """The two sides in words. A function's side a is its own module."""
        a, b = (f"{each.spec} {each.version}" for each in self.backends.values())
        kinds = dict.fromkeys("PyTorch" if is_pytorch(row.name) else a for row in self.models)
        return f"{' and '.join(kinds)} against {b}"

    def bug_of(self, hit: Hit) -> Bug | None:
        return next((bug for bug in self.bugs if hit.fingerprint in bug.fingerprints), None)
