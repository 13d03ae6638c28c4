"""What the search has shown of one fault, and the words for it."""

from dataclasses import dataclass

from bisect_nn.core.results import Mismatch, PyTorchLine, StageName
from bisect_nn.pytorch.excerpts import Trial

NO_LINE = PyTorchLine(None, "", "", 0)


@dataclass(frozen=True)
class Fault:
    stage: StageName
    line: PyTorchLine
    title: str  # with a trial, it holds none of the user's names
    mismatch: Mismatch
    advice: str = ""
    trial: Trial | None = None  # shows it without the user's code
    passes: tuple[str, ...] = ()
    also: tuple[PyTorchLine, ...] = ()
    proof: str = ""  # on the whole model
    notes: tuple[str, ...] = ()
    doubt: str = ""  # what it may hide


def short(op: str | None) -> str:
    """aten.add.Tensor is add."""
    return (op or "").split(".")[1] if "." in (op or "") else op or "an operator"


def place(line: PyTorchLine) -> str:
    return (f"{line.file}:{line.line}" if line.line else "a line that is not known") + f" in {line.module}" * bool(
        line.module
    )
