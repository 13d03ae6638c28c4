"""What Python took from the tensors of one run. A tracer holds all of that for every input."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from bisect_nn.core.results import CodeLine
from bisect_nn.core.sample import Axis


@dataclass(frozen=True)
class Reading:
    """One time that a size or a value became a Python number, or that such a number was tested."""

    place: str  # the same in each run
    where: CodeLine
    outcome: bool | float | bytes  # the bytes are a digest of several numbers
    inputs: frozenset[str]  # whose values it follows; none for a size
    value: float | None = None  # that was read or tested
    goals: tuple[float, ...] = ()  # at which that value may lead the code another way


@dataclass(frozen=True)
class WatchedRun:
    readings: tuple[Reading, ...] = ()
    path: int = 0  # a digest of the ops that lead to the outputs, with their plain arguments
    ops: int = 0  # how many ran
    inputs: frozenset[str] = frozenset()  # whose values reach an output or a reading
    elements: int = 0  # of all results together
    changes_state: bool = False
    fails: bool = False
    refuses: bool = False  # it fails by an `assert` or a `raise`

    @cached_property
    def places(self) -> dict[str, list[Reading]]:
        found = defaultdict(list)
        for reading in self.readings:
            found[reading.place].append(reading)
        return dict(found)

    def outcomes(self, place: str) -> list[bool | float | bytes]:
        return [reading.outcome for reading in self.places.get(place, ())]


@dataclass(frozen=True)
class Forced:
    """Every reading at a place gives this number. Without one, each test gives the opposite."""

    place: str
    number: float | None = None


@dataclass(frozen=True)
class Bound:
    """The first length of an axis for which something no longer holds that an exporter has assumed."""

    axis: Axis
    length: int
    where: CodeLine | None  # None inside PyTorch itself
