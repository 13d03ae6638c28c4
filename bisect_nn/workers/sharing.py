"""Lets several runs share one pool: those that are opened inside one another, and one call after the next."""

import atexit
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from bisect_nn.workers.pool import Pool

IDLE_SECONDS = 30  # after which the workers give back their memory


@dataclass(frozen=True)
class _Spare:
    pool: Pool
    surroundings: object
    timer: threading.Timer


_spares: list[_Spare] = []
shared_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


@contextmanager
def reusing(pool: Pool) -> Iterator[Pool]:
    """Runs that are opened inside use these workers."""
    token = shared_pool.set(pool)
    try:
        yield pool
    finally:
        shared_pool.reset(token)


@contextmanager
def warm_between_calls(jobs: int | None) -> Iterator[Pool]:
    """For a test suite, in which the runtimes do not change."""
    outer = shared_pool.get()
    with nullcontext(outer) if outer else _spare_pool(jobs) as pool, reusing(pool):
        yield pool


@contextmanager
def _spare_pool(jobs: int | None) -> Iterator[Pool]:
    """The last call's pool, if its workers are as new ones would be. Between calls it has no folder."""
    # pytest sets that variable anew for each test.
    surroundings = jobs, os.getcwd(), {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
    pool = _woken(surroundings) or Pool(jobs)
    try:
        yield pool
    except BaseException:
        pool.close()
        raise
    if not pool.is_self_contained:
        pool.close()
        return
    shutil.rmtree(pool.scratch, ignore_errors=True)
    timer = threading.Timer(IDLE_SECONDS, close_spares)
    timer.daemon = True
    _spares.append(_Spare(pool, surroundings, timer))
    timer.start()


def _woken(surroundings: object) -> Pool | None:
    if (spare := _taken()) is None:
        return None
    if spare.surroundings == surroundings:
        with suppress(OSError):
            spare.pool.scratch.mkdir(0o700)
            spare.pool.startup_log.touch()
            return spare.pool
    spare.pool.close()
    return None


def _taken() -> _Spare | None:
    with suppress(IndexError):
        spare = _spares.pop()
        spare.timer.cancel()
        return spare
    return None


@atexit.register
def close_spares() -> None:
    while spare := _taken():
        spare.pool.close()


os.register_at_fork(after_in_child=_spares.clear)
