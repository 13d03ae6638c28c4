"""From PyTorch, on published models.

It sets bisect-nn's verdict against the truth from plain runs, and its time against one plain load, export and run.
With --peers it puts a fault in, and sets bisect-nn against torch.onnx.verification and onnx-diagnostic.
"""

import argparse
import itertools
import json
import math
import os
import re
import runpy
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parents[1]
MODELS = Path(__file__).with_name("pytorch_models.py")
WITH_A_FAULT = ("minilm", "distilgpt2", "resnet50", "dinov2", "whisper")
NAMES = (*WITH_A_FAULT, "distilbert", "t5", "smollm2", "detr", "wav2vec2")
PEERS = ("torch.onnx.verification", "onnx-diagnostic")
FAULTS = {n for n, line in enumerate(MODELS.read_text().splitlines(), 1) if line.endswith("# fault")}
# The peers list errors and leave the judging to the reader. They get whichever of these limits suits them best.
LIMITS = (1e-3, 1e-2, 1e-1)
PEERS_SECONDS = 45  # core-seconds for each, after the export
OUTPUT = "an output"  # in place of a name


def measured(*command, pause=0.05):
    """The core-seconds and the peak MB of all its processes together, with and without the pages of files."""
    import psutil  # the environment of the models may lack it

    process = psutil.Popen(list(map(str, command)), stdout=sys.stderr, cwd=ROOT)
    seconds, peak, peak_less_files, family, looks = {}, 0, 0, [], itertools.count()
    while process.poll() is None:
        with suppress(psutil.Error, OSError, KeyError):  # a process has just ended
            if next(looks) % 10 == 0 or not all(each.is_running() for each in family):  # listing them is dear
                family = [process, *process.children(recursive=True)]
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            held = [_megabytes(each) for each in family]
            peak = max(peak, sum(each["Pss"] for each in held))
            peak_less_files = max(peak_less_files, sum(each["Pss_Anon"] for each in held))
        time.sleep(pause)
    return sum(seconds.values()), peak, peak_less_files


def _megabytes(process):
    """Pss shares each page out among the processes that have it."""
    found = re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
    return {name: int(size) * 1024 / 1e6 for name, size in found}


def _bisect_nn(function, folder, python):
    elsewhere = ("--python", python) if python != sys.executable else ()
    return sys.executable, "-m", "bisect_nn", f"{MODELS}:{function}", "--out", folder / function, *elsewhere


def _report(function, folder):
    file = folder / function / "report.json"
    return json.loads(file.read_text()) if file.exists() else None


def _built(function):
    return runpy.run_path(str(MODELS))[function]()


def plain_run(name, folder):
    """In a process of its own: what a user does without bisect-nn. It leaves the file for `write_truth`."""
    from tests.pytorch import truth

    module, args, options = _built(name)
    file, kwargs = Path(folder, "plain.onnx"), options.get("kwargs", {})
    failure = truth.export(module, args, options, file)
    if not failure:
        with suppress(Exception):  # `write_truth` meets the same error, and names it
            truth.runner(file, options)(args, kwargs)
    Path(folder, "plain.json").write_text(json.dumps(failure))


def write_truth(name, folder):
    from tests.pytorch import truth

    if not (wrong := json.loads(Path(folder, "plain.json").read_text())):
        module, _, options = _built(name)
        calls = runpy.run_path(str(MODELS))["calls"](name)
        wrong = truth.why_wrong(module, options, Path(folder, "plain.onnx"), calls)
    Path(folder, "truth.json").write_text(json.dumps(wrong))


def export(function, file):
    import torch

    module, args, options = _built(function)
    return torch.onnx.export(module, args, str(file), **options), args, options


def with_peers(function, result):
    """In a process of its own. One export serves both, and counts in the time of each."""
    program, args, options = export(function, file := Path(result).with_suffix(".onnx"))
    found, exporting = {}, time.process_time()
    signal.signal(signal.SIGPROF, _give_up)
    for name, errors_of in zip(PEERS, (_verification, _diagnostic), strict=True):
        started, errors, ending = time.process_time(), [], ""
        signal.setitimer(signal.ITIMER_PROF, PEERS_SECONDS)
        try:
            for error in errors_of(program, file, args, options.get("kwargs", {})):
                errors.append(error)  # those before a stop count too
                if error[0] != OUTPUT and not error[1] <= LIMITS[-1]:
                    break
        except _GaveUp:
            ending = ", stopped"
        except Exception as error:
            traceback.print_exc()
            ending = f", raises {type(error).__name__}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_found, is_right = _judged(errors, program.exported_program)
        found[name] = [is_found, is_right + ending, exporting + time.process_time() - started]
    Path(result).write_text(json.dumps(found))


class _GaveUp(BaseException):
    pass


class _Enough(BaseException):
    pass


def _give_up(*_):
    raise _GaveUp


def _verification(program, *_):
    """The outputs, and if they differ the inner results. Each takes a new session, so they are read as they come."""
    from torch.onnx._internal.exporter._verification import _VerificationInterpreter
    from torch.onnx.verification import verify_onnx_program

    outputs = [(OUTPUT, each.max_abs_diff) for each in verify_onnx_program(program)]
    yield from outputs
    if all(error <= LIMITS[1] for _, error in outputs):
        return
    run_node, inner = _VerificationInterpreter.run_node, []

    def until_one_is_wrong(interpreter, node):
        result = run_node(interpreter, node)
        inner[:] = [(each.name, each.max_abs_diff) for each in interpreter.verification_infos]
        if inner and not inner[-1][1] <= LIMITS[-1]:
            raise _Enough
        return result

    program.release()
    with patch.object(_VerificationInterpreter, "run_node", until_one_is_wrong), suppress(_Enough):
        verify_onnx_program(program, compare_intermediates=True)
    yield from inner


def _diagnostic(program, file, args, kwargs):
    import onnx
    from onnx_diagnostic.reference import OnnxruntimeEvaluator
    from onnx_diagnostic.torch_onnx.sbs import run_aligned
    from torch.utils._pytree import tree_leaves

    # It takes no nested arguments, and with use_tensor=True it fails on this ONNX Runtime.
    flat = tuple(tree_leaves((args, kwargs)))
    rows = run_aligned(program.exported_program, onnx.load(file), OnnxruntimeEvaluator, flat, exc=False)
    return ((row.ep_name, math.inf if row.err_nan else row.err_abs) for row in rows if row.err_abs is not None)


def _judged(errors, program):
    """Found, if any result is wrong. The right line, if the first wrong inner result comes from it."""
    traces = {node.name: node.meta.get("stack_trace") or "" for node in program.graph.nodes}
    inner = [(name, error) for name, error in errors if name in traces]
    firsts = [next((name for name, error in inner if not error <= limit), "") for limit in LIMITS]
    lines = {int(n) for name in firsts for n in re.findall(rf'{MODELS.name}", line (\d+)', traces.get(name, ""))[-1:]}
    return ("yes" if each else "no" for each in (any(not error <= LIMITS[1] for _, error in errors), lines & FAULTS))


def _row(*cells):
    print("|", " | ".join(f"{cell:.0f}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True)


def _in_a_process(python, part, *arguments):
    return python, "-m", "benchmarks.pytorch", "--part", part.__name__, *arguments


def _timed(*command):
    """Wall seconds. Nothing watches its memory meanwhile, which would slow it."""
    started = time.monotonic()
    code = subprocess.run(list(map(str, command)), stdout=sys.stderr, cwd=ROOT).returncode
    return code, time.monotonic() - started


def against_the_truth(names, python):
    _row("Model", "Plain runs", "bisect-nn", "Findings", "True", "Plain s", "bisect-nn s", "Ratio")
    ratios, true = [], 0
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            _timed(*_in_a_process(python, _built, name))  # so that neither time holds a download or a cold disk
            _, plain_seconds = _timed(*_in_a_process(python, plain_run, name, folder))
            if _timed(*_in_a_process(python, write_truth, name, folder))[0]:
                _row(name, "not known: see the error above", *[""] * 6)
                continue
            wrong = json.loads((folder / "truth.json").read_text())
            code, seconds = _timed(*_bisect_nn(name, folder, python))
            report = _report(name, folder) or {"verdict": f"exit code {code}", "findings": []}
        is_true = report["verdict"] in (("diverges",) if wrong else ("agree", "noise"))
        true += is_true
        ratios.append(seconds / plain_seconds)
        answer = report["verdict"], ", ".join(map(_place, report["findings"])), "yes" if is_true else "no"
        _row(name, f"wrong: {wrong}" if wrong else "right", *answer, plain_seconds, seconds, f"{ratios[-1]:.2f}")
    print(f"\nThe verdict is true for {true} of {len(names)}.")
    if ratios:
        print(f"At the median bisect-nn takes {statistics.median(ratios):.2f} times one plain load, export and run.")
    return true == len(names)


def _place(finding):
    line = finding["pytorch"]
    place = f"{Path(line['file']).name}:{line['line']}" if line and line["line"] else "no line"
    return f"{finding['stage']} at {place}"


def against_peers(names, python):
    _row("Model", "Tool", "Answer", "Found", "Right line", "Core-seconds", "Peak MB", "less files")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder, faulty = Path(scratch), f"{name}_faulty"
            cost = measured(*_in_a_process(python, export, name, folder / "plain.onnx"), pause=0.01)  # a brief peak
            _row(name, "the plain export", "", "", "", *cost)
            cost = measured(*_bisect_nn(name, folder, python))
            _row(name, "bisect-nn", _report(name, folder)["verdict"], "", "", *cost)
            cost, report = measured(*_bisect_nn(faulty, folder, python)), _report(faulty, folder)
            lines = [finding["pytorch"]["line"] in FAULTS for finding in report["findings"]]
            stages = ", ".join(finding["stage"] for finding in report["findings"]) or report["verdict"]
            _row(faulty, "bisect-nn", stages, *("yes" if each else "no" for each in (lines, lines == [True])), *cost)
            measured(*_in_a_process(python, with_peers, faulty, folder / "peers.json"))
            for peer, cells in json.loads((folder / "peers.json").read_text()).items():
                _row(faulty, peer, "", *cells, "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--python", default=sys.executable, help="of the environment that has transformers")
    parser.add_argument("--peers", action="store_true", help=f"for {', '.join(WITH_A_FAULT)}")
    parser.add_argument("--part", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        name, *given = arguments.part
        {part.__name__: part for part in (_built, export, plain_run, write_truth, with_peers)}[name](*given)
        return 0
    known = WITH_A_FAULT if arguments.peers else NAMES
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"{', '.join(unknown)}: the models are {', '.join(known)}")
    python = os.path.abspath(shutil.which(arguments.python) or parser.error(f"{arguments.python} is no program"))
    if arguments.peers:
        against_peers(arguments.names or known, python)
        return 0
    return 0 if against_the_truth(arguments.names or known, python) else 1


if __name__ == "__main__":
    sys.exit(main())
