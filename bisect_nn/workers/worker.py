"""The inside of a worker process. It needs only numpy, onnx and its backend, on Python 3.10 or later."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import runpy
import shutil
import sys
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any, Concatenate, NamedTuple

import numpy as np
import onnx

from bisect_nn.backends.abilities import Followable, Following, Unseen, View, WatchedJob, WatchedRun, Witness
from bisect_nn.backends.protocol import Backend, Coverage, Job, Run
from bisect_nn.backends.rewritten import backend_class
from bisect_nn.core import store
from bisect_nn.core.errors import UsageError, without_local_paths
from bisect_nn.core.results import Failure, Kind, Source
from bisect_nn.workers.child import Call, P, R, name_of, tell
from bisect_nn.workers.memory import return_freed_memory

STAGES = ("import", "compile", "run")
KEPT_COMPILES = 8
Entries = dict[str, Any]  # values on disk, as `store.write` lists them
# Some runtimes add their C++ frames to the traceback, under the paths of the machine that built them.
_NATIVE = re.compile(r"(?:.*/)?((?:src|include)/.*\.(?:cc|cpp|cu|h))")


@dataclass(frozen=True)
class OnDisk:
    """A case, as the files that a worker reads."""

    model: Path
    folder: Path
    feeds: Entries
    threads: int  # that a compile may use


@dataclass(frozen=True)
class Watching:
    groups: Sequence[Sequence[str]]
    out: str


@dataclass(frozen=True)
class StageBegun:
    name: str
    is_new_compile: bool = False


@dataclass(frozen=True)
class SeenTensors:
    entries: Entries | None  # None when nothing more will come


@dataclass(frozen=True)
class KeptCompiles:
    keys: list[str]  # of the models that this worker holds compiled


@dataclass(frozen=True)
class BackendError:
    failure: Failure
    usage: str | None  # the message, if it was a UsageError
    spoils_worker: bool  # after an illegal address, every later CUDA call in that process fails


class _FarEnough(BaseException):
    """The stages that were asked for have passed."""


class _Compiled(NamedTuple):
    run: Run
    outputs: list[str]
    said: list[str | Coverage]  # by the backend, while it compiled
    seconds: float


_compiled: OrderedDict[str, _Compiled] = OrderedDict()


def task(function: Callable[Concatenate[Backend, P], R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
    """A call that gets the worker's backend as its first argument."""
    return Call(name_of(function), args, kwargs)


def perform(target: str, options: dict[str, str], log: Path, task: Call[R]) -> R | BackendError:
    _print_to(log)
    backend = None
    try:
        kind = backend_class(target)
        kind.load()
        backend = kind(options)
        return task.make(backend)
    except Exception as error:
        traceback.print_exc()
        usage = str(error) if isinstance(error, UsageError) else None
        return BackendError(_failure_from(error, backend), usage, backend is not None and backend.uses_device)
    finally:
        sys.stdout.flush()


def version(backend: Backend) -> str:
    return backend.version()


def ask_about(backend: Backend, method: str, case: OnDisk) -> Any:
    """Call one of the backend's methods that take a Job."""
    return getattr(backend, method)(_job(case))


def follow_import(
    backend: Backend, case: OnDisk, recorded: Entries, static: list[str]
) -> tuple[dict[str, View], dict[str, Failure]]:
    assert isinstance(backend, Followable)
    views: dict[str, View] = {}
    errors = {}

    def on_error(name: str, error: Exception) -> None:
        errors[name] = _failure_from(error, backend)

    backend.follow_import(_job(case), Following(store.read(recorded), set(static), views.__setitem__, on_error))
    return views, errors


def converter(backend: Backend, op_type: str, opset: int) -> Source | None:
    assert isinstance(backend, Followable)
    code = backend.converter(op_type, opset).__code__
    return _source_in(backend, code, code.co_firstlineno)


def stamp(backend: Backend) -> str:
    """A hash that changes when the runtime is rebuilt. A nightly build often keeps its version string."""
    package = backend.package or type(backend).__module__
    home = Path(str(import_module(package).__file__))
    files = set(home.parent.rglob("*.py")) if home.stem == "__init__" else {home}
    with contextlib.suppress(OSError):
        mapped = re.findall(r"(/\S+\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        files |= {path for path in map(Path, mapped) if package in path.name and path.exists()}
    states = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files)]
    return hashlib.sha256(repr(states).encode()).hexdigest()


def _print_to(path: Path) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def _job(case: OnDisk, until: str = "run", say: Callable[[str | Coverage], None] = tell) -> Job:
    def stage(name: str) -> None:
        if STAGES.index(name) > STAGES.index(until):
            raise _FarEnough
        tell(StageBegun(name))

    feeds = store.read(case.feeds)
    shapes = {name: tuple(value.shape) for name, value in feeds.items() if isinstance(value, store.TENSOR)}
    skeleton = onnx.ModelProto.FromString(case.model.read_bytes())
    return Job(skeleton, case.folder, shapes, stage, say, case.model.parent.parent, cover=say, threads=case.threads)


def run_and_forget(backend: Backend, *args: Any, **kwargs: Any) -> list[tuple[Entries, float]]:
    """Run as `run` does, and then drop every compiled model."""
    try:
        return run(backend, *args, **kwargs)
    finally:
        _compiled.clear()
        tell(KeptCompiles([]))
        return_freed_memory()


def run(
    backend: Backend, case: OnDisk, key: str, out: str, until: str, repeats: int, reuse: bool, watching: Watching | None
) -> list[tuple[Entries, float]]:
    """The outputs and the seconds of each repeat. There are none if it is to stop before the run."""
    try:
        if key in _compiled and reuse:
            _compiled.move_to_end(key)
            for message in _compiled[key].said:
                tell(message)
        else:
            _compile(backend, case, key, until, watching)
    except _FarEnough:
        return []
    finally:
        tell(KeptCompiles(list(_compiled)))
    if until != "run":
        return []
    tell(StageBegun("run"))
    compiled, names, *_ = _compiled[key]
    results = []
    for repeat in range(repeats):
        began = time.perf_counter()
        given = _run_watched(compiled, names, case, watching) if watching and not repeat else None
        if given is None:
            feeds = _feeds(case)
            began = time.perf_counter()
            given = compiled(feeds)
        outputs = list(given)
        seconds = time.perf_counter() - began
        if len(outputs) != len(names):
            raise RuntimeError(f"the backend gave {len(outputs)} outputs, and the model has {len(names)}")
        results.append((store.write(dict(zip(names, map(_normalised, outputs), strict=True)), out), seconds))
    return results


def _compile(backend: Backend, case: OnDisk, key: str, until: str, watching: Watching | None) -> None:
    said: list[str | Coverage] = []

    def say(message: str | Coverage) -> None:
        tell(message)
        said.append(message)

    job = _job(case, until, say)
    if watching:
        names = [name for group in watching.groups for name in group]
        job = WatchedJob(**vars(job), names=names)
    # Only small models are worth their memory once the search has moved on.
    dearest = max(_compiled, key=lambda k: _compiled[k].seconds, default=None)
    stale = [k for n, k in enumerate(reversed(_compiled)) if n + 1 >= KEPT_COMPILES and k != dearest]
    for old in {*stale, *(k for k in _compiled if k.endswith("large"))}:
        del _compiled[old]
    tell(StageBegun("compile", is_new_compile=True))
    began, names = time.perf_counter(), [entry.name for entry in job.skeleton.graph.output]
    _compiled[key] = _Compiled(backend.compile(job), names, said, time.perf_counter() - began)


def _feeds(case: OnDisk) -> dict[str, Any]:
    """Read again for each run, in case a backend writes into its inputs."""
    return {name: store.fetch(value) for name, value in store.read(case.feeds).items()}


def _run_watched(run: Run, names: list[str], case: OnDisk, watching: Watching) -> Sequence[Any] | None:
    """None when that fails. The watching may be to blame, so only a plain run's error counts."""
    path = watching.out
    room = shutil.disk_usage(os.path.dirname(path)).free // 2  # the outputs may agree, and then none of it is needed

    def save(name: str, value: Any) -> Any:
        nonlocal room
        held = _normalised(value)
        room -= sum(tensor.nbytes for tensor in store.tensors_in(held))
        if room < 0:
            raise Unseen
        return store.write({name: held}, path)[name]

    if isinstance(run, WatchedRun):
        witness = Witness(watching.groups, save, lambda entries: tell(SeenTensors(entries)))
        with contextlib.suppress(Exception):
            return witness.run(run, _feeds(case), names)
    tell(SeenTensors(None))
    return None


def _normalised(value: Any) -> store.LazyValue:
    if isinstance(value, dict):  # a map, from the classical ML ops
        value = [np.array(list(value)), np.array(list(value.values()))]
    if isinstance(value, list | tuple):
        return [_normalised(item) for item in value]
    return None if value is None else np.asarray(value)


def run_script(path: str, log: Path) -> None:
    """Be `python repro.py`, without bisect-nn. This process has only imported so far, and ends here."""
    _print_to(log)
    for name in [name for name in sys.modules if name.partition(".")[0] == "bisect_nn"]:
        sys.modules[name] = None  # type: ignore[assignment]
    os.chdir(os.path.dirname(path))
    sys.argv, status = [path], 0
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def _failure_from(error: Exception, backend: Backend | None) -> Failure:
    text = " ".join((str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}").split())
    message = text if len(text) <= 4000 else f"{text[:2000]} … {text[-2000:]}"  # the reason may stand at either end
    steps = traceback.walk_tb(error.__traceback__)
    frames = [_source_in(backend, step.f_code, line) for step, line in steps] if backend else []
    kind: Kind = "unsupported" if backend and backend.is_unsupported(error) else "error"
    return Failure(kind, "import", without_local_paths(message), traceback=tuple(filter(None, frames)))


def _source_in(backend: Backend, code: CodeType, line: int) -> Source | None:
    """None for code that is not the runtime's."""
    symbol, path = getattr(code, "co_qualname", code.co_name), Path(code.co_filename)
    if native := _NATIVE.fullmatch(code.co_filename):
        return Source(native[1], line, symbol)
    package = getattr(sys.modules.get(backend.package), "__file__", None)
    home = Path(package).parent if package and package.endswith("__init__.py") else None
    return Source(str(path.relative_to(home.parent)), line, symbol) if home and path.is_relative_to(home) else None
