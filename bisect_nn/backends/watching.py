"""Watching a run shows its inner tensors as they are computed, with no second compile and no change to the model.

The main process holds a `Watch`. In the worker, a `Witness` reports to it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.protocol import Job, Run

if TYPE_CHECKING:
    from bisect_nn.tensors.store import Held

See = Callable[[str, Any], None]


class Unseen(Exception):
    """The run could not be watched to its end."""


class Watchable:
    """A backend whose `compile` may answer a `WatchedJob` with a `WatchedRun`."""

    def can_watch(self, op_types: Collection[str]) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class WatchedJob(Job):
    names: Collection[str]  # the tensors to show
    threads: int  # that the compile may use


@dataclass(frozen=True)
class WatchedRun:
    plain: Run
    watched: Callable[[dict[str, Any], See], Sequence[Any]]  # raises when it loses track of the run
    names: Collection[str]  # the tensors that it shows

    def __call__(self, feeds: dict[str, Any]) -> Sequence[Any]:
        return self.plain(feeds)


class Watch:
    """Asks for groups of tensors. Each arrives whole and in order, less the tensors that the backend cannot show."""

    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        self.groups = groups
        self._arrived: list[dict[str, Held]] = []
        self._is_closed = False
        self._failed_at: str | None = None
        self._changed = threading.Condition()

    @property
    def delivered(self) -> int:
        return len(self._arrived)

    def deliver(self, values: dict[str, Held]) -> None:
        with self._changed:
            self._arrived.append(values)
            self._changed.notify_all()

    def take_from(self, earlier: Watch) -> None:
        """Of the same run, which has ended."""
        for values in earlier._arrived if earlier.groups == self.groups else ():
            self.deliver(values)

    def close(self, failed_at: str | None = None) -> None:
        with self._changed:
            self._is_closed, self._failed_at = True, failed_at
            self._changed.notify_all()

    def failed_at(self) -> str | None:
        """Waits until nothing more will arrive. The stage at which the run had failed by then."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed)
            return self._failed_at

    def __iter__(self) -> Iterator[dict[str, Held]]:
        """Waits for each group. After `Unseen`, the earlier groups are not to be trusted."""
        for k in range(len(self.groups)):
            with self._changed:
                while self.delivered <= k and not self._is_closed:
                    self._changed.wait()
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
