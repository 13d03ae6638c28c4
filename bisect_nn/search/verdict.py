"""The verdict and its exit code, which mean the same in every command."""

from dataclasses import dataclass

from bisect_nn.core.results import Dims, Mismatch, Verdict
from bisect_nn.core.tolerance import Tolerance

REPRODUCED = "REPRODUCED"


@dataclass(frozen=True)
class Judgement:
    """A verdict without its findings."""

    verdict: Verdict
    symptom: Mismatch | None
    dims: Dims | None = None  # at which it shows, if not on the given inputs
    doubt: str = ""


def verdict_from(has_cause: bool, has_doubt: bool, has_noise: bool) -> Verdict:
    if has_cause:
        return "diverges"
    if has_doubt:
        return "unresolved"
    return "noise" if has_noise else "agree"


def exit_code_of(verdict: Verdict, tolerance: Tolerance) -> int:
    """The exit code. A tolerance of the user's own is held to even against rounding."""
    return {"agree": 0, "noise": int(tolerance.is_users), "diverges": 1, "unresolved": 3}[verdict]


def reproduces(status: int | None, printed: str, mismatch: Mismatch | None = None) -> bool:
    """Whether a repro script has shown its fault. For a crash, it dies of the same signal."""
    signal = mismatch and mismatch.failure and mismatch.failure.signal
    return (bool(signal) and status == -(signal or 0)) or (status == 1 and REPRODUCED in printed.splitlines())
