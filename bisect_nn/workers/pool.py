"""Starts, lends and ends worker processes. It imports no numpy, so that it can start before anything else."""

import contextlib
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from bisect_nn.errors import CannotRun, Stopped, UsageError
from bisect_nn.runtimes.spec import SHARE_IMPORTS, Spec
from bisect_nn.workers import wire

# Loads this package by its path, since the interpreter may be one where it is not installed. So too a plugin.
_BOOT = """
import sys
if sys.version_info < (3, 10):
    sys.exit("it needs Python 3.10 or later; run older ones through cmd:run=PROGRAM")
sys.path[:] = filter(None, sys.path)
from importlib import machinery, util
class Plugin:
    def find_spec(name, *_):
        return machinery.PathFinder.find_spec(name, sys.argv[5:]) if [name] == sys.argv[4:5] else None
sys.meta_path.append(Plugin)
spec = util.spec_from_file_location("bisect_nn", sys.argv[1])
sys.modules["bisect_nn"] = package = util.module_from_spec(spec)
spec.loader.exec_module(package)
from bisect_nn.workers.forkserver import serve
serve(int(sys.argv[2]), sys.argv[3])
"""


def default_jobs() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_memory() -> int:
    return int(0.8 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


class Worker:
    def __init__(self, channel: socket.socket, lifeline: socket.socket) -> None:
        self.channel, self.lifeline = channel, lifeline
        self.compiled: list[str] = []
        self.is_for_one_use = False
        self.used = False  # it has been given a model

    def kill(self) -> None:
        """Safe from any thread."""
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def end(self, wait: float) -> dict[str, Any] | None:
        """How the process ended, or None if its guard did not say in time."""
        try:
            self.lifeline.settimeout(wait)
            return wire.receive(self.lifeline)
        except OSError:
            return None
        finally:
            self.channel.close()
            self.lifeline.close()


def _start(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, **options)
    except OSError as error:
        raise CannotRun(f"Cannot start {command[0]}: {error.strerror}. Give a Python interpreter.") from None


def _plugin_home(spec: Spec) -> list[str]:
    """The top module of the backend's class, and the folder that holds it here."""
    module = spec.target.partition(":")[0].partition(".")[0]
    found = find_spec(module)
    if found is None or module == spec.backend.package:  # our copy of a runtime must not pass for theirs
        return []
    return [module, *map(os.path.dirname, found.submodule_search_locations or [found.origin or ""])]


def _on_stderr(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


class _Server:
    def __init__(self, spec: Spec, scratch: Path, log: Path) -> None:
        self.control, theirs = socket.socketpair()
        package = str(Path(__file__).parent.parent / "__init__.py")
        with theirs, log.open("ab") as output:
            self.process = _start(
                [_python(spec), "-c", _BOOT, package, str(theirs.fileno()), str(scratch), *_plugin_home(spec)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
                start_new_session=True,  # Ctrl-C is for the main process, which still has results to save
            )

    def ask(self, targets: list[str], memory: int = 0, fds: Iterable[int] = ()) -> None:
        with contextlib.suppress(OSError):  # a dead server shows as a worker that ends at once
            wire.send(self.control, {"load": targets, "memory": memory}, list(fds))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.control.close()


class Pool:
    """Warm workers and a scratch folder. Several runs may share one."""

    def __init__(self, jobs: int | None = None, memory: int | None = None) -> None:
        """`memory` is the most that one worker may hold, in bytes."""
        if jobs is not None and jobs < 1:
            raise UsageError(f"--jobs is {jobs}. Give 1 or more.")
        self.jobs = jobs or default_jobs()
        self.memory = memory or default_memory()
        self.scratch = Path(tempfile.mkdtemp(prefix="bisect-nn-"))
        self.startup_log = self.scratch / "startup.log"
        self.versions: dict[Spec, str] = {}
        # Quick runs get slots of their own, so that they never queue behind a long compile.
        slow = threading.Semaphore(self.jobs)
        self.slots = {True: slow, False: threading.Semaphore(self.jobs) if self.jobs > 1 else slow}
        self._servers: dict[tuple[str, str], _Server] = {}
        self._idle: dict[tuple[str, str, Hashable], list[Worker]] = {}
        self._busy: set[Worker] = set()
        self._lock = threading.Lock()
        self._closed = False
        self.announce: Callable[[str], None] = _on_stderr  # is told of installs
        self._cache_hold: IO[str] | None = None

    def warm(self, specs: Iterable[Spec]) -> None:
        """Start importing these backends, and return at once, unless a release has to be installed first."""
        for spec in sorted(specs, key=lambda spec: spec.backend.slow):
            self._install(spec)
            with self._lock:
                if spec.backend.slow or _kind(spec) in self._idle:
                    self._server(spec).ask([spec.target])
                else:  # forked now, it can work while the same server still imports a slow backend
                    self._idle[_kind(spec)] = [self._fork(spec)]

    def _install(self, spec: Spec) -> None:
        if spec.release:
            from bisect_nn.environments import release_cache

            with self._lock:
                self._cache_hold = self._cache_hold or release_cache.hold()
            release_cache.require(spec.release, self.announce)

    def retire(self, spec: Spec) -> None:
        """End the idle processes of this spec's environment, which is not needed again."""
        with self._lock:
            idle = [w for kind in list(self._idle) if kind[0] == _python(spec) for w in self._idle.pop(kind)]
            servers = [self._servers.pop(key) for key in list(self._servers) if key[0] == _python(spec)]
        for worker in idle:
            worker.kill()
            worker.end(wait=1)
        for server in servers:
            server.close()

    def _server(self, spec: Spec) -> _Server:
        if self._closed:
            raise Stopped("the run has ended")
        key = (_python(spec), "" if spec.name in SHARE_IMPORTS else spec.name)
        if key in self._servers and self._servers[key].process.poll() is not None:
            self._servers.pop(key).close()
        if key not in self._servers:
            self._servers[key] = _Server(spec, self.scratch, self.startup_log)
        return self._servers[key]

    def _fork(self, spec: Spec) -> Worker:
        server = self._server(spec)
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with their_channel, their_lifeline:
            server.ask([spec.target], self.memory, [their_channel.fileno(), their_lifeline.fileno()])
        return Worker(channel, lifeline)

    def borrow(self, spec: Spec, compile_key: str = "", fresh: bool = False) -> Worker:
        """An idle worker, for choice one that has this model compiled."""
        self._install(spec)
        with self._lock:
            idle = self._idle.setdefault(_kind(spec), [])
            if idle and not fresh:
                worker = next((w for w in idle if compile_key in w.compiled), idle[-1])
                idle.remove(worker)
            else:
                worker = self._fork(spec)
                worker.is_for_one_use = fresh
            self._busy.add(worker)
            return worker

    def give_back(self, spec: Spec, worker: Worker) -> None:
        if worker.is_for_one_use:  # or they would pile up, and be lent in place of the warm ones
            worker.kill()
            self.discard(worker)
            return
        with self._lock:
            self._busy.discard(worker)
            self._idle.setdefault(_kind(spec), []).append(worker)

    def discard(self, worker: Worker, wait: float = 5) -> dict[str, Any] | None:
        """Wait for a worker that is ending, and say how it ended."""
        ending = worker.end(wait)
        with self._lock:
            self._busy.discard(worker)
        return ending

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle = [worker for workers in self._idle.values() for worker in workers]
            lifelines = []
            for worker in (*idle, *self._busy):
                with contextlib.suppress(OSError):  # a copy, since a busy worker's own thread closes the original
                    lifelines.append(worker.lifeline.dup())
                worker.kill()
            self._idle.clear()
        for server in self._servers.values():
            server.close()
        for lifeline in lifelines:
            with lifeline:
                guard_gone = select.poll()
                guard_gone.register(lifeline, select.POLLHUP)
                guard_gone.poll(5000)
        for worker in idle:
            worker.end(wait=1)
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self._cache_hold:
            self._cache_hold.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _python(spec: Spec) -> str:
    return spec.options.get("python", sys.executable)


def _kind(spec: Spec) -> tuple[str, str, Hashable]:
    """Specs of one kind share workers. A user's code can change the runtime for all that follows it in a process."""
    return _python(spec), spec.name, spec.backend.user_code
