"""From PyTorch, on generated modules: bisect-nn's answer against the truth from plain runs on many inputs.

It fails on a false agree, a false finding, a wrong line or a crash, and if over 5% are unresolved.
"""

import argparse
import io
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

from bisect_nn.workers.pool import Pool
from bisect_nn.workers.sharing import reusing
from tests.pytorch.generated import case, truth
from tests.pytorch.scoring import OUTCOMES, judged

MOST_UNRESOLVED = 0.05


def seeds(text):
    first, _, end = text.rpartition(":")
    return range(int(first or 0), int(end))


def parsed():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=seeds, default="300", metavar="[FIRST:]END", help="END is left out (0:300)")
    parser.add_argument("--list", action="store_true", help="print each miss, with its seed")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the source of each miss there")
    parser.add_argument("--truth-only", action="store_true", help="check the generator, without bisect-nn")
    return parser.parse_args()


def outcome_of(made, truth_only):
    """Whether the export is wrong, the outcome, and its evidence."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):  # the exporter prints its steps
        wrong = truth(made, Path(scratch))
        evidence = f"plain runs: {wrong or 'right'}"
        if truth_only:
            return bool(wrong), "right" if bool(wrong) == bool(made.faults) else "not as planted", evidence
        outcome, answer = judged(made, wrong, Path(scratch))
    return bool(wrong), outcome, f"{evidence}\n    bisect-nn: {answer}"


def main():
    arguments, started = parsed(), time.monotonic()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    totals, kinds = Counter(), Counter()
    with Pool() as pool, reusing(pool):
        for made in map(case, arguments.seeds):
            is_wrong, outcome, evidence = outcome_of(made, arguments.truth_only)
            totals[outcome] += 1
            kinds[bool(made.faults), is_wrong] += 1
            if outcome != "right" and arguments.list:
                print(f"seed {made.seed} ({made}): {outcome}\n    {evidence}", flush=True)
            if outcome != "right" and arguments.save:
                arguments.save.mkdir(parents=True, exist_ok=True)
                (arguments.save / f"seed_{made.seed}.py").write_text(made.source)
    print(f"{len(arguments.seeds)} modules in {time.monotonic() - started:.0f} s")
    for has_fault, name in ((False, "healthy"), (True, "with a fault")):
        print(f"{name}: {kinds[has_fault, False]} right exports, {kinds[has_fault, True]} wrong")
    if arguments.truth_only:
        return 0
    for outcome in OUTCOMES:
        print(f"{outcome:<14}{totals[outcome]:>4}")
    is_never_false = totals["right"] + totals["unresolved"] == len(arguments.seeds)
    return 0 if is_never_false and totals["unresolved"] <= MOST_UNRESOLVED * len(arguments.seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
