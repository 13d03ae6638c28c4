"""Cuts statements out of the user's own source. A fault of Dynamo lies in Python, and in no graph."""

import ast
import builtins
import linecache
import math
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

import torch

from bisect_nn.core.results import CodeLine
from bisect_nn.pytorch.hosted.calling import ready
from bisect_nn.pytorch.hosted.lines import line_of_stack
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.snippets import is_public, snippet_from
from bisect_nn.pytorch.messages import Feeds, Snippet, Subject

MOST_STATEMENTS = 8
_HOMES = {"torch": torch, "torch.nn.functional": torch.nn.functional, "torch.nn": torch.nn, "math": math}
_BINDING = (ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Global, ast.Try, ast.Raise)


class _Private(Exception):
    """The statements need code of the user's own."""


def up_to(loaded: Loaded, subject: Subject, feeds: Feeds, line: CodeLine) -> list[Snippet]:
    """Gives the line's statement alone, and then with more and more of those before it."""
    found: dict[tuple[int, int], Snippet | None] = {}
    runs: dict[str, list[list[ast.stmt]]] = {}

    def on_call(frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        if not file.endswith(line.file) or all(number != line.line for *_, number in frame.f_code.co_lines()):
            return None
        if line.module and line_of_stack(frame, None, loaded.names).module != line.module:
            return None
        runs.setdefault(file, list(_runs_ending_at(ast.parse("".join(linecache.getlines(file))), line.line)))
        return on_line

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        for run in runs[frame.f_code.co_filename]:
            key = run[-1].end_lineno or 0, -run[0].lineno
            if event == "line" and key not in found and run[0].lineno <= frame.f_lineno <= (run[0].end_lineno or 0):
                found[key] = _cut(loaded, run, frame)
        return on_line

    with ready(loaded, subject, feeds) as call:
        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            call.make()
        finally:
            sys.settrace(before)
    return [snippet for key in sorted(found, key=lambda key: key[1]) if (snippet := found[key])]


def _runs_ending_at(tree: ast.AST, number: int) -> Iterator[list[ast.stmt]]:
    blocks = (getattr(node, part, None) for node in ast.walk(tree) for part in ("body", "orelse"))
    for block in (block for block in blocks if isinstance(block, list)):
        for k, each in enumerate(block):
            if each.lineno <= number <= each.end_lineno and not isinstance(each, ast.FunctionDef | ast.ClassDef):
                yield from (block[start : k + 1] for start in range(max(0, k + 1 - MOST_STATEMENTS), k + 1))


def _cut(loaded: Loaded, run: Sequence[ast.stmt], frame: FrameType) -> Snippet | None:
    tree = ast.parse("\n".join(map(ast.unparse, run)))
    if isinstance(last := tree.body[-1], ast.Return) and last.value:
        tree.body[-1] = ast.parse(f"_returned = {ast.unparse(last.value)}").body[0]
    if any(isinstance(node, (*_BINDING, ast.Return, ast.JoinedStr)) for node in ast.walk(tree)):
        return None
    binder = _Binder(tree, {**vars(builtins), **frame.f_globals, **frame.f_locals})
    try:
        source = ast.unparse(binder.visit(tree))
    except _Private:
        return None
    outputs = [name for name in dict.fromkeys(_stored(tree.body[-1])) if name not in binder.counters]
    return snippet_from(loaded, source, binder.held, binder.weights, outputs) if is_public(source) else None


def _stored(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


class _Binder(ast.NodeTransformer):
    """Puts in the place of each name what it stands for: a tensor, a plain value, or a part of PyTorch."""

    def __init__(self, tree: ast.AST, scope: dict[str, Any]) -> None:
        self._scope, self._stored = scope, set(_stored(tree))
        self.held, self.weights = dict[str, torch.Tensor](), set[str]()
        self.counters = {
            name for each in ast.walk(tree) if isinstance(each, ast.comprehension) for name in _stored(each)
        }
        if any(
            name in self._stored and not isinstance(scope.get(name), torch.Tensor | None) for name in _read_first(tree)
        ):
            self._stored = set()  # it would read a plain value, and store under that name
            self._scope = {}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._stored:
            return self._bound(node)
        if isinstance(value := self._scope.get(node.id), torch.Tensor) and isinstance(node.ctx, ast.Load):
            self.held.setdefault(node.id, value.clone())
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if isinstance(node.target, ast.Name):
            self.visit_Name(ast.Name(node.target.id, ast.Load()))
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self._value_of(node.value)
        if owner is not _Private and not isinstance(owner, torch.Tensor | int | float | tuple | list | str):
            return self._bound(node)
        if not any(hasattr(kind, node.attr) for kind in (torch.Tensor, list, str, float, torch.Size, torch.finfo)):
            raise _Private
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str | bytes) and not _is_a_setting(node.value):
            raise _Private
        return node

    def _value_of(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute) and (owner := self._value_of(node.value)) is not _Private:
            return _Private if isinstance(owner, torch.Tensor) else getattr(owner, node.attr, _Private)
        return (
            self._scope.get(node.id, _Private)
            if isinstance(node, ast.Name) and node.id not in self._stored
            else _Private
        )

    def _bound(self, node: ast.Name | ast.Attribute) -> ast.AST:
        value = self._value_of(node)
        if isinstance(value, torch.Tensor):
            self.held.setdefault(name := "_" + ast.unparse(node).replace(".", "_"), value.clone())
            self.weights |= {name} if isinstance(node, ast.Attribute) else set()
            return ast.Name(name, node.ctx)
        if not isinstance(node.ctx, ast.Load):
            raise _Private
        return ast.parse(_spelling(value), mode="eval").body


def _read_first(tree: ast.AST) -> set[str]:
    """The names that the first statement reads."""
    assert isinstance(tree, ast.Module)
    return {each.id for each in ast.walk(tree.body[0]) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}


def _is_a_setting(text: str | bytes) -> bool:
    """Such as a mode, or an equation for einsum. Any other text may be a name of the user's."""
    words = "inf -inf nan cpu cuda none mean sum tanh floor trunc constant reflect replicate circular nearest area"
    return text in (*words.split(), "linear", "bilinear", "bicubic", "amax", "amin", "prod") or "->" in str(text)


def _spelling(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) in (bool, int, float, type(None), torch.dtype) or (type(value) is str and _is_a_setting(value)):
        return repr(value)
    if type(value) in (tuple, list, torch.Size):
        items = "".join(f"{_spelling(item)}, " for item in value)
        return {tuple: "({})", list: "[{}]", torch.Size: "torch.Size([{}])"}[type(value)].format(items)
    name = getattr(value, "__name__", "")
    if isinstance(value, ModuleType) and name.partition(".")[0] in _HOMES:
        return name
    homes = {
        "": builtins,
        **_HOMES,
        "torch.linalg": torch.linalg,
        "torch.special": torch.special,
        "torch.fft": torch.fft,
    }
    for home, module in homes.items():
        own = name if hasattr(module, name) else name.partition("_")[2]  # torch.linalg.norm calls itself linalg_norm
        if own and getattr(module, own, None) is value:
            return f"{home}.{own}".lstrip(".")
    raise _Private
