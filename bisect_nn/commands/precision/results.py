"""What `precision` found. Its `report.json` is a `MixedModel`, field for field."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from bisect_nn.commands.precision.request import CLEARLY_LESS
from bisect_nn.core.results import BackendInfo, CommandResult, Node, SideName

Cause = Literal["overflow", "underflow", "outlier", "accumulation", "rounding", "unsupported", "untested"]
SCHEMA_VERSION = 2


@dataclass(frozen=True)
class KeptNode:
    node: Node
    cause: Cause
    why: str
    error_alone: float | None  # of the outputs, when this is the only narrow node
    error_if_dropped: float | None  # of the outputs at least, when this node too is narrow


@dataclass(frozen=True)
class OutputQuality:
    """One output's figures: the worst over the samples, but `top1_agreement` is a share of all their rows."""

    name: str
    error: float
    cosine_similarity: float | None
    top1_agreement: float | None


@dataclass(frozen=True)
class Samples:
    searched: int
    held_out: int
    joined: int  # were held out, missed the limit, and then joined the search
    generated: bool
    searched_error: float | None
    held_out_error: float | None


@dataclass(frozen=True)
class Footprint:
    size: int  # in bytes
    seconds: float | None  # of one run on side b


@dataclass(frozen=True)
class BeforeAndAfter:
    before: float | None = None
    after: float | None = None

    @property
    def is_gain(self) -> bool:
        return bool(self.before and self.after and self.after <= CLEARLY_LESS * self.before)


@dataclass(frozen=True)
class TriedModel:
    """One model that was tried."""

    kept: int
    error: float
    is_lower_bound: bool  # it missed the limit on one sample, so the others were not run
    is_rehearsal: bool


@dataclass(frozen=True)
class RecipeTried:
    recipe: str
    kept: int
    error: float


@dataclass(frozen=True)
class MixedModel(CommandResult):
    answer: ClassVar[str] = "met"

    model: str
    nodes: int
    to: str
    weights_only: bool
    backends: dict[SideName, BackendInfo]
    max_error: float
    reason: str | None  # why `met` is not true
    stopped: str | None  # why the search ended early
    out: Path = field(metadata={"json": False})
    metric: str | None = None  # the user's function
    met: bool | None = False  # on unseen samples; None when the samples can prove nothing
    unseen_error: float | None = None
    compiles: dict[str, int] = field(default_factory=dict)
    elapsed: float = 0  # seconds
    seconds: BeforeAndAfter = BeforeAndAfter()  # of one run on side b
    bytes: BeforeAndAfter = BeforeAndAfter()
    result: str | None = None  # the mixed model's path in `out`; None when the run was stopped before it had one
    keep: tuple[str, ...] = ()
    error: float | None = None  # over every sample
    error_on_b: float | None = None  # `error` also counts a run that rounds each 16-bit result, which side b may skip
    plain_error: float | None = None
    minimal: bool = False  # dropping any one kept node was shown to break the limit or its margin
    kept: tuple[KeptNode, ...] = ()
    candidates: int = 0  # the nodes that could be narrow or kept
    outputs: tuple[OutputQuality, ...] = ()
    samples: Samples | None = None
    recipe: str | None = None
    quantize_static: dict[str, Any] | None = None  # arguments with which that function gave the same values
    quantize_dynamic: dict[str, Any] | None = None
    recipes: tuple[RecipeTried, ...] = ()
    float32: Footprint | None = None
    mixed: Footprint | None = None
    narrow_weights: float | None = None
    narrow_arithmetic: float | None = None
    trials: tuple[TriedModel, ...] = ()
    named_model: str | None = None  # in `out`: the float32 model that `keep` fits, when the user's own does not
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    schema_version: int = SCHEMA_VERSION

    @property
    def exit_code(self) -> int:
        return 3 if self.met is None else int(not self.met)
