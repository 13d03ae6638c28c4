"""`bisect-nn check`."""

import argparse
import sys
from pathlib import Path

from bisect_nn.cli import commands
from bisect_nn.cli.arguments import add_grad, add_model, add_sides, add_tolerance
from bisect_nn.core.errors import CannotRun
from bisect_nn.core.settings import SKIP_COMMIT
from bisect_nn.report import text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser, "an .onnx or .onnxtxt file, a repro folder, FILE.py:FUNCTION, or a PyTorch repro.py")
    add_sides(parser)
    add_tolerance(parser)
    add_grad(parser)
    add("--onnx", type=Path, metavar="FILE", help="an export of the module that you already have")
    add("--out", type=Path, metavar="DIR", help="for check.json (default: nothing is written)")
    add("--git-bisect", action="store_true", help="exit as `git bisect run` expects: 0 good, 1 bad, 125 skip")


def run(arguments: argparse.Namespace) -> int:
    try:
        status = commands.call("check", arguments)
    except CannotRun as error:
        if not arguments.git_bisect:
            raise
        return _skip_commit(str(error))
    return _skip_commit("The repro fails in another way, which hides the answer.") if status == SKIP_COMMIT else status


def _skip_commit(reason: str) -> int:
    print(f"bisect-nn: skipping this commit. {text.plain(reason)}", file=sys.stderr)
    return SKIP_COMMIT
