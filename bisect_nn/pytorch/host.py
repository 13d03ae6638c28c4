"""The way to the user's module: calls into a process of its own, or into the caller's."""

import gc
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar
from unittest.mock import patch

from bisect_nn.backends.spec import Spec
from bisect_nn.core import store
from bisect_nn.core.errors import CannotRun, Stuck, UsageError
from bisect_nn.core.sample import Sample
from bisect_nn.core.scope import Scope, raise_if_stopped
from bisect_nn.core.store import Values
from bisect_nn.environments.active import active_python
from bisect_nn.pytorch.messages import Feeds
from bisect_nn.pytorch.request import FUNCTION
from bisect_nn.pytorch.script import compile_cache_in
from bisect_nn.workers.child import Call, Child, Died, Failed, call_of
from bisect_nn.workers.memory import page_out_moved, return_freed_memory

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted import compiling, exporting, graph_snippets, running, source_snippets, surveying
    from bisect_nn.pytorch.hosted.loaded import Loaded
else:

    class _ByName(SimpleNamespace):
        """Stands for a module that imports PyTorch, which this interpreter may lack. A call needs only names."""

        def __getattr__(self, function):
            return SimpleNamespace(__module__=f"bisect_nn.pytorch.hosted.{self.module}", __name__=function)

    exporting, running = _ByName(module="exporting"), _ByName(module="running")
    compiling, graph_snippets = _ByName(module="compiling"), _ByName(module="graph_snippets")
    source_snippets, surveying = _ByName(module="source_snippets"), _ByName(module="surveying")

__all__ = ["compiling", "exporting", "graph_snippets", "running", "source_snippets", "surveying"]
log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
# For what the user's own program does too, such as loading and exporting. Only the budget ends that.
NO_LIMIT = math.inf
_loaded: "Loaded"  # in the module's own process


class Crashed(Stuck):
    """The module's process ended, or gave no answer in time. The next call starts a new one."""

    def __init__(self, message: str, is_timeout: bool = False) -> None:
        super().__init__(message)
        self.is_timeout = is_timeout


def users_python(named: str | None, side: Spec | None = None) -> str:
    """The interpreter for PyTorch. A compiler that takes the module without ONNX has to run in the same one."""
    beside = side.options.get("python") if side and side.options.get("frontend") == "torch" else None
    return str(beside or named or active_python("torch") or sys.executable)


@dataclass(frozen=True)
class Function:
    """A function that the user names, and that returns the module with an example."""

    file: Path
    name: str
    python: str
    needs_example: bool = True  # a second module is given the first one's

    @classmethod
    def parse(cls, text: str, python: str) -> "Function":
        match = FUNCTION.fullmatch(text)
        assert match is not None
        if not os.path.isfile(match[1]):
            raise UsageError(f"The file {match[1]} does not exist. Check the path.")
        if not (match[2] or "").isidentifier():
            raise UsageError(f"Name the function that returns (module, args), as in {match[1]}:build.")
        return cls(Path(match[1]), match[2], python)


@dataclass(frozen=True)
class Given:
    """A module of the calling program. It cannot be sent to another process without pickling it."""

    module: Any
    args: Any
    options: Mapping[str, Any] | None


class Host:
    """Holds one module. `timeout` is the user's limit for one compile."""

    def __init__(self, source: Function | Given, scratch: Path, log_file: Path, timeout: float) -> None:
        self.source, self.scratch, self.timeout, self._log_file = source, scratch, timeout, log_file
        self.seconds_per_run = 0.0  # on the user's own inputs
        self.is_the_same_module: Callable[[], bool] = lambda: True  # is asked after a new start
        self.first = self  # that holds the module with the example
        self.others: dict[Function, Host] = {}  # of the first
        self.preparations: list[Callable[[], None]] = []  # are made again after a new start
        self._starting: Future[Child] | None = None
        self._remembered: dict[Hashable, Any] = {}
        self._here: Loaded | None = None
        self._child: Child | None = None
        self._seconds, self._began = NO_LIMIT, 0.0

    def call(
        self, seconds: float, function: "Callable[Concatenate[Loaded, P], R]", *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Calls the function beside the module, for at most `seconds`. In the caller's process there is no limit."""
        work: Call[R] = call_of(function, *args, **kwargs)  # type: ignore[arg-type]
        log.debug("PyTorch is asked for %s", work.function.rpartition(".")[2])
        if isinstance(self.source, Given):
            return self._call_here(self.source, work)
        if starting := self._starting:
            self._starting = None
            starting.result()
        child = self._child or self._start(self.source)
        self._seconds, self._began = seconds, time.monotonic()
        return_freed_memory()
        try:
            return child.call(_perform, work)
        except Died as death:
            self.close()
            raise Crashed(f"PyTorch's process {death}") from None
        except Failed as error:
            raise Stuck(f"the search failed in PyTorch's process: {str(error).strip().splitlines()[-1]}") from error
        except UsageError:
            raise
        except BaseException:  # its answer may still come, and would be taken for the next one
            self.close()
            raise

    def beside(self, function: Function, scope: Scope) -> "Host":
        """The host of a further module, which begins to load at once. It ends with this one."""
        if function not in self.others:
            self.others[function] = other = Host(function, self.scratch, self._log_file, self.timeout)
            other.first, other._starting = self, scope.start(other._start, function)
        return self.others[function]

    def close_all(self) -> None:
        for host in self, *self.others.values():
            host.close()

    @property
    def is_running(self) -> bool:
        return bool(self._child or self._here)

    def once(self, key: Hashable, make: Callable[[], R]) -> R:
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def stored(self, values: Values) -> Values:
        return store.on_disk(values, str(self.scratch / f"sent-{id(self)}"))

    def feeds(self, sample: Sample) -> Feeds:
        return Feeds(self.stored(sample.feeds), tuple(map(self.stored, sample.earlier)))

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _call_here(self, source: Given, work: Call[R]) -> R:
        raise_if_stopped()
        with (
            self._log_file.open("a", encoding="utf-8") as output,
            redirect_stdout(output),
            redirect_stderr(output),
            warnings.catch_warnings(),
            patch.dict(os.environ, compile_cache_in(self.scratch)),
        ):
            warnings.simplefilter("default")  # the caller's test suite may turn them into errors
            warnings.showwarning = lambda *about: print(warnings.formatwarning(*about[:4]), file=output)
            self._here = self._here or _load(source, self.scratch)
            return work.make(self._here)

    def _start(self, function: Function) -> Child:
        self._child = child = Child(function.python, log=self._log_file, watch=self._watch)
        self._seconds = NO_LIMIT
        try:
            child.call(_open, function, self.scratch)
        except (Died, Failed) as error:
            said = self._log_file.read_text(errors="replace") if isinstance(error, Died) else str(error)
            last = "".join(said.strip().splitlines()[-1:])
            raise CannotRun(f"{function.python} cannot load {function.file}: {last or error}") from None
        for prepare in self.preparations:
            prepare()
        if not self.is_the_same_module():  # all that is known so far is about the module of the first process
            self.close()
            raise Stuck(
                f"PyTorch's process had to start again, and then the function {function.name} gave another module. "
                "Make it give the same weights each time"
            )
        return child

    def _watch(self) -> None:
        raise_if_stopped()
        if time.monotonic() > self._began + self._seconds:
            raise Crashed(f"no answer in {self._seconds:g} s", is_timeout=True)


def _load(source: Function | Given, scratch: Path) -> "Loaded":
    try:
        from bisect_nn.pytorch.hosted import example, loaded
    except ModuleNotFoundError as error:
        raise CannotRun(
            f"{sys.executable} has no {error.name}. Give --python with the interpreter that runs your model. "
            "It needs PyTorch and NumPy, onnx for an export, and not bisect-nn."
        ) from None
    if isinstance(source, Given):
        return loaded.Loaded(example.Example.of(source.module, source.args, source.options), scratch)
    return loaded.Loaded(example.load(source.file, source.name, source.needs_example), scratch)


def _open(function: Function, scratch: Path) -> None:
    global _loaded
    os.environ.update(compile_cache_in(scratch))
    gc.disable()  # imports make little garbage, and collecting slows them
    _loaded = _load(function, scratch)
    _loaded.move_weights_to_a_file()
    gc.collect()
    gc.freeze()
    gc.enable()


def _perform(work: Call[R]) -> R:
    try:
        return work.make(_loaded)
    finally:
        page_out_moved()
        return_freed_memory()
