"""What a run found. `report.json` is a `Report`, field for field."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

SCHEMA_VERSION = 1
REPRO_VERSION = 2  # of repro.json

SideName = Literal["a", "b"]
Blame = Literal["a", "b", "both", "undecided"]
Verdict = Literal["agree", "noise", "diverges", "unresolved"]
Kind = Literal["values", "nonfinite", "shape", "dtype", "error", "crash", "timeout", "unsupported", "nondeterministic"]
ProbeAnswer = Literal["agrees", "fails", "fails another way", "cannot be tested"]
StageName = Literal[
    "input", "mode", "weights", "model", "precision", "capture", "translation", "optimiser", "compiler", "runtime"
]
Dims = dict[str, int] | Literal["symbolic"]  # sizes for the open dims, or none chosen when the model is compiled

RESULT_OF = "the result of "  # how a tensor without a name is called
# What is compared beside a module's outputs.
SEEN = ("the argument ", "the buffer ", "the weight ", "the gradient of ", "the scores of ", "the choice of ")
SIDES: tuple[SideName, SideName] = ("a", "b")


def other(side: SideName) -> SideName:
    return "b" if side == "a" else "a"


class CommandResult:
    """What a public function returns. Every object is true by default, so `assert check(model)` would always pass."""

    answer: ClassVar[str] = "exit_code == 0"

    def __bool__(self) -> bool:
        raise TypeError(
            f"A {type(self).__name__} is neither true nor false. "
            f"Test `result.{self.answer}`, or call `bisect_nn.assert_agree(model)`."
        )


@dataclass(frozen=True)
class Node:
    """A node under the names it has in the user's model."""

    name: str
    op_type: str
    outputs: tuple[str, ...]
    domain: str = ""
    inside: tuple[str, ...] = ()  # the If, Loop, Scan or function bodies around it, outermost first


@dataclass(frozen=True)
class Difference:
    """How one tensor differs. `a` and `b` describe the worst element, or the shape or dtype."""

    tensor: str
    kind: Kind
    a: str
    b: str
    error: float | None = None  # the largest |a - b| over the tensor's scale
    max_abs: float | None = None
    index: tuple[int, ...] = ()
    count: int = 0  # elements over tolerance
    size: int = 0


@dataclass(frozen=True)
class Source:
    """A line of a backend's own code."""

    file: str  # relative to the folder that holds the backend's package
    line: int
    symbol: str


@dataclass(frozen=True)
class CodeLine:
    """A place in the user's own code."""

    op: str | None
    module: str  # "" for the top one
    file: str
    line: int  # 0 when no line is at fault
    code: str = ""

    @property
    def position(self) -> tuple[str, int]:
        return self.file, self.line

    @property
    def text(self) -> tuple[str, int, str]:
        """Tells apart the lines of two releases of one file."""
        return self.file, self.line, self.code

    @property
    def short_op(self) -> str:
        """The operator without its namespace and overload: aten.add.Tensor is add."""
        op = self.op or "an operator"
        return op.split(".")[1] if "." in op else op

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else "a line that is not known"
        return f"{place} in {self.module}" if self.module else place


NO_LINE = CodeLine(None, "", "", 0)


@dataclass(frozen=True)
class Failure:
    """A backend gave no outputs."""

    kind: Kind
    stage: str  # import, compile or run
    message: str
    signal: int | None = None
    traceback: tuple[Source, ...] = ()  # the backend's own frames, outermost first
    where: CodeLine | None = field(default=None, compare=False, metadata={"json": False})  # if the user's code raised


@dataclass(frozen=True)
class Mismatch:
    """How two sides disagree on one model: by a difference, or because `side` failed or is unsteady."""

    kind: Kind
    side: SideName | None = None
    difference: Difference | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class Effect:
    """What a local difference does to the model's outputs."""

    is_cause: bool
    summary: str
    difference: Difference | None = None


@dataclass(frozen=True)
class Vote:
    voter: str
    wrong: Blame  # "undecided" is an abstention
    reason: str


@dataclass(frozen=True)
class Precision:
    """Each side's error against a float64 evaluation, over the tensor's scale."""

    a: float
    b: float


@dataclass(frozen=True)
class Retained:
    """What a repro still holds of the user's model, under the repro's names."""

    weights: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # small operands that act as attributes: shapes, axes, scales
    names: bool = False
    files: tuple[str, ...] = ()  # copies of the user's own, such as a tuning database


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One bug that causes the mismatch."""

    kind: Kind
    title: str
    nodes: tuple[Node, ...] = ()
    places: tuple[tuple[Node, ...], ...] = ()  # every place with this bug, `nodes` included
    mismatch: Mismatch  # at `nodes`, on identical inputs
    effect: Effect
    blame: Blame = "b"
    votes: tuple[Vote, ...] = ()
    origin: Literal["optimiser", "rewriter", "importer or kernel", "unknown"] = "unknown"
    passes: tuple[str, ...] = ()
    workaround: str | None = None
    precision_loss: Precision | None = None
    rounding_sized: bool = False
    notes: tuple[str, ...] = ()  # what the backends said of these nodes, such as which kernels were tuned
    fingerprint: str = ""
    repro: str | None = None  # a folder beside report.json; some stages of PyTorch have none
    repro_elements: int = 0
    shrunk: bool = False
    retained: Retained = Retained()
    root: Node | None = None  # where the fault begins, which may be far above the node that raises
    source: Source | None = None  # the backend's code for the root
    exported_from: tuple[str, ...] = ()  # the user's module and source lines, as the exporter left them on the root
    is_models_fault: bool = False  # its own annotations are wrong, and neither backend
    fingerprint_is_final: bool = True  # false when a stop cut the diagnosis short
    dims: Dims | None = None  # where it shows, if not on the given inputs
    stage: StageName | None = None  # on the way from PyTorch
    pytorch: CodeLine | None = None
    call: int | None = None  # in which it first shows, counted from 1, where the samples are calls on one instance
    pytorch_b: CodeLine | None = None  # in side b's own code, where it has other code than side a
    lines: dict[SideName, tuple[CodeLine, ...]] = field(default_factory=dict)  # all that have a part in it, in order
    loop_pass: int | None = None  # on which it first shows, counted from 1, where one call runs the model many times


@dataclass(frozen=True)
class Harmless:
    """A difference on identical inputs that does not move the outputs past the tolerance."""

    kind: Kind
    nodes: tuple[Node, ...]
    mismatch: Mismatch
    effect: Effect


@dataclass(frozen=True)
class Noise:
    """The evidence that rounding explains the mismatch."""

    first: Node | None  # where the sides part, if side b shows that
    amplifier: Node | None  # None for slow drift
    observed: float  # the sides' difference at the outputs, over their scale
    self_difference: float  # the believed side against itself under rounding-sized changes
    summary: str


@dataclass(frozen=True)
class Unresolved:
    reason: str
    nodes: tuple[Node, ...] = ()  # the smallest failing slice so far
    slice: str | None = None  # its folder beside report.json


@dataclass(frozen=True)
class BackendInfo:
    name: str
    spec: str
    version: str


@dataclass(frozen=True)
class Step:
    """One probe of the search."""

    stage: str
    nodes: int
    first: int  # positions in graph order
    last: int
    answer: ProbeAnswer


@dataclass(frozen=True)
class Tried:
    """One run of the whole model on both sides."""

    dims: Dims
    error: float | None  # the largest relative error of the outputs; None when a side failed, or shapes differ


@dataclass(frozen=True)
class Report(CommandResult):
    verdict: Verdict
    exit_code: int
    model: str
    nodes: int
    backends: dict[SideName, BackendInfo]
    inputs: str  # where the values came from
    tolerance: str
    strategy: str
    symptom: Mismatch | None  # on the untouched model
    findings: tuple[Finding, ...]
    harmless: tuple[Harmless, ...]
    noise: Noise | None
    unresolved: Unresolved | None  # also set beside findings when the rest was not shown to agree
    rest_agrees: bool
    notes: tuple[str, ...]
    compiles: dict[str, int]  # "a", "b", and "other" for the believed side and the voters
    seconds: float
    steps: tuple[Step, ...]
    environment: dict[str, str]
    out: Path = field(metadata={"json": False})
    schema_version: int = SCHEMA_VERSION
    warnings: tuple[str, ...] = ()  # to be read before the verdict
    subject: str = ""  # with findings in a file: a hash by which `fix` knows the same model, inputs and settings
    is_part_of_a_fix: bool = field(default=False, metadata={"json": False})
    is_narrow: bool = False  # the model is 16-bit or quantised
    tried: tuple[Tried, ...] = ()
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # that are declared, for each open dim
    stages: dict[str, str] = field(default_factory=dict)  # from PyTorch, in order: what became of the answer in each
