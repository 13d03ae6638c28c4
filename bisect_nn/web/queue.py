"""The queue of runs. They go one at a time, since each uses every core."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from bisect_nn.core.errors import Stopped, UsageError
from bisect_nn.core.progress import Progress
from bisect_nn.core.scope import Scope, overtime, raise_if_stopped
from bisect_nn.web.jobs import JOBS, outcome_in
from bisect_nn.web.running import run_job
from bisect_nn.web.store import State, Store, StoredRun
from bisect_nn.workers.child import Child, Died, Failed

_TICK = 0.05
# How long a run may take to save its results once the server is told to stop.
SHUTDOWN_SECONDS = 30.0
_SERVER_STOPPED = "The server stopped before this run ended."
_NEVER_BEGAN = "You cancelled this run before it began."


class Queue:
    def __init__(self, store: Store, listener: Callable[[Progress], None] | None = None) -> None:
        self._store, self._listener = store, listener
        self._lock = threading.Lock()
        self._child: Child | None = None
        self.why_stopping = ""  # this and the next are of the running run
        self.progress: Progress | None = None
        # Never resumed: a stored run names programs that this server's flags may not offer.
        for run in store.newest_runs():
            if run.is_active:
                store.save(replace(run, state="cancelled", message=_SERVER_STOPPED))

    def look_for_late_results(self) -> None:
        """Pick up results that a run saved after its server was killed, perhaps after the next had started."""
        with self._lock:
            for run in self._store.newest_runs():
                is_cut_short = run.state == "cancelled" and not run.outcome
                if is_cut_short and (outcome := outcome_in(self._store.results(run), run.job)):
                    self._store.runs[run.id] = replace(run, outcome=outcome)

    def active(self) -> list[StoredRun]:
        """The runs that have not ended, the running one first."""
        return [run for run in reversed(self._store.newest_runs()) if run.is_active]

    def cancel(self, run: StoredRun, at_once: bool = False) -> None:
        """Cancel a run. Unless `at_once`, it gets time to save what it has found, however often this is asked."""
        with self._lock:
            run = self._store.runs[run.id]
            if run.state == "queued":
                self._store.save(replace(run, state="cancelled", message=_NEVER_BEGAN))
            elif run.state == "running" and self._child and (at_once or not self.why_stopping):
                self.why_stopping = "You cancelled this run."
                (self._child.process.kill if at_once else self._child.process.terminate)()

    def work(self, scope: Scope) -> None:
        while not scope.stop_reason:
            for run in self.active()[:1]:
                state, message = self._run(run, scope)
                self._end(self._store.runs[run.id], state, message)
            time.sleep(_TICK)

    def _run(self, run: StoredRun, scope: Scope) -> tuple[State, str]:
        def watch() -> None:
            if scope.stop_reason and not self.why_stopping:
                self.why_stopping = _SERVER_STOPPED
                process.process.terminate()
            with overtime():
                raise_if_stopped()

        try:
            with self._lock:
                self.why_stopping, self.progress = "", None
                if not self._store.runs[run.id].is_active:
                    return "cancelled", _NEVER_BEGAN
                self._store.save(replace(run, state="running", started=time.time()))
                self._child = process = Child(log=self._store.log(run), on_event=self._on_progress, watch=watch)
            with process:
                process.call(run_job, JOBS[run.job].function, {**run.arguments, "out": str(self._store.results(run))})
        except OSError as error:
            return "crashed", f"The run could not start: {error.strerror}."
        except (UsageError, Stopped) as error:
            return "refused", str(error)
        except Died as death:
            return "crashed", f"The run's process {death}. The machine may have run out of memory."
        except Failed as error:
            with suppress(OSError), self._store.log(run).open("a", encoding="utf-8") as log:
                log.write(str(error))
            return "crashed", "The run failed. This is a fault of bisect-nn, not of your model. Please report it."
        return "done", ""

    def _on_progress(self, progress: Progress) -> None:
        self.progress = progress
        if self._listener:
            self._listener(progress)

    def _end(self, run: StoredRun, state: State, message: str) -> None:
        with self._lock:
            if self.why_stopping:
                state, message = "cancelled", self.why_stopping
            outcome = outcome_in(self._store.results(run), run.job)
            run = replace(run, state=state, message=message, outcome=outcome, ended=time.time())
            self._store.runs[run.id] = run
            with suppress(OSError):  # on a full disk, the page must still say so and let the user delete runs
                self._store.save(run)
