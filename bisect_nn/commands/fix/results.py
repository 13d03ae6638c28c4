"""What `fix` made. Its `report.json` is a `FixReport`, field for field."""

from dataclasses import dataclass, field
from typing import Literal

from bisect_nn.core.results import Node, Report, SideName

Status = Literal["not_needed", "fixed", "split", "partial", "failed", "unresolved"]
Home = Literal["a", "b", "both"]

EXIT_CODES: dict[Status, int] = {"not_needed": 0, "fixed": 0, "split": 0, "partial": 1, "failed": 1, "unresolved": 3}


@dataclass(frozen=True)
class Part:
    model: str  # a file, relative to report.json
    side: Home
    nodes: int


@dataclass(frozen=True)
class Cost:
    """What a change adds. A negative figure is a saving."""

    nodes: int = 0
    bytes: int = 0
    seconds: dict[SideName, float] = field(default_factory=dict)  # to one run, on each side that ran the place before


@dataclass(frozen=True)
class Change:
    rewrite: str  # the name of a rewrite, or "split"
    summary: str
    nodes: tuple[Node, ...]  # those that were replaced, or tied to a side
    cures: str  # the finding's title
    finding: int | None  # its number in `findings`; None for a fault that showed only after other changes
    kept: SideName  # the side whose result it keeps
    cost: Cost
    pinned: tuple[str, ...] = ()  # the dims that it relies on
    is_kept_side_right: bool = True  # False when it was chosen, and the other was not shown to be at fault


@dataclass(frozen=True)
class Proof:
    """How the whole result was run on both sides, against the original."""

    against: str  # how the original was run
    guiding_inputs: int  # those that the changes were made for
    new_inputs: int
    other_sizes: tuple[str, ...]  # dynamic dims that were also run at another size
    error: float  # the largest relative error against the original
    seconds: dict[SideName, float]  # of one run of the result
    seconds_before: dict[SideName, float | None] = field(default_factory=dict)  # of the original; None where it fails
    sizes: tuple[dict[str, int], ...] = ()  # the other sizes of the open dims
    compiled_once: tuple[SideName, ...] = ()  # the compilers that also ran every size from one compile
    forced_branches: int = 0  # arms of an If that no input took, and that were run by forcing its condition


@dataclass(frozen=True)
class Fix:
    status: Status
    parts: tuple[Part, ...] = ()
    changes: tuple[Change, ...] = ()
    pinned: dict[str, int] = field(default_factory=dict)  # the result serves only these sizes
    accept_with: str | None = None  # the flag that makes a `partial` result for one size `fixed`
    script: str | None = None  # runs the parts of a split
    proof: Proof | None = None
    options: tuple[str, ...] = ()  # backend options that avoid a fault with no change to the model
    uncured: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FixReport(Report):
    """The search's report, with the `exit_code` of the fix."""

    fix: Fix
