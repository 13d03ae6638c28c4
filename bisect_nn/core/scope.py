"""Background work and its cancellation. Work belongs to the innermost `Scope` that was open when it began."""

import itertools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, TypeVar

from bisect_nn.core.errors import Stopped

T = TypeVar("T")
R = TypeVar("R")
INTERRUPTED, OUT_OF_BUDGET, NOT_NEEDED = "the run was interrupted", "the budget ran out", "not needed"
TICK = 0.02  # how soon a wait notices that it should stop
# How long the outermost scope waits for cancelled work, which may be in the middle of a long array operation.
_JOIN_SECONDS = 2.0

_current: ContextVar["Scope | None"] = ContextVar("scope", default=None)
_in_overtime = ContextVar("in_overtime", default=False)


class _Awake(Future[T]):
    """A signal may reach any thread, as after Ctrl-Z and `kill`. Its handler runs only when the main thread wakes."""

    def exception(self, timeout: float | None = None) -> BaseException | None:
        while timeout is None and not self.done():
            wait([self], TICK)
        return super().exception(timeout)

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()


class Scope:
    """Stopping a scope, or leaving it, makes every wait for a backend inside it raise Stopped."""

    def __init__(
        self, deadline: float | None = None, grace: float = 0.0, log: Path | None = None, lets_finish: bool = False
    ) -> None:
        """`deadline` is on the clock of `time.monotonic`. Work in `overtime` gets `grace` seconds more.

        With `lets_finish`, a compile that is under way when the scope stops goes on, for whoever asks for it next.
        """
        self._parent = _current.get()
        self._log: Path | None = log or (self._parent._log if self._parent else None)
        self._threads: set[threading.Thread] = self._parent._threads if self._parent else set()
        self._grace, self._lets_finish = grace, lets_finish
        self._stops = [] if deadline is None else [(deadline, OUT_OF_BUDGET)]

    def __enter__(self) -> "Scope":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.cancel()
        limit = time.monotonic() + _JOIN_SECONDS
        for thread in list(self._threads) if self._parent is None else ():
            thread.join(max(0, limit - time.monotonic()))

    def child(self) -> "Scope":
        """One that can be cancelled alone, and ends with this one. It need not be entered."""
        context = copy_context()
        context.run(_current.set, self)
        return context.run(Scope)

    def stop(self, reason: str) -> None:
        """Safe from any thread, and from a signal handler."""
        self._stops.append((time.monotonic(), reason))

    def cancel(self, reason: str = NOT_NEEDED) -> None:
        """Stop with no overtime."""
        self._grace = 0.0
        self.stop(reason)

    @property
    def stop_reason(self) -> str | None:
        return self._reason(is_starting=True, in_overtime=False)

    def _reason(self, is_starting: bool, in_overtime: bool) -> str | None:
        if self._parent and (inherited := self._parent._reason(is_starting, in_overtime)):
            return inherited
        if not self._stops or (self._lets_finish and not is_starting):
            return None
        moment, reason = min(self._stops)
        return reason if time.monotonic() >= moment + self._grace * in_overtime else None

    def start(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        """A thread of its own for each call: callers wait on each other, which would starve a bounded pool."""
        future = _Awake[T]()

        def call() -> None:
            _current.set(self)
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                if not isinstance(error, Stopped):
                    self._write_to_log(traceback.format_exc())  # nobody may ever ask for this result
                future.set_exception(error)
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=copy_context().run, args=[call], daemon=True)
        thread.start()
        if not future.done():
            self._threads.add(thread)
        return future

    def _write_to_log(self, text: str) -> None:
        if self._log:
            with suppress(OSError), self._log.open("a", encoding="utf-8") as log:
                log.write(f"bisect-nn: background work failed:\n{text}")

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM stops the scope, the second ends its overtime, and the third acts as usual."""
        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        is_main = threading.current_thread() is threading.main_thread()
        taken = [number for number, handler in usual.items() if is_main and signal.getsignal(number) == handler]

        def restore() -> None:
            for number in taken:
                signal.signal(number, usual[number])  # type: ignore[arg-type]

        earlier = itertools.count(self.was_interrupted)  # counted first, since a signal can interrupt its own handler

        def on_signal(*_: object) -> None:
            if next(earlier):
                self.cancel(INTERRUPTED)
                restore()
            self.stop(INTERRUPTED)

        for number in taken:
            signal.signal(number, on_signal)
        try:
            yield
        finally:
            restore()

    @property
    def was_interrupted(self) -> bool:
        return any(reason == INTERRUPTED for _, reason in self._stops)


@contextmanager
def overtime() -> Iterator[None]:
    """For work that a result cannot go without. It goes on for a while after Ctrl-C or the budget."""
    token = _in_overtime.set(True)
    try:
        yield
    finally:
        _in_overtime.reset(token)


def raise_if_stopped(is_starting: bool = True) -> None:
    """`is_starting` is False in the middle of a compile, which some scopes let finish."""
    scope = _current.get()
    if scope and (reason := scope._reason(is_starting, _in_overtime.get())):
        raise Stopped(reason)


def result_of(future: "Future[T]") -> T:
    """Waits for work of another scope, but no longer than this one goes on."""
    while not future.done():
        raise_if_stopped()
        wait([future], TICK)
    return future.result()


def in_parallel(work: Callable[[T], R], items: Iterable[T], at_once: int | None = None) -> list[R]:
    """The results in order. The first error cancels the rest."""
    listed = list(items)
    turns = threading.Semaphore(at_once or len(listed))

    def in_turn(item: T) -> R:
        while not turns.acquire(timeout=TICK):  # awake, for signals
            pass
        try:
            return work(item)
        finally:
            turns.release()

    with Scope() as scope:
        others = [scope.start(in_turn, item) for item in listed[1:]]
        return [*map(in_turn, listed[:1]), *(future.result() for future in others)]
