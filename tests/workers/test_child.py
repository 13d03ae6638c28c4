import os
import signal
import socket
import sys
import venv
from dataclasses import make_dataclass
from pathlib import Path

import pytest

from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import Failure, Source
from bisect_nn.core.scope import Scope
from bisect_nn.core.settings import Settings
from bisect_nn.workers.child import Child, Died, Failed, named, receive, receive_with_fds, send, tell


def test_messages_keep_their_bounds_and_their_descriptors():
    one, another = socket.socketpair()
    reader, writer = os.pipe()
    large = {"text": "é\n" * 500_000}
    with one, another, Scope() as scope:
        another.settimeout(60)
        send(one, {"n": 1})
        send(one, {"n": 2}, [writer])
        scope.start(send, one, large)
        assert receive_with_fds(another) == ({"n": 1}, [])
        message, (passed,) = receive_with_fds(another)
        assert (message, receive(another)) == ({"n": 2}, large)
    os.write(passed, b"through")
    assert os.read(reader, 7) == b"through"
    for fd in reader, writer, passed:
        os.close(fd)


def test_silence_times_out_and_half_a_message_is_none():
    one, another = socket.socketpair()
    with one, another:
        another.settimeout(0.01)
        with pytest.raises(TimeoutError):
            receive(another)
        one.sendall(b"\0\0\0\x09[{")
        one.close()
        assert receive(another) is None


def test_a_message_arrives_with_its_types_and_no_foreign_class_is_built():
    failure = Failure("error", "run", "\udcff", traceback=(Source("a.py", 1, "f"),))
    message = {"list": ["tuple", (), b"\0", Path("a"), float("inf"), None, 2**70], "path": failure}
    one, another = socket.socketpair()
    with one, another:
        send(one, message)
        assert receive(another) == message
        send(one, make_dataclass("Foreign", [])())
        with pytest.raises(TypeError, match="no message of bisect-nn"):
            receive(another)


def test_a_child_answers_under_an_interpreter_with_no_package_at_all(tmp_path):
    venv.create(tmp_path, symlinks=True)
    events = []
    with Child(str(tmp_path / "bin/python"), env={"PYTHONPATH": ""}, on_event=events.append) as child:
        assert child.call(Settings, seed=3) == Settings(seed=3)
        assert child.call(tell, Source("a.py", 1, "f")) is None and events == [Source("a.py", 1, "f")]
        with pytest.raises(UsageError, match="--seed is -1"):
            child.call(Settings, seed=-1)
        with pytest.raises(Failed, match="No module named 'pytest'"):
            child.call(named, "pytest:main")
        with pytest.raises(Died, match="ended with status 3"):
            child.call(sys.exit, 3)


def test_a_watch_can_end_a_call_and_the_cause_is_told():
    with Child(watch=lambda: child.process.terminate()) as child, pytest.raises(Died) as caught:
        child.call(signal.pause)
    assert caught.value.status == -signal.SIGTERM
