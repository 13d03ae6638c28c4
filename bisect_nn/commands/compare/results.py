"""What a comparison found. Its `report.json` is a `Comparison`, field for field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bisect_nn.core.metrics import Metrics
from bisect_nn.core.results import BackendInfo, CommandResult, Node, SideName, Tried, Verdict

COMPARISON_VERSION = 1


@dataclass(frozen=True)
class Row:
    tensor: str
    node: Node | None  # what makes it; for a weight, what reads it
    shape: tuple[int, ...]
    dtype: str
    accumulated_error: float  # between the sides, over the tensor's scale
    share_over_tolerance: float
    metrics: Metrics | None  # None when the shapes differ, and for sequences and strings
    local_error: float | None = None  # the larger of the next two
    local_error_a: float | None = None  # each side against a replay of the node on that side's own inputs
    local_error_b: float | None = None
    divergent: bool = False  # its local error is over tolerance, and is not harmless
    note: str = ""
    output_effect: float | None = None  # the error in the model's outputs that its local error gives alone
    nodes_replayed: int | None = None  # how many nodes its local error covers
    harmless: bool = False  # its local error is over tolerance, and the model absorbs it
    is_rounding: bool = False  # its local error is over tolerance, and rounding moves its nodes as far
    misnamed: bool = False  # on a side, the name stands for another value
    source: str = ""  # what a dump or a second model calls it, if not the same
    module: str = ""  # of PyTorch's that makes it, where the file says so

    @property
    def worse_side(self) -> SideName:
        return "a" if self.local_error_b is None or (self.local_error_a or 0) > self.local_error_b else "b"


@dataclass(frozen=True)
class Span:
    """The first divergent tensor's error lies in one of these nodes."""

    nodes: tuple[Node, ...]
    after: tuple[str, ...]  # the tensors that they start from
    dump_next: tuple[str, ...]  # with these in the dump, about half of the nodes are ruled out


@dataclass(frozen=True)
class Link:
    """A row of mapping.csv: which of a side's arrays stands for which tensor of the model."""

    side: SideName
    tensor: str
    source: str
    status: Literal["matched", "unmatched", "ambiguous", "unused", "wrong"]
    layout: str = ""  # NHWC when the source was transposed
    note: str = ""
    holds: str = ""  # the tensor's dtype and shape, or those of an unused array


@dataclass(frozen=True)
class MatchedShare:
    matched: int
    tensors: int  # in the model
    share: float
    unmatched: tuple[str, ...]  # tensors of the model
    ambiguous: tuple[str, ...]
    unused: tuple[str, ...]  # arrays of the side

    @classmethod
    def of(cls, links: Sequence[Link]) -> "MatchedShare":
        def having(status: str) -> tuple[str, ...]:
            return tuple(link.tensor or link.source for link in links if link.status == status)

        matched, total = len(having("matched")), sum(bool(link.tensor) for link in links)
        return cls(matched, total, matched / total, having("unmatched"), having("ambiguous"), having("unused"))


@dataclass(frozen=True)
class Comparison(CommandResult):
    answer = 'verdict == "agree"'

    verdict: Verdict
    exit_code: int
    model: str
    model_b: str | None
    backends: dict[SideName, BackendInfo]
    inputs: str
    input_files: dict[str, str]  # the raw .bin of each input
    tolerance: str
    output_errors: dict[str, float]  # of each output that both sides have, over its scale
    first_divergent: str | None
    span: Span | None
    ranking: tuple[str, ...]  # the tensors whose local errors do most to the outputs, worst first
    unfinished: str | None  # why some of the model was not compared
    hides_fusion: tuple[SideName, ...]  # the sides whose outputs changed when their tensors were exposed
    mapping: dict[SideName, MatchedShare]
    skipped: tuple[str, ...]  # dump files that could not be read, each with the reason
    notes: tuple[str, ...]
    tensors: tuple[Row, ...]
    weights: tuple[Row, ...]
    out: Path = field(metadata={"json": False})
    schema_version: int = COMPARISON_VERSION
    tried: tuple[Tried, ...] = ()  # the sizes at which the outputs were compared
    elsewhere: str | None = None  # when the given inputs agree and others do not: on which, and how
    dims: dict[str, int] | None = None  # the sizes of those
    top1_agreement: dict[str, float] = field(default_factory=dict)  # of each output that is scores: a share of its rows
