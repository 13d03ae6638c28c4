"""How the ops of a graph feed each other. Ops are known by their position in an order in which they can run."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property


class Topology:
    """Subclasses give what each op reads and writes, and the outputs."""

    reads: Sequence[tuple[str, ...]]
    writes: Sequence[tuple[str, ...]]
    outputs: Sequence[str]
    literals: Collection[int] = ()  # ops that only hold a constant, and so are nobody's parent

    @cached_property
    def producer(self) -> dict[str, int]:
        return {name: i for i, names in enumerate(self.writes) for name in names}

    @cached_property
    def consumers(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for i, names in enumerate(self.reads):
            for name in names:
                found.setdefault(name, []).append(i)
        return found

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(self.outputs)

    @cached_property
    def operators(self) -> tuple[int, ...]:
        """The ops to search. A literal travels with its readers, unless nothing reads it."""
        carried = {i for i in self.literals if self.children(i) and self.output_names.isdisjoint(self.writes[i])}
        return tuple(i for i in range(len(self.reads)) if i not in carried)

    def used_writes(self, op: int) -> tuple[str, ...]:
        """The results that something reads. An op that nothing reads still shows its first."""
        used = tuple(name for name in self.writes[op] if name in self.consumers or name in self.output_names)
        return used or self.writes[op][:1]

    def parents(self, op: int) -> list[int]:
        found = (self.producer[name] for name in self.reads[op] if name in self.producer)
        return [i for i in found if i not in self.literals]

    def children(self, op: int) -> list[int]:
        return [i for name in self.writes[op] for i in self.consumers.get(name, ())]

    def ancestors(self, op: int, among: Iterable[int]) -> list[int]:
        """The ops that lead to this one, nearest first."""
        return _reach([op], self.parents, set(among))

    def all_ancestors(self, ops: Iterable[int], without: Iterable[int] = ()) -> list[int]:
        return _reach(list(ops), self.parents, set(self.operators).difference(without))

    def ops_leading_to(self, names: Iterable[str]) -> set[int]:
        """The ops that these tensors depend on, with those that write them."""
        ends = [self.producer[name] for name in names if name in self.producer]
        return {*ends, *self.all_ancestors(ends)}

    def descendants(self, ops: Iterable[int], among: Iterable[int]) -> list[int]:
        return _reach(list(ops), self.children, set(among))

    def ops_after(self, names: Iterable[str]) -> list[int]:
        """The ops that depend on these tensors, in order."""
        readers = {op for name in names for op in self.consumers.get(name, ())}
        return sorted({*readers, *self.descendants(readers, self.operators)})

    def tensors_before(self, names: Iterable[str], stops: Collection[str] = ()) -> list[str]:
        """These tensors and the computed ones that lead to them, as far as `stops`, in order."""
        found = {name for name in names if name in self.producer}
        pending = list(found)
        while pending:
            for name in self.reads[self.producer[pending.pop()]]:
                if name in self.producer and name not in found and name not in stops:
                    found.add(name)
                    pending.append(name)
        return sorted(found, key=lambda name: (self.producer[name], name))


def _reach(start: list[int], neighbours: Callable[[int], list[int]], among: set[int]) -> list[int]:
    queue, seen = list(start), set(start)
    for op in queue:
        for neighbour in neighbours(op):
            if neighbour in among and neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
    return queue[len(start) :]
