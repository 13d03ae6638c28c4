"""`check` for a PyTorch module, and for a repro script that the user names."""

from contextlib import closing
from pathlib import Path

from bisect_nn.commands.check_result import Check
from bisect_nn.core.results import BackendInfo
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.pytorch.host import users_python
from bisect_nn.pytorch.method import opened, searched
from bisect_nn.pytorch.projects import PYTORCH, converter_of
from bisect_nn.pytorch.request import Request
from bisect_nn.pytorch.script import Interpreter, is_script, read_script
from bisect_nn.run import Run
from bisect_nn.search.verdict import Judgement


def checked(run: Run, request: Request) -> Check:
    """Raises CannotRun when nothing can be compared."""
    return _script(run, Path(request.model)) if is_script(request.model) else _module(run, request)


def _script(run: Run, path: Path) -> Check:
    names = PYTORCH.name, converter_of(read_script(path)).name
    with closing(Interpreter(users_python(run.settings.python), run.runner.log, run.settings.timeout)) as python:
        versions = python.describe(names).versions
        mismatch = python.run(path).mismatch()
    a, b = (BackendInfo(name, name, versions[name]) for name in names)
    return Check.of(
        Judgement("diverges" if mismatch else "agree", mismatch), Tolerance(), {"a": a, "b": b}, "the script's own"
    )


def _module(run: Run, request: Request) -> Check:
    with opened(run, request) as route:
        search = searched(route, request, locates=False)
    raise_if_stopped()
    found = search.found
    source = found.sample.source if found.sample else "the example"
    return Check.of(found.judgement, search.tolerance, route.builds, source, tuple(found.notes), tuple(found.tried))
