"""`check` for a PyTorch module, and for a repro script that the user names."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from bisect_nn.core.errors import CannotRun, Stuck
from bisect_nn.core.results import BackendInfo, Dims, Mismatch, SideName, Tried
from bisect_nn.pytorch.method import builds_of, inquiring
from bisect_nn.pytorch.projects import PYTORCH, converter_of
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.script import Interpreter, is_script, read_script
from bisect_nn.pytorch.source import users_python
from bisect_nn.run import Run


@dataclass(frozen=True)
class Checked:
    mismatch: Mismatch | None
    backends: dict[SideName, BackendInfo]
    inputs: str
    notes: tuple[str, ...] = ()
    dims: Dims | None = None
    tried: tuple[Tried, ...] = ()


def checked(run: Run, request: Request) -> Checked:
    """Raises CannotRun when nothing can be compared."""
    return _script(run, Path(request.model)) if is_script(request.model) else _module(run, request)


def _script(run: Run, path: Path) -> Checked:
    names = PYTORCH.name, converter_of(read_script(path)).name
    with closing(Interpreter(users_python(run.settings.python), run.runner.log, run.settings.timeout)) as python:
        versions = python.describe(names).versions
        mismatch = python.run(path).mismatch()
    a, b = (BackendInfo(name, name, versions[name]) for name in names)
    return Checked(mismatch, {"a": a, "b": b}, "the script's own")


def _module(run: Run, request: Request) -> Checked:
    with inquiring(run, request) as inquiry:
        builds, answer = builds_of(inquiry), inquiry.answer
        try:
            inquiry.compare_only(request.files, request.shapes)
        except Stuck as reason:
            raise CannotRun(f"Nothing could be compared: {reason}.") from None
    source, dims = (answer.inputs.source, answer.inputs.dims or None) if answer.inputs else ("the example", None)
    return Checked(answer.symptom, builds, source, tuple(answer.notes), dims, tuple(answer.tried))
