"""Finds the line of the user's code behind an operation."""

import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from types import FrameType

import torch

import bisect_nn
from bisect_nn.core.errors import without_local_paths
from bisect_nn.core.results import Failure, PyTorchLine
from bisect_nn.pytorch.flow import Raised

_OURS = os.path.dirname(bisect_nn.__file__) + os.sep
_LIBRARIES = re.compile(r"[/\\](torch|onnxscript|onnx_ir|sympy|numpy)[/\\]|^<")
_STANDARD = sysconfig.get_path("stdlib")


def is_users(file: str) -> bool:
    is_installed = "-packages" in file
    if file.startswith((_OURS, os.path.dirname(torch.__file__) + os.sep, "<")):
        return False
    return not _LIBRARIES.search(file.rpartition("-packages")[2]) if is_installed else not file.startswith(_STANDARD)


def line_among(frames: Iterable[tuple[str, int]], op: str | None, module: str) -> PyTorchLine:
    """`frames` are innermost first. A module of PyTorch's own layers alone has only PyTorch's lines."""
    listed = list(frames)
    layers = (frame for frame in listed if re.search(r"nn[/\\]modules[/\\](?!module\.py|container\.py)", frame[0]))
    file, number = next((frame for frame in listed if is_users(frame[0])), None) or next(layers, ("", 0))
    code = linecache.getline(file, number).strip()
    shown = file.rpartition("-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)
    return PyTorchLine(op, module, shown, number, code)


def line_of_stack(frame: FrameType | None, op: str | None, names: Mapping[int, str]) -> PyTorchLine:
    """`names` has the name of each module under its `id`."""
    stack = []
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    while frame is not None and not frame.f_code.co_filename.startswith(_OURS):
        stack.append((frame, frame.f_lineno))
        frame = frame.f_back
    return _line_of_frames(stack, op, names)


def _line_of_frames(stack: list[tuple[FrameType, int]], op: str | None, names: Mapping[int, str]) -> PyTorchLine:
    owners = (id(frame.f_locals.get("self")) for frame, _ in stack if frame.f_code.co_varnames[:1] == ("self",))
    module = next((names[owner] for owner in owners if owner in names), "")
    return line_among(((frame.f_code.co_filename, number) for frame, number in stack), op, module)


def raised(error: BaseException, stage: str, names: Mapping[int, str]) -> Raised:
    """Exporters wrap an error in advice of their own, so the innermost one is taken."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    text = " ".join(f"{type(chain[-1]).__name__}: {chain[-1]}".split())
    text = re.sub(r"\x1b\[\d*m", "", text)
    failure = Failure("error", stage, without_local_paths(text[:600]))
    for each in reversed(chain):
        stack = list(traceback.walk_tb(each.__traceback__))[::-1]
        if any(is_users(frame.f_code.co_filename) for frame, _ in stack):
            return Raised(failure, _line_of_frames(stack, None, names))
    return Raised(failure)


def users_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith((_OURS, "<frozen", _STANDARD + "/cont")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
