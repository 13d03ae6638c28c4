import os
import socket

import pytest

from bisect_nn.scope import Scope
from bisect_nn.workers import wire


def test_messages_keep_their_bounds_and_their_descriptors():
    one, another = socket.socketpair()
    reader, writer = os.pipe()
    large = {"text": "é\n" * 500_000}
    with one, another, Scope() as scope:
        another.settimeout(60)
        wire.send(one, {"n": 1})
        wire.send(one, {"n": 2}, [writer])
        scope.start(wire.send, one, large)
        assert wire.receive_with_fds(another) == ({"n": 1}, [])
        message, (passed,) = wire.receive_with_fds(another)
        assert (message, wire.receive(another)) == ({"n": 2}, large)
    os.write(passed, b"through")
    assert os.read(reader, 7) == b"through"
    for fd in reader, writer, passed:
        os.close(fd)


def test_silence_times_out_and_half_a_message_is_none():
    one, another = socket.socketpair()
    with one, another:
        another.settimeout(0.01)
        with pytest.raises(TimeoutError):
            wire.receive(another)
        one.sendall(b"\0\0\0\x09[{")
        one.close()
        assert wire.receive(another) is None
