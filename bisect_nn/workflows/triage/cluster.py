"""Runs the same requests on a Dask cluster. Repros travel as bytes, so no output folder is shared."""

import io
import shutil
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from bisect_nn.errors import Stopped, UsageError
from bisect_nn.scope import Scope, raise_if_stopped
from bisect_nn.workflows.triage.local import Local

T = TypeVar("T")
# Time for a worker to be restarted. Dask itself would wait for one for ever.
LOST_AFTER_SECONDS = 30.0
_POLL_SECONDS, _CLOSE_SECONDS = 0.2, 5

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


def _versions_on_worker(run: str, memory: int, a: str, b: str) -> dict[str, Any]:
    return _machine_for(run, memory).versions(a, b)


def _run_on_worker(
    run: str, memory: int, request: dict[str, Any], archive: bytes, agreed: dict[str, Any]
) -> tuple[dict[str, Any], bytes]:
    machine, settings = _machine_for(run, memory), request["settings"]
    if _identity(machine.versions(settings["a"], settings["b"])) != agreed:
        return {"error": "A worker that joined later has other backend versions, and was refused."}, b""
    with tempfile.TemporaryDirectory() as folder:
        _unpack(archive, Path(folder))
        reply = machine.run(request, Path(folder))
        return reply, _pack(Path(folder)) if "report" in reply else b""


def _identity(reply: dict[str, Any]) -> dict[str, Any]:
    return {key: reply.get(key) for key in ("versions", "own", "error")}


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
        self._agreed: dict[str, Any] = {}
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

    def versions(self, a: str, b: str) -> dict[str, Any]:
        try:
            replies = self._call(lambda: self.client.run(_versions_on_worker, *self._this_run, a, b, on_error="return"))
        except OSError:
            raise Stopped("the Dask scheduler has gone") from None
        # A worker that has just died says nothing about the others.
        replies = {address: reply for address, reply in replies.items() if not isinstance(reply, OSError)}
        if not replies:
            raise Stopped("the last Dask worker has gone")
        described = {
            address: repr(reply) if isinstance(reply, BaseException) else _identity(reply)
            for address, reply in replies.items()
        }
        first = next(iter(replies.values()))
        if len(set(map(str, described.values()))) > 1 or isinstance(first, BaseException):
            each = "; ".join(f"{address} has {_said(what)}" for address, what in sorted(described.items()))
            raise UsageError(f"The workers must have the same versions of bisect-nn and both backends: {each}.")
        self._agreed = _identity(first)
        return first | {"builds": [build for reply in replies.values() for build in reply.get("builds", [])]}

    def run(self, request: dict[str, Any], folder: Path) -> dict[str, Any]:
        raise_if_stopped()
        arguments = (*self._this_run, request, _pack(folder), self._agreed)
        try:
            # Dask itself hands the task to another worker when one dies.
            reply, archive = self._call(lambda: self.client.submit(_run_on_worker, *arguments, pure=False).result())
        except Stopped:
            raise
        except Exception as error:
            return {"error": f"The cluster lost it: {error!r}"}
        if archive:
            _unpack(archive, folder)
        return reply

    def close(self) -> None:
        for step in (lambda: self.client.run(_release, self._this_run[0], on_error="ignore"), self.client.close):
            wait([self._scope.start(step)], _CLOSE_SECONDS)


def _said(identity: dict[str, Any] | str) -> str:
    if isinstance(identity, str):
        return identity
    return identity["error"] or f"bisect-nn {identity['own']} with {' and '.join(identity['versions'])}"
