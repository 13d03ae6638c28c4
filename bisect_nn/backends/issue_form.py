"""How a runtime's maintainers want a bug reported."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from bisect_nn.core.results import Finding, Mismatch


@dataclass(frozen=True)
class TestCase:
    """The repro as Python source, for a test in the runtime's own suite."""

    __test__ = False  # not one of pytest's

    name: str  # fit for a function
    graph: str  # calls of `onnx.helper`, with Constant nodes for weights, and static input shapes
    feeds: str  # a dict of arrays
    ir_version: int
    opsets: Mapping[str, int]
    mismatch: Mismatch
    other_side: str  # the name of the backend that gives the expected outputs


@dataclass(frozen=True)
class Draft:
    """The parts of an issue. Each string is Markdown, and safe to use as it is."""

    finding: Finding
    expected: str
    actual: str
    traceback: str  # empty when there is none
    environment: str
    steps: str
    version: str
    options: Mapping[str, str]  # of the blamed side, without local paths
    machine: Mapping[str, str]  # with the keys of a report's `environment`
    test: TestCase | None  # None for a repro that is too large for that


class IssueForm:
    """The form for a runtime that has none of its own."""

    bug_prefix: ClassVar[str] = ""
    request_prefix: ClassVar[str] = "[Feature request] "
    # A regular expression for the errors in which it admits to a limit, besides those of `is_unsupported`.
    admits_a_limit: ClassVar[str] = ""

    def for_finding(self, finding: Finding) -> "IssueForm":
        """The form of the project at fault, for a side that is made of several."""
        return self

    def is_feature_request(self, finding: Finding) -> bool:
        """Whether it is only a stated limit. One that a pass or a node further up ran into is still a bug."""
        failure = finding.mismatch.failure
        if failure is None or finding.blame != finding.mismatch.side or finding.origin in ("optimiser", "rewriter"):
            return False
        admits = bool(self.admits_a_limit) and re.search(self.admits_a_limit, failure.message) is not None
        return failure.kind == "unsupported" or (admits and len(finding.nodes) == 1)

    def contested(self, finding: Finding) -> str:
        """A sentence when the maintainers do not take findings of this kind for bugs."""
        return ""

    def bug(self, draft: Draft) -> dict[str, str]:
        """The text under each heading. Empty sections are left out."""
        return {
            "Expected behavior": draft.expected,
            "Actual behavior": paragraphs(draft.actual, draft.traceback),
            "Environment": draft.environment,
            "Steps to reproduce": draft.steps,
        }

    def request(self, draft: Draft) -> dict[str, str]:
        return {
            "Requested behavior": draft.expected,
            "Current behavior": paragraphs(draft.actual, draft.traceback),
            "Environment": draft.environment,
            "Example": draft.steps,
        }


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
