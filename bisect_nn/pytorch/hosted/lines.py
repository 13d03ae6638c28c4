"""Finds the line of the user's code behind an operation."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from dis import opname
from functools import cache
from types import FrameType

import torch

import bisect_nn
from bisect_nn.core.errors import without_local_paths
from bisect_nn.core.results import CodeLine, Failure

_OURS = os.path.dirname(bisect_nn.__file__) + os.sep
# These call the module. What lies above them is the program that called bisect-nn.
_CALLERS = tuple(
    os.path.join(os.path.dirname(__file__), name)
    for name in ("calling.py", "running.py", "exporting.py", "surveying.py")
)
_LIBRARIES = re.compile(r"[/\\](torch|onnxscript|onnx_ir|sympy|numpy)[/\\]|^<")
_STANDARD = sysconfig.get_path("stdlib")
our_scripts: set[str] = set()  # that `fix` has written
# While a graph runs, no frame of the user's does. This is then the line of its node.
line_in_graph: ContextVar[CodeLine | None] = ContextVar("line_in_graph", default=None)


@cache
def is_users(file: str) -> bool:
    is_installed = "-packages" in file
    if file in our_scripts or file.startswith((_OURS, os.path.dirname(torch.__file__) + os.sep, "<")):
        return False
    return not _LIBRARIES.search(file.rpartition("-packages")[2]) if is_installed else not file.startswith(_STANDARD)


def line_among(frames: Iterable[tuple[str, int]], op: str | None, module: str) -> CodeLine:
    """Picks the user's line from frames, which are innermost first, or else that of one of PyTorch's own layers."""
    listed = list(frames)
    layers = (frame for frame in listed if re.search(r"nn[/\\]modules[/\\](?!module\.py|container\.py)", frame[0]))
    file, number = next((frame for frame in listed if is_users(frame[0])), None) or next(layers, ("", 0))
    code = linecache.getline(file, number).strip()
    shown = file.rpartition("-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)
    return CodeLine(op, module, shown, number, code)


def line_of_stack(frame: FrameType | None, op: str | None, names: Mapping[int, str]) -> CodeLine:
    """Finds the user's line that is running. `names` has the name of each module under its `id`."""
    if line := line_in_graph.get():
        return replace(line, op=op)
    stack = []
    while frame is not None and not frame.f_code.co_filename.endswith(_CALLERS):
        stack.append((frame, frame.f_lineno))
        frame = frame.f_back
    return _line_of_frames(stack, op, names)


class Lines:
    """Gives each op of a run its line. An op of the backward pass gets the forward line that it belongs to."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names, self._forward = names, dict[int, CodeLine]()  # under the numbers of autograd's nodes

    def of(self, op: str) -> CodeLine:
        if (node := torch._C._current_autograd_node()) and (line := self._forward.get(node._sequence_nr())):
            return replace(line, op=op)
        line = line_of_stack(sys._getframe(), op, self._names)
        self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        return line

    def method(self) -> str:
        """The name of the innermost method of a module that is running. PyTorch's own wrappers do not count."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and id(owner := frame.f_locals.get("self")) in self._names:
                return code.co_name if hasattr(owner, code.co_name) and "call_" not in code.co_name else "forward"
            frame = frame.f_back
        return "forward"


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's code, below the call that was made from here."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_filename.endswith(_CALLERS):
            return None
        frame = frame.f_back
    return frame


def is_raised_on_purpose(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made it, in the user's code or in `torch._check` and its like."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    is_check = is_users(code.co_filename) or code.co_name.startswith(("_check", "_assert"))
    return is_check and opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _line_of_frames(stack: list[tuple[FrameType, int]], op: str | None, names: Mapping[int, str]) -> CodeLine:
    owners = (id(frame.f_locals.get("self")) for frame, _ in stack if frame.f_code.co_varnames[:1] == ("self",))
    module = next((names[owner] for owner in owners if owner in names), "")
    return line_among(((frame.f_code.co_filename, number) for frame, number in stack), op, module)


def failure_of(error: BaseException, stage: str, names: Mapping[int, str] | None = None) -> Failure:
    """Describes the innermost error, since exporters wrap it in advice of their own. With `names` it has its line."""
    chain = [error]
    while (cause := chain[-1].__cause__ or getattr(chain[-1], "inner_exception", None)) is not None:
        chain.append(cause)
    if getattr(error, "is_of_a_compiler", False):
        stage = "compile"
    text = " ".join(f"{type(chain[-1]).__name__}: {chain[-1]}".split())
    text = re.sub(r"\x1b\[\d*m", "", text)
    failure = Failure("error", stage, without_local_paths(text[:600]))
    if in_graph := next(filter(None, (getattr(each, "line_in_graph", None) for each in chain)), None):
        return replace(failure, where=in_graph)
    if traced := next(filter(None, (getattr(each, "real_stack", None) for each in chain)), None):  # by Dynamo
        return replace(failure, where=line_among(((each.filename, each.lineno) for each in traced[::-1]), None, ""))
    for each in reversed(chain) if names and stage != "compile" else ():
        stack = list(traceback.walk_tb(each.__traceback__))[::-1]
        if any(is_users(frame.f_code.co_filename) for frame, _ in stack):
            return replace(failure, where=_line_of_frames(stack, None, names or {}))
    # A step behind the capture quotes the node that it was at, with the frames that made it.
    node = re.search(r"target=torch\.ops\.([\w.]+)\].*Original traceback:", text)
    frames = [(file, int(number)) for file, number in re.findall(r'File "([^"]+)", line (\d+)', text)]
    if names and node and (line := line_among(reversed(frames), node[1], "")).line:
        return replace(failure, message=failure.message.partition(" While executing")[0], where=line)
    return failure


def users_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith((_OURS, "<frozen", _STANDARD + "/cont")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
