"""Writes a culprit's excerpt as a script that needs only PyTorch and the tool at fault, and the issue for that tool."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bisect_nn.backends.issue_form import Draft, paragraphs
from bisect_nn.backends.protocol import Script
from bisect_nn.core.errors import Stopped
from bisect_nn.core.results import BackendInfo, Failure, Finding, SideName
from bisect_nn.core.scope import overtime
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import Tolerance
from bisect_nn.environments.machine import environment
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.pytorch.host import running
from bisect_nn.pytorch.routes.base import ModuleRoute
from bisect_nn.pytorch.script import Ran
from bisect_nn.pytorch.shrinking import SnippetReducer
from bisect_nn.pytorch.sides import ModuleSide, unless_crashed
from bisect_nn.report import repro
from bisect_nn.report.files import write_text
from bisect_nn.report.text import fenced, markdown
from bisect_nn.search.stages import Culprit

SAVED = "values.npz"
MOST_LINES = 120
# Any other operator is the user's own, and its name is theirs too.
_PUBLIC_OPERATORS = ("aten.", "prims.", "quantized.", "quantized_decomposed.")


class ReproWriter:
    def __init__(self, route: ModuleRoute, culprit: Culprit, folder: Path) -> None:
        assert culprit.excerpt and culprit.stage and isinstance(culprit.excerpt.side, ModuleSide)
        self.route, self.culprit, self.finding, self.folder = route, culprit, culprit.finding, folder
        self.excerpt, self.stage, self.a = culprit.excerpt, culprit.stage, culprit.excerpt.side
        self.tolerance = Tolerance(by_parts=True)

    def write(self, builds: Mapping[SideName, BackendInfo], shrinks: bool) -> Finding | None:
        """Returns the finding with its repro. None unless the script was seen to reproduce the fault."""
        if not all((self.excerpt.trace.line(k).op or "").startswith(_PUBLIC_OPERATORS) for k in self.excerpt.ops):
            return None
        for reducer, is_shrunk in self._versions(shrinks):
            with overtime():
                ran, files = self._verified(self.a.of_snippet(reducer.case))
            if ran:
                retained = replace(reducer.retained, files=files)
                finding = replace(
                    self.finding,
                    repro=self.folder.name,
                    repro_elements=reducer.case.elements,
                    shrunk=is_shrunk,
                    retained=retained,
                )
                self._write_issue(finding, ran, builds)
                return finding
        return None

    def _versions(self, shrinks: bool) -> Iterator[tuple[SnippetReducer, bool]]:
        with overtime():
            first = self.route.shows(self.stage, self.a, self.finding.mismatch)
        if first is None:
            return
        if shrinks and first.kind not in ("timeout", "crash") and not _may_crash(self.a):
            reducer = SnippetReducer(self.a, first, lambda a: self.route.shows(self.stage, a, first, strict=True))
            with suppress(Stopped):
                reducer.shrink(self.route.most_crops(self.stage))
                if self._has_the_same_cure(self.a.of_snippet(reducer.case)):
                    yield reducer, True
        yield SnippetReducer(self.a, first, lambda _: None), False

    def _has_the_same_cure(self, a: ModuleSide) -> bool:
        if not (self.stage.switches and self.finding.passes):
            return True
        return self.route.mismatch_in(a, self.stage.switches.without(a, self.finding.passes), self.tolerance) is None

    def _verified(self, a: ModuleSide) -> tuple[Ran | None, tuple[str, ...]]:
        """With the user's files that it needs."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        failure = self.finding.mismatch.failure
        side = self.route.script(self.stage, a, failure.stage if failure else "")
        paths = {variable: _copied(Path(path), self.folder / variable) for variable, path in side.paths.items()}
        write_text(self.folder / "repro.py", source := self._source(a, side, paths))
        if source.count("\n") >= MOST_LINES:
            return None, ()
        ran = unless_crashed(lambda: a.host.call(2 * a.host.timeout, running.script, self.folder / "repro.py"))
        if isinstance(ran, Failure):
            is_shown = ran.kind == self.finding.kind == "crash"
            return Ran(1, ran.message) if is_shown else None, tuple(paths.values())
        return ran if ran.reproduces else None, tuple(paths.values())

    def _source(self, a: ModuleSide, side: Script, paths: Mapping[str, str]) -> str:
        snippet, expected, got = a.subject.snippet, a.outputs(a.example), self.stage.side_of(a).outputs(a.example)
        assert snippet is not None and not isinstance(expected, Failure)
        arrays = {name: fetch_tensor(value) for name, value in snippet.values.items()}
        narrow = [name for name, array in arrays.items() if array.dtype.name == "bfloat16" and self.route.is_a_module]
        arrays |= {name: arrays[name].astype(np.float32) for name in narrow}  # NumPy cannot spell that type
        spelled = {name: repro.array_source(array) for name, array in arrays.items()}
        if saved := {name: arrays[name] for name, source in spelled.items() if source is None}:
            np.savez(self.folder / SAVED, allow_pickle=False, **saved)
        values = {name: source or f'saved["{name}"]' for name, source in spelled.items()}
        pairs = [] if isinstance(got, Failure) else list(zip(expected.values(), got.values(), strict=False))
        found = self.route.mismatch_in(a, self.stage.side_of(a), self.tolerance)
        name = found.difference.tensor if found and found.difference else ""
        output = 0 if isinstance(got, Failure) or name not in got else list(got).index(name)
        return repro.script_from(
            self.route.template,
            title=repro.inert(self.finding.title),
            kind=self.finding.kind,
            stdlib=sorted(
                {"sys", *side.stdlib, *re.findall(r"\b(math)\.", snippet.source), *(["os"] if saved or paths else [])}
            ),
            setups=[side.setup] if side.setup else [],
            side=side,
            label=repro.inert(self.stage.side_of(a).name),
            source=snippet.source,
            paths=paths,
            saved=SAVED if saved else "",
            weights={name: values[name] for name in snippet.weights},
            feeds=[values[name] for name in snippet.feeds],
            exported_at=[list(shape) for shape in snippet.exported_at.values()],
            phrase=repro.string(Symptom(got.kind, "b", got).phrase) if isinstance(got, Failure) else None,
            output=output,
            name=name,
            narrow=narrow,
            values=values,
            has_gradients=a.subject.sees == "gradients",
            has_several=len(snippet.outputs) > 1,
            **(repro.comparison_of(*pairs[output], self.tolerance) if pairs else {}),
        )

    def _write_issue(self, finding: Finding, ran: Ran, builds: Mapping[SideName, BackendInfo]) -> None:
        """All that it quotes comes from the script."""
        machine = {key: markdown(value) for key, value in environment().items()}
        draft = Draft(
            finding,
            expected=f"{self.route.noun.capitalize()} should give what PyTorch gives in eager mode.",
            actual=paragraphs("The script prints:", fenced("\n".join(ran.lines[:60])), *map(markdown, finding.notes)),
            traceback="",
            environment=repro.environment_of(finding, builds, machine),
            steps=repro.steps_in(self.folder),
            version=markdown(builds["b"].version),
            options={key: markdown(value.rpartition("/")[2]) for key, value in self.route.spec.options.items()},
            machine=machine,
            test=None,
        )
        repro.write_issue_files(self.folder, self.route.issue_form(self.culprit), finding.title, draft)


def _may_crash(a: ModuleSide) -> bool:
    """PyTorch's operators for packed sequences trust their lengths, so a smaller case may write anywhere."""
    assert a.subject.snippet is not None
    return bool(re.search(r"aten\.(_pa\w+_sequence|\w+\.data)\b", a.subject.snippet.source))


def _copied(path: Path, target: Path) -> str:
    """A file or folder that the side's options name."""
    if path.is_file():
        return Path(shutil.copyfile(path, target.with_suffix(path.suffix))).name
    return Path(shutil.copytree(path, target)).name
