"""What `check` found. `check.json` is a `Check`, field for field."""

from dataclasses import dataclass

from bisect_nn.core.errors import CannotRun
from bisect_nn.core.results import BackendInfo, CommandResult, Dims, Mismatch, SideName, Tried, Verdict
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.search.verdict import Judgement, exit_code_of


@dataclass(frozen=True)
class Check(CommandResult):
    answer = "agrees"

    agrees: bool
    exit_code: int
    mismatch: Mismatch | None
    same_fault: bool | None  # as the repro recorded; None without a mismatch or a repro
    backends: dict[SideName, BackendInfo]
    inputs: str  # where the values came from
    notes: tuple[str, ...]
    schema_version: int = 1
    dims: Dims | None = None  # the sizes at which it mismatches; None for the given inputs
    tried: tuple[Tried, ...] = ()
    verdict: Verdict | None = None

    @classmethod
    def of(
        cls,
        found: Judgement,
        tolerance: Tolerance,
        backends: dict[SideName, BackendInfo],
        inputs: str,
        notes: tuple[str, ...] = (),
        tried: tuple[Tried, ...] = (),
    ) -> "Check":
        """A mismatch that is not shown to be rounding counts. Raises CannotRun for a doubt without any."""
        if found.verdict == "unresolved" and found.symptom is None:
            raise CannotRun(f"The sides are not shown to agree: {found.doubt.rstrip('.')}.")
        code = int(exit_code_of(found.verdict, tolerance) > 0)
        return cls(not code, code, found.symptom, None, backends, inputs, notes, 1, found.dims, tried, found.verdict)
