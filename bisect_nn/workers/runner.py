"""Runs cases on backends. A crash, a hang or running out of memory is a result like any other."""

import itertools
import os
import select
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from bisect_nn.backends.importing import Followable, View
from bisect_nn.backends.protocol import Backend, Coverage
from bisect_nn.backends.watching import Watch
from bisect_nn.errors import CannotRun, Stopped, UsageError, without_local_paths
from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.results import Failure, Source
from bisect_nn.runtimes.spec import TRUSTED, Spec
from bisect_nn.scope import TICK, raise_if_stopped, result_of
from bisect_nn.tensors import store
from bisect_nn.workers import wire
from bisect_nn.workers.pool import Pool, Worker

T = TypeVar("T")
# A crash that may be another model's doing is forgiven only after this many good runs in new processes.
_RUNS_TO_CLEAR_A_CRASH = 3
_STARTUP_SECONDS = 300
# Cancelling ends the worker, and a new one costs more than most small probes.
_LEFT_TO_FINISH_SECONDS = 0.1
_LARGE_BYTES = 4 << 20
Followed = tuple[dict[str, View], dict[str, Failure]]
_OnSeen = Callable[[dict[str, Any] | None], None]


@dataclass(frozen=True)
class Result:
    failure: Failure | None = None
    runs: list[dict[str, store.Held]] = field(default_factory=list)  # one for each repeat
    notes: tuple[str, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def outputs(self) -> dict[str, store.Held]:
        return self.runs[0]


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
        """Raises UsageError when the backend is missing or cannot serve its options."""
        if spec not in self.pool.versions:
            reply = self._exchange(spec, {"do": "version"}, _STARTUP_SECONDS)
            if "version" not in reply:
                raise CannotRun(self._why_unavailable(spec, reply))
            self.pool.versions[spec] = reply["version"]
        return self.pool.versions[spec]

    def _why_unavailable(self, spec: Spec, reply: dict[str, Any]) -> str:
        if reply.get("usage"):
            return reply["error"]
        printed = self.pool.startup_log.read_text(errors="replace").strip().splitlines()
        cause = printed[-1] if "ended" in reply and printed else _failure(reply, self.timeout).message
        fix = f" Install it with: {spec.backend.install}" if spec.backend.install else ""
        if "python" in spec.options:  # the stock wheel would replace the user's own build
            fix = " That interpreter needs numpy, onnx and the backend." * (not spec.release)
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
    ) -> Result:
        """Compile and run, or stop after the stage `until`. The same question is never asked twice.

        `reuse=False` starts from a new compile, so that seeded random ops start from their seeds.
        A `watch` gets the inner tensors as they come. If the answer is known already, it gets them only from the
        watch of that run, and only while somebody keeps that one: they can fill a disk.
        """
        how, timeout = {"until": until, "repeats": repeats, "reuse": reuse}, timeout or self.timeout
        if not reuse:  # many runs of one model take room, and are not asked for again
            return self._run(spec, case, how, timeout)
        key = spec, case.key, until, repeats

        def ask() -> Result:
            if watch:
                self._watches[key] = watch
            return self._run(spec, case, how, timeout, watch)

        result = self._once(key, ask)
        if watch and (earlier := self._watches.get(key, watch)) is not watch:
            watch.take_from(earlier)
        return result

    def run_anew(self, spec: Spec, case: Case, attempt: int, until: str = "run", timeout: float = 0) -> Result:
        """In a new process. Each `attempt` is a question of its own."""
        how = {"until": until, "repeats": 1, "reuse": False}
        key = spec, case.key, until, "anew", attempt
        return self._once(key, lambda: self._run(spec, case, how, timeout or self.timeout, fresh=True))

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
        how: dict[str, Any],
        timeout: float,
        watch: Watch | None = None,
        fresh: bool = False,
    ) -> Result:
        outputs = self._new_pack()
        files = weights.weight_files(case.model, case.folder)
        size = case.model.ByteSize() + (weights.external_bytes(case.model, case.folder) if files else 0)
        # A pool outlives a run, and weight files can be written again under the same name.
        stamps = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, files)]
        key = f"{spec} {case.compile_key} {stamps}{' large' * (size > _LARGE_BYTES)}"
        on_seen = None
        with self._request(case) as request:
            if watch:
                inner = self._new_pack()
                request["watch"] = {"groups": watch.groups, "out": inner.path, "threads": self.pool.jobs}
                on_seen = partial(_pass_on, watch, inner)
            request |= {"do": "run", **how, "key": key, "out": outputs.path}
            reply = self._exchange(spec, request, timeout, fresh, on_seen)
        if reply.get("usage"):
            raise UsageError(reply["error"])
        said = tuple(reply["notes"]), Coverage(**reply.get("coverage", {}))
        if "runs" not in reply:
            self.failed.setdefault(spec, (case, failure := _failure(reply, timeout)))
            return Result(failure, [], *said)
        return Result(None, [store.read(entries, outputs) for entries in reply["runs"]], *said)

    def stamp(self, spec: Spec) -> str:
        """Tells apart two builds of a backend that have the same version."""
        return self._exchange(spec, {"do": "stamp"}, _STARTUP_SECONDS).get("stamp", "")

    def passes(self, spec: Spec, case: Case) -> list[str]:
        with self._request(case) as request:
            return self._exchange(spec, {"do": "passes", **request}, self.timeout).get("passes", [])

    def optimised_ops(self, spec: Spec, case: Case) -> list[tuple[str, str]] | None:
        """The domain and type of each node that really runs. None when the backend cannot tell, or fails."""
        if type(spec.backend).optimised_ops is Backend.optimised_ops:
            return None

        def ask() -> Any:
            with self._request(case) as request:
                return self._exchange(spec, {"do": "optimised_ops", **request}, self.timeout).get("ops")

        ops = self._once((spec, case.compile_key, "optimised_ops"), ask)
        return None if ops is None else [(domain, op_type) for domain, op_type in ops]

    def follow_import(
        self, spec: Spec, case: Case, recorded: Mapping[str, store.Held], static: Collection[str]
    ) -> Followed | None:
        """How the importer holds each tensor, and the error at each node that it refuses. None if it cannot tell."""

        def ask() -> Followed | None:
            values = self._new_pack()
            with self._request(case) as request:
                request |= {"do": "follow", "recorded": store.write(recorded, values.path), "static": list(static)}
                reply = self._exchange(spec, request, self.timeout)
            if "views" not in reply:
                return None
            errors = {name: _failure({"stage": "import", **error}, 0) for name, error in reply["errors"].items()}
            return {name: View(**view) for name, view in reply["views"].items()}, errors

        return self._once((spec, case.key, "follow"), ask) if isinstance(spec.backend, Followable) else None

    def converter(self, spec: Spec, op_type: str, opset: int) -> Source | None:
        """The backend's code that imports this op."""
        if not isinstance(spec.backend, Followable):
            return None
        request = {"do": "converter", "op_type": op_type, "opset": opset}
        found = self._once((spec, op_type, opset), lambda: self._exchange(spec, request, self.timeout)).get("source")
        return found and Source(*found)

    def script(self, path: Path, timeout: float) -> tuple[int | None, str]:
        """Run a script in a new process. Returns its exit status, None after `timeout`, and what it printed."""
        log = self._new_pack()
        Path(log.path).touch()
        reply = self._exchange(TRUSTED, {"do": "script", "path": str(path), "log": log.path}, timeout, fresh=True)
        return (reply.get("ended") or {}).get("status"), Path(log.path).read_text(errors="replace")

    def _new_pack(self) -> store.Pack:
        return store.Pack(str(self.scratch / str(next(self._serial))))

    @contextmanager
    def _request(self, case: Case) -> Iterator[dict[str, Any]]:
        model, feeds = self._new_pack(), self._new_pack()
        Path(model.path).write_bytes(case.model.SerializeToString())
        yield {"model": model.path, "folder": str(case.folder), "feeds": store.write(case.feeds, feeds.path)}

    def _exchange(
        self, spec: Spec, request: dict[str, Any], timeout: float, fresh: bool = False, on_seen: _OnSeen | None = None
    ) -> dict[str, Any]:
        request = {"target": spec.target, "options": spec.options, "log": str(self.log), **request}
        slot = self.pool.slots[spec.backend.slow]
        raise_if_stopped()
        while not slot.acquire(timeout=TICK):
            raise_if_stopped()
        try:
            worker = self.pool.borrow(spec, request.get("key", ""), fresh)
            was_used, worker.used = worker.used, worker.used or "model" in request
            reply = self._converse(spec, worker, request, timeout, on_seen)
            if "ended" in reply and (was_used or ("watch" in request and reply["stage"] != "import")):
                return self._ask_after_crash(spec, request, timeout, _failure(reply, timeout))
            return reply
        finally:
            slot.release()

    def _ask_after_crash(self, spec: Spec, request: dict[str, Any], timeout: float, crash: Failure) -> dict[str, Any]:
        """An earlier model, or the watching, may have done the damage. Or the backend crashes now and then."""
        request.pop("watch", None)
        for _ in range(_RUNS_TO_CLEAR_A_CRASH):
            worker = self.pool.borrow(spec, fresh=True)
            worker.used = True
            if "runs" not in (reply := self._converse(spec, worker, request, timeout)):
                return reply
        note = f"A process that was watched or had run other models crashed ({crash.message}), and new ones did not."
        return reply | {"notes": [*reply["notes"], note]}

    def _converse(
        self, spec: Spec, worker: Worker, request: dict[str, Any], timeout: float, on_seen: _OnSeen | None = None
    ) -> dict[str, Any]:
        so_far: dict[str, Any] = {"stage": "compile", "notes": []}
        limit, cancellable = time.monotonic() + timeout, time.monotonic() + _LEFT_TO_FINISH_SECONDS
        try:
            with suppress(ConnectionError):
                wire.send(worker.channel, request)
            poller = select.poll()
            poller.register(worker.channel, select.POLLIN)
            while time.monotonic() < limit:
                if time.monotonic() > cancellable:
                    raise_if_stopped(is_starting=False)
                if not poller.poll(1000 * TICK):
                    continue
                message = wire.receive(worker.channel)
                if message is None:
                    return {**so_far, "ended": self.pool.discard(worker)}
                if message.get("spoiled"):  # after an illegal address, every later CUDA call in that process fails
                    so_far |= message
                    break
                if "compiled" in message:
                    worker.compiled = message["compiled"]
                    self.pool.give_back(spec, worker)
                    return so_far | message
                if on_seen and "seen" in message:
                    on_seen(message["seen"])
                so_far |= {key: message[key] for key in ("stage", "coverage") if key in message}
                so_far["notes"] += [message["note"]] if "note" in message else []
                with self._lock:
                    self.compiles[spec] += "compiling" in message
        except BaseException:
            worker.kill()
            self.pool.discard(worker, wait=1)
            raise
        worker.kill()
        self.pool.discard(worker)
        return so_far


def _failure(reply: dict[str, Any], timeout: float) -> Failure:
    stage = reply["stage"]
    if "error" in reply:
        text = " ".join(reply["error"].split())  # the reason may stand at either end
        message = without_local_paths(text if len(text) <= 4000 else f"{text[:2000]} … {text[-2000:]}")
        frames = tuple(Source(*frame) for frame in reply["traceback"])
        return Failure("unsupported" if reply["unsupported"] else "error", stage, message, traceback=frames)
    if "ended" not in reply:
        return Failure("timeout", stage, f"no answer in {timeout:g} s")
    ended = reply["ended"] or {"status": 0, "out_of_memory": False}
    if ended["status"] >= 0:
        return Failure("crash", stage, f"the process exited with status {ended['status']}")
    number = -ended["status"]
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return Failure("crash", stage, "ran out of memory" if ended["out_of_memory"] else f"killed by {name}", number)


def _pass_on(watch: Watch, pack: store.Pack, entries: dict[str, Any] | None) -> None:
    if entries is None:
        watch.close()
    else:
        watch.deliver(store.read(entries, pack))
