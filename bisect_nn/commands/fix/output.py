"""Writes the fixed model, the script for a split, the page and the summary."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.fix.parts import Piece
from bisect_nn.commands.fix.results import Change, Cost, Fix, FixReport, Part
from bisect_nn.core.results import SideName
from bisect_nn.graph import weights
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.report import terminal, text
from bisect_nn.report.files import write_json, write_text
from bisect_nn.report.templating import render

PAGE = "fix.html"
COLOURS = {0: "green", 1: "red", 3: "magenta"}
MOST_CHANGES = 12
# Timing a slice cannot tell less than this from nothing.
LEAST_SECONDS = 2e-4


def write_parts(folder: Path, pieces: Sequence[Piece], source: Path, keeps_weights_apart: bool) -> tuple[Part, ...]:
    """`source` holds the weights."""
    parts = []
    for number, piece in enumerate(pieces, 1):
        name = "model.onnx" if len(pieces) == 1 else f"part-{number}.onnx"
        folder.mkdir(exist_ok=True)
        weights.save(piece.model, source, folder / name, keeps_weights_apart)
        parts.append(Part(f"{folder.name}/{name}", piece.home, len(piece.model.graph.node)))
    return tuple(parts)


def write_runner(folder: Path, pieces: Sequence[Piece], outputs: Sequence[str], pair: Pair) -> str:
    """Parts that either side can run go to the side that needed the split."""
    rest: SideName = "b" if any(piece.home == "a" for piece in pieces) else "a"
    specs = [pair.spec(rest if piece.home == "both" else piece.home) for piece in pieces]
    scripts = [spec.backend.script(piece.model) for spec, piece in zip(specs, pieces, strict=True)]
    own = {"contextlib", "multiprocessing.connection", "os", "subprocess", "sys", "weakref"}
    source = render(
        "run_parts.py.jinja",
        stdlib=sorted(own.union(*(script.stdlib for script in scripts))),
        setups=dict.fromkeys(script.setup for script in scripts if script.setup),
        parts=[
            {
                "backend": ascii(spec.public),
                "script": script,
                "python": _interpreter_for(spec, specs),
                "is_for_one_size": spec.is_tuned,
                "loads_weights": not (script.reads_weight_files and _is_large(piece)),
                "paths": {name: _path_literal(path) for name, path in script.paths.items()},
            }
            for piece, spec, script in zip(pieces, specs, scripts, strict=True)
        ],
        outputs=ascii(list(outputs)),
    )
    write_text(folder / "run.py", source)
    return f"{folder.name}/run.py"


def _is_large(piece: Piece) -> bool:
    """The others are given to the runtime whole, which every release of it takes."""
    return sum(map(weights.length, weights.external_tensors(piece.model))) >= weights.MOST_IN_ONE_FILE


def _interpreter_for(spec: Spec, specs: Sequence[Spec]) -> str | None:
    """None for the one that runs the script, which may be on another machine. Two releases need one each."""
    own = spec.options.get("python")
    apart = [each for each in specs if each.options.get("python") != own]
    is_named = apart if own else any(each.name == spec.name for each in apart)
    return _path_literal(own or sys.executable) if is_named else None


def _path_literal(path: str) -> str:
    return ascii(os.path.abspath(shutil.which(path) or path))


def write_report(folder: Path, report: FixReport) -> None:
    write_json(folder / "report.json", report)
    changes = [(change, added_time(change, report.backends)) for change in report.fix.changes]
    parts = [(part, part_label(part, report)) for part in report.fix.parts]
    values = {"headline": headline(report), "rows": summary_rows(report), "changes": changes, "parts": parts}
    write_text(folder / PAGE, render("fix.html", report=report, text=text, **values))


def summary_rows(report: FixReport) -> list[tuple[str, str]]:
    fix = report.fix
    rows = [
        ("sizes", pinned_sentence(fix)),
        *(("obstacle", text.plain(reason)) for reason in fix.uncured),
        ("proof", proof_sentence(fix, report.backends)),
        ("timing", time_sentence(fix, report.backends)),
        *(("option", text.plain(option)) for option in fix.options),
        *(("note", text.plain(note)) for note in fix.notes),
        ("run them", f"python {text.plain(report.out / fix.script)} INPUTS.npz OUTPUTS.npz" if fix.script else ""),
    ]
    return [(label, sentence) for label, sentence in rows if sentence]


def print_fix(report: FixReport) -> None:
    fix, backends = report.fix, report.backends
    terminal.say(text.headline(report), "bold")
    terminal.rows((f"{k}.", text.plain(finding.title)) for k, finding in enumerate(report.findings, 1))
    terminal.rows(("note", text.plain(note)) for note in report.notes)
    terminal.say()
    terminal.say(headline(report), f"bold {COLOURS[report.exit_code]}")
    for change in fix.changes[:MOST_CHANGES]:
        terminal.rows([("change", change_sentence(change)), ("", cost_sentence(change, backends))])
    if len(fix.changes) > MOST_CHANGES:
        terminal.rows([("", f"The page lists {len(fix.changes) - MOST_CHANGES} more changes.")])
    terminal.rows(summary_rows(report))
    label = "model" if len(fix.parts) == 1 else "part"
    terminal.rows((label, f"{text.plain(report.out / part.model)} ({part_label(part, report)})") for part in fix.parts)
    terminal.say()
    compiles = ", ".join(f"{report.compiles[side]} on {backend.spec}" for side, backend in backends.items())
    terminal.say(f"{text.plain(report.out / PAGE)} ({report.seconds:.1f} s; compiles: {text.plain(compiles)})", "dim")


def headline(report: FixReport) -> str:
    both = " and ".join(text.plain(backend.spec) for backend in report.backends.values())
    reason = f": {text.plain(report.unresolved.reason)}" if report.unresolved else ""
    matches = f"matches the module on {text.plain(report.backends['b'].spec)}"
    if report.fix.accept_with:
        return f"Not fixed for every size: the result is right on {both} at the given sizes only"
    return {
        "not_needed": "No fix is needed",
        "fixed": f"Fixed: one model that {matches if report.stages else f'is right on {both}'}",
        "split": f"Split: {len(report.fix.parts)} parts that together are right on {both}",
        "partial": "Not fixed: some nodes were changed, but the whole model is not shown to be right",
        "failed": "Not fixed: no change was shown to work",
        "unresolved": f"Not fixed: the search found no cause{reason}",
    }[report.fix.status]


def change_sentence(change: Change) -> str:
    summary = text.plain(change.summary)
    return f"{text.nodes_label(change.nodes, 4)}: {summary}" if change.nodes else summary


def purpose(change: Change) -> str:
    return f"finding {change.finding}" if change.finding else f"a further fault ({text.plain(change.cures)})"


def _milliseconds(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign},.{2 if abs(seconds) < 0.001 else 1 if abs(seconds) < 0.1 else 0}f} ms"


def added_time(change: Change, backends: text.Backends) -> str:
    measured = {text.plain(backends[side].spec): seconds for side, seconds in change.cost.seconds.items()}
    if measured and all(abs(seconds) < LEAST_SECONDS for seconds in measured.values()):
        return f"within {_milliseconds(LEAST_SECONDS)}"
    return ", ".join(f"{_milliseconds(seconds, '+')} on {name}" for name, seconds in measured.items())


def cost_sentence(change: Change, backends: text.Backends) -> str:
    cost, time = change.cost, added_time(change, backends)
    nodes = f"{cost.nodes:+,} node{'s' * (abs(cost.nodes) != 1)}"
    if not change.nodes and cost == Cost():  # another way to export
        return f"For {purpose(change)}."
    return f"For {purpose(change)}. {nodes}, {cost.bytes:+,} bytes{f'; run time {time}' * bool(time)}."


def pinned_sentence(fix: Fix) -> str:
    sizes = ", ".join(f"{text.plain(label)}={size}" for label, size in fix.pinned.items())
    accept = f" If you ship no others, accept that with {text.plain(fix.accept_with)}" if fix.accept_with else ""
    return f"The result declares {sizes}, and takes no other.{accept}" if sizes else ""


def proof_sentence(fix: Fix, backends: text.Backends) -> str:
    if (proof := fix.proof) is None:
        return "None: each change was tested on its own slice only." if fix.changes else ""
    new = f" and {text.count(proof.new_inputs, 'new one')}" * bool(proof.new_inputs)
    sizes = f", at {text.count(len(proof.sizes), 'other size')} of {text.plain(', '.join(proof.other_sizes))}"
    forced = f", and down {text.count(proof.forced_branches, 'If arm')} that no input takes"
    once = " and ".join(text.plain(backends[side].spec) for side in proof.compiled_once)
    return (
        f"Run as a whole on both sides, on {text.count(proof.guiding_inputs, 'known input')}{new}"
        f"{sizes * bool(proof.sizes)}{forced * bool(proof.forced_branches)}. "
        + f"One compile on {once} serves all sizes. " * bool(once)
        + f"Its largest relative error is {proof.error:.2g}, against the original on {text.plain(proof.against)}."
    )


def time_sentence(fix: Fix, backends: text.Backends) -> str:
    def before(side: SideName) -> str:
        seconds = fix.proof.seconds_before.get(side) if fix.proof else None
        return "it failed before" if seconds is None else f"{_milliseconds(seconds)} before"

    after = fix.proof.seconds.items() if fix.proof else ()
    times = [
        f"{_milliseconds(seconds)} on {text.plain(backends[side].spec)} ({before(side)})" for side, seconds in after
    ]
    return f"One inference takes {' and '.join(times)}." if times else ""


def part_label(part: Part, report: FixReport) -> str:
    nodes = text.count(part.nodes, "node")
    if len(report.fix.parts) == 1:
        return nodes
    return f"{nodes}, on {'either side' if part.side == 'both' else text.plain(report.backends[part.side].spec)}"
