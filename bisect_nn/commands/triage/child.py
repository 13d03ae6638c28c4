"""What a child process does for triage, one model after another, with warm workers. A model may take it down."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import onnx

import bisect_nn
from bisect_nn.backends import registry
from bisect_nn.backends.spec import BELIEVED_SIDE, REFERENCE, Spec, parse_spec
from bisect_nn.commands.check import check_in
from bisect_nn.commands.repro_folder import ModelOrRepro, ReproFolder
from bisect_nn.commands.triage.bugs import Recheck
from bisect_nn.commands.triage.collection import Task
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import Report
from bisect_nn.core.settings import Settings
from bisect_nn.environments.machine import environment
from bisect_nn.graph import weights
from bisect_nn.onnx_search.method import find_faults
from bisect_nn.onnx_search.session import Session
from bisect_nn.pytorch.request import Request
from bisect_nn.report.folder import BISECT_NAMES
from bisect_nn.run import Run, open_run
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from bisect_nn.workers.sharing import reusing

# Maths libraries read these, as each runtime reads its own. The whole environment would differ in every CI job.
_LIBRARY_VARIABLES = ("OMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_")
_for_life = ExitStack()


@dataclass(frozen=True)
class Builds:
    versions: tuple[str, ...]  # of bisect-nn, side a and side b
    stamp: str | None = field(compare=False)


@dataclass(frozen=True)
class Searched:
    report: Report
    stamp: str | None
    weight_files: list[str]


def start(jobs: int, memory: int) -> None:
    _for_life.enter_context(reusing(Pool(jobs, memory)))


@cache
def installed(a: str, b: str) -> Builds:
    """Asked once, as the backends are imported: these workers keep that code whatever is installed later."""
    sides = [parse_spec(a), parse_spec(b)]
    with open_run(Settings(a, b)) as run:
        run.runner.pool.warm([*sides, BELIEVED_SIDE])
        return Builds((bisect_nn.__version__, *map(run.runner.version, sides)), build_stamp(run.runner, sides))


def search(folder: Path, settings: Settings, task: Task, known: list[str]) -> Searched:
    stamp = None if task.is_function else installed(settings.a, settings.b).stamp
    with open_run(settings, folder, BISECT_NAMES, keeps_last_run=False) as run:
        if task.is_function:  # it may read anything, so its row has no stamp and is never reused
            from bisect_nn.pytorch.method import bisect_module

            return Searched(run.finish(bisect_module(run, Request(task.model))), None, [])
        report = run.finish(find_faults(Session.load(run, task.model, task.inputs or None, task.shapes), known))
    return Searched(replace(report, steps=()), stamp, _weight_files(Path(task.model)))


def _weight_files(path: Path) -> list[str]:
    """From the file itself: the loaded graph no longer says where its small weights came from."""
    if path.suffix.lower() in (".onnxtxt", ".onnxtext"):
        model = onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    else:
        model = onnx.ModelProto.FromString(path.read_bytes())
    return list(map(str, weights.weight_files(model, Path())))


def recheck(folder: Path, settings: Settings, is_hit: bool) -> Recheck:
    """`is_hit` says that a model has given this repro's fingerprint today."""
    given = ModelOrRepro(folder)
    if given.repro is None or given.repro.about.kind is None:
        raise UsageError("It has lost its repro.json.")
    with open_run(replace(settings, rtol=given.repro.about.rtol, atol=given.repro.about.atol, shrink=False)) as run:
        result = check_in(given.load(run), given.repro)
        if result.agrees:
            return Recheck(agrees=True, note="Its repro no longer reproduces.")
        if not result.same_fault:
            return Recheck(note="No model hit it, but its repro still fails, in another way.")
        # Another release of bisect-nn, or of a backend, may give the same fault another fingerprint.
        today = () if is_hit else _fingerprints_of(given.repro, run)
    return Recheck(reproduces=True, note="No model hit it, but its repro still reproduces.", fingerprints=today)


def _fingerprints_of(repro: ReproFolder, run: Run) -> tuple[str, ...]:
    with suppress(UsageError):
        found = find_faults(ModelOrRepro(repro.path).load(run)).findings
        if len(found) > 1:  # replacing the faulty result may have uncovered another fault
            folders = [(each, ReproFolder.open(run.staging / each.repro)) for each in found if each.repro]
            found = tuple(each for each, folder in folders if repro.is_same_fault_as(folder))
        return tuple(finding.fingerprint for finding in found if finding.fingerprint_is_final)
    return ()


def why_unstampable(spec: Spec) -> str | None:
    """Why this side could behave otherwise tomorrow while its stamp stays the same."""
    backend, is_built_in = spec.backend, spec.name in registry.folders()
    if backend.user_code or not backend.package:
        return "runs code that bisect-nn cannot see"
    if backend.uses_device:
        return "depends on a device and its driver"
    values = [value for key, value in spec.items if not (key == "python" and is_built_in)]
    if any(os.path.exists(part) for value in values for part in re.split("[:+]", value)):
        return "reads files of yours"
    return None


def build_stamp(runner: Runner, sides: Sequence[Spec]) -> str | None:
    """Equal on two days only if the same model would give the same result. None where that cannot be known."""
    if any(map(why_unstampable, sides)):
        return None
    their_onnx = [REFERENCE.with_options({"python": s.options["python"]}) for s in sides if "python" in s.options]
    stamps = [runner.stamp(spec) for spec in (*sides, BELIEVED_SIDE, REFERENCE, *their_onnx)]
    if not all(stamps):
        return None
    plugins = [_source_digest(spec.target.partition(":")[0].partition(".")[0]) for spec in sides]
    kinds = [*registry.built_in().values(), *(type(spec.backend) for spec in sides)]
    prefixes = (*_LIBRARY_VARIABLES, *(prefix for kind in kinds for prefix in kind.traits.variables))
    variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    versions = [runner.version(spec) for spec in sides]
    parts = [versions, stamps, plugins, _source_digest("bisect_nn"), variables, environment(), runner.pool.memory]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _source_digest(package: str) -> str:
    """Of an imported package or lone module. Its version may stay the same from commit to commit."""
    module = sys.modules[package]
    files = [path for folder in getattr(module, "__path__", ()) for path in Path(folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".jinja", ".html", ".so")] or [
        Path(str(module.__file__))
    ]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
