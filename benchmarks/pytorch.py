"""From PyTorch, on published models: bisect-nn against a plain export, torch.onnx.verification and onnx-diagnostic.

usage: python -m benchmarks.pytorch [MODEL...]
"""

import itertools
import json
import math
import re
import runpy
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

MODELS = Path(__file__).with_name("pytorch_models.py")
NAMES = ("minilm", "distilgpt2", "resnet50", "dinov2", "whisper")
PEERS = ("torch.onnx.verification", "onnx-diagnostic")
FAULTS = {n for n, line in enumerate(MODELS.read_text().splitlines(), 1) if line.endswith("# fault")}
# The peers list errors and leave the judging to the reader. They get whichever of these limits suits them best.
LIMITS = (1e-3, 1e-2, 1e-1)
PEERS_SECONDS = 45  # core-seconds for each, after the export
OUTPUT = "an output"  # in place of a name


def measured(*command, pause=0.05):
    """The core-seconds and the peak MB of all its processes together, with and without the pages of files."""
    process = psutil.Popen(list(map(str, command)), stdout=sys.stderr)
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


def with_bisect_nn(function, folder):
    cost = measured(sys.executable, "-m", "bisect_nn", f"{MODELS}:{function}", "--out", folder / function)
    return json.loads((folder / function / "report.json").read_text()), cost


def export(function, file):
    import torch

    module, args, options = runpy.run_path(str(MODELS))[function]()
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


def main(names):
    _row("Model", "Tool", "Answer", "Found", "Right line", "Core-seconds", "Peak MB", "less files")
    itself = sys.executable, "-m", "benchmarks.pytorch"
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, faulty = Path(scratch), f"{name}_faulty"
            cost = measured(*itself, "--export", name, folder / "plain.onnx", pause=0.01)  # its peak is brief
            _row(name, "the plain export", "", "", "", *cost)
            report, cost = with_bisect_nn(name, folder)
            _row(name, "bisect-nn", report["verdict"], "", "", *cost)
            report, cost = with_bisect_nn(faulty, folder)
            lines = [finding["pytorch"]["line"] in FAULTS for finding in report["findings"]]
            stages = ", ".join(finding["stage"] for finding in report["findings"]) or report["verdict"]
            _row(faulty, "bisect-nn", stages, *("yes" if each else "no" for each in (lines, lines == [True])), *cost)
            measured(*itself, "--peers", faulty, folder / "peers.json")
            for peer, cells in json.loads((folder / "peers.json").read_text()).items():
                _row(faulty, peer, "", *cells, "", "")


if __name__ == "__main__":
    parts = {"--export": export, "--peers": with_peers}
    parts[sys.argv[1]](*sys.argv[2:]) if parts.keys() & sys.argv[1:2] else main(sys.argv[1:])
