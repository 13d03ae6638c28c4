"""`bisect-nn check`."""

import argparse
import sys
from pathlib import Path

from bisect_nn.cli.arguments import add_grad, add_model, add_sides, add_tolerance
from bisect_nn.commands.check import SKIP_COMMIT, check
from bisect_nn.commands.check_result import Check
from bisect_nn.core.errors import CannotRun
from bisect_nn.report import text
from bisect_nn.report.document import VERDICT_STYLES, Document, Phrase
from bisect_nn.report.files import json_text
from bisect_nn.report.terminal import ProgressLine, show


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
    flags = {name: value for name, value in vars(arguments).items() if value is not None and name != "json"}
    try:
        with ProgressLine() as line:
            result = check(**flags, progress=line)
    except CannotRun as error:
        if not arguments.git_bisect:
            raise
        return _skip_commit(str(error))
    if arguments.json:
        print(json_text(result), end="")
    else:
        show(describe(result))
    if result.exit_code == SKIP_COMMIT:
        return _skip_commit("The repro fails in another way, which hides the answer.")
    return result.exit_code


def _skip_commit(reason: str) -> int:
    print(f"bisect-nn: skipping this commit. {text.plain(reason)}", file=sys.stderr)
    return SKIP_COMMIT


def describe(result: Check) -> Document:
    both = " and ".join(f"{backend.spec} {backend.version}" for backend in result.backends.values())
    headline, lines = Phrase(f"{both} agree", "good"), []
    if result.mismatch and result.verdict == "noise":
        headline = Phrase(f"{both} differ only by rounding", VERDICT_STYLES["noise"])
        lines.append(text.mismatch_sentence(result.mismatch, result.backends))
    elif result.mismatch:
        headline = Phrase(f"{both} mismatch: {text.mismatch_sentence(result.mismatch, result.backends)}", "bad")
    if result.dims is not None:
        lines.append(f"The given inputs agree. It shows here: {text.dims_label(result.dims)}.")
    elif not result.mismatch and (sizes := text.tried_sentence(result.tried)):
        lines.append(f"Sizes tried: {sizes}")
    if result.same_fault is False:
        lines.append("That is not the fault that the repro recorded.")
    notes = [Phrase(text.plain(note), "soft") for note in (f"Inputs: {result.inputs}", *result.notes)]
    return Document(headline, [*lines, *notes])
