"""The inside of a worker process. It needs only numpy, onnx and its backend, on Python 3.10 or later."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import runpy
import shutil
import socket
import sys
import traceback
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import onnx

from bisect_nn.backends.importing import Followable, Following, View
from bisect_nn.backends.protocol import Backend, Job, Run
from bisect_nn.backends.watching import Unseen, WatchedJob, WatchedRun, Witness
from bisect_nn.errors import UsageError
from bisect_nn.runtimes.spec import backend_class
from bisect_nn.tensors import store
from bisect_nn.workers import wire

STAGES = ("import", "compile", "run")
KEPT_COMPILES = 8
Frame = tuple[str, int, str]
# Some runtimes add their C++ frames to the traceback, under the paths of the machine that built them.
_NATIVE = re.compile(r"(?:.*/)?((?:src|include)/.*\.(?:cc|cpp|cu|h))")


class _FarEnough(BaseException):
    """The stages that were asked for have passed."""


class _Compiled(NamedTuple):
    run: Run
    outputs: list[str]
    said: list[dict[str, Any]]  # by the backend, while it compiled


def serve(channel: socket.socket) -> None:
    compiled: OrderedDict[str, _Compiled] = OrderedDict()
    while (request := wire.receive(channel)) is not None:
        _print_to(request["log"])
        if request["do"] == "script":
            _run_script(request["path"])
        backend = None
        try:
            kind = backend_class(request["target"])
            kind.load()
            backend = kind(request["options"])
            if request["do"] == "version":
                reply: dict[str, Any] = {"version": backend.version()}
            elif request["do"] == "stamp":
                reply = {"stamp": _stamp(kind.package or kind.__module__)}
            elif request["do"] == "passes":
                reply = {"passes": backend.passes(_job(request, channel))}
            elif request["do"] == "optimised_ops":
                reply = {"ops": backend.optimised_ops(_job(request, channel))}
            elif request["do"] == "follow":
                reply = _follow_import(backend, request, channel)
            elif request["do"] == "converter":
                reply = {"source": _converter(backend, request["op_type"], request["opset"])}
            else:
                reply = {"runs": _run(backend, request, channel, compiled)}
        except _FarEnough:
            reply = {"runs": []}
        except Exception as error:
            traceback.print_exc()
            reply = describe_error(error, backend) | {"spoiled": backend is not None and backend.uses_device}
        sys.stdout.flush()
        wire.send(channel, {**reply, "compiled": list(compiled)})


def _follow_import(backend: Backend, request: dict[str, Any], channel: socket.socket) -> dict[str, Any]:
    assert isinstance(backend, Followable)
    views, errors = {}, {}

    def on_tensor(name: str, view: View) -> None:
        views[name] = vars(view)

    def on_error(name: str, error: Exception) -> None:
        errors[name] = describe_error(error, backend)

    following = Following(store.read(request["recorded"]), set(request["static"]), on_tensor, on_error)
    backend.follow_import(_job(request, channel), following)
    return {"views": views, "errors": errors}


def _converter(backend: Backend, op_type: str, opset: int) -> Frame | None:
    assert isinstance(backend, Followable)
    code = backend.converter(op_type, opset).__code__
    return frame_in(backend, code, code.co_firstlineno)


def _stamp(package: str) -> str:
    """Changes when the runtime is rebuilt. A nightly build often keeps its version string."""
    home = Path(str(import_module(package).__file__))
    files = set(home.parent.rglob("*.py")) if home.stem == "__init__" else {home}
    with contextlib.suppress(OSError):
        mapped = re.findall(r"(/\S+\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        files |= {path for path in map(Path, mapped) if package in path.name and path.exists()}
    return hashlib.sha256(
        repr([(p, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(files)]).encode()
    ).hexdigest()


def _print_to(path: str) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def _job(request: dict[str, Any], channel: socket.socket, said: list[dict[str, Any]] | None = None) -> Job:
    def say(message: dict[str, Any]) -> None:
        wire.send(channel, message)
        if said is not None:
            said.append(message)

    def stage(name: str) -> None:
        if STAGES.index(name) > STAGES.index(request.get("until", "run")):
            raise _FarEnough
        wire.send(channel, {"stage": name})

    feeds = store.read(request["feeds"])
    shapes = {name: tuple(value.shape) for name, value in feeds.items() if isinstance(value, store.TENSOR)}
    model = Path(request["model"])
    skeleton = onnx.ModelProto.FromString(model.read_bytes())
    job = Job(
        skeleton,
        Path(request["folder"]),
        shapes,
        stage,
        lambda text: say({"note": text}),
        model.parent.parent,
        cover=lambda coverage: say({"coverage": asdict(coverage)}),
    )
    if "watch" in request:
        names = [name for group in request["watch"]["groups"] for name in group]
        return WatchedJob(**vars(job), names=names, threads=request["watch"]["threads"])
    return job


def _run(
    backend: Backend, request: dict[str, Any], channel: socket.socket, compiled: OrderedDict[str, _Compiled]
) -> list[dict[str, Any]]:
    said: list[dict[str, Any]] = []
    job, key = _job(request, channel, said), request["key"]
    if key in compiled and request["reuse"]:
        compiled.move_to_end(key)
        for message in compiled[key].said:
            wire.send(channel, message)
    else:
        # Only small models are worth their memory once the search has moved on.
        for old in [k for n, k in enumerate(reversed(compiled)) if k.endswith("large") or n + 1 >= KEPT_COMPILES]:
            del compiled[old]
        wire.send(channel, {"stage": "compile", "compiling": True})
        compiled[key] = _Compiled(backend.compile(job), [entry.name for entry in job.skeleton.graph.output], said)
    job.stage("run")
    run, names, _ = compiled[key]
    results = []
    for repeat in range(request["repeats"]):
        watched = _run_watched(run, names, request, channel) if "watch" in request and not repeat else None
        outputs = list(run(_feeds(request)) if watched is None else watched)
        if len(outputs) != len(names):
            raise RuntimeError(f"the backend gave {len(outputs)} outputs, and the model has {len(names)}")
        results.append(store.write(dict(zip(names, map(_normalised, outputs), strict=True)), request["out"]))
    return results


def _feeds(request: dict[str, Any]) -> dict[str, Any]:
    """Read again for each run, in case a backend writes into its inputs."""
    return {name: store.fetch(value) for name, value in store.read(request["feeds"]).items()}


def _run_watched(run: Run, names: list[str], request: dict[str, Any], channel: socket.socket) -> Sequence[Any] | None:
    """None when that fails. The watching may be to blame, so only a plain run's error counts."""
    path = request["watch"]["out"]
    room = shutil.disk_usage(os.path.dirname(path)).free // 2  # the outputs may agree, and then none of it is needed

    def save(name: str, value: Any) -> Any:
        nonlocal room
        held = _normalised(value)
        room -= sum(tensor.nbytes for tensor in store.tensors_in(held))
        if room < 0:
            raise Unseen
        return store.write({name: held}, path)[name]

    if isinstance(run, WatchedRun):
        witness = Witness(request["watch"]["groups"], save, lambda entries: wire.send(channel, {"seen": entries}))
        with contextlib.suppress(Exception):
            return witness.run(run, _feeds(request), names)
    wire.send(channel, {"seen": None})
    return None


def _normalised(value: Any) -> store.Held:
    if isinstance(value, dict):  # a map, from the classical ML ops
        value = [np.array(list(value)), np.array(list(value.values()))]
    if isinstance(value, list | tuple):
        return [_normalised(item) for item in value]
    return None if value is None else np.asarray(value)


def _run_script(path: str) -> None:
    """Be `python repro.py`, without bisect-nn. This process has only imported so far, and ends here."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "bisect_nn"]:
        sys.modules[name] = None  # type: ignore[assignment]
    os.chdir(os.path.dirname(path))
    sys.argv, status = [path], 0
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def describe_error(error: Exception, backend: Backend | None) -> dict[str, Any]:
    steps = traceback.walk_tb(error.__traceback__)
    return {
        "error": str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}",
        "usage": isinstance(error, UsageError),
        "unsupported": backend is not None and backend.is_unsupported(error),
        "traceback": [*filter(None, (frame_in(backend, step.f_code, line) for step, line in steps))] if backend else [],
    }


def frame_in(backend: Backend, code: CodeType, line: int) -> Frame | None:
    """None for code that is not the runtime's."""
    symbol, path = getattr(code, "co_qualname", code.co_name), Path(code.co_filename)
    if native := _NATIVE.fullmatch(code.co_filename):
        return native[1], line, symbol
    package = getattr(sys.modules.get(backend.package), "__file__", None)
    home = Path(package).parent if package and package.endswith("__init__.py") else None
    return (str(path.relative_to(home.parent)), line, symbol) if home and path.is_relative_to(home) else None
