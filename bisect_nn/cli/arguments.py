"""The commands, and the flags that several of them share."""

import argparse
from pathlib import Path
from typing import NoReturn

import bisect_nn
from bisect_nn.core.errors import UsageError
from bisect_nn.core.settings import DEFAULT_TIMEOUT, STRATEGIES, Settings

COMMANDS = {
    "fix": "Find the faults, and write a model that avoids them.",
    "releases": "Say which release of a backend broke a model, and which fixed it.",
    "precision": "Convert to 16 or 8 bits, with the fewest nodes left in float32.",
    "check": "Say whether a model or a repro folder still mismatches, without a search.",
    "compare": "Set every tensor side by side, for backends, dumps and model pairs.",
    "triage": "Run many models, and group what is found into distinct bugs.",
    "serve": "Do the job in a browser.",
    "backends": "List the backends, with their versions and options.",
}
_MAIN = "Find the op that makes an ONNX model differ between two backends, and write a tiny repro."
_EPILOG = "\n".join(
    [
        "other commands:",
        *(f"  bisect-nn {name:<10} {purpose}" for name, purpose in COMMANDS.items()),
        "\nexit codes: 0 agree or noise, 1 diverges, 2 bad usage or input, 3 unresolved, 4 a fault of bisect-nn",
    ]
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parser_for(command: str) -> argparse.ArgumentParser:
    is_main = command not in COMMANDS
    parser = _Parser(
        prog="bisect-nn" if is_main else f"bisect-nn {command}",
        description=COMMANDS.get(command, _MAIN),
        epilog=_EPILOG if is_main else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would break when a flag is added
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else on stdout")
    parser.add_argument("--verbose", action="store_true", help="log each step, and why it was taken, to stderr")
    if is_main:
        parser.add_argument("--version", action="version", version=f"bisect-nn {bisect_nn.__version__}")
    return parser


def add_model(parser: argparse.ArgumentParser, what: str = "an .onnx or .onnxtxt file") -> None:
    add = parser.add_argument
    add("model", type=Path, help=what)
    inputs = ".npz, .npy, .bin, NAME=FILE, a folder of samples, or Polygraphy's JSON (default: generated)"
    add("--inputs", action="append", metavar="PATH", help=f"{inputs}; may be repeated")
    add("--shapes", action="extend", nargs="+", metavar="NAME:DIMS", help="dynamic dims, as x:1x3x8x8 or x:[1,3,8,8]")


def add_sides(parser: argparse.ArgumentParser, default_b: str = Settings.b) -> None:
    add = parser.add_argument
    add("--a", metavar="SPEC", help=f"one side, as NAME[:key=value,...] (default: {Settings.a})")
    add("--b", metavar="SPEC", help=f"the other side (default: {default_b})")
    add("--python", metavar="PATH", help="run both sides under this interpreter, to test your own builds")
    add("--seed", type=int, metavar="N", help="for generated inputs (default: 0)")
    add("--timeout", type=float, metavar="S", help=f"for one compile and run (default: {DEFAULT_TIMEOUT:g})")
    add("--jobs", type=int, metavar="N", help="cores to use (default: all)")


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rtol", type=float, metavar="R", help="use NumPy's allclose rule, in place of a relative error")
    add("--atol", type=float, metavar="A", help="likewise")


def add_budget(parser: argparse.ArgumentParser, meaning: str = "for the whole run (default: none)") -> None:
    parser.add_argument("--budget", type=float, metavar="S", help=meaning)


def add_search(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--strategy", choices=STRATEGIES, help="bisect only halves the graph: it checks no node first (default: auto)")
    add("--no-shrink", dest="shrink", action="store_false", help="keep each repro as it was cut from the model")


def add_out(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path(default), metavar="DIR", help=f"for the results (default: {default})"
    )


def add_grad(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grad", action="store_true", help="compare the gradients too, where --b is a pytorch side")
