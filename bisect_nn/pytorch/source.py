"""Where the module comes from, and the way to reach it: in a process of its own, or in the caller's."""

import gc
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from bisect_nn.backends.spec import Spec
from bisect_nn.core import store
from bisect_nn.core.errors import CannotRun, Stuck, UsageError
from bisect_nn.core.scope import raise_if_stopped
from bisect_nn.core.tolerance import Tolerance, compare_all
from bisect_nn.environments.active import active_python
from bisect_nn.pytorch.flow import Entries, Raised
from bisect_nn.pytorch.request import FUNCTION
from bisect_nn.workers.child import Child, Died, Failed
from bisect_nn.workers.memory import page_out_moved, return_freed_memory

if TYPE_CHECKING:
    from bisect_nn.pytorch.hosted.host import Host

_host: "Host"  # in the module's own process


class Crashed(Stuck):
    """The module's process ended, or gave no answer in time. The next question starts a new one."""


def users_python(named: str | None, side: Spec | None = None) -> str:
    """The interpreter for PyTorch. A compiler that takes the module without ONNX has to run in the same one."""
    beside = side.options.get("python") if side and side.options.get("frontend") == "torch" else None
    return str(beside or named or active_python("torch") or sys.executable)


@dataclass(frozen=True)
class Function:
    """One that the user names, and that returns the module with an example."""

    file: Path
    name: str
    python: str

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


class _Proxy:
    def __init__(self, ask: Any) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Any:
        return partial(self._ask, method)


def excerpt_of(host: "Host") -> "Host":
    """The one that it took last."""
    return cast("Host", _Proxy(host.on_excerpt))


@contextmanager
def hosting(source: Function | Given, scratch: Path, log: Path, timeout: float) -> Iterator["Host"]:
    with ExitStack() as stack:
        if isinstance(source, Given):
            yield cast("Host", _Proxy(partial(_ask_here, _host_of(source, scratch), log)))
        else:
            process = _Process(source, scratch, log, timeout)
            stack.callback(process.close)
            yield cast("Host", _Proxy(process.ask))


def _host_of(source: Function | Given, scratch: Path) -> "Host":
    try:
        from bisect_nn.pytorch.hosted import example, host
    except ModuleNotFoundError as error:
        raise CannotRun(
            f"{sys.executable} has no {error.name}. Give --python with the interpreter that runs your model. "
            "It needs PyTorch and onnx, and not bisect-nn."
        ) from None
    if isinstance(source, Given):
        return host.Host(example.Example.of(source.module, source.args, source.options), scratch)
    return host.Host(example.load(source.file, source.name), scratch)


def _ask_here(host: "Host", log: Path, method: str, *args: Any, **kwargs: Any) -> Any:
    raise_if_stopped()
    with log.open("a", encoding="utf-8") as output, redirect_stdout(output), redirect_stderr(output):
        return getattr(host, method)(*args, **kwargs)


def _open(function: Function, scratch: Path) -> None:
    global _host
    gc.disable()  # imports make little garbage, and collecting slows them
    _host = _host_of(function, scratch)
    _host.move_weights_to_a_file()
    gc.collect()
    gc.freeze()
    gc.enable()


def _answer(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, str]:
    try:
        return getattr(_host, method)(*args, **kwargs), ""
    except Stuck as reason:
        return None, str(reason)
    finally:
        page_out_moved()
        return_freed_memory()


class _Process:
    def __init__(self, function: Function, scratch: Path, log: Path, timeout: float) -> None:
        self._function, self._scratch, self._log, self._timeout = function, scratch, log, timeout
        self._child: Child | None = None
        self._settings: dict[str, tuple[Any, ...]] = {}  # the calls that a new process must be given again
        self._first_run: tuple[tuple[Any, ...], Entries] | None = None  # with its outputs
        self._limit = float("inf")

    def ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        child = self._child or self._start()
        # Loading and exporting take as long as they take the user. The limit is for compilers, which may hang.
        is_compile = not {"run_compiled", "run_lowered"}.isdisjoint([method, *map(str, args[:1])])
        self._limit = time.monotonic() + (self._timeout if is_compile else float("inf"))
        return_freed_memory()
        try:
            answer, stuck = child.call(_answer, method, args, kwargs)
        except Died as death:
            self.close()
            raise Crashed(f"PyTorch's process {death}" + " in the export" * method.startswith("export")) from None
        except Failed as error:
            raise Stuck(f"the search failed in PyTorch's process: {str(error).strip().splitlines()[-1]}") from error
        except BaseException:  # its answer may still come, and would be taken for the next one
            self.close()
            raise
        if stuck:
            raise Stuck(stuck)
        if method in ("use_eval", "use_options", "take_excerpt"):
            self._settings[method] = args
        if method == "run" and not isinstance(answer, Raised):
            self._first_run = self._first_run or (args, answer)
        return answer

    def _start(self) -> Child:
        self._child = child = Child(self._function.python, log=self._log, watch=self._watch)
        self._limit = float("inf")
        try:
            child.call(_open, self._function, self._scratch)
            self._require_the_same_module(child)
            for method, args in self._settings.items():
                child.call(_answer, method, args, {})
        except (Died, Failed) as error:
            said = self._log.read_text(errors="replace") if isinstance(error, Died) else str(error)
            last = "".join(said.strip().splitlines()[-1:])
            raise CannotRun(f"{self._function.python} cannot load {self._function.file}: {last or error}") from None
        return child

    def _require_the_same_module(self, child: Child) -> None:
        """All that is known so far is about the module of the first process."""
        if self._first_run is None:
            return
        args, before = self._first_run
        now, _ = child.call(_answer, "run", args, {})
        is_alike = not isinstance(now, Raised) and now.keys() == before.keys()
        if not is_alike or compare_all(store.read(before), store.read(now), Tolerance()):
            self.close()
            raise Stuck(
                f"PyTorch's process had to start again, and then the function {self._function.name} gave another "
                "module. Make it give the same weights each time"
            )

    def _watch(self) -> None:
        raise_if_stopped()
        if time.monotonic() > self._limit:
            raise Crashed(f"no answer in {self._timeout:g} s")

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None
