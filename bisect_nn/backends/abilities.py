"""What a backend may do besides running a model. It has an ability by having its methods, with no base class."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from bisect_nn.backends.protocol import Job, Options, Run, Switch
from bisect_nn.core.scope import TICK

if TYPE_CHECKING:
    from bisect_nn.core.results import Failure, Source
    from bisect_nn.core.store import LazyValue

# Shape arithmetic is this small. A followed import does not pass larger values on.
MOST_SHOWN_ELEMENTS = 64
See = Callable[[str, Any], None]


@runtime_checkable
class HasLevels(Protocol):
    def levels(self) -> list[tuple[Options, str]]:
        """Options for less optimisation, from none upwards, each with how a user of the runtime asks for it."""


@runtime_checkable
class HasPasses(Protocol):
    def passes(self, job: Job) -> list[str]:
        """The optimiser passes that can be switched off, likeliest first. Runs in a worker."""

    def without(self, passes: Sequence[str]) -> tuple[Options, str]:
        """Options that switch these passes off, and how a user of the runtime does that."""


@runtime_checkable
class HasSwitches(Protocol):
    def switches(self, op_types: Collection[str]) -> list[Switch]:
        """The settings that are worth trying on a fault in these ops, likeliest first."""


@runtime_checkable
class Threaded(Protocol):
    def one_thread(self) -> Switch | None:
        """The setting that ends a race between threads. None when these options have it."""


@runtime_checkable
class Specialising(Protocol):
    """A backend that compiles for the sizes that it is fed, and can also leave the model's open dims symbolic."""

    is_symbolic: bool

    def symbolic(self) -> Options | None:
        """Options under which one compile serves all sizes. None where these have that, or rule it out."""


@runtime_checkable
class EmulatesHalves(Protocol):
    def with_native_halves(self) -> Options | None:
        """Options that should give the same 16-bit values, only faster. The machine may refuse them."""


@runtime_checkable
class ListsOps(Protocol):
    def optimised_ops(self, job: Job) -> list[tuple[str, str]] | None:
        """The domain and type of each node that really runs, or None when that is unknown. Runs in a worker."""


@runtime_checkable
class LocatesErrors(Protocol):
    def raised_at(self, failure: Failure) -> Source | None:
        """The line of the runtime's own code that a maintainer should look at for this error."""


@runtime_checkable
class FindsRoots(Protocol):
    def root_in(self, job: Job) -> str:
        """An output of the node at which the fault begins, for the fewest nodes that show one. Runs in a worker."""


@runtime_checkable
class Tunable(Protocol):
    records_pass: str  # the one of `passes` that applies tuning records
    records_file: Path | None  # None when these options apply no records

    def without_records(self, lines: Collection[int], folder: Path) -> Options:
        """Copy the tuning database to `folder`, less these lines. Returns the options that use the copy."""


@dataclass(frozen=True)
class DumpedTensor:
    node: str
    index: int
    is_input: bool
    dtype: str
    shape: tuple[int, ...]


@runtime_checkable
class WritesDumps(Protocol):
    dump_format: str  # for messages

    @staticmethod
    def dumped_tensor(file: Path) -> DumpedTensor | None:
        """What the name of a file of raw bytes says of it. None for a name of another form."""


@runtime_checkable
class Followable(Protocol):
    """An importer that can be followed node by node, to see how it holds each tensor and where it raises."""

    def follow_import(self, job: Job, following: Following) -> None: ...

    def converter(self, op_type: str, opset: int) -> Callable[..., object]:
        """The function that imports this op, or the one that lists the ops when there is none."""


@dataclass(frozen=True)
class View:
    """What an importer knows of a tensor. None stands for what it does not know."""

    form: str  # "tensor", "constant", or the importer's own word for another way to hold it
    dtype: str | None = None
    shape: list[int | None] | None = None
    value: list[float] | None = None  # flattened
    knows_value: bool = False


@dataclass(frozen=True)
class Following:
    """One followed import. After an error it goes on from the recorded outputs of that node."""

    recorded: Mapping[str, LazyValue]
    static: Collection[str]  # these go on as constants, as they would in a slice
    on_tensor: Callable[[str, View], None]
    on_error: Callable[[str, Exception], None]  # gets the node's first output


@runtime_checkable
class Watchable(Protocol):
    """A backend that shows a run's inner tensors as they come, with no second compile and no change to the model.

    The main process holds a `Watch`. In the worker, a `Witness` reports to it.
    """

    def can_watch(self, op_types: Collection[str]) -> bool:
        """Whether `compile` may answer a `WatchedJob` with a `WatchedRun`."""


class Unseen(Exception):
    """The run could not be watched to its end."""


@dataclass(frozen=True)
class WatchedJob(Job):
    names: Collection[str]  # the tensors to show


@dataclass(frozen=True)
class WatchedRun:
    plain: Run
    watched: Callable[[dict[str, Any], See], Sequence[Any]]  # raises when it loses track of the run
    names: Collection[str]  # the tensors that it shows

    def __call__(self, feeds: dict[str, Any]) -> Sequence[Any]:
        return self.plain(feeds)


class Watch:
    """A request for groups of tensors. Each arrives whole and in order, less those that the backend cannot show."""

    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        self.groups = groups
        self._arrived: list[dict[str, LazyValue]] = []
        self._is_closed = False
        self._failed_at: str | None = None
        self._changed = threading.Condition()

    @property
    def delivered(self) -> int:
        return len(self._arrived)

    def deliver(self, values: dict[str, LazyValue]) -> None:
        with self._changed:
            self._arrived.append(values)
            self._changed.notify_all()

    def take_from(self, earlier: Watch) -> None:
        """Take over the groups of an earlier watch of the same run, which has ended."""
        for values in earlier._arrived if earlier.groups == self.groups else ():
            self.deliver(values)

    def close(self, failed_at: str | None = None) -> None:
        with self._changed:
            self._is_closed, self._failed_at = True, failed_at
            self._changed.notify_all()

    def failed_at(self) -> str | None:
        """The stage at which the run failed, if it did. Waits until nothing more will arrive."""
        with self._changed:
            while not self._is_closed:
                self._changed.wait(TICK)  # awake, for signals
            return self._failed_at

    def __iter__(self) -> Iterator[dict[str, LazyValue]]:
        """Waits for each group. After `Unseen`, the earlier groups are not to be trusted."""
        for k in range(len(self.groups)):
            with self._changed:
                while self.delivered <= k and not self._is_closed:
                    self._changed.wait(TICK)
            if self.delivered <= k:
                raise Unseen
            yield self._arrived[k]


class Witness:
    def __init__(
        self, groups: Sequence[Sequence[str]], save: Callable[[str, Any], Any], send: Callable[[dict[str, Any]], None]
    ) -> None:
        """`save` puts a tensor on disk and returns its entry. `send` takes the entries of a whole group."""
        self._groups, self._save, self._send = groups, save, send

    def run(self, compiled: WatchedRun, feeds: dict[str, Any], outputs: Sequence[str]) -> Sequence[Any]:
        coming = {*compiled.names, *outputs}
        group_of = {name: k for k, names in enumerate(self._groups) for name in names if name in coming}
        sizes = [sum(name in group_of for name in names) for names in self._groups]
        entries: list[dict[str, Any]] = [{} for _ in self._groups]
        sent = 0

        def see(name: str, value: Any) -> None:
            nonlocal sent
            if name in group_of and name not in entries[group_of[name]]:
                entries[group_of[name]][name] = self._save(name, value)
            # The last group waits for the end of the run, and so vouches for the others.
            while sent < len(sizes) - 1 and len(entries[sent]) == sizes[sent]:
                self._send(entries[sent])
                sent += 1

        results = compiled.watched(feeds, see)
        for name, value in zip(outputs, results, strict=True):
            see(name, value)
        for group in entries[sent:]:
            self._send(group)
        return results
