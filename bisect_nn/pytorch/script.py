"""Runs a repro script that the user has named, under any interpreter."""

import contextlib
import io
import os
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from bisect_nn.core.errors import CannotRun, UsageError, without_local_paths
from bisect_nn.core.results import Failure, Mismatch
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.pytorch.request import FUNCTION
from bisect_nn.search.verdict import REPRODUCED, reproduces
from bisect_nn.workers.child import Child, Died


@dataclass(frozen=True)
class Ran:
    status: int
    printed: str

    @property
    def reproduces(self) -> bool:
        return reproduces(self.status, self.printed)

    @property
    def lines(self) -> list[str]:
        return [line for line in self.printed.splitlines() if line.strip() and not line.startswith("[torch.onnx]")]

    def mismatch(self) -> Mismatch | None:
        """Reads the outcome as a mismatch. Raises CannotRun when the script could not tell."""
        lines = self.lines if self.reproduces else self.lines[-3:]
        said = without_local_paths(" ".join(" ".join(line for line in lines if line != REPRODUCED).split()))[:600]
        if self.reproduces:
            return Mismatch("error", "b", failure=Failure("error", "match the module", said))
        if self.status:
            raise CannotRun(f"The script ends with status {self.status}: {said}")
        return None


def compile_cache_in(folder: Path) -> dict[str, str]:
    """The variables that keep torch.compile from the user's own cache."""
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}


def is_script(model: object) -> bool:
    """Whether it is FILE.py, without a function."""
    match = FUNCTION.fullmatch(str(model)) if isinstance(model, str | Path) else None
    return match is not None and match[2] is None


def require_nothing_beside(model: object, **flags: object) -> None:
    for name in (name for name, value in flags.items() if value is not None and is_script(model)):
        raise UsageError(f"A repro script holds its own sides, inputs and tolerance. Leave out --{name}.")


def read_script(path: Path) -> str:
    """Reads a repro script, and refuses any other file, which might start anything, such as training."""
    if not path.is_file():
        raise UsageError(f"The file {path} does not exist. Check the path.")
    source = path.read_text(errors="replace")
    if not re.search(rf"print\(.{REPRODUCED}\b", source):
        raise UsageError(f"{path} is no repro script. For a module, name its function, as in {path}:build.")
    return source


def run_here(path: Path) -> Ran:
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as end:
            return Ran(end.code if isinstance(end.code, int) else 2 * bool(end.code), printed.getvalue())
        except Exception as error:
            return Ran(2, f"{printed.getvalue()}\n{error!r}")
    return Ran(0, printed.getvalue())


def _run_without_a_cache(path: Path) -> Ran:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(compile_cache_in(Path(folder)), TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS="0")
        return run_here(path)


class Interpreter:
    """A process that runs scripts. `behind` are further folders of packages, for what its own environment lacks."""

    def __init__(self, python: str, log: Path, timeout: float, behind: Sequence[str] = ()) -> None:
        self._python, self._timeout, self._limit = python, timeout, time.monotonic() + timeout
        self._child, self._behind = Child(python, log=log, watch=self._watch), list(behind)

    def _watch(self) -> None:
        raise_if_stopped()
        if time.monotonic() > self._limit:
            raise CannotRun(f"The script gives no answer in {self._timeout:g} s. Give a larger --timeout.")

    def describe(self, packages: Sequence[str]) -> "Installed":
        try:
            return self._child.call(_installed, list(packages), self._behind)
        except Died as death:
            raise CannotRun(f"{self._python} {death}. It needs Python 3.10 or later, numpy and onnx.") from None

    def run(self, path: Path) -> Ran:
        """Runs the script. `describe` must come first."""
        try:
            return self._child.call(_run_without_a_cache, path.absolute())
        except Died as death:
            return Ran(2, f"its process {death}")

    def close(self) -> None:
        self._child.close()


@dataclass(frozen=True)
class Installed:
    versions: dict[str, str]
    python: str  # as 3.11
    folders: list[str]  # of its packages


def _installed(packages: list[str], behind: list[str]) -> Installed:
    sys.path += [folder for folder in behind if folder not in sys.path]
    versions = dict.fromkeys(packages, "unknown")
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Installed(versions, "{}.{}".format(*sys.version_info), list(sys.path))
