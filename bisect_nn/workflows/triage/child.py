"""The process that works on one model after another, with warm workers. A model may take it down."""

import os
import select
import socket
import sys
import traceback
from functools import cache
from pathlib import Path
from typing import Any

import onnx

import bisect_nn
from bisect_nn.errors import Stopped, UsageError, full_disk_explained, without_local_paths
from bisect_nn.graph import weights
from bisect_nn.report.files import as_json
from bisect_nn.report.folder import BISECT_NAMES
from bisect_nn.results import Report
from bisect_nn.run.method import find_faults
from bisect_nn.run.opening import open_run, reusing
from bisect_nn.run.session import Session
from bisect_nn.runtimes.spec import TRUSTED, parse_spec
from bisect_nn.scope import Scope
from bisect_nn.settings import DEFAULT_TIMEOUT, Settings
from bisect_nn.workers import wire
from bisect_nn.workers.pool import Pool
from bisect_nn.workers.runner import Runner
from bisect_nn.workflows.check import check_in
from bisect_nn.workflows.repro_folder import ReproFolder
from bisect_nn.workflows.triage.builds import build_stamp

Message = dict[str, Any]


def serve(channel: socket.socket, jobs: int, memory: int) -> None:
    Scope().start(_exit_with_parent, channel)
    pool = Pool(jobs, memory)
    handlers = {"versions": _versions, "bisect": _bisect, "recheck": _recheck, "identify": _identify}
    while (request := wire.receive(channel)) is not None:
        try:
            with full_disk_explained(), reusing(pool):
                reply = handlers[request["do"]](request, pool)
        except (UsageError, Stopped) as error:
            reply = {"error": str(error)}
        except MemoryError:
            reply = {"error": "It needs more memory than there is."}
        except Exception:
            reply = {"error": "A fault of bisect-nn: " + without_local_paths(traceback.format_exc())}
        wire.send(channel, reply)


def _exit_with_parent(channel: socket.socket) -> None:
    """It may go in mid-model. The fork servers clean up after this process."""
    gone = select.poll()
    gone.register(channel, select.POLLHUP)
    gone.poll()
    os._exit(0)


@cache
def _loaded(pool: Pool, a: str, b: str) -> Message:
    """Asked once, as the backends are imported: these workers keep that code whatever is installed later."""
    runner, sides = Runner(pool, DEFAULT_TIMEOUT), [parse_spec(a), parse_spec(b)]
    pool.warm([*sides, TRUSTED])
    return {"versions": [runner.version(spec) for spec in sides], "build": build_stamp(runner, sides)}


def _versions(request: Message, pool: Pool) -> Message:
    loaded = _loaded(pool, request["a"], request["b"])
    return {"versions": loaded["versions"], "builds": [loaded["build"]], "own": bisect_nn.__version__}


def _bisect(request: Message, pool: Pool) -> Message:
    settings, model = Settings(**request["settings"]), Path(request["model"])
    build = _loaded(pool, settings.a, settings.b)["build"]
    with open_run(settings, request["out"], BISECT_NAMES) as run:
        session = Session.load(run, model, request["inputs"] or None, request["shapes"])
        report = run.finish(find_faults(session, request["known"]))
    final = _final_fingerprints(report)
    return {"report": as_json(report) | {"steps": []}, "final": final, "build": build, "weights": _weight_files(model)}


def _final_fingerprints(report: Report) -> list[str]:
    return [finding.fingerprint for finding in report.findings if finding.fingerprint_is_final]


def _weight_files(path: Path) -> list[str]:
    """From the file itself: the loaded graph no longer says where its small weights came from."""
    if path.suffix.lower() in (".onnxtxt", ".onnxtext"):
        model = onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    else:
        model = onnx.ModelProto.FromString(path.read_bytes())
    return list(map(str, weights.weight_files(model, Path())))


def _settings_of(repro: ReproFolder, request: Message) -> Settings:
    return Settings(**request["settings"] | {"rtol": repro.about.rtol, "atol": repro.about.atol, "shrink": False})


def _recheck(request: Message, pool: Pool) -> Message:
    repro = ReproFolder.open(Path(request["out"]))
    if repro.about.kind is None:
        raise UsageError("It has lost its repro.json.")
    with open_run(_settings_of(repro, request)) as run:
        session = Session.load(run, repro.model, repro.inputs)
        repro.require_inputs(session.graph)
        result = check_in(session, repro)
    return {"agrees": result.agrees, "same": bool(result.same_fault)}


def _identify(request: Message, pool: Pool) -> Message:
    """The fingerprints that today's search gives to a stored repro's fault."""
    repro = ReproFolder.open(Path(request["out"]))
    with open_run(_settings_of(repro, request)) as run:
        report, out = find_faults(Session.load(run, repro.model, repro.inputs)), run.staging
        final = _final_fingerprints(report)
        found = [finding for finding in report.findings if finding.fingerprint in final]
        if len(report.findings) > 1:  # pinning the repro's fault may have uncovered another
            found = [finding for finding in found if repro.is_same_fault_as(ReproFolder.open(Path(out, finding.repro)))]
    return {"fingerprints": [finding.fingerprint for finding in found]}


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
