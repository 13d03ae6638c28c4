"""Lists the releases, runs the model under those that the timeline asks for, and says which have the same fault."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from packaging.version import VERSION_PATTERN, Version

from bisect_nn.backends.spec import Spec, parse_spec
from bisect_nn.commands.check import check_in
from bisect_nn.commands.releases.timeline import Mark, Timeline
from bisect_nn.commands.repro_folder import ModelOrRepro
from bisect_nn.core.errors import CannotRun, UsageError, without_local_paths
from bisect_nn.core.progress import Progress
from bisect_nn.core.results import BackendInfo, Mismatch, SideName, other
from bisect_nn.core.settings import Settings
from bisect_nn.environments import release_cache
from bisect_nn.environments.distribution import Distribution, Release
from bisect_nn.environments.package_index import Refused, Unreachable
from bisect_nn.environments.release_cache import ReleaseCache
from bisect_nn.graph.case import names_in
from bisect_nn.graph.slicing import whole
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.session import Session
from bisect_nn.report.text import mismatch_sentence
from bisect_nn.run import Listener, open_run

NOT_CACHED = "is not in the cache, and the package index does not answer"
_NAMES_THE_FORMAT = re.compile(r"\bIR.version|\bopset", re.IGNORECASE)
_VERSION_AT_START = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE)


@dataclass(frozen=True)
class TriedRelease:
    version: str
    result: Literal["good", "bad", "skipped"]
    reason: str  # up to its first colon, it holds nothing of the model or of this machine
    build: str | None = None  # as the runtime names itself, once it has loaded


@dataclass(frozen=True)
class BuildTrial:
    """What one build did. Whether that is the fault depends on what the others did."""

    said: str
    build: str | None = None
    mismatch: Mismatch | None = None
    is_recorded_fault: bool | None = None  # None without a repro's record
    skip: Mark | None = None  # when nothing could be compared
    runs_nothing: bool = False


@dataclass
class Trials:
    settings: Settings
    of: SideName
    given: ModelOrRepro
    listener: Listener | None = None
    compiles: int = 0
    backends: dict[SideName, BackendInfo] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    cleared_rewriter: str | None = None  # it was left out, since the runtime has the fault without it

    @property
    def spec(self) -> Spec:
        return parse_spec(getattr(self.settings, self.of))

    @property
    def distribution(self) -> Distribution:
        return self.spec.distribution

    @property
    def label(self) -> str:
        return self.spec.public

    @property
    def own_release(self) -> Release | None:
        return self.spec.release

    @property
    def repro_folder(self) -> Path | None:
        return self.given.repro.path if self.given.repro else None

    @property
    def check_command(self) -> list[str]:
        """The command that makes the same test of whatever the user has built."""
        spec, stays = self.spec, other(self.of)
        built = spec.with_options({"python": "python"} | {key: value for key, value in spec.items if key != "version"})
        flags = {name: getattr(self.settings, name) for name in (stays, "seed", "rtol", "atol", "timeout")}
        return self.given.command_line("check", {self.of: built, **flags, "git_bisect": True})

    def _settings_with(self, spec: Spec) -> Settings:
        return replace(self.settings, a=str(spec)) if self.of == "a" else replace(self.settings, b=str(spec))

    @cached_property
    def cache(self) -> ReleaseCache:
        return ReleaseCache(self.announce)

    def announce(self, stage: str) -> None:
        if self.listener:
            self.listener(Progress(stage, 0, self.compiles))

    def own(self) -> BuildTrial:
        """Try the sides as they were given. Raises UsageError unless the side that stays can serve as the measure.

        Behind a rewriter it is the tool's releases that vary, unless the runtime has the fault without the tool.
        """
        trial, spec = self._as_given(), self.spec
        if spec.rewriter and trial.mismatch and trial.is_recorded_fault is not False:
            bare = replace(self, settings=self._settings_with(spec.without_rewriter))
            alone = bare._as_given()
            if self.judge_by(trial.mismatch)("", alone).result == "bad":
                self.settings, self.backends, self.cleared_rewriter = bare.settings, bare.backends, spec.rewriter
                return alone
        return trial

    def _as_given(self) -> BuildTrial:
        with open_run(self.settings) as run:
            session, stays = self.given.load(run), other(self.of)
            version = session.runner.version(session.pair.spec(stays))
            session.use_accepted_inputs()
            for sample in session.samples:
                case = whole(session.graph, sample.feeds)
                if failure := session.pair.run(stays, case).failure:
                    self._refuse(session, Mismatch(failure.kind, stays, failure=failure))
            self.names, trial = names_in(case), self._trial(session)
            if trial.mismatch and trial.mismatch.side == stays:
                self._refuse(session, trial.mismatch)
            self.backends = session.backends | {stays: replace(session.backends[stays], version=version)}
            return trial

    def _refuse(self, session: Session, mismatch: Mismatch) -> None:
        stays = other(self.of)
        raise CannotRun(
            f"Releases are judged against side {stays}, but {mismatch_sentence(mismatch, session.backends)}. "
            f"Give --of {stays} to try its own releases, or a --{stays} that runs the model."
        )

    def release(self, version: str) -> BuildTrial:
        release = self.distribution.release(version)
        try:
            self.cache.install(release)
        except Unreachable:
            return BuildTrial(NOT_CACHED, skip="skipped")
        except Refused as error:
            return BuildTrial(f"does not install: {error}", skip="skipped")
        self.announce(f"trying {release}")
        return self.try_release(release)

    def try_release(self, release: Release) -> BuildTrial:
        spec = self.spec.at_release(release.version)
        settings = self._settings_with(spec)
        with open_run(settings) as run:
            trial = self._trial(self.given.load(run))
        if spec.release != parse_spec(getattr(settings, other(self.of))).release:
            run.runner.pool.retire(spec)
        return trial

    def _trial(self, session: Session) -> BuildTrial:
        try:
            build = session.runner.version(session.pair.spec(self.of))
        except UsageError as error:
            cause = str(error).partition(" Install it with")[0]
            return BuildTrial(f"does not load: {without_local_paths(cause)}", skip="skipped")
        try:
            found = check_in(session, self.given.repro)
        except UsageError as error:
            return self._without_comparison(session, build, error)
        finally:
            self.compiles += sum(session.compiles.values())
        if found.mismatch is None:
            return BuildTrial("", build)
        said = mismatch_sentence(found.mismatch, found.backends)
        return BuildTrial(said, build, found.mismatch, found.same_fault if self._recorded else None)

    @property
    def _recorded(self) -> Mismatch | None:
        return self.given.repro.about.mismatch if self.given.repro else None

    def _without_comparison(self, session: Session, build: str, error: UsageError) -> BuildTrial:
        failure = None
        if isinstance(error, CannotRun):
            failure = session.pair.run(self.of, whole(session.graph, session.sample.feeds)).failure
        if failure is None:
            return BuildTrial(f"cannot be compared: {without_local_paths(str(error))}", build, skip="skipped")
        if _NAMES_THE_FORMAT.search(failure.message):
            said = f"cannot read the model's opset or IR version: {failure.message[-200:]}"
            return BuildTrial(said, build, skip="too old")
        mismatch = Mismatch(failure.kind, self.of, failure=failure)
        is_recorded = self.given.repro.is_same_fault(mismatch) if self.given.repro and self._recorded else None
        said = f"{mismatch_sentence(mismatch, session.backends)}; so it does on a lone node"
        return BuildTrial(said, build, mismatch, is_recorded, runs_nothing=True)

    def symptom_among(self, own: BuildTrial, releases: list[BuildTrial]) -> Mismatch | None:
        """The first mismatch that counts. An old release that runs no model at all may just not fit this machine."""
        trials = [own, *(trial for trial in releases if not trial.runs_nothing)]
        mismatches = (trial.mismatch for trial in trials if trial.is_recorded_fault is not False)
        found = next((m for m in mismatches if m and m.side != other(self.of)), None)
        return found or self._recorded

    def judge_by(self, symptom: Mismatch | None) -> Callable[[str, BuildTrial], TriedRelease]:
        def judge(version: str, trial: BuildTrial) -> TriedRelease:
            if trial.skip:
                return TriedRelease(version, "skipped", trial.said, trial.build)
            if trial.mismatch is None:
                return TriedRelease(version, "good", "agrees", trial.build)
            if trial.mismatch.side == other(self.of):
                return TriedRelease(version, "skipped", f"cannot be compared: {trial.said}", trial.build)
            is_same = trial.is_recorded_fault
            if is_same is None and symptom:
                is_same = Symptom.of(symptom, self.names).matches(trial.mismatch)
            if is_same:
                return TriedRelease(version, "bad", f"has the fault: {trial.said}", trial.build)
            return TriedRelease(version, "skipped", f"fails in another way: {trial.said}", trial.build)

        return judge


def number_of(build: str | None) -> Version | None:
    """The version in a runtime's name for itself: `0.28.dev12+g1a2b, commit 1a2b` or `2024.6.0-17404-4c0f47d`.

    In `1.32.0, after TOOL 0.7.2` the releases are the tool's.
    """
    found = _VERSION_AT_START.match(re.sub(r".*, after \S+ |-\d.*", "", build or ""))
    return Version(Version(found[0]).public) if found else None


@dataclass
class ReleaseSearch:
    trials: Trials
    own_trial: BuildTrial = field(default_factory=lambda: BuildTrial("was not run", skip="skipped"))
    versions: list[str] = field(default_factory=list)
    done: dict[int, BuildTrial] = field(default_factory=dict)
    is_offline: bool = False

    def run(self, tries_all: bool) -> None:
        self.trials.announce(f"trying {self.trials.label} as given")
        self.own_trial = self.trials.own()
        self._list_releases()
        missing = len(self.done)
        while (position := self._next(tries_all, len(self.done) - missing)) is not None:
            self.done[position] = self.trials.release(self.versions[position])

    def _list_releases(self) -> None:
        distribution = self.trials.distribution
        package = distribution.name
        try:
            self.versions = self.trials.cache.versions(package)
        except Refused as error:
            raise CannotRun(f"The releases of {package} cannot be listed. Check your index. uv says: {error}") from None
        except Unreachable as error:
            self.is_offline, self.versions = True, release_cache.remembered_versions(distribution)
            for position, version in enumerate(self.versions):
                if not release_cache.is_ready(distribution.release(version)):
                    self.done[position] = BuildTrial(NOT_CACHED, skip="skipped")
            if len(self.done) == len(self.versions):
                raise CannotRun(
                    f"The package index does not answer, and the cache holds no release of {package}. "
                    f"Check your network. uv says: {error}"
                ) from None
        if not self.versions:
            raise CannotRun(f"Your package index has no wheel of {package} for this machine. Check its settings.")

    def _next(self, tries_all: bool, tries: int) -> int | None:
        if tries_all:
            return max(set(range(len(self.versions))) - set(self.done), default=None)
        return self.timeline.next(tries)

    @property
    def symptom(self) -> Mismatch | None:
        """What makes a release bad. Where the user's build is good, the latest release that fails sets it."""
        return self.trials.symptom_among(self.own_trial, [self.done[k] for k in sorted(self.done, reverse=True)])

    @property
    def own(self) -> TriedRelease:
        release = self.trials.own_release
        number = release.version if release else number_of(self.own_trial.build)
        return self.trials.judge_by(self.symptom)(str(number or "unknown"), self.own_trial)

    @property
    def own_position(self) -> float:
        """Where the user's build stands: just after the release of its number, or last if it has none."""
        number = number_of(self.own.version)
        return (bisect_right(self.versions, number, key=Version) if number else len(self.versions)) - 0.5

    @property
    def tried(self) -> dict[int, TriedRelease]:
        judge = self.trials.judge_by(self.symptom)
        return {k: judge(self.versions[k], self.done[k]) for k in sorted(self.done)}

    @property
    def timeline(self) -> Timeline:
        marks = {k: self.done[k].skip or tried.result for k, tried in self.tried.items()}
        series = [Version(version).release[:2] for version in self.versions]
        return Timeline(series, marks, self.own_position if self.own.result == "bad" else None)
