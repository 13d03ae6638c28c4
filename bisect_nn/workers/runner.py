"""Runs cases on backends. A crash, a hang or running out of memory is a result like any other."""

import itertools
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from bisect_nn.backends.abilities import Followable, HasPasses, ListsOps, View, Watch
from bisect_nn.backends.protocol import Coverage
from bisect_nn.backends.spec import BELIEVED_SIDE, Spec
from bisect_nn.core import store
from bisect_nn.core.errors import CannotRun, Stopped, UsageError
from bisect_nn.core.results import Failure, Source
from bisect_nn.core.scope import TICK, raise_if_stopped, result_of
from bisect_nn.environments.active import active_python
from bisect_nn.graph.case import Case
from bisect_nn.workers import worker as inside
from bisect_nn.workers.child import Call, call_of, converse, name_of
from bisect_nn.workers.forkserver import Ending
from bisect_nn.workers.memory import return_freed_memory
from bisect_nn.workers.pool import Pool, Worker
from bisect_nn.workers.worker import BackendError, Entries, OnDisk, Watching, task

T = TypeVar("T")
# A crash that may be another model's doing is forgiven only after this many good runs in new processes.
_RUNS_TO_CLEAR_A_CRASH = 3
_STARTUP_SECONDS = 300
# Cancelling ends the worker, and a new one costs more than most small probes.
_LEFT_TO_FINISH_SECONDS = 0.1
_LARGE_BYTES = 4 << 20
Followed = tuple[dict[str, View], dict[str, Failure]]
_OnSeen = Callable[[Entries | None], None]


@dataclass(frozen=True)
class Result:
    failure: Failure | None = None
    runs: list[dict[str, store.LazyValue]] = field(default_factory=list)  # one for each repeat
    notes: tuple[str, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)
    seconds: tuple[float, ...] = ()  # of each repeat; reading and writing tensors counts only in a watched one

    @property
    def outputs(self) -> dict[str, store.LazyValue]:
        return self.runs[0]


@dataclass
class _Reply(Generic[T]):
    """What a worker gave, and what it said on the way."""

    value: T | None = None
    failure: Failure | None = None
    usage: str | None = None  # the message of a UsageError
    ending: Ending | None = None  # if the process ended
    stage: str = "compile"
    notes: tuple[str, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)


class Runner:
    """One run's view of a pool: its limits, its log, its count of compiles and its memory of results."""

    def __init__(self, pool: Pool, timeout: float) -> None:
        self.pool, self.timeout = pool, timeout
        self.scratch = Path(tempfile.mkdtemp(dir=pool.scratch))
        self.log = self.scratch / "backends.log"
        self.compiles: Counter[Spec] = Counter()
        self.failed: dict[Spec, tuple[Case, Failure]] = {}  # the first failure of each, a guess's included
        self._results: dict[object, Future[Any]] = {}
        self._watches: WeakValueDictionary[object, Watch] = WeakValueDictionary()
        self._serial = itertools.count()
        self._lock = threading.Lock()

    def version(self, spec: Spec) -> str:
        """The backend's version. Raises UsageError when it is missing or cannot serve its options."""
        if spec not in self.pool.versions:
            reply = self._exchange(spec, task(inside.version), _STARTUP_SECONDS)
            if reply.failure:
                raise CannotRun(reply.usage or self._why_unavailable(spec, reply.failure))
            self.pool.versions[spec] = str(reply.value)
        return self.pool.versions[spec]

    def _why_unavailable(self, spec: Spec, failure: Failure) -> str:
        printed = self.pool.startup_log.read_text(errors="replace").strip().splitlines()
        cause = printed[-1] if failure.kind == "crash" and printed else failure.message
        fix = f" Install it with: {spec.backend.install}" if spec.backend.install else ""
        if "python" in spec.options:  # the stock wheel would replace the user's own build
            fix = "" if spec.release else " That interpreter needs numpy, onnx and the backend."
            if spec.options["python"] == active_python(spec.backend.package):
                fix += f" It is your active one. To test bisect-nn's own copy instead, give --python {sys.executable}"
        return f"The backend {spec} cannot be loaded ({cause}).{fix}"

    def run(
        self,
        spec: Spec,
        case: Case,
        until: str = "run",
        repeats: int = 1,
        reuse: bool = True,
        watch: Watch | None = None,
        timeout: float = 0,
        remember: bool = True,
        stays_compiled: bool = True,
    ) -> Result:
        """Compile and run, or stop after the stage `until`. The same question is not asked twice, if `remember`.

        `reuse=False` starts from a new compile, so that seeded random ops start from their seeds.
        `stays_compiled=False` is for when memory matters more than time.
        A `watch` gets the inner tensors as they come. If the answer is known already, it gets them only from the
        watch of that run, and only while somebody keeps that one: they can fill a disk.
        """
        if not (reuse and remember):  # many runs of one model take room, and are not asked for again
            return self._run(spec, case, until, timeout, repeats, reuse, stays_compiled=stays_compiled)
        key = spec, case.key, until, repeats

        def ask() -> Result:
            if watch:
                self._watches[key] = watch
            return self._run(spec, case, until, timeout, repeats, reuse, watch, stays_compiled=stays_compiled)

        result = self._once(key, ask)
        if watch and (earlier := self._watches.get(key, watch)) is not watch:
            watch.take_from(earlier)
        return result

    def run_anew(self, spec: Spec, case: Case, attempt: int, until: str = "run", timeout: float = 0) -> Result:
        """Run the case in a new process. Each `attempt` is a question of its own."""
        key = spec, case.key, until, "anew", attempt
        return self._once(key, lambda: self._run(spec, case, until, timeout, fresh=True))

    def _once(self, key: object, ask: Callable[[], T]) -> T:
        while True:
            with self._lock:
                future = self._results.get(key)
                if future is None:
                    future = self._results[key] = Future()
                    break
            with suppress(Stopped):  # whoever asked first may have given up, and then it is asked again
                return result_of(future)
            raise_if_stopped()
        try:
            future.set_result(ask())
        except BaseException as error:
            del self._results[key]
            future.set_exception(error if isinstance(error, Exception) else Stopped("interrupted"))
            raise
        return future.result()

    def _run(
        self,
        spec: Spec,
        case: Case,
        until: str,
        timeout: float,
        repeats: int = 1,
        reuse: bool = False,
        watch: Watch | None = None,
        fresh: bool = False,
        stays_compiled: bool = True,
    ) -> Result:
        outputs, inner = self._new_pack(), self._new_pack()
        # A pool outlives a run, and weight files can be written again under the same name.
        stamps = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, case.facts.weight_files)]
        key = f"{spec} {case.compile_key} {stamps}{' large' if case.facts.bytes > _LARGE_BYTES else ''}"
        watching = Watching(watch.groups, inner.path) if watch else None

        def on_seen(entries: Entries | None) -> None:
            assert watch
            watch.close() if entries is None else watch.deliver(store.read(entries, inner))

        if not stays_compiled:
            return_freed_memory()
        with self._on_disk(case) as saved:
            function = inside.run if stays_compiled else inside.run_and_forget
            work = task(function, saved, key, outputs.path, until, repeats, reuse, watching=watching)
            reply = self._exchange(spec, work, timeout, fresh, key, on_seen)
        if reply.usage is not None:
            raise UsageError(reply.usage)
        if reply.failure:
            self.failed.setdefault(spec, (case, reply.failure))
        runs = [store.read(entries, outputs) for entries, _ in reply.value or ()]
        return Result(reply.failure, runs, reply.notes, reply.coverage, tuple(took for _, took in reply.value or ()))

    def stamp(self, spec: Spec) -> str:
        """A hash that tells apart two builds of a backend that have the same version."""
        return self._exchange(spec, task(inside.stamp), _STARTUP_SECONDS).value or ""

    def ask_about(self, spec: Spec, method: str, case: Case) -> Any:
        """What this method of the backend returns for the case's Job. None when it fails."""
        with self._on_disk(case) as saved:
            return self._exchange(spec, task(inside.ask_about, method, saved)).value

    def passes(self, spec: Spec, case: Case) -> list[str]:
        return (self.ask_about(spec, "passes", case) or []) if isinstance(spec.backend, HasPasses) else []

    def optimised_ops(self, spec: Spec, case: Case) -> list[tuple[str, str]] | None:
        """The domain and type of each node that really runs. None when the backend cannot tell, or fails."""
        if not isinstance(spec.backend, ListsOps):
            return None
        return self._once((spec, case.compile_key, "ops"), lambda: self.ask_about(spec, "optimised_ops", case))

    def follow_import(
        self, spec: Spec, case: Case, recorded: Mapping[str, store.LazyValue], static: Collection[str]
    ) -> Followed | None:
        """How the importer holds each tensor, and the error at each node that it refuses. None if it cannot tell."""

        def ask() -> Followed | None:
            values = self._new_pack()
            with self._on_disk(case) as saved:
                work = task(inside.follow_import, saved, store.write(recorded, values.path), list(static))
                return self._exchange(spec, work).value

        return self._once((spec, case.key, "follow"), ask) if isinstance(spec.backend, Followable) else None

    def converter(self, spec: Spec, op_type: str, opset: int) -> Source | None:
        """The backend's code that imports this op."""
        if not isinstance(spec.backend, Followable):
            return None
        work = task(inside.converter, op_type, opset)
        return self._once((spec, op_type, opset), lambda: self._exchange(spec, work).value)

    def script(self, path: Path, timeout: float) -> tuple[int | None, str]:
        """Run a script in a new process. Returns its exit status, None after `timeout`, and what it printed."""
        log = self._new_pack()
        Path(log.path).touch()
        work = call_of(inside.run_script, str(path), Path(log.path))
        ending = self._exchange(BELIEVED_SIDE, work, timeout, fresh=True).ending
        return ending.status if ending else None, Path(log.path).read_text(errors="replace")

    def _new_pack(self) -> store.Pack:
        return store.Pack(str(self.scratch / str(next(self._serial))))

    @contextmanager
    def _on_disk(self, case: Case) -> Iterator[OnDisk]:
        model, feeds = self._new_pack(), self._new_pack()
        Path(model.path).write_bytes(case.model.SerializeToString())
        yield OnDisk(Path(model.path), case.folder, store.write(case.feeds, feeds.path), self.pool.jobs)

    def _exchange(
        self,
        spec: Spec,
        work: Call[T],
        timeout: float = 0,
        fresh: bool = False,
        compile_key: str = "",
        on_seen: _OnSeen | None = None,
    ) -> _Reply[T]:
        slot, timeout = self.pool.slots[spec.backend.slow], timeout or self.timeout
        raise_if_stopped()
        while not slot.acquire(timeout=TICK):
            raise_if_stopped()
        try:
            worker = self.pool.borrow(spec, compile_key, fresh)
            was_used, worker.used = worker.used, worker.used or any(isinstance(each, OnDisk) for each in work.args)
            reply = self._converse(spec, worker, work, timeout, on_seen)
            if reply.ending and (was_used or (work.kwargs.get("watching") and reply.stage != "import")):
                return self._ask_after_crash(spec, work, timeout, _how_it_ended(reply.ending))
            return reply
        finally:
            slot.release()

    def _ask_after_crash(self, spec: Spec, work: Call[T], timeout: float, crash: str) -> _Reply[T]:
        """An earlier model, or the watching, may have done the damage. Or the backend crashes now and then."""
        is_run = "watching" in work.kwargs
        work = replace(work, kwargs={"watching": None}) if is_run else work
        for _ in range(_RUNS_TO_CLEAR_A_CRASH):
            reply = self._converse(spec, self.pool.borrow(spec, fresh=True), work, timeout)
            if reply.failure or not is_run:
                return reply
        note = f"A process that had run other models or shown inner tensors crashed ({crash}), and new ones did not."
        return replace(reply, notes=(*reply.notes, note))

    def _converse(
        self, spec: Spec, worker: Worker, work: Call[T], timeout: float, on_seen: _OnSeen | None = None
    ) -> _Reply[T]:
        reply, began = _Reply[T](), time.monotonic()

        def watch() -> None:
            if time.monotonic() > began + timeout:
                raise TimeoutError
            if time.monotonic() > began + _LEFT_TO_FINISH_SECONDS:
                raise_if_stopped(is_starting=False)

        def on_event(event: inside.StageBegun | inside.SeenTensors | inside.KeptCompiles | Coverage | str) -> None:
            if isinstance(event, inside.StageBegun):
                reply.stage = event.name
                with self._lock:
                    self.compiles[spec] += event.is_new_compile
            elif isinstance(event, inside.KeptCompiles):
                worker.compiled = event.keys
            elif isinstance(event, Coverage):
                reply.coverage = event
            elif isinstance(event, str):
                reply.notes += (event,)
            elif on_seen:
                on_seen(event.entries)

        call: Call[Any] = call_of(inside.perform, spec.target, spec.options, self.log, work)
        if work.function == name_of(inside.run_script):  # it needs no backend, and this one may not import
            call = work
        try:
            value = converse(worker.channel, call, on_event, watch)
        except EOFError:
            ending = self.pool.discard(worker) or Ending()
            number = -ending.status if ending.status < 0 else None
            return replace(reply, ending=ending, failure=Failure("crash", reply.stage, _how_it_ended(ending), number))
        except BaseException as error:
            worker.kill()
            self.pool.discard(worker, wait=5 if isinstance(error, TimeoutError) else 1)
            if isinstance(error, TimeoutError):
                return replace(reply, failure=Failure("timeout", reply.stage, f"no answer in {timeout:g} s"))
            raise
        worker.is_for_one_use |= isinstance(value, BackendError) and value.spoils_worker
        self.pool.give_back(spec, worker)
        if isinstance(value, BackendError):
            return replace(reply, failure=replace(value.failure, stage=reply.stage), usage=value.usage)
        return replace(reply, value=value)


def _how_it_ended(ending: Ending) -> str:
    if ending.status >= 0:
        return f"the process exited with status {ending.status}"
    name = next((known.name for known in signal.Signals if known == -ending.status), f"signal {-ending.status}")
    return "ran out of memory" if ending.is_out_of_memory else f"killed by {name}"
