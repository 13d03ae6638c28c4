"""What is known of each node of one graph on one sample. One thread writes it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from bisect_nn.core.interface import setting
from bisect_nn.core.results import Effect, Node, Noise, Verdict
from bisect_nn.core.side import Outputs
from bisect_nn.graph.case import Case
from bisect_nn.graph.index import Graph, Nodes
from bisect_nn.onnx_search.locate.scanner import Scan
from bisect_nn.onnx_search.probe.noise import NoiseSite
from bisect_nn.onnx_search.probe.pair import Outcome, Pair
from bisect_nn.onnx_search.probe.recording import Recording
from bisect_nn.search.verdict import verdict_from


class State(Enum):
    OPEN = auto()
    AGREES = auto()
    ROUNDS = auto()  # it differs by rounding at most
    PINNED = auto()  # it is at fault or random, so its readers get its recorded values
    UNTESTABLE = auto()


@dataclass(frozen=True)
class Fault:
    """One bug, as the sets of nodes that fail on identical inputs. The first is 1-minimal. Faults may overlap."""

    places: tuple[Nodes, ...]


@dataclass(frozen=True, eq=False)
class Settled:
    """A fault whose effect on the model's outputs is known."""

    graph: Graph  # a body, for a fault inside one
    position: Nodes  # in the top-level graph, and then in each body
    nodes: tuple[Node, ...]
    places: tuple[tuple[Node, ...], ...]
    outcome: Outcome  # of the slice of `nodes`
    effect: Effect
    recording: Recording
    pair: Pair
    in_model: Outcome | None = None  # the run of the whole graph
    finished: tuple[Outputs, Outputs] | None = None  # the graph's outputs from each side's result


@dataclass(frozen=True)
class Doubt:
    reason: str
    failing: tuple[tuple[Node, ...], Case] | None = None  # the smallest failing slice so far


class Ledger:
    """The state of each node. It starts with every node open, which means unresolved."""

    def __init__(self, graph: Graph, is_extra: bool = False) -> None:
        """The verdict does not rest on an extra sample, so its outputs may be blank."""
        self.graph, self.is_extra = graph, is_extra
        self.known = dict.fromkeys(graph.operators, State.OPEN)
        self.symptom: Outcome | None = None  # of the untouched graph
        self.unexplained: tuple[Nodes, Outcome] | None = None  # a difference that needs a cause, or to be noise
        self.is_within_tolerance = False  # the outputs agree, and the search only looks closer
        self.blank_outputs: Sequence[str] = ()
        self.unsettled: list[Fault] = []
        self.failing: set[int] = set()  # the nodes of the located failures
        self.causes: list[Settled] = []
        self.harmless: list[Settled] = []
        self.unopened: list[tuple[int, Settled | None]] = []  # pinned nodes with bodies, and their faults
        self.noise_sites: list[NoiseSite] = []
        self.noise: Noise | None = None
        self.scans: list[Scan] = []
        self.scanned: set[int] = set()
        self._doubts: list[Doubt] = []
        self._deferred: list[set[int]] = []
        self._probed: tuple[Nodes, Outcome] | None = None

    @classmethod
    def of_only(cls, graph: Graph, nodes: Iterable[int]) -> "Ledger":
        ledger = cls(graph)
        ledger.mark(ledger.known.keys() - set(nodes), State.PINNED)  # it is not part of this search
        return ledger

    def mark(self, nodes: Iterable[int], state: State) -> None:
        self.known |= dict.fromkeys(nodes, state)

    def having(self, *states: State) -> set[int]:
        """The nodes in these states, less the deferred ones."""
        return {node for node, state in self.known.items() if state in states}.difference(*self._deferred)

    @property
    def region(self) -> Nodes:
        """The open nodes that are being searched now."""
        return tuple(sorted(self.having(State.OPEN)))

    @property
    def left_open(self) -> list[int]:
        """The open nodes, with the deferred ones."""
        return [node for node, state in self.known.items() if state is State.OPEN]

    @property
    def unpinned(self) -> set[int]:
        return self.having(State.OPEN, State.AGREES, State.ROUNDS)

    @property
    def rest(self) -> Outcome | None:
        """How the region compares. None until it has been probed as it is now."""
        return self._probed[1] if self._probed and self._probed[0] == self.region else None

    @property
    def state(self) -> tuple[object, ...]:
        """All that the next step depends on."""
        pending = len(self.unsettled), len(self.unopened), len(self.scanned), self.unexplained is None
        return tuple(self.known.values()), tuple(self.deferred), self.rest is None, pending

    def record_rest(self, outcome: Outcome) -> None:
        region = self.region
        self._probed = region, outcome
        if self.symptom is None or outcome.case is self.symptom.case:
            self.symptom = outcome
        has_cause = any(cause.outcome.differs for cause in self.causes)
        if outcome.differs and self.graph.random.isdisjoint(region) and not has_cause:
            self.unexplained = self.unexplained or (region, outcome)

    def add_fault(self, fault: Fault) -> None:
        self.unsettled.append(fault)
        self.mark((node for place in fault.places for node in place), State.PINNED)  # it differs on identical inputs

    def add_failure(self, fault: Fault, needed: Iterable[int]) -> None:
        self.unsettled.append(fault)
        self.failing.update(node for place in fault.places for node in place)
        self.mark((place[0] for place in fault.places if len(place) == 1), State.PINNED)  # it fails on its own
        self.set_apart(fault, needed)

    def set_apart(self, fault: Fault, needed: Iterable[int]) -> None:
        """Defers nodes that fail together, since they may hide wrong values. The `needed` ones come last."""
        self._deferred = self._deferred or [set(), set()]
        others, last = self._deferred[0], self._deferred[-1]
        last.update(needed)
        others.update(node for place in fault.places for node in place)
        others -= last

    @property
    def deferred(self) -> list[Nodes]:
        groups = (tuple(sorted(i for i in group if self.known[i] is State.OPEN)) for group in self._deferred)
        return list(filter(None, groups))

    def resume_deferred(self) -> None:
        waiting = [set(group) for group in self.deferred[1:]]
        self._deferred = [set(), *waiting] if waiting else []

    def add_cause(self, cause: Settled) -> None:
        self.causes.append(cause)
        self.unexplained = None if cause.outcome.differs else self.unexplained

    def withdraw(self, cause: Settled, reason: str) -> None:
        """Turns a cause that no repro bears out into a doubt."""
        self.causes.remove(cause)
        self.add_doubt(Doubt(reason, (cause.nodes, cause.outcome.case)))

    def add_doubt(self, doubt: Doubt) -> None:
        self._doubts.append(doubt)

    def add_doubts(self, doubts: Iterable[Doubt | None]) -> None:
        self._doubts += filter(None, doubts)

    def give_up(self, nodes: Iterable[int], doubt: Doubt) -> None:
        self.mark(nodes, State.UNTESTABLE)
        self.add_doubt(doubt)

    @property
    def doubt(self) -> Doubt | None:
        """Why the graph, less its causes, has not been shown to agree."""
        if self._doubts:
            return self._doubts[0]
        untested = {State.OPEN, State.UNTESTABLE}.intersection(self.known.values())
        if untested or self.symptom is None or self.unsettled or self.unopened or self.unexplained:
            return Doubt("the search did not get to the end")
        if self.causes:
            return None
        if self.symptom.mismatch and self.symptom.mismatch.failure:
            return Doubt("the failure does not come back when the model is cut")
        if self.blank_outputs and self.harmless:
            return Doubt(
                "the outputs show nothing, and an op inside differs. "
                f"Give {setting('inputs')} that the model responds to"
            )
        return None


def verdict_of(ledgers: Sequence[Ledger]) -> Verdict:
    has_doubt = not ledgers or any(ledger.doubt for ledger in ledgers)
    return verdict_from(any(each.causes for each in ledgers), has_doubt, any(each.noise for each in ledgers))
