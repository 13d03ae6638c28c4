"""Writes the fixed model, the script for a split, the page and the summary."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from bisect_nn.backends.spec import Spec
from bisect_nn.commands.fix.parts import Piece
from bisect_nn.commands.fix.results import Change, Cost, Fix, FixReport, Part
from bisect_nn.core.results import SIDES, SideName
from bisect_nn.core.settings import PYTORCH_SIDE
from bisect_nn.graph import weights
from bisect_nn.onnx_search.probe.pair import Pair
from bisect_nn.report import document, text
from bisect_nn.report.document import Block, ByMedium, Document, Fact, FileLinks, Phrase, Section
from bisect_nn.report.files import write_json, write_text
from bisect_nn.report.templating import render, write_document

PAGE = "fix.html"
STYLES: dict[int, document.Style] = {0: "good", 1: "bad", 3: "open"}
MOST_CHANGES = 12
# Timing a slice cannot tell less than this from nothing.
LEAST_SECONDS = 2e-4
TIME_NOTE = "A change's run time is that of its nodes alone, after less before, on each side that ran them before."


def write_parts(folder: Path, pieces: Sequence[Piece], source: Path, keeps_weights_apart: bool) -> tuple[Part, ...]:
    """Saves each piece as a model, with its weights from the folder `source`."""
    parts = []
    for number, piece in enumerate(pieces, 1):
        name = "model.onnx" if len(pieces) == 1 else f"part-{number}.onnx"
        folder.mkdir(exist_ok=True)
        weights.save(piece.model, source, folder / name, keeps_weights_apart)
        parts.append(Part(f"{folder.name}/{name}", piece.home, len(piece.model.graph.node)))
    return tuple(parts)


def write_runner(folder: Path, pieces: Sequence[Piece], outputs: Sequence[str], pair: Pair) -> str:
    """Writes the script that runs a split. Parts that either side can run go to the side that needed the split."""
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
    write_document(folder / PAGE, describe(report), report.out)


def describe(report: FixReport) -> Document:
    fix, backends = report.fix, report.backends
    findings = [Fact(f"{k}.", text.plain(finding.title)) for k, finding in enumerate(report.findings, 1)]
    notes = [Fact("note", text.plain(note)) for note in report.notes]
    changes = [_change_row(change, report) for change in fix.changes]
    brief = document.at_most(MOST_CHANGES, changes, lambda n: Fact("", f"The page lists {n} more changes."))
    search = Phrase(text.headline(report), link="report.html")
    rows: Block = [
        ByMedium(terminal=brief, page=[Fact("original", text.model_sentence(report)), Fact("search", search)]),
        Fact("sizes", Phrase(pinned_sentence(fix), "warn")),
        *(Fact("obstacle", Phrase(text.plain(reason), "bad")) for reason in fix.uncured),
        Fact("proof", proof_sentence(fix, backends)),
        Fact("timing", time_sentence(fix, backends)),
        *(Fact("option", text.plain(option)) for option in fix.options),
        *(Fact("note", text.plain(note)) for note in fix.notes),
        Fact("run them", fix.script and f"python {report.out / fix.script} INPUTS.npz OUTPUTS.npz"),
        *(_part_row(part, report) for part in fix.parts),
    ]
    builds = "; ".join(f"{side}: {backend.spec} {backend.version}" for side, backend in backends.items())
    compiles = text.compiles_sentence(report)
    return Document(
        Phrase(headline(report), STYLES[report.exit_code], id="status"),
        rows,
        ByMedium(page=Section("Changes", changes and [*changes, Phrase(TIME_NOTE, "soft")], id="changes")),
        title=f"{report.model}: {fix.status.replace('_', ' ')}",
        footer=text.footer(report, f"{builds}. Compiles: {compiles}. {report.seconds} s"),
        opening=ByMedium(terminal=[Phrase(search.text, "strong"), *findings, *notes]),
        closing=f"{report.out / PAGE} ({report.seconds:.1f} s; compiles: {compiles})",
    )


def _part_row(part: Part, report: FixReport) -> Fact:
    is_split = len(report.fix.parts) > 1
    side = "either side" if part.side == "both" else report.backends[part.side].spec
    if part.model.endswith(".py"):
        return Fact("script", FileLinks(report.out / part.model, "", [part.model], after=" (call apply(model))"))
    about = text.count(part.nodes, "node") + (f", on {side}" if is_split else "")
    link = FileLinks(report.out / part.model, "", [part.model], after=f" ({about})")
    return Fact("part" if is_split else "model", link)


def _change_row(change: Change, report: FixReport) -> Fact:
    def what(most_nodes: int) -> str:
        return ": ".join(filter(None, [text.nodes_label(change.nodes, most_nodes), text.plain(change.summary)]))

    cures = Phrase(text.plain(change.cures), link=f"report.html#finding-{change.finding}")
    pins = f" It fixes the size of {', '.join(change.pinned)}." if change.pinned and change.nodes else ""
    keeps = Phrase(f"It keeps the result of {report.backends[change.kept].spec}.{pins}", "soft")
    more = [cures if change.finding else "The fault showed after other changes.", keeps]
    return Fact("change", [ByMedium(what(4), what(24)), cost_sentence(change, report.backends), ByMedium(page=more)])


def headline(report: FixReport) -> str:
    both = " and ".join(text.plain(backend.spec) for backend in report.backends.values())
    reason = f": {text.plain(report.unresolved.reason)}" if report.unresolved else ""
    matches = f"matches the module on {text.plain(report.backends['b'].spec)}"
    fix, s = report.fix, "" if report.fix.status == "split" else "s"
    claim, doubt = f"{'is' if s else 'are'} right on {both}", ""
    if fix.proof and not all(change.is_kept_side_right for change in fix.changes):
        claim = f"give{s} on {both} what the original gives on {text.plain(fix.proof.against)}"
        doubt = ". Which side is right was not shown"
    if fix.accept_with:
        return f"Not fixed for every size: the result {claim} at the given sizes only{doubt}"
    if fix.status == "fixed" and report.backends["b"].name == PYTORCH_SIDE:
        like = "in float32, but for rounding" if "precision" in report.stages else "in eager mode"
        return f"Fixed: with apply.py the module gives what it gives {like}"
    return {
        "not_needed": "No fix is needed",
        "fixed": f"Fixed: one model that {matches if report.stages else claim + doubt}",
        "split": f"Split: {len(fix.parts)} parts that together {claim}{doubt}",
        "partial": "Not fixed: some nodes were changed, but the whole model is not shown to be right",
        "failed": "Not fixed: no change was shown to work",
        "unresolved": f"Not fixed: the search found no cause{reason}",
    }[fix.status]


def _milliseconds(seconds: float, sign: str = "") -> str:
    return f"{1000 * seconds:{sign},.{2 if abs(seconds) < 0.001 else 1 if abs(seconds) < 0.1 else 0}f} ms"


def added_time(change: Change, backends: text.Backends) -> str:
    measured = {backends[side].spec: seconds for side, seconds in change.cost.seconds.items()}
    if measured and all(abs(seconds) < LEAST_SECONDS for seconds in measured.values()):
        return f"within {_milliseconds(LEAST_SECONDS)}"
    return ", ".join(f"{_milliseconds(seconds, '+')} on {name}" for name, seconds in measured.items())


def cost_sentence(change: Change, backends: text.Backends) -> str:
    purpose = f"finding {change.finding}" if change.finding else f"a further fault ({text.plain(change.cures)})"
    cost, added = change.cost, added_time(change, backends)
    if not change.nodes and cost == Cost():  # another way to export
        return f"For {purpose}."
    nodes = f"{cost.nodes:+,} {'node' if abs(cost.nodes) == 1 else 'nodes'}"
    time = f"; run time {added}" if added else ""
    return f"For {purpose}. {nodes}, {cost.bytes:+,} bytes{time}."


def pinned_sentence(fix: Fix) -> str:
    sizes = ", ".join(f"{text.plain(label)}={size}" for label, size in fix.pinned.items())
    accept = f" If you ship no others, accept that with {text.plain(fix.accept_with)}" if fix.accept_with else ""
    return f"The result declares {sizes}, and takes no other.{accept}" if sizes else ""


def proof_sentence(fix: Fix, backends: text.Backends) -> str:
    if (proof := fix.proof) is None:
        return "None: each change was tested on its own slice only." if fix.changes else ""
    run = f"Run as a whole on both sides, on {text.count(proof.guiding_inputs, 'known input')}"
    if proof.new_inputs:
        run += f" and {text.count(proof.new_inputs, 'new one')}"
    if proof.sizes:
        run += f", at {text.count(len(proof.sizes), 'other size')} of {text.plain(', '.join(proof.other_sizes))}"
    if proof.forced_branches:
        run += f", and down {text.count(proof.forced_branches, 'If arm')} that no input takes"
    if proof.compiled_once:
        run += f". One compile on {' and '.join(backends[side].spec for side in proof.compiled_once)} serves all sizes"
    return f"{run}. Its largest relative error is {proof.error:.2g}, against the original on {proof.against}."


def time_sentence(fix: Fix, backends: text.Backends) -> str:
    def before(side: SideName) -> str:
        seconds = fix.proof.seconds_before.get(side) if fix.proof else None
        return "it failed before" if seconds is None else f"{_milliseconds(seconds)} before"

    if fix.proof and backends["b"].name == PYTORCH_SIDE:
        eager, fixed = (_milliseconds(fix.proof.seconds[side]) for side in SIDES)
        return f"One call takes {eager} on {backends['a'].spec}, and {fixed} with apply.py ({before('b')})."
    after = fix.proof.seconds.items() if fix.proof else ()
    times = [f"{_milliseconds(seconds)} on {backends[side].spec} ({before(side)})" for side, seconds in after]
    return f"One inference takes {' and '.join(times)}." if times else ""
