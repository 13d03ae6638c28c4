"""The samples: what the float32 model gives for each, and which are kept from the search to test its result."""

from collections.abc import Sequence

from bisect_nn.commands.precision.branches import other_flags
from bisect_nn.commands.precision.quality import JudgedSample
from bisect_nn.commands.precision.ranges import compiled_once
from bisect_nn.commands.precision.request import LEAST_SAMPLES
from bisect_nn.core.errors import CannotRun, listing
from bisect_nn.core.interface import setting
from bisect_nn.core.store import fetch, identity
from bisect_nn.core.tolerance import has_numbers
from bisect_nn.graph.sizes import open_dims
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.session import Session
from bisect_nn.report.text import count, dims_label

UNSEEN_EVERY = 3
LEAST_UNSEEN = 2


class Split:
    """The samples that guide the search, and two unseen groups. One that shows a miss joins, and the other tests."""

    def __init__(self, examples: Sequence[JudgedSample], why_no_claim: str | None) -> None:
        self.why_no_claim = why_no_claim
        unseen = list(examples[1::UNSEEN_EVERY])
        self.searched = [example for example in examples if example not in unseen]
        self.unseen_groups = [group for group in (unseen[1::2], unseen[::2]) if group]
        self.joined: list[JudgedSample] = []
        self.first_miss: float | None = None  # the error for which those joined the search

    @property
    def unseen(self) -> list[JudgedSample]:
        return [example for group in self.unseen_groups for example in group]

    @property
    def examples(self) -> list[JudgedSample]:
        return [*self.searched, *self.unseen]

    def give_to_search(self, group: list[JudgedSample], error: float) -> bool:
        """Let an unseen group guide the search. False when too few samples would be left to test the next result."""
        if not self.why_no_claim and len(self.unseen) - len(group) < LEAST_UNSEEN:
            return False
        self.unseen_groups.remove(group)
        self.searched += group
        self.joined += group
        self.first_miss = self.first_miss or error
        return True


def why_no_claim(session: Session) -> str | None:
    advice = f"Give {LEAST_SAMPLES} or more samples as {setting('inputs')}."
    if any(sample.recipe for sample in session.samples):
        return f"Inputs were generated, and real ones have other ranges. {advice}"
    if len(session.samples) < LEAST_SAMPLES:
        given = count(len(session.samples), "different sample")
        return f"With {given}, too few can be kept back to test the result. {advice}"
    return None


def note_on_sizes(session: Session) -> list[str]:
    """A note if all samples share a size: sums grow with it, and dynamic int8 has one range for a batch."""
    first, *others = ({(dim.label, dim.size) for dim in open_dims(session.graph, each)} for each in session.samples)
    same = dict(sorted(first.intersection(*others)))
    if not same or why_no_claim(session):
        return []
    return [f"Every sample has {dims_label(same)}. If you run other sizes, add samples of those."]


def drop_repeats(session: Session) -> None:
    """Drop repeated samples, since a copy of one that guided the search is not unseen."""
    by_content = {identity([fetch(s.feeds[name]) for name in sorted(s.feeds)]): s for s in session.samples}
    session.samples = list(by_content.values())


def run_float32(session: Session) -> Split:
    session.progress.update("run the float32 model", len(session.graph.operators))
    a, examples = session.pair.a, []
    for sample in session.samples:
        result = session.runner.run(a, compiled_once(a, whole(session.graph, sample.feeds)))
        if result.failure:
            raise CannotRun(
                f"{a} cannot run the float32 model on {sample.source}: {result.failure.message[:400]}. "
                f"Check the model and its inputs, or give another {setting('a')}."
            )
        examples.append(JudgedSample(sample.source, sample.feeds, result.outputs))
    split = Split(examples, why_no_claim(session))
    for flag in other_flags(session.graph, [example.feeds for example in split.searched]):
        for example in [example for example in split.searched if not example.is_added]:
            feeds = {**example.feeds, **flag}
            result = session.runner.run(a, compiled_once(a, whole(session.graph, feeds)))
            if result.failure or not any(map(has_numbers, result.outputs.values())):
                break
            source = f"{example.source} with {listing(flag)} inverted"
            split.searched.append(JudgedSample(source, feeds, result.outputs, True))
    return split
