"""bisect-nn and PyTorch's own tools on publicly reported faults of torch.compile.

Usage: python -m benchmarks.compile_bugs [NAME...] [--tools TOOL...] [--keep FILE]

A NAME is a set (development or held_out), or part of a fault's name or of its report's number.
Each tool starts in a new process, with an empty Inductor cache. Seconds are on the clock.

noticed  The tool says that the compiled model is wrong.
line     It names a faulty line, and no other. PyTorch's tools name no lines.
pass     It names a pass, a lowering or a decomposition. Which one is not checked.
repro    bisect-nn's scripts fail again when they are run. The minifier leaves a smaller graph, which is not run.
located  For bisect-nn, the line. For PyTorch's tools, a pass or a repro.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.compile_bugs.cases import SETS

PROBES = Path(__file__).with_name("probes.py")
PEER_SECONDS, OTHER_SECONDS = 90, 1800
CHECK_BROKE = "its check broke"


@dataclass
class Result:
    outcome: str = ""  # of the plain run, or bisect-nn's verdict, or CHECK_BROKE
    noticed: bool = False
    stage: str = ""
    lines: list = field(default_factory=list)
    is_exact: bool = False
    passes: list = field(default_factory=list)
    repro: str = ""
    located: bool = False
    seconds: float = 0.0
    timed_out: bool = False

    def cells(self):
        line = "yes" if self.is_exact else "**wrong**" if self.lines else "no"
        passes = ", ".join(map(str, self.passes)).replace("|", "/").replace("\n", " ")
        seconds = f"{self.seconds:.0f}" + " (limit)" * self.timed_out
        noticed = "yes" if self.noticed else "**no**" + f" ({CHECK_BROKE})" * (self.outcome == CHECK_BROKE)
        return noticed, line, f"`{passes}`" if passes else "no", self.repro or "no", seconds


class Trial:
    """One tool on one case. Its processes share a folder, a cache that starts empty, and a time limit."""

    def __init__(self, case, folder, limit):
        self.case, self.folder, self.limit = case, folder, limit
        self.flags, self.seconds, self.timed_out = case.write(folder), 0.0, False

    def run(self, *args, **variables):
        """Runs Python, and returns its exit code."""
        own = {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache"), "TORCH_COMPILE_DEBUG_DIR": str(self.folder)}
        started, log = time.perf_counter(), self.folder / "log"
        with log.open("w") as printed:
            process = subprocess.Popen(
                [sys.executable, *map(str, args)],
                cwd=self.folder,
                env=os.environ | own | variables,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
        try:
            process.wait(self.limit - self.seconds)
        except subprocess.TimeoutExpired:
            self.timed_out = True
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
            process.wait()
        self.seconds += time.perf_counter() - started
        return process.returncode

    @property
    def printed(self):
        """By the latest process."""
        return (self.folder / "log").read_text(errors="replace")

    def probe(self, name, **variables):
        self.run(PROBES, name, *self.flags, **variables)
        told = [json.loads(facts) for facts in re.findall(r"^FACTS (.*)$", self.printed, re.MULTILINE)]
        return {key: value for facts in told for key, value in facts.items()}

    def result(self, **facts):
        return Result(**facts, seconds=round(self.seconds, 1), timed_out=self.timed_out)


def plain_run(trial):
    return trial.result(outcome=trial.probe("plain").get("outcome", "broke"))


def with_bisect_nn(trial):
    trial.run("-m", "bisect_nn", "model.py:build", "--b", "pytorch:compile=inductor", *trial.flags, "--out", "out")
    path = trial.folder / "out/report.json"
    if not path.exists():
        return trial.result(outcome="no report")
    report = json.loads(path.read_text())
    findings = report["findings"]
    lines = [(finding.get("pytorch") or {}).get("line") for finding in findings]
    is_exact = bool(lines) and all(line in trial.case.faulty_lines for line in lines)
    result = trial.result(  # before the repros run, since checking them is not the tool's time
        outcome=report["verdict"],
        noticed=report["verdict"] == "diverges",
        stage=", ".join(str(finding.get("stage")) for finding in findings),
        lines=list(filter(None, lines)),
        is_exact=is_exact,
        passes=[name for finding in findings for name in finding.get("passes") or []],
        located=is_exact,
    )
    (trial.folder / "model.py").unlink()  # a repro must stand alone
    if findings and all(reproduces(trial, finding.get("repro")) for finding in findings):
        result.repro = "yes"
    return result


def reproduces(trial, repro):
    if not repro:
        return False
    cache = tempfile.mkdtemp(dir=trial.folder)
    code = trial.run(trial.folder / "out" / repro / "repro.py", TORCHINDUCTOR_CACHE_DIR=cache)
    return code == 1 and bool(re.search(r"(?<!NOT )REPRODUCED", trial.printed))


def with_minifier(trial):
    """After AOTAutograd, and then after Dynamo if that left no smaller graph. Level 2 is its mode for errors.

    It runs as shipped. In PyTorch 2.13.0 its accuracy check after Dynamo can pass the compiled graph a list in
    place of its arguments. It logs the error and accepts the graph, so such a miss says nothing about its method.
    """
    level, noticed, outcome = "2" if trial.case.raises else "4", [], ""
    for after in "aot", "dynamo":
        if trial.timed_out:
            break
        debug = trial.folder / after
        variables = {"TORCH_COMPILE_DEBUG_DIR": str(debug)}
        facts = trial.probe("minifier", TORCHDYNAMO_REPRO_AFTER=after, TORCHDYNAMO_REPRO_LEVEL=level, **variables)
        if "Skipping this graph" in trial.printed:
            outcome = CHECK_BROKE
        launcher = next(debug.rglob("minifier_launcher.py"), None)
        if not launcher or not (facts.get("noticed") or trial.case.raises):
            continue
        noticed.append(after)
        # By default it starts a process for each step after AOTAutograd, which would use up its time.
        trial.run(launcher, *["minify", "--no-isolate"] * (after == "aot"), **variables)
        name = r"(\d+)\.py" if after == "aot" else r"minified_(\d+)_nodes\.py"
        saved = [re.fullmatch(name, path.name) for path in trial.folder.rglob("checkpoints/*.py")]
        sizes = {int(match[1]) for match in saved if match}
        if len(sizes) > 1:  # the largest is the whole graph
            return trial.result(noticed=True, stage=after, repro=f"{min(sizes)} of {max(sizes)} nodes", located=True)
    return trial.result(noticed=bool(noticed), stage=", ".join(noticed), outcome=outcome)


def with_bisector(trial):
    facts = trial.probe("bisector")
    return trial.result(**facts, located=bool(facts.get("passes")))


TOOLS = {"bisect-nn": with_bisect_nn, "minifier": with_minifier, "bisector": with_bisector}


class Results:
    """Each is measured once, and kept as a line of JSON if there is a file."""

    def __init__(self, path, peer_seconds):
        self.path, self.peer_seconds = path, peer_seconds
        kept = map(json.loads, path.read_text().splitlines() if path and path.exists() else [])
        self.known = {(each.pop("fault"), each.pop("tool")): Result(**each) for each in kept}

    def of(self, case, tool):
        if (case.name, tool) not in self.known:
            limit = self.peer_seconds if tool in ("minifier", "bisector") else OTHER_SECONDS
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                result = TOOLS.get(tool, plain_run)(Trial(case, Path(folder), limit))
            self.known[case.name, tool] = result
            if self.path:
                with self.path.open("a") as file:
                    print(json.dumps({"fault": case.name, "tool": tool, **asdict(result)}), file=file)
        return self.known[case.name, tool]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_totals(title, cases, tools, results):
    floors = [results.of(case, "plain").seconds for case in cases]
    print(f"\n{title}: {len(cases)} live, with a median plain run of {median(floors):.0f} s\n")
    for tool in tools:
        own = [results.of(case, tool) for case in cases]
        counts = {"noticed": "noticed", "located": "located", "line": "is_exact", "pass": "passes", "repro": "repro"}
        counted = ", ".join(f"{word} {sum(bool(getattr(each, key)) for each in own)}" for word, key in counts.items())
        ratio = median(each.seconds / floor for each, floor in zip(own, floors, strict=True))
        print(
            f"- {tool}: {counted}; {sum(each.timed_out for each in own)} hit the time limit; "
            f"a median of {median(each.seconds for each in own):.0f} s, or {ratio:.1f} plain runs"
        )


def main(chosen, tools, results):
    columns = ["Fault", "Set", "Part", "Plain s"]
    columns += [cell for tool in tools for cell in (f"{tool}: noticed", "line", "pass", "repro", "s")]
    row(*columns)
    print("|---" * len(columns) + "|")
    live = {}
    for title, case in chosen:
        about, plain = (f"[{case.name}]({case.address})", title, case.part), results.of(case, "plain")
        if plain.outcome != ("raises" if case.raises else "differs"):
            row(*about, f"not live here: the plain run {plain.outcome}")
            continue
        live.setdefault(title, []).append(case)
        row(*about, f"{plain.seconds:.0f}", *(cell for tool in tools for cell in results.of(case, tool).cells()))
    for title, cases in live.items():
        print_totals(title, cases, tools, results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these faults")
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=list(TOOLS), help="only these tools")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="append results here, and reuse those it holds")
    parser.add_argument("--limit", type=float, default=PEER_SECONDS, metavar="S", help="for each of PyTorch's tools")
    arguments = parser.parse_args()
    faults = [
        (title, case)
        for title, cases in SETS.items()
        for case in cases
        if any(name == title or name in case.name or name in case.report for name in arguments.names or [""])
    ]
    if not faults:
        parser.error("no fault has such a name")
    main(faults, arguments.tools, Results(arguments.keep, arguments.limit))
