"""Measures `bisect-nn fix` against one plain run on both sides, on a CNN with each real fault grafted in.

Usage: python -m benchmarks.fix [--runs N] [FAULT...]
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.search import PLAIN_RUN, TOOL, header, measure, row
from tests import models


def speed(root, faults, runs):
    def seconds(command, folder):
        return statistics.median(measure(command, folder, memory=False).seconds for _ in range(runs))

    header("Fault", "Plain run s", "Status", "Change", "s", "Plain runs", "TVM compiles")
    ratios = []
    for fault in faults:
        opset = models.fault(fault)[0].opset_import[0].version
        if opset < 11:  # the host needs a later one
            continue
        folder = models.save(*models.host(fault, blocks=18, opset=opset)[:2], root / fault)[0].parent
        ours = seconds([*TOOL, "fix", "model.onnx", "--inputs", "model.npz", "--out", "out"], folder)
        report = json.loads((folder / "out/report.json").read_text())
        if report["fix"]["status"] == "not_needed":  # this release has no such fault
            continue
        plain = seconds([*PLAIN_RUN, "model.onnx", "model.npz"], folder)
        ratios.append(ours / plain)
        changes = ", ".join(change["rewrite"] for change in report["fix"]["changes"])
        times = f"{ours:.1f}", f"{ratios[-1]:.1f}"
        row(fault, f"{plain:.1f}", report["fix"]["status"], changes, *times, report["compiles"]["b"])
    print(f"\nMedian: {statistics.median(ratios):.1f} plain runs, over {len(ratios)} faults")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faults", nargs="*", help="only these, from fixtures/faults")
    parser.add_argument("--runs", type=int, default=3, help="each time is the median of this many")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    every = sorted(path.stem for path in (models.FIXTURES / "faults").glob("*.onnxtxt"))
    with tempfile.TemporaryDirectory() as scratch:
        speed(Path(scratch), arguments.faults or every, arguments.runs)
