"""The commands that call the public function of their name: their own flags, and how their results are shown."""

import argparse
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import bisect_nn
from bisect_nn.cli.arguments import add_budget, add_grad, add_model, add_out, add_search, add_sides, add_tolerance
from bisect_nn.commands.precision.request import DEFAULT_LIMITS
from bisect_nn.core.errors import Interrupted
from bisect_nn.core.settings import DEFAULT_TRIAGE_BUDGET, Settings
from bisect_nn.pytorch.request import DEFAULT_SIDE


def call(command: str, arguments: argparse.Namespace) -> int:
    from bisect_nn.commands.warming import warm_for
    from bisect_nn.workers.pool import Pool
    from bisect_nn.workers.sharing import reusing

    flags = {name: value for name, value in vars(arguments).items() if value is not None and name != "json"}
    with Pool(flags.get("jobs")) as pool:
        if command not in ("releases", "triage"):
            warm_for(pool, flags)
        from bisect_nn.report.terminal import ProgressLine

        try:
            with reusing(pool), ProgressLine(is_stage_alone=command in ("releases", "triage")) as line:
                result = getattr(bisect_nn, command)(**flags, progress=line)
        except Interrupted as interrupted:
            _show(command, interrupted.result, arguments.json)
            raise
    _show(command, result, arguments.json)
    return result.exit_code


def _show(command: str, result: Any, as_json: bool) -> None:
    from bisect_nn.report.files import json_text
    from bisect_nn.report.terminal import show

    if as_json:
        print(json_text(result), end="")
    else:
        # By name, so that `--help` imports none of them.
        module = {"bisect": "report.summary", "check": "commands.check_output"}.get(
            command, f"commands.{command}.output"
        )
        show(resolve_name(f"bisect_nn.{module}:describe")(result))


def _bisect(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "an .onnx or .onnxtxt file, or FILE.py:FUNCTION that returns a PyTorch (module, args)")
    add_sides(parser, f"{Settings.b}, or {DEFAULT_SIDE} for a PyTorch module")
    add_tolerance(parser)
    add_search(parser)
    add_budget(parser)
    add_out(parser, "bisect-nn-out")
    add_grad(parser)
    add = parser.add_argument_group("from PyTorch").add_argument
    add("--onnx", type=Path, metavar="FILE", help="an export of the module that you already have")
    deployed = "the example as the deployed program prepares it: .npz, .npy or NAME=FILE; may be repeated"
    add("--b-inputs", action="append", metavar="PATH", help=deployed)


def _fix(parser: argparse.ArgumentParser) -> None:
    _bisect(parser)
    parser.add_argument("--keep", choices=("a", "b"), help="the side whose result to keep where blame is undecided")
    parser.epilog = "exit codes: 0 fixed, split or not needed, 1 not fixed, 2 bad usage or input, 3 unresolved"


def _releases(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser, "a repro folder, an .onnx or .onnxtxt file, or a PyTorch repro.py")
    add("--of", choices=("a", "b"), help="the side whose release varies (default: a repro's blamed side, else b)")
    add("--all", action="store_true", help="try every release, for a fault that comes and goes")
    add_sides(parser)
    add_tolerance(parser)
    add_budget(parser)
    add_out(parser, "bisect-nn-releases")
    parser.epilog = (
        "Releases are installed from your package index into a cache. `bisect-nn backends` shows\n"
        "its size, and `bisect-nn backends --clear-cache` clears it.\n\n"
        "exit codes: 0 an answer, 2 bad usage or input, 3 no answer"
    )


def _precision(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a float32 .onnx or .onnxtxt file")
    add = parser.add_argument
    kinds = "float16, bfloat16, int8 calibrated on the samples, or int8 with ranges found at run time"
    add("--to", required=True, choices=DEFAULT_LIMITS, help=kinds)
    defaults = ", ".join(f"{limit} for {to}" for to, limit in DEFAULT_LIMITS.items())
    limit = f"the largest relative error of an output, or value of --metric (default: {defaults})"
    add("--max-error", type=float, metavar="E", help=limit)
    metric = "your own error: FUNCTION(expected, got, inputs) returns a number for one sample"
    add("--metric", metavar="FILE.py:FUNCTION", help=metric)
    add("--weights-only", action="store_true", help="store the weights in low precision, and compute in float32")
    add_sides(parser)
    add_budget(parser)
    add_out(parser, "bisect-nn-precision")
    parser.epilog = (
        "--a runs the float32 model, and --b the mixed one: name the backend that you will ship on.\n\n"
        "exit codes: 0 the limit is met on unseen samples, 1 it is not, 2 bad usage or input,\n"
        "3 no claim (generated inputs, or fewer than 8 samples), 4 a fault of bisect-nn"
    )


def _compare(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_sides(parser, f"{Settings.b}, or --a with --model-b")
    add_tolerance(parser)
    add_budget(parser)
    add_out(parser, "bisect-nn-compare")
    add = parser.add_argument
    add("--model-b", type=Path, metavar="OTHER", help="run this model on side b: a quantised or simplified copy")
    add("--map", type=Path, metavar="CSV", help="a corrected mapping.csv from an earlier run")
    layout = "of 4-D inputs as raw bytes, read and written (default: NCHW, or what fits the dump)"
    add("--input-layout", choices=("NCHW", "NHWC"), type=str.upper, help=layout)


def _triage(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="models, folders, globs, a TOML manifest or FILE.py:FUNCTION")
    add_sides(parser)
    add_tolerance(parser)
    add_search(parser)
    add_budget(parser, f"for each model (default: {DEFAULT_TRIAGE_BUDGET:g})")
    add_out(parser, "bisect-nn-triage")
    add_grad(parser)
    add("--baseline", type=Path, metavar="DIR", help="an earlier run's output, to tell new bugs from known ones")
    add("--memory", type=float, metavar="GIB", help="the most that one process may hold (default: 80%% of the machine)")
    add("--scheduler", metavar="ADDRESS", help="run the models on this Dask cluster")


FLAGS = {
    "bisect": _bisect,
    "fix": _fix,
    "releases": _releases,
    "precision": _precision,
    "compare": _compare,
    "triage": _triage,
}
