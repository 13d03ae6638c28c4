"""What the search and the module's process say to each other about torch.compile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bisect_nn.core.results import CodeLine
from bisect_nn.pytorch.messages import Variant

Source = tuple[str, str]  # the name of a file, and the code of a line in it


@dataclass(frozen=True)
class Plan:
    """Which steps of Dynamo's graphs are compiled, and how. The others run in eager mode."""

    only: tuple[int, int] | None = None  # the first step, and the one behind the last
    kept: tuple[Source, ...] = ()  # eager, wherever they run
    backend: str = ""  # in place of the user's
    off: tuple[str, ...] = ()  # switches
    exposes: bool = False  # the outputs are the floats that each graph's results are, or are picked from

    def compiles(self, step: int, source: Source) -> bool:
        return (self.only is None or step in range(*self.only)) and source not in self.kept


@dataclass(frozen=True)
class Compiled(Variant):
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for torch.compile; none if the user has called it
    headers: str = ""  # the folder for precompiled C++ headers
    draws_as_eager: bool = False
    script: str = ""  # an apply.py, which makes what is called
    plan: Plan = Plan()
    runner = "bisect_nn.pytorch.hosted.compiling:running"


@dataclass(frozen=True)
class Step:
    """The nodes that one line makes, one time that it runs."""

    where: CodeLine
    source: Source
    ops: tuple[str, ...]
    busy: tuple[str, ...]  # those that are neither views nor sizes
    call: int
    may_draw: bool


@dataclass(frozen=True)
class Activity:
    """What torch.compile did for one sample."""

    steps: tuple[Step, ...]
    graphs: int  # that ran in the last call
    gave_up: str  # what Dynamo said when it fell back to eager mode
    switches: tuple[str, ...]
    arguments: dict[str, Any]  # for torch.compile, that give the same backend. A backend without a name is left out
