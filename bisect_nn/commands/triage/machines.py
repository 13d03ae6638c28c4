"""Where triage's children run: on this machine, under a time and a memory limit, or on a Dask cluster."""

import io
import shutil
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from bisect_nn.commands.triage.child import Builds, installed, start
from bisect_nn.core.errors import Stopped, Stuck, UsageError, without_local_paths
from bisect_nn.core.scope import Scope, raise_if_stopped
from bisect_nn.core.settings import Settings
from bisect_nn.workers.child import Child, Died, Failed
from bisect_nn.workers.forkserver import resident_bytes
from bisect_nn.workers.pool import default_memory

T = TypeVar("T")
P = ParamSpec("P")
Work = Callable[Concatenate[Path, Settings, P], T]
# Past the budget a run gets this long to save its results before it is killed.
KILL_AFTER_SECONDS = 45
# Time for a Dask worker to be restarted. Dask itself would wait for one for ever.
LOST_AFTER_SECONDS = 30.0
_POLL_SECONDS, _CLOSE_SECONDS, _START_SECONDS = 0.2, 5, 600


class Local:
    """This machine. `slots` threads may call `run` at once. Each gets a child of its own, warm if one is idle."""

    def __init__(self, jobs_each: int, memory: int, slots: int = 1) -> None:
        self.jobs_each, self.memory, self.slots = jobs_each, memory or default_memory(), slots
        self._idle: list[Child] = []
        self._scratch: dict[Child, str] = {}  # of each child that lives
        self._closed = False

    def installed(self, a: str, b: str) -> list[Builds]:
        return [self._call(_START_SECONDS, installed, a, b)]

    def run(self, work: Work[P, T], folder: Path, settings: Settings, *args: P.args, **kwargs: P.kwargs) -> T:
        """Do the work in a child, on the files in `folder`. Raises UsageError when there is no result."""
        return self._call(settings.budget or _START_SECONDS, work, folder, settings, *args, **kwargs)

    def _call(self, budget: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        raise_if_stopped()
        if self._closed:
            raise Stopped("the run has ended")
        seconds, began = budget + KILL_AFTER_SECONDS, time.monotonic()

        def watch() -> None:
            raise_if_stopped()
            if time.monotonic() > began + seconds:
                raise Stuck(f"It gave no result in {seconds:g} s. Raise --budget.")
            if resident_bytes(child.process.pid) > self.memory:
                raise Stuck(f"It needs more than {self.memory / 2**30:.3g} GiB of memory. Raise --memory.")

        try:
            child, is_new = self._idle.pop(), False
        except IndexError:
            scratch = tempfile.mkdtemp(prefix="bisect-nn-")
            child, is_new = Child(env={"TMPDIR": scratch}), True
            self._scratch[child] = scratch
        child.watch = watch
        try:
            if is_new:
                child.call(start, self.jobs_each, self.memory)
            return child.call(function, *args, **kwargs)
        except Failed as error:
            if "MemoryError" in str(error).splitlines()[-1]:
                raise UsageError("It needs more memory than there is.") from None
            raise UsageError(f"A fault of bisect-nn: {without_local_paths(str(error))}") from None
        except (Stopped, Stuck, Died, OSError) as error:
            self._end(child)  # before the caller removes the folder that it writes to
            raise_if_stopped()
            raise UsageError(f"Its process {error}." if isinstance(error, Died) else str(error)) from None
        finally:
            if child in self._scratch:
                self._idle.append(child)

    def _end(self, child: Child) -> None:
        child.close()
        if scratch := self._scratch.pop(child, None):
            shutil.rmtree(scratch, ignore_errors=True)

    def end_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._end(self._idle.pop())

    def close(self) -> None:
        self._closed = True
        for child in list(self._scratch):
            self._end(child)


# On a Dask worker, by run. Its workers are daemonic and ignore their children's memory, so `Local` keeps the limits.
_machines: dict[str, Local] = {}


def _machine_for(run: str, memory: int) -> Local:
    """Each run imports the backends anew, since a worker may have stood there since before they were rebuilt."""
    if run not in _machines:
        for earlier in list(_machines.values()):  # left by a run that was killed
            earlier.end_idle()
    return _machines.setdefault(run, Local(1, memory))


def _release(run: str) -> None:
    if machine := _machines.pop(run, None):
        machine.close()


def _installed_on_worker(run: str, memory: int, a: str, b: str) -> Builds:
    return _machine_for(run, memory).installed(a, b)[0]


def _run_on_worker(
    run: str,
    memory: int,
    agreed: Builds,
    work: Work[..., T],
    archive: bytes,
    settings: Settings,
    args: Any,
    kwargs: Any,
) -> tuple[T, bytes]:
    """Files travel as bytes, so no output folder is shared."""
    if _installed_on_worker(run, memory, settings.a, settings.b) != agreed:
        raise UsageError("A worker that joined later has other backend versions, and was refused.")
    with tempfile.TemporaryDirectory() as folder:
        _unpack(archive, Path(folder))
        return _machine_for(run, memory).run(work, Path(folder), settings, *args, **kwargs), _pack(Path(folder))


def _pack(folder: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        return Path(shutil.make_archive(f"{scratch}/packed", "zip", folder)).read_bytes()


def _unpack(archive: bytes, folder: Path) -> None:
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)


class Cluster:
    def __init__(self, address: str, memory: int, scope: Scope) -> None:
        """Cancels `scope` when the scheduler or the last worker has gone."""
        try:
            from distributed import Client
        except ImportError:
            raise UsageError("--scheduler needs Dask. Install the extra `dask`, or: pip install distributed") from None
        try:
            self.client = Client(address, timeout=15, set_as_default=False)
            self.client.wait_for_workers(1, timeout=60)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"No Dask scheduler with a worker answers at {address} ({error}). Check the address."
            ) from None
        self.slots = sum(self.client.nthreads().values()) + 2  # a little ahead, so that no worker waits
        self._scope, self._this_run = scope, (uuid.uuid4().hex, memory)
        self._last_seen = time.monotonic()
        scope.start(self._watch)

    def _watch(self) -> None:
        while self._scope.stop_reason is None:
            with suppress(Exception):  # whatever it is, no worker was seen
                if self.client.nthreads():
                    self._last_seen = time.monotonic()
            time.sleep(5 * _POLL_SECONDS)

    def _call(self, function: Callable[[], T]) -> T:
        """Any call to Dask may block for ever, so it is made in the background."""
        future = self._scope.start(function)
        while wait([future], _POLL_SECONDS).not_done:
            if time.monotonic() > self._last_seen + LOST_AFTER_SECONDS:
                self._scope.cancel(f"the Dask scheduler or its last worker was gone for {LOST_AFTER_SECONDS:g} s")
            raise_if_stopped()
        if future.exception() and self.client.status != "running":
            self._scope.cancel("the Dask scheduler has gone")
            raise_if_stopped()
        return future.result()

    def installed(self, a: str, b: str) -> list[Builds]:
        ask = partial(self.client.run, _installed_on_worker, *self._this_run, a, b, on_error="return")
        try:
            replies = self._call(ask)
        except OSError:
            raise Stopped("the Dask scheduler has gone") from None
        # A worker that has just died says nothing about the others.
        replies = {address: reply for address, reply in replies.items() if not isinstance(reply, OSError)}
        if not replies:
            raise Stopped("the last Dask worker has gone")
        self._agreed = next(iter(replies.values()))
        if len(set(map(_reply_text, replies.values()))) > 1:
            each = "; ".join(f"{address} has {_reply_text(what)}" for address, what in sorted(replies.items()))
            raise UsageError(f"The workers must have the same versions of bisect-nn and both backends: {each}.")
        if isinstance(self._agreed, BaseException):
            raise UsageError(_reply_text(self._agreed))
        return list(replies.values())

    def run(self, work: Work[P, T], folder: Path, settings: Settings, *args: P.args, **kwargs: P.kwargs) -> T:
        raise_if_stopped()
        call = partial(_run_on_worker, *self._this_run, self._agreed, work, _pack(folder), settings, args, kwargs)
        try:
            # Dask itself hands the task to another worker when one dies.
            result, archive = self._call(lambda: self.client.submit(call, pure=False).result())
        except (Stopped, UsageError):
            raise
        except Exception as error:
            raise UsageError(f"The cluster lost it: {error!r}") from None
        _unpack(archive, folder)
        return result

    def close(self) -> None:
        for step in (lambda: self.client.run(_release, self._this_run[0], on_error="ignore"), self.client.close):
            wait([self._scope.start(step)], _CLOSE_SECONDS)


def _reply_text(reply: Builds | BaseException) -> str:
    if isinstance(reply, BaseException):
        return str(reply) if isinstance(reply, UsageError) else repr(reply)
    return "bisect-nn {} with {} and {}".format(*reply.versions)
