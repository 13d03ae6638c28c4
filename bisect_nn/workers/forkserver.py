"""A process that imports backends once and forks a worker whenever asked.

It never runs a model: a child forked after a runtime has started its threads may hang. Each worker has a
guard process, which reports how it ended and kills it when the main process lets go or dies.
"""

import contextlib
import gc
import os
import resource
import select
import shutil
import signal
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bisect_nn.backends.rewritten import backend_class
from bisect_nn.workers.child import answer_calls, named, receive, receive_with_fds, send

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Order:
    """An order to import a backend. With a channel and a lifeline beside it, also to fork a worker."""

    target: str
    memory: int = 0


@dataclass(frozen=True)
class Ending:
    status: int = 0
    is_out_of_memory: bool = False


def serve(control: socket.socket) -> None:
    """Carry out orders until the main process goes. The first message is the scratch folder."""
    gc.disable()  # imports make no garbage, and collecting slows them
    scratch, loaded = receive(control), set()
    named("bisect_nn.workers.worker:perform")  # imported once, for all workers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        order, fds = receive_with_fds(control)
        if order is None:
            break
        if order.target not in loaded:
            loaded.add(order.target)
            with contextlib.suppress(Exception):  # the worker tries again, and reports it
                backend_class(order.target).load()
        if fds:
            gc.freeze()
            _fork(_guard, control, *fds, order.memory)
            for fd in fds:
                os.close(fd)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(scratch, ignore_errors=True)  # the main process was killed, or it would have ended this one
    os._exit(0)


def _fork(function: Callable[..., None], *arguments: object) -> int:
    pid = os.fork()
    if pid:
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(70)
    os._exit(0)


def _guard(control: socket.socket, channel_fd: int, lifeline_fd: int, memory: int) -> None:
    control.close()
    ended, alive = os.pipe()  # readable as soon as the worker has gone

    def run_worker() -> None:
        os.setpgid(0, 0)
        os.close(lifeline_fd)
        os.set_inheritable(channel_fd, False)
        gc.enable()
        answer_calls(socket.socket(fileno=channel_fd))

    pid = _fork(run_worker)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    os.close(alive)
    os.close(channel_fd)
    lifeline, out_of_memory, reaped, status = socket.socket(fileno=lifeline_fd), False, 0, 0
    while not reaped and not out_of_memory:
        ready = select.select([lifeline_fd, ended], [], [], _POLL_SECONDS)[0]
        if lifeline_fd in ready:
            break
        reaped, status = os.waitpid(pid, 0 if ready else os.WNOHANG)
        out_of_memory = resident_bytes(pid) > memory
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    if not reaped:
        status = os.waitpid(pid, 0)[1]
    with contextlib.suppress(OSError):
        send(lifeline, Ending(os.waitstatus_to_exitcode(status), out_of_memory))


def resident_bytes(pid: int) -> int:
    """The memory of a process and the programs that it started. 0 where there is no /proc."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0
    with contextlib.suppress(OSError):
        children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        # A fork server leads a group of its own, and its workers have guards of their own.
        own += sum(resident_bytes(child) for child in children if os.getpgid(child) == os.getpgid(pid))
    return own
