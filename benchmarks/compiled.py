"""torch.compile on published models: as they are, with --grad, and with a real fault put in.

A plain run loads the model, runs it in eager mode, and compiles and runs it from an empty cache.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks.pytorch import MODELS, WITH_A_FAULT, measured

FAULTY = Path(__file__).with_name("compiled_models.py")
FAULTS = {n for n, line in enumerate(FAULTY.read_text().splitlines(), 1) if line.endswith("# fault")}
PARTS = ("forward", "grad", "fault")


def plain_run(function):
    import torch

    from benchmarks import compiled_models

    module, args, options = getattr(compiled_models, function)()
    with torch.no_grad():
        for call in module, torch.compile(module):
            call(*args, **options.get("kwargs", {}))


def _cost(*command):
    """The core-seconds, those of the C++ compiler included, and the peak MB."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        seen, peak, _ = measured(*command, pause=0.2)
    return max(seen, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before), peak


def _searched(function, python, *flags):
    with tempfile.TemporaryDirectory() as out:
        side = "--b", "pytorch:compile=inductor", "--python", python
        cost = _cost(sys.executable, "-m", "bisect_nn", function, *side, "--out", out, *flags)
        return json.loads(Path(out, "report.json").read_text()), *cost


def _row(name, part, python):
    if part != "fault":
        report, seconds, peak = _searched(f"{MODELS}:{name}", python, *["--grad"] * (part == "grad"))
        return report["verdict"], "", f"{seconds:.0f}", "", f"{peak:.0f}", ""
    floor, plain_peak = _cost(python, "-m", "benchmarks.compiled", "--plain", f"{name}_faulty")
    report, seconds, peak = _searched(f"{FAULTY}:{name}_faulty", python)
    places = [(each["stage"], each["pytorch"]) for each in report["findings"]]
    is_right = len(places) == 1 and places[0][1]["line"] in FAULTS and places[0][1]["file"].endswith(FAULTY.name)
    line = f"{'yes' if is_right else '**no**'} ({', '.join(stage for stage, _ in places)})"
    return (
        report["verdict"],
        line,
        f"{seconds:.0f}",
        f"{seconds / floor:.1f}",
        f"{peak:.0f}",
        f"{peak / plain_peak:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(WITH_A_FAULT)} (default: all)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--python", default=sys.executable, help="of the environment that has transformers")
    parser.add_argument("--plain", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plain:
        return plain_run(arguments.plain)
    print("| Model | Run | Verdict | Right line | Core-seconds | Plain runs | Peak MB | Of a plain run's |")
    print("|---" * 8 + "|")
    for part in arguments.parts:
        for name in arguments.names or WITH_A_FAULT:
            print("|", " | ".join((name, part, *_row(name, part, arguments.python))), "|", flush=True)
    return None


if __name__ == "__main__":
    main()
