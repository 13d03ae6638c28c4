"""Starts, lends and ends worker processes. It imports no numpy, so that it can start before anything else."""

import contextlib
import os
import select
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.spec import Spec
from bisect_nn.core.errors import Stopped, UsageError
from bisect_nn.workers import forkserver
from bisect_nn.workers.child import Child, receive, send
from bisect_nn.workers.forkserver import Ending, Order

if TYPE_CHECKING:
    from bisect_nn.environments.release_cache import ReleaseCache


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
        """Have the guard kill the process. Safe from any thread."""
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)

    def end(self, wait: float) -> Ending | None:
        """How the process ended, or None if its guard did not say in time."""
        try:
            self.lifeline.settimeout(wait)
            return receive(self.lifeline)
        except OSError:
            return None
        finally:
            self.channel.close()
            self.lifeline.close()


def _on_stderr(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _post(server: Child, message: object, *channels: socket.socket) -> None:
    with contextlib.suppress(OSError):  # a dead server shows as a worker that ends at once
        send(server.channel, message, [channel.fileno() for channel in channels])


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
        self._servers: dict[tuple[str, str], Child] = {}
        self._idle: dict[tuple[str, str, Hashable], list[Worker]] = {}
        self._busy: set[Worker] = set()
        self._lock = threading.Lock()
        self._closed = False
        self.is_self_contained = True  # no worker holds anything from a file that may be edited
        self._releases: ReleaseCache | None = None

    def warm(self, specs: Iterable[Spec]) -> None:
        """Start importing these backends, and return at once, unless a release has to be installed first."""
        for spec in sorted(specs, key=lambda spec: spec.backend.slow):
            self._install(spec)
            with self._lock:
                if spec.backend.slow or _sharing_key(spec) in self._idle:
                    _post(self._server(spec), Order(spec.target))
                else:  # forked now, they can work while the same server still imports a slow backend
                    self._idle[_sharing_key(spec)] = [self._fork(spec) for _ in range(min(self.jobs, 2))]

    def _install(self, spec: Spec) -> None:
        if spec.release:
            from bisect_nn.environments.release_cache import ReleaseCache

            with self._lock:
                self._releases = self._releases or ReleaseCache(_on_stderr)
            self._releases.require(spec.release)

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

    def _server(self, spec: Spec) -> Child:
        if self._closed:
            raise Stopped("the run has ended")
        key = (_python(spec), "" if spec.backend.traits.shares_process else spec.name)
        if key in self._servers and self._servers[key].process.poll() is not None:
            self._servers.pop(key).close()
        if key not in self._servers:
            # Our copy of a runtime must not pass for theirs.
            plugin = {spec.target.partition(":")[0].partition(".")[0]} - {spec.backend.package}
            self._servers[key] = Child(_python(spec), log=self.startup_log, lent=plugin, main=forkserver.serve)
            _post(self._servers[key], self.scratch)
        return self._servers[key]

    def _fork(self, spec: Spec) -> Worker:
        server = self._server(spec)
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        with their_channel, their_lifeline:
            _post(server, Order(spec.target, self.memory), their_channel, their_lifeline)
        return Worker(channel, lifeline)

    def borrow(self, spec: Spec, compile_key: str = "", fresh: bool = False) -> Worker:
        """An idle worker, for choice one that has this model compiled."""
        self._install(spec)
        with self._lock:
            self.is_self_contained &= spec.is_self_contained
            idle = self._idle.setdefault(_sharing_key(spec), [])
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
            self._idle.setdefault(_sharing_key(spec), []).append(worker)

    def discard(self, worker: Worker, wait: float = 5) -> Ending | None:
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
        if self._releases:
            self._releases.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _python(spec: Spec) -> str:
    return spec.options.get("python", sys.executable)


def _sharing_key(spec: Spec) -> tuple[str, str, Hashable]:
    """Specs of one kind share workers. A user's code can change the runtime for all that follows it in a process."""
    return _python(spec), spec.name, spec.backend.user_code
