"""bisect-nn and Polygraphy on publicly reported bugs. Usage: python -m benchmarks.real_bugs [NAME...]

A NAME is part of a bug's name, such as tvm or 28130. The releases that had the bugs go into bisect-nn's cache.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import onnx

from benchmarks.real_bugs import plain_run
from benchmarks.real_bugs.cases import build_case, read_bugs
from bisect_nn.backends.spec import parse_spec
from bisect_nn.environments.release_cache import ReleaseCache
from tests.models import save

PR_SET_CHILD_SUBREAPER = 36
LOADER = "import numpy as np\n\ndef load_data():\n    yield {{name: np.load('right.npz')[name] for name in {}}}\n"


@dataclass(frozen=True)
class Result:
    is_exact: bool
    repro_nodes: int | None  # None without a repro
    seconds: float
    blames: frozenset = frozenset()  # b has the bug

    def cells(self):
        exact = "yes" if self.is_exact else "**no**"
        exact += ", **but blames the wrong side**" * bool(self.blames & {"a", "both"})
        return exact, self.repro_nodes or "none", f"{self.seconds:.1f}"


def run(command, folder, log):
    """Returns the CPU seconds of all its processes. Unlike the clock, they hardly depend on the machine's load."""
    before = os.times()
    with (folder / log).open("w") as printed:
        subprocess.run(list(map(str, command)), cwd=folder, stdout=printed, stderr=printed)
    with suppress(ChildProcessError):
        while True:
            os.wait()  # for workers that outlived their parent
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def save_right_values(case, folder):
    """Of every tensor, from ONNX Runtime without its optimiser."""
    exposed = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [name for node in exposed.graph.node for name in node.output]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, plain_run.run_ort(exposed, case.feeds, optimise=False), strict=True))
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in exposed.graph.initializer}
    np.savez(folder / "right.npz", **case.feeds, **weights, **values)


def plain_command(spec, model):
    return [spec.release.python, plain_run.__file__, model, "right.npz", spec.name, *filter(None, [spec.rewriter])]


def reproduces(bug, spec, folder):
    """This run also fills the release's bytecode cache, which neither tool should pay for."""
    run(plain_command(spec, "model.onnx"), folder, "plain.log")
    printed = (folder / "plain.log").read_text()
    return bug.error in printed and f"RESULT {'fails' if bug.error else 'differs'}" in printed


def with_bisect_nn(case, spec, folder):
    command = [sys.executable, "-m", "bisect_nn", "model.onnx", "--inputs", "model.npz", "--a", "ort:opt=off"]
    seconds = run([*command, "--b", spec, "--out", "out"], folder, "bisect-nn.log")
    report = folder / "out/report.json"
    findings = json.loads(report.read_text())["findings"] if report.exists() else []
    named = [node["name"] for each in findings for node in ([each["root"]] if each["root"] else each["nodes"])]
    repros = [onnx.load(folder / "out" / finding["repro"] / "model.onnx") for finding in findings if finding["repro"]]
    size = sum(len(repro.graph.node) for repro in repros) or None
    return Result(case.is_exact(named), size, seconds, frozenset(finding["blame"] for finding in findings))


def with_polygraphy(case, spec, folder):
    """It runs ONNX Runtime itself, and stops if that has the bug too. Asking for every tensor blocks the fusions."""
    result = reduced(case, spec, folder)
    return result if result.repro_nodes else reduced(case, spec, folder, "--force-fallback-shape-inference")


def reduced(case, spec, folder, *flags):
    """`debug reduce` bisects. As its help advises, it then goes node by node, which it is spared once it is exact."""
    model, kept, seconds = "model.onnx", [], 0.0
    for mode in "bisect", "linear":
        command = [Path(sys.executable).with_name("polygraphy"), "debug", "reduce", model, "-o", f"{mode}.onnx"]
        command += [*flags, "--mode", mode, "--data-loader-script", f"{mode}_inputs.py", "--check"]
        inputs = [entry.name for entry in onnx.load(folder / model).graph.input]
        (folder / f"{mode}_inputs.py").write_text(LOADER.format(inputs))
        seconds += run([*command, *plain_command(spec, "polygraphy_debug.onnx")], folder, f"{mode}.log")
        if not (folder / f"{mode}.onnx").exists():
            break
        model = f"{mode}.onnx"
        kept = [node.name for node in onnx.load(folder / model).graph.node]
        if case.is_exact(kept):
            break
    return Result(case.is_exact(kept), len(kept) or None, seconds)


TOOLS = {"bisect-nn": with_bisect_nn, "Polygraphy": with_polygraphy}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main(root, bugs, tools):
    columns = ["Report", "Bug", "Release", *(cell for tool in tools for cell in (f"{tool}: exact", "nodes", "CPU s"))]
    row(*columns)
    print("|---" * len(columns) + "|")
    results, clock = {tool: [] for tool in tools}, dict.fromkeys(tools, 0.0)
    with closing(ReleaseCache(lambda stage: print(stage, file=sys.stderr))) as cache:
        for bug in bugs:
            case, spec, folder = build_case(bug), parse_spec(bug.side), root / bug.name.replace("#", "-")
            cache.require(spec.release)
            save(case.model, case.feeds, folder)
            save_right_values(case, folder)
            about = f"[{bug.name}](https://github.com/{bug.report})", bug.title, spec.release.version
            if not reproduces(bug, spec, folder):
                row(*about, "does not reproduce here")
                continue
            for tool in tools:
                started = time.perf_counter()
                results[tool].append(TOOLS[tool](case, spec, folder))
                clock[tool] += time.perf_counter() - started
            row(*about, *(cell for tool in tools for cell in results[tool][-1].cells()))
    for tool, own in results.items():
        if sizes := [result.repro_nodes for result in own if result.repro_nodes]:
            blamed = sum(result.blames == {"b"} for result in own)
            print(
                f"\n{tool}: exact on {sum(result.is_exact for result in own)} of {len(own)}; "
                f"{len(sizes)} repros, the largest of {max(sizes)} nodes; "
                f"a median of {median(result.seconds for result in own):.1f} CPU s; "
                f"{clock[tool]:.0f} s on the clock for all"
                + f"; blames only the faulty side on {blamed}"
                * any(result.blames for result in own)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these bugs")
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=list(TOOLS), help="only these tools")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the models, results and logs")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True)
    chosen = [bug for bug in read_bugs() if any(name in bug.name for name in arguments.names or [""])]
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that orphans count too
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.keep or Path(scratch), chosen, arguments.tools)
