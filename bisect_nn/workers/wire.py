"""Typed messages over a Unix socket, which keeps them apart from what backends print.

They travel as JSON, so nothing is unpickled. msgspec cannot serve here: the other end may be an interpreter without it.
"""

import dataclasses
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_BUILT_FROM: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "path": Path, "bytes": bytes.fromhex}


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__name__}"


def named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def _packed(value: Any) -> Any:
    """Each JSON array is a type and its content, so no key of a dict can be taken for a type."""
    if dataclasses.is_dataclass(value):
        return [name_of(type(value)), {f.name: _packed(getattr(value, f.name)) for f in dataclasses.fields(value)}]
    if isinstance(value, Mapping):
        return {key: _packed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(_packed, value)]
    if isinstance(value, Path):
        return ["path", str(value)]
    return ["bytes", value.hex()] if isinstance(value, bytes) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    kind, *content = value
    if kind in _BUILT_FROM:
        return _BUILT_FROM[kind](map(_unpacked, content) if kind in ("list", "tuple") else content[0])
    if not kind.startswith("bisect_nn.") or not dataclasses.is_dataclass(named(kind)):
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
