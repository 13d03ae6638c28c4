"""Every command's arguments."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import NoReturn

import bisect_nn
from bisect_nn.errors import UsageError
from bisect_nn.settings import DEFAULT_TIMEOUT, STRATEGIES, Settings

COMMANDS = {
    "check": "Say whether a model or a repro folder still mismatches, without a search.",
    "compare": "Set every tensor side by side, for backends, dumps and model pairs.",
    "triage": "Run many models, and group what is found into distinct bugs.",
    "backends": "List the backends, with their versions and options.",
}
_MAIN = "Find the op that makes an ONNX model differ between two backends, and write a tiny repro."
_EPILOG = "\n".join(
    [
        "other commands:",
        *(f"  bisect-nn {name:<9} {purpose}" for name, purpose in COMMANDS.items()),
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
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON, and nothing else on stdout")
    if command == "backends":
        return parser
    if command == "triage":
        add("paths", nargs="+", metavar="PATH", help="models, folders, globs or a TOML manifest")
    else:
        add("model", type=Path, help="an .onnx or .onnxtxt file" + ", or a repro folder" * (command == "check"))
        inputs = ".npz, .npy, .bin, NAME=FILE, a test_data_set_N folder or Polygraphy's JSON (default: generated)"
        add("--inputs", action="append", metavar="PATH", help=f"{inputs}; may be repeated")
        add(
            "--shapes",
            action="extend",
            nargs="+",
            metavar="NAME:DIMS",
            help="dynamic dims, as x:1x3x8x8 or x:[1,3,8,8]",
        )
    add("--a", metavar="SPEC", help="one side, as NAME[:key=value,...] (default: ort)")
    add(
        "--b", metavar="SPEC", help=f"the other side (default: tvm{', or --a with --model-b' * (command == 'compare')})"
    )
    add("--seed", type=int, metavar="N", help="for generated inputs (default: 0)")
    add("--rtol", type=float, metavar="R", help="use NumPy's allclose rule, in place of a share of each tensor's scale")
    add("--atol", type=float, metavar="A", help="likewise")
    add("--timeout", type=float, metavar="S", help=f"for one compile and run (default: {DEFAULT_TIMEOUT:g})")
    add("--jobs", type=int, metavar="N", help="cores to use (default: all)")
    if is_main or command == "triage":
        add("--strategy", choices=STRATEGIES, help="bisect skips the scan (default: auto)")
        whole = "for the whole run (default: none)" if is_main else "for each model (default: 1800)"
        add("--budget", type=float, metavar="S", help=whole)
        add("--no-shrink", dest="shrink", action="store_false", help="keep each repro as it was cut from the model")
    if command != "check":
        out = "bisect-nn-out" if is_main else f"bisect-nn-{command}"
        add("--out", type=Path, default=Path(out), metavar="DIR", help=f"for the results (default: {out})")
    if is_main:
        add("--version", action="version", version=f"bisect-nn {bisect_nn.__version__}")
    if command == "check":
        add("--git-bisect", action="store_true", help="exit as `git bisect run` expects: 0 good, 1 bad, 125 skip")
    if command == "compare":
        add("--model-b", type=Path, metavar="OTHER", help="run this model on side b: a quantised or simplified copy")
        add("--map", type=Path, metavar="CSV", help="a corrected mapping.csv from an earlier run")
        add(
            "--input-layout",
            choices=("NCHW", "NHWC"),
            default="NCHW",
            type=str.upper,
            help="of the 4-D inputs written as .bin",
        )
    if command == "triage":
        add("--baseline", type=Path, metavar="DIR", help="an earlier run's output, to tell new bugs from known ones")
        add(
            "--memory",
            type=float,
            metavar="GIB",
            help="the most that one process may hold (default: 80%% of the machine)",
        )
        add("--scheduler", metavar="ADDRESS", help="run the models on this Dask cluster")
    return parser


def settings_from(arguments: argparse.Namespace, **defaults: object) -> Settings:
    given = {f.name: value for f in fields(Settings) if (value := getattr(arguments, f.name, None)) is not None}
    return Settings(**(defaults | given))  # type: ignore[arg-type]
