"""Starts a child process, and calls functions in it. Its interpreter may be one that has no bisect-nn.

Messages go over a Unix socket, which keeps them apart from what backends print. They are JSON, so nothing is unpickled.
msgspec cannot serve here, since the other interpreter may lack it.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from bisect_nn.backends.registry import child_environment
from bisect_nn.core.errors import CannotRun, Stopped, UsageError, full_disk_explained
from bisect_nn.core.scope import TICK, raise_if_stopped

P = ParamSpec("P")
R = TypeVar("R")
# This copy of the package is always taken. Other lent modules serve only where the interpreter lacks its own.
_BOOT = """
import sys
if sys.version_info < (3, 10):
    sys.exit("it needs Python 3.10 or later; docs/backends.md shows how to run an older one as a program")
sys.path[:] = filter(None, sys.path)
import json, socket
from importlib.machinery import PathFinder
class Lender:
    def __init__(self, homes):
        self.homes = homes
    def find_spec(self, name, *_):
        return PathFinder.find_spec(name, self.homes[name]) if name in self.homes else None
sys.meta_path[:] = Lender({"bisect_nn": sys.argv[1:2]}), *sys.meta_path, Lender(json.loads(sys.argv[2]))
from bisect_nn.workers.child import named
channel = socket.socket(fileno=int(sys.argv[4]))
channel.set_inheritable(False)
named(sys.argv[3])(channel)
"""
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "frozenset": frozenset}
_BUILT_FROM: dict[str, Callable[[Any], Any]] = {
    "path": Path,
    "bytes": bytes.fromhex,
    "dtype": lambda name: named("numpy:dtype")(name),
}
_parent: socket.socket
_telling = threading.Lock()


class Failed(Exception):
    """The function raised what nobody expects of it. The message is its traceback."""


class Died(Exception):
    """The process ended in the middle of a call."""

    def __init__(self, status: int) -> None:
        super().__init__(f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}")
        self.status = status


@dataclass(frozen=True)
class Call(Generic[R]):
    """Of a function at the top of a module, which the child imports."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self, *first: object) -> R:
        return named(self.function)(*first, *self.args, **self.kwargs)


def call_of(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
    return Call(name_of(function), args, kwargs)


@dataclass(frozen=True)
class _Outcome:
    value: Any  # the message, when there is an error
    error: str = ""


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__name__}"


def named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def _packed(value: Any) -> Any:
    """Each JSON array is a type and its content, so no key of a dict can be taken for a type."""
    if is_dataclass(value):
        sent = (f.name for f in fields(value) if f.metadata.get("sent", True))
        return [name_of(type(value)), {name: _packed(getattr(value, name)) for name in sent}]
    if isinstance(value, Mapping):
        return {key: _packed(item) for key, item in value.items()}
    if isinstance(value, list | tuple | frozenset):
        return [next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), *map(_packed, value)]
    if isinstance(value, Path):
        return ["path", str(value)]
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].dtype):  # `--help` imports no numpy
        return ["dtype", value.name]
    return ["bytes", value.hex()] if isinstance(value, bytes) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    kind, *content = value
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(_unpacked, content))
    if kind in _BUILT_FROM:
        return _BUILT_FROM[kind](content[0])
    if not kind.startswith("bisect_nn.") or not is_dataclass(named(kind)):
        raise TypeError(f"{kind} is no message of bisect-nn")
    return named(kind)(**_unpacked(content[0]))


def _framed(channel: socket.socket) -> Connection:
    os.set_blocking(channel.fileno(), True)  # Python makes a socket with a timeout non-blocking
    return Connection(os.dup(channel.fileno()))


def send(channel: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    with _framed(channel) as connection:
        connection.send_bytes(json.dumps([_packed(message), len(fds)]).encode())
    if fds:
        socket.send_fds(channel, [b"."], fds)


def receive_with_fds(channel: socket.socket) -> tuple[Any, list[int]]:
    """The message is None once the other end has gone. Raises TimeoutError after the socket's own timeout."""
    with _framed(channel) as connection:
        if not connection.poll(channel.gettimeout()):
            raise TimeoutError
        try:
            message, count = json.loads(connection.recv_bytes())
            return _unpacked(message), socket.recv_fds(channel, 1, count)[1] if count else []
        except (EOFError, OSError):  # OSError: it went in the middle of a message
            return None, []


def receive(channel: socket.socket) -> Any:
    return receive_with_fds(channel)[0]


def tell(event: object) -> None:
    """In a child, from any thread. The caller's `on_event` gets it."""
    with _telling, suppress(ConnectionError):
        send(_parent, event)


def answer_calls(channel: socket.socket) -> None:
    global _parent
    _parent = channel
    while (call := receive(channel)) is not None:
        try:
            with full_disk_explained():
                outcome = _Outcome(call.make())
        except (UsageError, Stopped) as error:
            outcome = _Outcome(str(error), name_of(type(error)))
        except KeyboardInterrupt:
            outcome = _Outcome("the run was interrupted", name_of(Stopped))
        except Exception:
            outcome = _Outcome(traceback.format_exc(), name_of(Failed))
        tell(outcome)


def answer_while_parent_lives(channel: socket.socket) -> None:
    def stop_when_orphaned() -> None:
        gone = select.poll()
        gone.register(channel, select.POLLHUP)
        gone.poll()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    answer_calls(channel)


def converse(channel: socket.socket, call: Call[R], on_event: Callable[[Any], None], watch: Callable[[], None]) -> R:
    """`watch` is called all the while, and may raise. Raises EOFError when the other end goes."""
    with suppress(ConnectionError):
        send(channel, call)
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    while True:
        watch()
        if not poller.poll(1000 * TICK):
            continue
        message = receive(channel)
        if message is None:
            raise EOFError
        if not isinstance(message, _Outcome):
            on_event(message)
        elif message.error:
            raise named(message.error)(message.value)
        else:
            return message.value


class Child:
    def __init__(
        self,
        python: str = sys.executable,
        *,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
        on_event: Callable[[Any], None] = lambda _: None,
        watch: Callable[[], None] = raise_if_stopped,
        lent: Iterable[str] = (),
        main: Callable[[socket.socket], None] = answer_while_parent_lives,
    ) -> None:
        """`log` gets what it prints, and `env` adds variables. It may import the top modules in `lent` from here."""
        self.on_event, self.watch = on_event, watch
        self.channel, theirs = socket.socketpair()
        homes = json.dumps({module: _homes_of(module) for module in ("lazy_loader", *lent)})
        with theirs, open(log or os.devnull, "ab") as output:
            try:
                self.process = subprocess.Popen(
                    [python, "-c", _BOOT, *_homes_of("bisect_nn"), homes, name_of(main), str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**child_environment(), **(env or {})},
                    start_new_session=True,  # Ctrl-C is for the main process, which still has results to save
                )
            except OSError as error:
                self.channel.close()
                raise CannotRun(f"Cannot start {python}: {error.strerror}. Give a Python interpreter.") from None

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Raises the function's UsageError or Stopped, Failed for any other error, and Died."""
        try:
            return converse(self.channel, call_of(function, *args, **kwargs), self.on_event, self.watch)
        except EOFError:
            raise Died(self.process.wait()) from None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.channel.close()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _homes_of(module: str) -> list[str]:
    found = find_spec(module)
    return [*map(os.path.dirname, found.submodule_search_locations or [found.origin or ""])] if found else []
