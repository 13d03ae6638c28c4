"""Writes steps of a graph from Dynamo as a few lines of plain PyTorch, with the values that they read."""

import ast
import builtins
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Interpreter, Node

from bisect_nn.pytorch.compiled import Compiled
from bisect_nn.pytorch.hosted.calling import ready
from bisect_nn.pytorch.hosted.compiling import Captured, is_a_view
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.snippets import is_public, snippet_from
from bisect_nn.pytorch.messages import Feeds, Snippet, Subject

_SPELLINGS = {"inf": 'float("inf")', "nan": 'float("nan")', "device": "torch.device"}


class _Done(BaseException):
    """Ends the run. The user's own `except Exception` must not catch it."""


def of_steps(loaded: Loaded, subject: Subject, feeds: Feeds, steps: Sequence[int]) -> Snippet | None:
    """None for steps of several graphs, and for what holds code of the user's own."""
    assert isinstance(subject.variant, Compiled)
    found: list[Snippet | None] = [None]

    def observe(graph: Captured, first: int, values: Sequence[Any]) -> None:
        if first <= steps[0] and steps[-1] < first + len(graph.steps):
            nodes = [node for step in steps for node in graph.steps[step - first]]
            (reader := _Reader(graph, nodes)).read(values)
            found[0] = _written(reader, loaded)
            raise _Done

    loaded.observer = observe
    try:
        with ready(loaded, subject, feeds) as call:
            call.make()
    except _Done:
        pass
    finally:
        loaded.observer = None
    return found[0]


class _Reader(Interpreter):
    """Copies what some nodes read, just before they do. A view is made anew, which keeps its strides and its base."""

    def __init__(self, graph: Captured, nodes: Sequence[Node]) -> None:
        super().__init__(graph.module)
        self.own, self.copies, self.extra_traceback = set(nodes), dict[Node, Any](), False
        self._leaves = {node: self._leaves_of(node) for node in nodes}
        self._held: dict[Node, Any] = dict.fromkeys(leaf for leaves in self._leaves.values() for leaf in leaves)
        self.nodes, self._last = [node for node in graph.module.graph.nodes if node in self.own], nodes[-1]

    def _leaves_of(self, node: Node) -> list[Node]:
        leaves = []
        for read in node.all_input_nodes:
            value = read.meta.get("example_value")
            is_fed = isinstance(value, torch.Tensor) and not is_a_view(read)
            if read.op.startswith("call") and (read in self.own or not is_fed):
                leaves += [] if read in self.own else self._leaves_of(read)
                self.own.add(read)
            else:
                leaves.append(read)
        return leaves

    def read(self, values: Sequence[Any]) -> None:
        try:
            self.run(*values)
        except _Done:
            return

    def run_node(self, node: Node) -> Any:
        for leaf in self._leaves.get(node, ()):
            value = self._held[leaf]
            self.copies.setdefault(leaf, value.clone() if isinstance(value, torch.Tensor) else value)
        if node is self._last:
            raise _Done
        result = super().run_node(node)
        if node in self._held:
            self._held[node] = result
        return result


def _written(reader: _Reader, loaded: Loaded) -> Snippet | None:
    graph, own = Graph(), dict[Node, Any]()
    tensors = {node: value for node, value in reader.copies.items() if isinstance(value, torch.Tensor)}
    for k, node in enumerate(tensors):
        own[node] = graph.placeholder(f"v{k}")
    for node in (node for node in reader.copies if node not in tensors):
        if not isinstance(reader.copies[node], int):
            return None
        sizes = ((own[x], k, size) for x in tensors for k, size in enumerate(x.meta["example_value"].shape))
        axis = next(((x, k) for x, k, size in sizes if str(size) == str(node.meta.get("example_value"))), None)
        own[node] = graph.create_node("call_method", "size", axis, name="t") if axis else reader.copies[node]
    for node in reader.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), own.__getitem__)
        own[node] = graph.create_node(node.op, node.target, args, kwargs, name="t")
    made = (node for node in reader.nodes if isinstance(node.meta.get("example_value"), torch.Tensor))
    outputs = [own[node].name for node in made if not reader.own.issuperset(node.users)]
    graph.output(None)
    function = ast.parse(graph.python_code("self").src).body[-1]
    assert isinstance(function, ast.FunctionDef)
    kept = [
        each for each in function.body[:-1] if not (isinstance(each, ast.Assign) and ast.unparse(each.value) == "None")
    ]
    source = re.sub(
        r"\b(inf|nan|device(?=\())(?<![.'\"]...)\b", lambda m: _SPELLINGS[m[0]], ast.unparse(ast.Module(kept, []))
    )
    source = re.sub(r"torch\._C\._nn\.(\w+)", _public_spelling, source)
    source = re.sub(r"\bmath_(\w+)", r"math.\1", source)
    known = {"torch", "math", *vars(builtins), *(each.name for each in graph.nodes)}
    names = {each.id for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Name)}
    if not known.issuperset(names) or not is_public(source):
        return None
    held = {own[node].name: value for node, value in tensors.items()}
    weights = {own[node].name for node in tensors if re.search("_(parameters|buffers)_", node.name)}
    return snippet_from(loaded, source, held, weights, outputs)


def _public_spelling(match: re.Match[str]) -> str:
    is_same = getattr(torch.nn.functional, match[1], None) is getattr(torch._C._nn, match[1], 0)
    return f"torch.nn.functional.{match[1]}" if is_same else match[0]
