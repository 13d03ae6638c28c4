"""Runs requests in child processes on this machine, under a time and a memory limit."""

import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import bisect_nn
from bisect_nn.errors import Stopped
from bisect_nn.scope import raise_if_stopped
from bisect_nn.workers import wire
from bisect_nn.workers.forkserver import resident_bytes
from bisect_nn.workers.pool import default_memory

# Past the budget a run gets this long to save its results before it is killed.
KILL_AFTER_SECONDS = 45
_POLL_SECONDS = 0.1
_START = """
import runpy, sys
sys.path.append(sys.argv.pop())
runpy.run_module("bisect_nn.workflows.triage.child", run_name="__main__")
"""


class _Child:
    def __init__(self, jobs: int, memory: int) -> None:
        self.channel, theirs = socket.socketpair()
        self.scratch = tempfile.mkdtemp(prefix="bisect-nn-")
        home = str(Path(bisect_nn.__file__).parent.parent)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(jobs), str(memory), home],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "TMPDIR": self.scratch},
                start_new_session=True,
            )

    def ask(self, request: dict[str, Any], seconds: float, memory: int) -> dict[str, Any] | str:
        """The reply, or why there is none."""
        limit = time.monotonic() + seconds
        try:
            wire.send(self.channel, request)
            while not select.select([self.channel], [], [], _POLL_SECONDS)[0]:
                raise_if_stopped()
                if time.monotonic() > limit:
                    return f"It gave no result in {seconds:g} s. Raise --budget."
                if resident_bytes(self.process.pid) > memory:
                    return f"It needs more than {memory / 2**30:.3g} GiB of memory. Raise --memory."
            return wire.receive(self.channel) or f"Its process died with status {self.process.wait()}."
        except (OSError, ValueError):
            return "Its process was stopped."

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


class Local:
    """Any number of threads may call `run` at once. Each gets a child of its own, warm if one is idle."""

    def __init__(self, jobs_each: int, memory: int, slots: int = 1) -> None:
        self.jobs_each, self.memory, self.slots = jobs_each, memory or default_memory(), slots
        self._idle: list[_Child] = []
        self._all: set[_Child] = set()
        self._closed = False

    def run(self, request: dict[str, Any], folder: Path) -> dict[str, Any]:
        """`folder` holds what the request reads, and gets what it writes."""
        raise_if_stopped()
        if self._closed:
            raise Stopped("the run has ended")
        try:
            child = self._idle.pop()
        except IndexError:
            child = _Child(self.jobs_each, self.memory)
            self._all.add(child)
        budget = request.get("settings", {}).get("budget") or 600
        try:
            reply = child.ask(request | {"out": str(folder)}, budget + KILL_AFTER_SECONDS, self.memory)
        except Stopped:
            self._end(child)  # before the caller removes the folder that it writes to
            raise
        if isinstance(reply, dict):
            self._idle.append(child)
            return reply
        self._end(child)
        return {"error": reply}

    def versions(self, a: str, b: str) -> dict[str, Any]:
        return self.run({"do": "versions", "a": a, "b": b}, Path())

    def _end(self, child: _Child) -> None:
        self._all.discard(child)
        child.close()

    def end_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._end(self._idle.pop())

    def close(self) -> None:
        self._closed = True
        for child in list(self._all):
            self._end(child)
