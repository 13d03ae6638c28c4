"""Turns what was tried into the answer, and into what to do about it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bisect_nn.commands.releases.timeline import BadRun
from bisect_nn.commands.releases.trials import ReleaseSearch, TriedRelease
from bisect_nn.core.results import BackendInfo, CommandResult, Mismatch, SideName
from bisect_nn.onnx_search.probe.symptom import WRONG_RESULTS
from bisect_nn.report.text import count

NO_ANSWER = 3
# `git bisect run` looks for the first commit that exits 1.
_INVERTED = "; case $? in 0) exit 1;; 1) exit 0;; 125) exit 125;; *) exit 255;; esac"


@dataclass(frozen=True)
class UnjudgedReleases:
    """Releases that were skipped or not tried, among which the fault may have come or gone."""

    hides: Literal["first_bad", "first_fixed"]
    versions: tuple[str, ...]


@dataclass(frozen=True)
class History(CommandResult):
    """`releases.json`, field for field."""

    answer = "first_bad"

    package: str
    last_good: str | None
    first_bad: str | None
    last_bad: str | None
    first_fixed: str | None
    tried: tuple[TriedRelease, ...]  # oldest first
    gaps: tuple[UnjudgedReleases, ...]
    releases: tuple[str, ...]  # all that have a wheel for this machine
    of: SideName
    own: TriedRelease  # that side as it was given
    backends: dict[SideName, BackendInfo]
    symptom: Mismatch | None  # what makes a release bad
    advice: str
    broken_by: str | None  # a link to the commits that brought the fault
    fixed_by: str | None
    git_bisect: tuple[str, ...]  # commands that find the commit
    notes: tuple[str, ...]
    exit_code: int
    out: Path = field(metadata={"json": False})
    issue: Path | None = field(default=None, metadata={"json": False})  # the issue.md that got the result
    schema_version: int = 1


class HistoryReader:
    def __init__(self, search: ReleaseSearch, stop_reason: str | None) -> None:
        """A search that was stopped has no answer, since its bounds might still have moved."""
        self.search, self.stop_reason, self.own = search, stop_reason, search.own
        self.distribution = search.trials.distribution
        timeline = search.timeline
        self.run, own_run = (None, None) if stop_reason else (timeline.run, timeline.own_run)
        # The user's build has the fault, and no release near it does.
        self.alone = own_run if own_run and not own_run.bad else None

    def history(self, out: Path, check: Sequence[str]) -> History:
        """The answer. `check` is the command that tests a source build."""
        search, run, edges = self.search, self.run, self.run or self.alone
        last_good = self._version(edges.before) if edges else None
        first_bad, last_bad = (self._version(run.bad[k]) if run else None for k in (0, -1))
        first_fixed = self._version(run.after) if run else None
        return History(
            package=self.distribution.name,
            last_good=last_good,
            first_bad=first_bad,
            last_bad=last_bad,
            first_fixed=first_fixed,
            tried=tuple(search.tried.values()),
            gaps=self._gaps(),
            releases=tuple(search.versions),
            of=search.trials.of,
            own=self.own,
            backends=search.trials.backends,
            symptom=search.symptom,
            advice=self._advice(),
            broken_by=self.distribution.comparison(last_good, first_bad) if last_good and first_bad else None,
            fixed_by=self.distribution.comparison(last_bad, first_fixed) if last_bad and first_fixed else None,
            git_bisect=self._git_bisect(check),
            notes=self._notes(),
            exit_code=0 if run or last_good else NO_ANSWER,
            out=out,
        )

    def _version(self, position: int) -> str | None:
        return self.search.versions[position] if 0 <= position < len(self.search.versions) else None

    def _gaps(self) -> tuple[UnjudgedReleases, ...]:
        versions, run = self.search.versions, self.run or self.alone
        if run is None:
            return ()
        first, last = (run.bad[0], run.bad[-1]) if run.bad else (int(self.search.own_position + 0.5), run.after)
        gaps = (
            UnjudgedReleases("first_bad", tuple(versions[run.before + 1 : first])),
            UnjudgedReleases("first_fixed", tuple(versions[last + 1 : run.after])),
        )
        return tuple(gap for gap in gaps if gap.versions)

    def _advice(self) -> str:
        if self.stop_reason:
            return f"There is no answer yet: {self.stop_reason}. Run it again; what was installed is kept."
        if self.alone and (good := self._version(self.alone.before) or self._version(self.alone.after)):
            return f"Your build has the fault, and the release {good} does not. Use {good}, or look into your build."
        if self.run:
            return self._advice_on(self.run)
        good_ones = [tried.version for tried in self.search.tried.values() if tried.result == "good"]
        if not good_ones:
            return "No release could be judged. The reasons say why."
        return f"No release that was tried has a fault on these inputs. The newest good one is {good_ones[-1]}."

    def _advice_on(self, run: BadRun) -> str:
        fixed, is_good = self._version(run.after), self.own.result == "good"
        if fixed is None:
            return self._advice_without_a_fix(run)
        back = [tried.version for k, tried in self.search.tried.items() if k > run.after and tried.result == "bad"]
        if back:
            return f"Upgrade to {fixed}, and pin it: the fault is back in {back[0]}."
        if is_good and self.search.own_position > run.after:
            return f"Your build is good. Require {fixed} or later."
        if is_good:
            return f"Your build is good. To upgrade, go straight to {fixed} or later."
        return f"Upgrade to {fixed} or later." if self.search.own_position < run.after else f"Use {fixed}."

    def _advice_without_a_fix(self, run: BadRun) -> str:
        versions, is_good = self.search.versions, self.own.result == "good"
        if is_good and self.search.own_position > run.bad[-1]:
            return f"Your build is good, so keep it. No release after {versions[run.bad[-1]]} is known to be good."
        report = "file the bug" if self.search.trials.repro_folder else "run bisect-nn on the model for a repro to file"
        if run.bad[-1] < len(versions) - 1:
            report = f"try {versions[-1]}, which could not be judged, before you {report}"
        if run.before < 0:
            return f"No release is known to be good, so {report}."
        pin = f"Do not upgrade to {versions[run.bad[0]]}: pin" if is_good else "Pin"
        return f"{pin} {versions[run.before]}, and {report}."

    def _git_bisect(self, check: Sequence[str]) -> tuple[str, ...]:
        def tag(position: int) -> str:
            return shlex.quote(self.distribution.tag.format(self.search.versions[position]))

        run, ending = self.run, ""
        if not check or self.search.own_trial.runs_nothing:  # `check` would skip each bad commit
            return ()
        if self.alone and self._version(self.alone.before):
            start = f"HEAD {tag(self.alone.before)}"
        elif run and self._version(run.after):
            start, ending = f"--term-new=fixed --term-old=broken {tag(run.after)} {tag(run.bad[-1])}", _INVERTED
        elif run and self._version(run.before):
            start = f"{tag(run.bad[0])} {tag(run.before)}"
        else:
            return ()
        step = f"make || exit 125; cd {shlex.quote(os.getcwd())} || exit 255; {shlex.join(check)}{ending}"
        return f"git bisect start {start}", f"git bisect run sh -c {shlex.quote(step)}"

    def _notes(self) -> tuple[str, ...]:
        search, notes = self.search, []
        if tool := search.trials.cleared_rewriter:
            notes.append(
                f"The sides differ without {tool} too, so it was left out and the runtime's releases were tried."
            )
        if search.is_offline:
            notes.append("The package index does not answer, so only the cache was used. Later releases may exist.")
        untried = len(search.versions) - len(search.done)
        if untried and not self.stop_reason:
            notes.append(
                f"{count(untried, 'release')} went untried. --all tries each, for a fault that comes and goes."
            )
        if self.run and not search.trials.repro_folder and search.symptom and search.symptom.kind in WRONG_RESULTS:
            notes.append(
                "On a whole model, any difference from the other side counts as the fault. "
                "A repro folder says which side is wrong, and gives the history of one bug."
            )
        return tuple(notes)
