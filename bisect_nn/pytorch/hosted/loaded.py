"""What the process keeps between calls: the user's module, and what was made from it."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from bisect_nn.core import store
from bisect_nn.core.results import Failure
from bisect_nn.core.side import Outputs, Results
from bisect_nn.pytorch.hosted.arrays import to_array, to_tensor
from bisect_nn.pytorch.hosted.example import Example
from bisect_nn.pytorch.hosted.lines import failure_of
from bisect_nn.pytorch.messages import Snippet, Subject
from bisect_nn.workers.memory import move_to_a_file

T = TypeVar("T")


class Loaded:
    def __init__(self, example: Example, scratch: Path) -> None:
        self.example, self.scratch = example, scratch
        self.names = {id(module): name for name, module in example.module.named_modules()}
        self.compiled: dict[bool, Any] = {}  # what Dynamo has made of the module, and of the last excerpt
        self.compiles = 0
        self.observer: Any = None  # is told of each of its graphs that runs, with the number of its first step
        self.objects: list[Any] = []  # which recorded statements name
        self.stored_weights: dict[object, store.LazyValue] = {}
        self._kept: dict[tuple[str, bool], tuple[str, Any]] = {}

    def move_weights_to_a_file(self) -> None:
        """Lets the weights be paged out. The runtime has a copy of them, and the two run in turns."""
        weights = (each for each in self.example.plain_weights if each.is_cpu and not each.is_pinned())
        self._moved = {each.untyped_storage() for each in weights}  # held, so that nothing else gets their pages
        move_to_a_file([(storage.data_ptr(), storage.nbytes()) for storage in self._moved], self.scratch)

    @contextmanager
    def using(self, subject: Subject) -> Iterator[Example]:
        """Gives the subject's module with its example, and afterwards undoes all that was done to them."""
        example = self.example if subject.snippet is None else self._built(subject.snippet)
        if subject.example is not None:
            args, kwargs = example.holding(example.tensors_from(subject.example))
            options = {**example.options, "kwargs": kwargs}
            example = replace(example, args=args, kwargs=kwargs, options=options, exported=(example.exported[0], args))
        with example.left_as_it_is():
            if subject.in_eval:
                with suppress(NotImplementedError):  # a loaded program has no modes
                    example.module.eval()
            yield example.with_options(subject.options)

    def kept(self, what: str, subject: Subject, make: Callable[[], T]) -> T:
        """Remembers a thing for the user's module, and for the last excerpt."""
        place, key = (what, subject.snippet is None), repr(subject)
        if self._kept.get(place, ("",))[0] != key:
            self._kept[place] = key, make()
        return self._kept[place][1]

    def write(self, tensors: Iterable[tuple[str, Any]]) -> Outputs:
        """Takes tensors and arrays, one in memory at a time."""
        written, path = Outputs(), self.new_file()
        for name, tensor in tensors:
            written |= store.on_disk({name: tensor if isinstance(tensor, np.ndarray) else to_array(tensor)}, path)
        return written

    def results(self, computed: Iterable[tuple[str, Any]], stage: str) -> Results:
        """Writes tensors, and turns errors into failures."""
        failures: dict[str, Failure] = {}

        def tensors() -> Iterator[tuple[str, Any]]:
            for name, each in computed:
                if isinstance(each, Exception):
                    failures[name] = failure_of(each, stage)
                else:
                    yield name, each

        return {**self.write(tensors()), **failures}

    def new_file(self) -> str:
        handle, path = tempfile.mkstemp(dir=self.scratch)
        os.close(handle)
        return path

    def _built(self, snippet: Snippet) -> Example:
        scope: dict[str, Any] = {"torch": torch, "math": math, "objects": self.objects}
        exec(snippet.source, scope)
        module = scope["Repro"]().eval()
        for name, value in snippet.weights.items():
            module.register_buffer(name, to_tensor(store.fetch_tensor(value)))
        arrays = {name: store.fetch_tensor(value) for name, value in snippet.feeds.items()}
        args = tuple(to_tensor(np.resize(x, snippet.exported_at.get(name, x.shape))) for name, x in arrays.items())
        return Example(module, args, {}, {}, (module, args), module)
