"""A route is the way from side a to side b, as a table of stages. The first whose side shows an error is at fault."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from bisect_nn.core.bisection import halve, minimise
from bisect_nn.core.results import CodeLine, Effect, Failure, Finding, Mismatch, Noise, StageName
from bisect_nn.core.sample import Dim, Sample
from bisect_nn.core.side import Excerpt, Outputs, Side, mismatch_of
from bisect_nn.core.tolerance import Tolerance, error_of
from bisect_nn.core.watch import Bound, Reading
from bisect_nn.search.pairing import Gap, GapSearch

if TYPE_CHECKING:
    from bisect_nn.search.method import RouteSearch

log = logging.getLogger(__name__)

# Takes side a, of the whole model or of an excerpt, as far as a stage. None where it cannot.
SideOf = Callable[[Side], Side | None]


@dataclass(frozen=True)
class Switches:
    """The optional passes of a stage."""

    names: Callable[[Side], Sequence[str]]
    without: Callable[[Side, Sequence[str]], Side]  # from side a, the stage's side with these passes off
    advice: Callable[[Sequence[str]], str]  # how the user switches them off
    label: str = "{}"  # for their names in a sentence

    def guilty(self, a: Side, is_right: Callable[[Side], bool]) -> tuple[str, ...]:
        """The fewest passes without which the stage's side is right. Empty if no set of them is enough."""
        names = self.names(a)

        def cures(some: Sequence[int], *_: Sequence[int]) -> bool:
            return is_right(self.without(a, [names[k] for k in some]))

        everything = range(len(names))
        return tuple(names[k] for k in minimise(halve(everything, cures), cures)) if names and cures(everything) else ()


@dataclass(frozen=True)
class Stage:
    name: StageName
    side: SideOf
    advice: str = "Write this line with other operators."
    switches: Switches | None = None
    second_opinion: Callable[[Side], Side] | None = None  # if this is right, the error comes from what runs `side`
    # The line, title and advice for a gap of its own side, where no excerpt shows the error.
    describe: Callable[[Gap, GapSearch], tuple[CodeLine, str, str]] | None = None
    # For a last stage that is searched apart, against the one before. The line is where that one was run wrongly.
    search: Callable[["RouteSearch", Sample, CodeLine | None], None] | None = None

    def side_of(self, a: Side) -> Side:
        side = self.side(a)
        assert side is not None
        return side


@dataclass(frozen=True)
class Culprit:
    """A finding, with what its repro is made from."""

    finding: Finding  # with an excerpt, its title holds none of the user's names
    excerpt: Excerpt | None = None
    stage: Stage | None = None
    doubt: str = ""  # what it may hide
    is_last: bool = False  # no gap behind it can be trusted
    is_a_tie: bool = False
    lines: tuple[tuple[str, str], ...] = ()  # files and code that mend it once they are run side a's way
    via: "Route | None" = field(default=None, repr=False)  # that found it, where that is one leg of a longer route
    folder: Path | None = None  # of a repro that is finished already
    then: "Route | None" = field(default=None, repr=False)  # on which the search has to begin again

    @classmethod
    def at(
        cls,
        stage: Stage | StageName,
        line: CodeLine,
        title: str,
        mismatch: Mismatch,
        advice: str,
        proof: str = "",
        **more: Any,
    ) -> "Culprit":
        if isinstance(stage, Stage):
            more["stage"], stage = stage, stage.name
        effect = Effect(True, proof)
        finding = Finding(
            kind=mismatch.kind,
            title=title,
            mismatch=mismatch,
            effect=effect,
            workaround=advice,
            stage=stage,
            pytorch=line,
        )
        return cls(finding, **more)

    @property
    def line(self) -> CodeLine:
        assert self.finding.pytorch is not None
        return self.finding.pytorch

    def is_like(self, other: "Culprit") -> bool:
        a, b = ((x.finding.title, x.line.position, (x.finding.pytorch_b or x.line).position) for x in (self, other))
        return a == b

    def saying(self, **changes: Any) -> "Culprit":
        """A copy with these fields of the finding changed."""
        return replace(self, finding=replace(self.finding, **changes))

    def proven(self, proof: str) -> "Culprit":
        return self.saying(effect=Effect(True, proof))


class RoundingJudge(Protocol):
    def mismatch(self, expected: Outputs, got: Outputs) -> Mismatch | None:
        """How the outputs differ by more than rounding."""

    def noise(self, expected: Outputs, got: Outputs, names: tuple[str, str]) -> Noise:
        """Describes outputs that have no such mismatch. `names` are the sides'."""


class Route:
    """A subclass gives `stages`. The methods are for what is particular to it, and may all be left as they are."""

    stages: Sequence[Stage]
    # Other ways to take an excerpt along the route, for an error that the plain one does not show.
    forms: Sequence[Callable[[Excerpt], Excerpt | None]] = ()
    noun = "side b"  # what sentences call the far end
    # Side b is a module too. The samples are then calls in turn on one instance, and both sides draw the same numbers.
    is_a_module = False
    runs_excerpts = True  # side b can be made of any part of side a
    is_bound_to_a_scale = False  # side b is not meant for inputs that are much larger or smaller than the user's

    def __init__(self, a: Side) -> None:
        self.a = a

    @cached_property
    def b(self) -> Side:
        return self.stages[-1].side_of(self.a)

    @cached_property
    def paired(self) -> Side:
        """The side whose tensors are paired with side a's."""
        return self.paired_stage.side_of(self.a)

    @property
    def paired_stage(self) -> Stage:
        return self.stages[-2:][0] if self.stages[-1].search else self.stages[-1]

    def first_at_fault(
        self, a: Side, shows: Callable[[Side], bool], is_right: Callable[[Side], bool] = lambda _: False
    ) -> Stage | None:
        """Takes `a`, an excerpt or the whole model, through the stages in order."""
        for stage in self.stages:
            if (side := stage.side(a)) is None:
                continue
            if shows(side) and not (stage.second_opinion and is_right(stage.second_opinion(a))):
                log.info("the stage %s is the first to show the error", stage.name)
                return stage
            log.info("the stage %s does not show the error", stage.name)
        return None

    def rounding_on(self, sample: Sample, tolerance: Tolerance) -> RoundingJudge | None:
        """For a side b whose inner tensors cannot be paired with side a's."""
        return None

    @property
    def remembers_calls(self) -> bool:
        """For a module as side b: whether a call may change what a later one gives."""
        return True

    @property
    def is_too_long_to_watch(self) -> bool:
        """Only for a side b that assumes nothing of its inputs."""
        return False

    def error_on(self, sample: Sample, expected: Outputs, got: Outputs) -> float:
        """The largest relative error of the outputs."""
        return max(map(error_of, expected.values(), got.values()))

    def differs(self, expected: Outputs, got: Outputs) -> bool:
        """Whether outputs are further apart than the two sides are as a rule."""
        return mismatch_of(expected, got, Tolerance()) is not None

    def is_meant_for(self, sample: Sample) -> bool:
        """Whether side b is meant for a sample that was made up, and that side a takes."""
        return True

    def look_behind(self, search: "RouteSearch", sample: Sample) -> bool:
        """Compares what lies behind outputs that hide an error. False leaves that to the pairing of tensors."""
        return False

    def open_dims(self, sample: Sample) -> list[Dim]:
        return []

    def most_sizes(self) -> int:
        """How many other sizes are worth their time."""
        return 6

    @property
    def example(self) -> Sample | None:
        """What side b was made from, if it may have kept something of that."""
        return None

    def may_freeze(self, reading: Reading) -> bool:
        """Whether side b may keep what Python took here on the example."""
        return self.example is not None

    def has_other_arm(self, sample: Sample, test: Reading) -> bool | None:
        """Whether side b is right when both sides are made to go the other way here. None if it has no such way."""
        return None

    def bounds(self) -> Sequence[Bound] | None:
        """The sizes up to which side b was made to hold. None if its maker does not say."""
        return None

    def lacks_a_threshold(self, sample: Sample) -> bool:
        """Whether side a clips or tests values at a number that is nowhere in side b."""
        return False

    def special_ids(self, sample: Sample) -> Sequence[int]:
        """The integers that one side tests for, and the other does not."""
        return ()

    def ignored_inputs(self) -> Collection[str]:
        """Those that side b does not read."""
        return ()

    def explain_first(self, gap: Gap | None, search: GapSearch, symptom: Mismatch) -> Culprit | None:
        """Finds a cause that hides all others, with the route without it. `gap` is None when none could be closed."""
        return None

    def explain_gap(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit | None:
        """Finds a cause of this gap that comes before all stages."""
        return None

    def explain_open_end(self, search: GapSearch, symptom: Mismatch) -> Culprit | None:
        """Finds a cause where outputs are left that differ, and no gap before them can be closed."""
        return None

    def explain_last(self, gap: Gap, search: GapSearch, mismatch: Mismatch) -> Culprit | None:
        """Finds a cause for ops that are wrong on identical inputs, though no excerpt of them is."""
        return None

    def explain_whole(self, search: "RouteSearch", sample: Sample, mismatch: Mismatch) -> Culprit | None:
        """Finds a cause that lies in none of side b's ops."""
        return None

    def beside_agreement(self, sample: Sample, tolerance: Tolerance) -> Culprit | None:
        """Finds a difference that the user would see, though the two sides agree as they were run here."""
        return None

    def explain_failure(self, failure: Failure, sample: Sample) -> Culprit | None:
        """Finds a cause that the failure of side b tells by itself."""
        return None

    def after_agreement(self, search: "RouteSearch", sample: Sample) -> None:
        """Tries what only this route can get wrong."""

    def verb_for(self, failure: Failure) -> str:
        """What a title says that a stage does to an op."""
        return "fails on"

    def is_unsupported(self, failure: Failure) -> bool:
        """Whether the failure says that some op is not supported."""
        return False

    def is_refused(self, line: CodeLine, failure: Failure) -> bool:
        """Whether the failure says that the op of this line is not supported."""
        return False

    def is_same_failure(self, own: Failure, other: Failure) -> bool:
        return (own.kind, own.message) == (other.kind, other.message)
