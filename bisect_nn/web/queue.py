"""Runs wait here, and go one at a time, since each uses every core."""

import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import msgspec

from bisect_nn.errors import Stopped
from bisect_nn.progress import Progress
from bisect_nn.scope import Scope, overtime, raise_if_stopped
from bisect_nn.web import tasks
from bisect_nn.web.jobs import JOBS, outcome_in
from bisect_nn.web.store import Run, Store

_TICK = 0.1
# How long a run may take to save its results once the server is told to stop.
SHUTDOWN_SECONDS = 30.0
_SERVER_STOPPED = "The server stopped before this run ended."


class Queue:
    def __init__(self, store: Store, listener: Callable[[Progress], None] | None = None) -> None:
        self._store, self._listener = store, listener
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._why_stopping = ""
        # Never resumed: a stored run names programs that this server's flags may not offer.
        for run in store.newest_runs():
            if run.is_active:
                outcome = outcome_in(store.results(run), run.job)
                store.save(replace(run, state="cancelled", message=_SERVER_STOPPED, outcome=outcome))

    def active(self) -> list[Run]:
        """The running one first."""
        return [run for run in reversed(self._store.newest_runs()) if run.is_active]

    def progress(self, run: Run) -> Progress | None:
        with suppress(OSError):
            return msgspec.json.decode((self._store.folder(run) / tasks.PROGRESS).read_bytes(), type=Progress)
        return None

    def is_stopping(self, run: Run) -> bool:
        return run.state == "running" and bool(self._why_stopping)

    def cancel(self, run: Run) -> None:
        """A running job first gets time to save what it has found. Asked again, it is killed."""
        with self._lock:
            run = self._store.runs[run.id]
            if run.state == "queued":
                self._store.save(replace(run, state="cancelled", message="You cancelled this run before it began."))
            elif run.state == "running" and self._process:
                (self._process.kill if self._why_stopping else self._process.terminate)()
                self._why_stopping = "You cancelled this run."

    def work(self, scope: Scope) -> None:
        while not scope.stop_reason:
            if run := self._start_next():
                self._watch(run, scope)
            else:
                time.sleep(_TICK)

    def _start_next(self) -> Run | None:
        with self._lock:
            for run in self.active()[:1]:
                run = replace(run, state="running", started=time.time())
                arguments = {**run.arguments, "out": str(self._store.results(run))}
                request = {"function": JOBS[run.job].function, "arguments": arguments}
                try:
                    self._store.save(run)
                    self._process, self._why_stopping = tasks.start("job", request, self._store.folder(run)), ""
                except OSError as error:
                    self._end(replace(run, state="crashed", message=f"The run could not start: {error.strerror}."))
                    return None
                return run
        return None

    def _watch(self, run: Run, scope: Scope) -> None:
        assert self._process
        with self._process as process:
            while process.poll() is None:
                if scope.stop_reason and not self._why_stopping:
                    self._why_stopping = _SERVER_STOPPED
                    process.terminate()
                try:
                    with overtime():
                        raise_if_stopped()
                except Stopped:
                    process.kill()
                if self._listener and (progress := self.progress(run)):
                    self._listener(progress)
                time.sleep(_TICK)
        with self._lock:
            self._end(self._result(run, process.returncode))

    def _result(self, run: Run, status: int) -> Run:
        reply = tasks.reply_in(self._store.folder(run))
        run = replace(run, outcome=outcome_in(self._store.results(run), run.job))
        if self._why_stopping:
            return replace(run, state="cancelled", message=self._why_stopping)
        if reply is None:
            why = "This is a fault of bisect-nn, not of your model. Please report it." * (status > 0)
            why = why or "The machine may have run out of memory."
            return replace(run, state="crashed", message=f"The run's process {tasks.how_it_ended(status)}. {why}")
        if "refused" in reply:
            return replace(run, state="refused", message=" ".join(reply["refused"].values()))
        return replace(run, state="done")

    def _end(self, run: Run) -> None:
        self._store.runs[run.id] = run = replace(run, ended=time.time())
        with suppress(OSError):  # on a full disk, the page must still say so and let the user delete runs
            self._store.save(run)
