"""Stands between Dynamo and its backend, so that one trace of a module serves any choice of what is compiled."""

import copy
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from bisect_nn.core.errors import CannotRun, listing
from bisect_nn.core.results import CodeLine
from bisect_nn.core.store import tensors_in
from bisect_nn.pytorch.compiled import Activity, Compiled, Plan, Step
from bisect_nn.pytorch.hosted.arrays import tensors_of
from bisect_nn.pytorch.hosted.calling import ready
from bisect_nn.pytorch.hosted.casting import apply_of
from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.inductor import switched_off, without_caches
from bisect_nn.pytorch.hosted.lines import line_among, line_in_graph
from bisect_nn.pytorch.hosted.loaded import Loaded
from bisect_nn.pytorch.hosted.partly import Backend, frames_of, partly_compiled, path_of, source_of
from bisect_nn.pytorch.hosted.recorder import memory_of
from bisect_nn.pytorch.messages import Feeds, Subject

_GAVE_UP = re.compile(r"hit config\.\w+_limit|WON'T CONVERT")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "neg", "to", "float", "clone", "contiguous")
_RANDOM = re.compile(r"rand|dropout|bernoulli|multinomial|normal_?$|uniform|exponential|poisson|gumbel|rrelu")


class Session:
    """One compiled instance of a module, with the calls that it has had."""

    def __init__(self, loaded: Loaded, key: str, called: Callable[..., Any]) -> None:
        self.loaded, self.names, self.key, self.called = loaded, loaded.names, key, called
        self.known = set(self.names.values())
        self.history: list[str] = []
        self.plan = Plan()
        self.ran: list[tuple[Captured, str, int]] = []  # for the last sample: each graph, its module and its call
        self.steps = self.calls = 0
        self.gave_up, self.passes, self.backends = "", dict[str, None](), list[Any]()
        self.exposed: list[torch.Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls, self.exposed = self.calls + 1, []
        result = self.called(*args, **kwargs)
        return self.exposed if self.plan.exposes else result

    def owner(self) -> str:
        """The module whose code is running. One graph may serve many."""
        frame: Any = sys._getframe()
        while frame and (frame.f_code.co_filename == __file__ or id(frame.f_locals.get("self")) not in self.names):
            frame = None if frame.f_code is Session.__call__.__code__ else frame.f_back
        return self.names[id(frame.f_locals["self"])] if frame else ""


class Captured:
    """A graph from Dynamo. Each call runs it as the session's plan says."""

    def __init__(self, session: Session, backend: Backend, module: GraphModule, inputs: list[Any]) -> None:
        self._session, self._backend = session, backend
        self.module = GraphModule(module, copy.deepcopy(module.graph))  # a backend rewrites what it is given
        calls = (node for node in self.module.graph.nodes if node.op.startswith("call"))
        self.steps = [list(nodes) for _, nodes in groupby(calls, lambda node: (source_of(node), path_of(node)))]
        self._made: dict[object, Callable[..., Any]] = {}
        if session.plan == Plan():
            self._whole: Callable[..., Any] | None = self._compiled(backend, module, inputs)
        else:
            self._whole = None

    def __call__(self, *values: Any) -> Any:
        session, plan, first = self._session, self._session.plan, self._session.steps
        session.ran.append((self, owner := session.owner(), session.calls))
        session.steps += len(self.steps)
        if session.loaded.observer:
            session.loaded.observer(self, first, values)
        if plan == Plan() and self._whole:
            return self._whole(*values)
        numbers = tuple(k for k in range(len(self.steps)) if plan.compiles(first + k, source_of(self.steps[k][0])))
        module, count = self._exposing if plan.exposes else (self.module, None)
        if numbers:
            results = self._partly(module, numbers, plan)(*values)
        else:
            results = _Located(module, owner, session.known).run(*values)
        session.exposed += results[count:] if plan.exposes else []
        return results[:count]

    def _partly(self, module: GraphModule, numbers: tuple[int, ...], plan: Plan) -> Callable[..., Any]:
        key = numbers, plan.backend, plan.off, plan.exposes
        if key not in self._made:
            names = {node.name for k in numbers for node in self.steps[k]}
            backend = torch._dynamo.lookup_backend(plan.backend) if plan.backend else self._backend
            chosen = [node for node in module.graph.nodes if node.name in names]
            self._made[key] = partly_compiled(module, chosen, partial(self._compiled, backend))
        return self._made[key]

    def _compiled(self, backend: Backend, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._session.loaded.compiles += 1
        try:
            return backend(module, inputs)
        except Exception as error:
            error.is_of_a_compiler = True  # type: ignore[attr-defined]
            raise

    @cached_property
    def _exposing(self) -> tuple[GraphModule, int]:
        """A copy that also returns its floats, and those that its labels are picked from. And its count of outputs."""
        graph = copy.deepcopy(self.module.graph)
        end = graph.output_node()
        pending = list(end.all_input_nodes)
        for node in pending:
            pending += [] if _holds_floats(node) else [each for each in node.all_input_nodes if each not in pending]
        count = len(end.args[0])
        end.args = ((*end.args[0], *(each for each in pending if _holds_floats(each) and each.op.startswith("call"))),)
        return GraphModule(self.module, graph), count


class _Located(Interpreter):
    """Tells a recorder the line of each node, and an error that of its own."""

    def __init__(self, module: GraphModule, owner: str, known: Collection[str]) -> None:
        super().__init__(module)
        self._owner, self._known, self.extra_traceback = owner, known, False

    def run_node(self, node: Node) -> Any:
        token = line_in_graph.set(line_of(node, self._owner, self._known) if is_in_torch_dispatch_mode() else None)
        try:
            return super().run_node(node)
        except Exception as error:
            error.line_in_graph = line_of(node, self._owner, self._known)  # type: ignore[attr-defined]
            raise
        finally:
            line_in_graph.reset(token)


def line_of(node: Node, owner: str, known: Collection[str]) -> CodeLine:
    return line_among((frame[:2] for frame in frames_of(node)), op_of(node), _module_of(node, owner, known))


def op_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _module_of(node: Node, owner: str, known: Collection[str]) -> str:
    """Dynamo's path begins at a variable, which is the owner itself or one of its parts."""
    root, *path = re.findall(r"[^][.']+", re.sub(r"^[LG]|\._modules|\._orig_mod", "", path_of(node))) or [""]
    names = (".".join(filter(None, parts)) for parts in ([owner, *path], [owner, root, *path]))
    return next((name for name in sorted(names, key=len, reverse=True) if name in known), owner)


def is_a_view(node: Node) -> bool:
    """Whether its result shares memory with something that it reads."""
    own, *read = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    return isinstance(own, torch.Tensor) and memory_of(own) in map(memory_of, tensors_of(read))


def _holds_floats(node: Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


@contextmanager
def running(how: Compiled, loaded: Loaded, subject: Subject, example: Example, feeds: Feeds) -> Iterator[Session]:
    """Goes on with the last instance if its calls so far and these begin with the same shapes."""
    is_users = subject.snippet is None
    calls = [str([tensors_in(each)[0].shape for each in values.values()]) for values in (*feeds.earlier, feeds.values)]
    key, session = (
        repr((replace(how, plan=Plan()), subject.sees, subject.in_eval, subject.bits)),
        loaded.compiled.pop(is_users, None),
    )
    shared = min(len(calls), len(session.history)) if session else 0
    if not (is_users and session and session.key == key and session.history[:shared] == calls[:shared]):
        if is_users:
            torch.compiler.reset()
        session = Session(loaded, key, _called(how, example))
    elif how.script:  # what it changed in the module has been undone
        session.called = _called(how, example)
    session.history = max(calls, session.history, key=len)
    session.plan, session.ran, session.steps, session.calls = how.plan, [], 0, 0
    with ExitStack() as stack:
        stack.enter_context(without_caches(how.headers, how.draws_as_eager))
        stack.enter_context(torch._dynamo.config.patch(use_numpy_random_stream=True))  # so that it draws as Python does
        session.passes = stack.enter_context(switched_off(how.plan.off))
        stack.enter_context(_between_dynamo_and_its_backend(session))
        stack.enter_context(_noting_fallbacks(session))
        try:
            yield session
        except BaseException as error:
            if "InvalidCxxCompiler" in f"{type(error).__name__} {error}":
                raise CannotRun(
                    "Inductor needs a C++ compiler, and none works here. Install g++, or name one in the variable CXX."
                ) from None
            if how.plan != Plan():  # Dynamo has had no part in this error
                loaded.compiled[is_users] = session
            raise
    loaded.compiled[is_users] = session


def _called(how: Compiled, example: Example) -> Callable[..., Any]:
    if how.script:
        return apply_of(how.script)(example.called)
    if not how.arguments:
        return example.called
    try:
        plain = example.module if isinstance(example.called, torch.nn.Module) else example.called
        return torch.compile(plain, **copy.deepcopy(dict(how.arguments)))
    except torch._dynamo.exc.InvalidBackend:
        known = listing(torch.compiler.list_backends(exclude_tags=()), 30)
        raise CannotRun(f"torch.compile has no backend {how.arguments['backend']!r}. It has {known}.") from None


@contextmanager
def _between_dynamo_and_its_backend(session: Session) -> Iterator[None]:
    """This meets every graph, wherever torch.compile was called."""
    call = OutputGraph.call_user_compiler

    def calling(output: Any, module: GraphModule, inputs: list[Any]) -> Any:
        session.backends.append(backend := output.compiler_fn)

        def capture(graph: GraphModule, examples: list[Any]) -> Any:
            captured = Captured(session, backend, graph, examples)
            return lambda *values: captured(*values)

        with patch.object(output, "compiler_fn", capture):
            return call(output, module, inputs)

    with patch.object(OutputGraph, "call_user_compiler", calling):
        yield


@contextmanager
def _noting_fallbacks(session: Session) -> Iterator[None]:
    logger = logging.getLogger("torch._dynamo.convert_frame")

    def noting(record: logging.LogRecord) -> bool:
        if _GAVE_UP.search(said := record.getMessage()):
            session.gave_up = session.gave_up or " ".join(said.partition("\nTo log")[0].split())[:300]
        return True

    logger.addFilter(noting)
    try:
        yield
    finally:
        logger.removeFilter(noting)


def compiles(loaded: Loaded) -> int:
    return loaded.compiles


def activity(loaded: Loaded, subject: Subject, feeds: Feeds) -> Activity:
    """Runs a sample, and says what was compiled for it."""
    with suppress(Exception), ready(loaded, subject, feeds) as call:
        call.make()
    if (session := loaded.compiled.get(subject.snippet is None)) is None:
        return Activity((), 0, "", (), {})
    steps = [
        _step(nodes, line_of(nodes[0], owner, session.known), number)
        for graph, owner, number in session.ran
        for nodes in graph.steps
    ]
    settings = [_arguments_of(backend) for backend in session.backends]
    graphs = sum(number == session.calls for *_, number in session.ran)
    return Activity(tuple(steps), graphs, session.gave_up, tuple(session.passes), next(iter(settings), {}))


def _step(nodes: Sequence[Node], line: CodeLine, call: int) -> Step:
    is_idle = [not isinstance(node.meta.get("example_value"), torch.Tensor) or is_a_view(node) for node in nodes]
    names = tuple(map(op_of, nodes))
    busy = [
        name
        for name, idle in zip(names, is_idle, strict=True)
        if not idle or re.search("setitem|[^_]_$|^i(add|sub|mul|truediv)$", name)
    ]
    line = replace(line, op=max(reversed(busy or names), key=lambda name: name not in _ARITHMETIC))
    return Step(line, source_of(nodes[0]), names, tuple(busy), call, any(map(_RANDOM.search, names)))


def _arguments_of(backend: Any) -> dict[str, Any]:
    """Those for torch.compile that give this backend, as far as they are plain."""
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    name, config = getattr(backend, "compiler_name", ""), getattr(backend, "config", {})
    own = getattr(backend, "compiler_fn", None)
    is_named = own is None or (name in torch.compiler.list_backends(()) and torch._dynamo.lookup_backend(name) is own)
    options = {key: value for key, value in config.items() if isinstance(value, bool | int | float | str)}
    found = {"backend": name if is_named else None, "dynamic": getattr(backend, "dynamic", None), "options": options}
    return {key: value for key, value in found.items() if value not in (None, {})}
