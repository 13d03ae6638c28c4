"""Runs bisect-nn on ONNX's own node test cases. Usage: python -m benchmarks.sweep [--every N] [PATTERN...]

It fails on a fault of bisect-nn itself, and on a repro that does not reproduce. bisect-nn runs each repro itself, and
the first of each bug is also run here, in a new interpreter.
"""

import argparse
import fnmatch
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from bisect_nn import UsageError
from bisect_nn.core.settings import Settings
from bisect_nn.onnx_search.findings import reproduces
from bisect_nn.workers.pool import Pool
from tests.conftest import open_session, searched


def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted((case for case in collect_testcases(None) if "_expanded" not in case.name), key=lambda c: c.name)


def feeds_of(case):
    def plain(value):
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return (
            [plain(item) for item in value] if isinstance(value, list) else None if value is None else np.asarray(value)
        )

    return {
        entry.name: plain(value) for entry, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False)
    }


def sweep_one(case, pool, out, seen):
    """Returns the answer, and a line about it. Answers in capitals are failures."""
    try:
        with open_session(pool, Settings(timeout=60), case.model, feeds_of(case), out=out) as session:
            report = searched(session)
    except UsageError as error:
        return "refused", str(error)[:100]
    except Exception:
        return "TRACEBACK", traceback.format_exc()
    if report.unresolved and "did not reproduce" in report.unresolved.reason:
        return "UNVERIFIED", report.unresolved.reason
    for finding in (finding for finding in report.findings if finding.fingerprint not in seen):
        seen.add(finding.fingerprint)
        done = subprocess.run(
            [sys.executable, "repro.py"], cwd=out / finding.repro, capture_output=True, text=True, errors="replace"
        )
        if not reproduces(finding.mismatch, done.returncode, done.stdout):
            return "NOT-REPRODUCED", done.stdout[-300:] + done.stderr[-300:]
    titles = [f"{finding.title} [{finding.blame}, {finding.repro_elements}]" for finding in report.findings]
    return report.verdict, "; ".join(titles) or (report.unresolved.reason if report.unresolved else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--every", type=int, default=1, help="take one case in N")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the results")
    arguments = parser.parse_args()
    cases = [c for c in node_cases() if any(fnmatch.fnmatch(c.name, p) for p in arguments.patterns)][:: arguments.every]
    answers, seen = Counter(), set()
    with Pool() as pool, tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(pool.jobs) as executor:
        results = executor.map(
            lambda case: sweep_one(case, pool, (arguments.keep or Path(scratch)) / case.name, seen), cases
        )
        for case, (answer, line) in zip(cases, results, strict=True):
            answers[answer] += 1
            if answer != "agree":
                print(f"{case.name:60} {answer} {line}", flush=True)
    print(f"{len(cases)} cases:", ", ".join(f"{n} {answer}" for answer, n in answers.most_common()))
    return int(any(answer.isupper() for answer in answers))


if __name__ == "__main__":
    sys.exit(main())
