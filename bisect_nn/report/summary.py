"""Describes the result of the search, for the terminal, report.html and `assert_agree`."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import PurePath

from bisect_nn.core.results import NO_LINE, SIDES, Finding, Report
from bisect_nn.report import document, text
from bisect_nn.report.document import Block, ByMedium, Document, Fact, FileLinks, Phrase, Picture, Section, Table

MOST_PLACES, MOST_HARMLESS, MOST_ROWS = 3, 5, 200


def describe(
    report: Report,
    pictures: Sequence[Picture] = (),
    charts: Mapping[str, object] | None = None,
    chart: Picture | None = None,
) -> Document:
    """The page may also get a picture for each finding, and a graph's `charts` or a module's `chart`."""
    findings = [
        Section(f"{k}. {text.plain(each.title)}", [_finding(each, report), picture], f"finding-{k}", is_card=True)
        for k, (each, picture) in enumerate(zip_longest(report.findings, pictures), 1)
    ]
    search = Picture("search.html", {"report": report, "charts": charts or {}, "most_rows": MOST_ROWS})
    compiles = text.compiles_sentence(report, ["b"] if report.stages else SIDES)  # a module is not compiled
    strategy = "" if report.stages else f" with strategy {report.strategy}"
    return Document(
        Phrase(text.headline(report), document.VERDICT_STYLES[report.verdict]),
        _rows(report),
        [*findings, _conclusion(report), chart, search],
        opening=[Phrase(text.plain(warning), "alert") for warning in report.warnings],
        title=f"{report.model}: {report.verdict}",
        footer=text.footer(report, f"Compiles: {compiles}. {report.seconds} s{strategy}"),
        closing=f"{report.out / 'report.html'} ({report.seconds:.1f} s; compiles: {compiles})",
    )


def _rows(report: Report) -> Block:
    builds = dict.fromkeys(f"{backend.name} {backend.version}" for backend in report.backends.values())
    stages = ", ".join(f"{stage} {answer}" for stage, answer in report.stages.items())
    errors = [each.error for each in report.tried if each.error is not None and not report.findings]
    return [
        Fact("model", text.model_sentence(report)),
        Fact("builds", "; ".join(builds)),
        Fact("stages", stages and ByMedium(stages, Picture("stages.html", {"stages": report.stages}))),
        Fact("sizes", Phrase(text.tried_sentence(report.tried), id="tried")),
        Fact("ranges", text.ranges_sentence(report)),
        Fact("error", f"at most {max(errors):.2g}, relative to each output's size" if errors else ""),
        Fact("symptom", text.symptom_sentence(report)),
        Fact("tolerance", report.tolerance if report.verdict in ("agree", "noise") else ""),
        *(Fact("note", text.plain(note)) for note in report.notes),
    ]


def _finding(finding: Finding, report: Report) -> Block:
    backends, is_in_export = report.backends, text.is_before_runtime(finding)
    when = "when the model is" if finding.dims == "symbolic" else "at"
    what = [text.mismatch_sentence(finding.mismatch, backends), text.size_sentence(finding, backends)]
    return [
        Fact("stage", finding.stage),
        *_places(finding),
        _code(finding),
        Fact("sizes", "" if finding.dims is None else f"It shows {when} {text.dims_label(finding.dims)}."),
        Fact("call", f"It shows in call {finding.call}." if (finding.call or 1) > 1 else ""),
        Fact("pass", f"It first shows on pass {finding.loop_pass} of the loop." if finding.loop_pass else ""),
        Fact("what", [*what, *map(text.plain, finding.notes)]),
        Fact("effect", text.plain(finding.effect.summary)),
        None if is_in_export else _blame(finding, backends),
        Fact("avoid it", Phrase(text.plain(finding.workaround or ""), "" if is_in_export else "code")),
        Fact("repro", _repro(finding, report)),
    ]


def _code(finding: Finding) -> Block:
    """Two implementations stand side by side, with a mark at the line where they part."""
    if finding.pytorch_b is None or finding.pytorch_b == finding.pytorch:
        more = [f"with {line.file}:{line.line}: {line.code}" for line in finding.lines.get("a", ())[1:]]
        return Fact("your code", [Phrase(line, "code") for line in (*text.user_lines(finding), *map(text.plain, more))])
    columns = []
    for side, own in zip(SIDES, (finding.pytorch or NO_LINE, finding.pytorch_b), strict=True):
        cells = [Phrase(text.plain(own), "strong")] if own.line else []
        for line in finding.lines.get(side) or [own] * bool(own.line):
            place = line.line if line.file == own.file else f"{PurePath(line.file).name}:{line.line}"
            cells.append(
                Phrase(text.plain(f"{'>' if line.position == own.position else ' '} {place}: {line.code}"), "code")
            )
        columns.append(cells)
    return Table(("side a", "side b"), list(zip_longest(*columns, fillvalue="")), wraps=True)


def _places(finding: Finding) -> list[Fact]:
    facts = [Fact("where", ByMedium(text.nodes_label(finding.nodes), text.nodes_label(finding.nodes, 24)))]
    if others := [place for place in finding.places if place != finding.nodes]:
        some = "; ".join(text.nodes_label(place[-1:]) for place in others[:MOST_PLACES])
        rest = "; …" if len(others) > MOST_PLACES else ""
        places = [text.nodes_label(place) for place in others[:MOST_ROWS]]
        facts.append(Fact("also", Phrase(f"{len(others):,} more with this bug: {some}{rest}", details=places)))
    if finding.root and finding.nodes != (finding.root,):
        root = text.node_label(finding.root)
        facts.append(Fact("root", ByMedium(root, f"{root}, where the fault begins")))
    return facts


def _blame(finding: Finding, backends: text.Backends) -> Block:
    blame = f"{text.blame_sentence(finding, backends)} {text.origin_sentence(finding)}".strip()
    votes = [Phrase(f"- {vote}", "soft") for vote in text.vote_sentences(finding, backends)]
    return [Fact("blame", [blame, *votes]), Fact("source", Phrase(text.source_label(finding.source), "code"))]


def _repro(finding: Finding, report: Report) -> Block:
    if not finding.repro:
        return None
    size = f", {text.count(finding.repro_elements, 'element')}" if finding.repro_elements else ""
    script, names = report.out / finding.repro / "repro.py", ("repro.py", "issue.md", "repro.zip")
    files = FileLinks(script, finding.repro, names, after=f" (verified{size})")
    return [files, text.retained_sentence(finding), text.filing_sentences(finding, report.backends)]


def _conclusion(report: Report) -> Block:
    rows = [
        (text.nodes_label(each.nodes), text.mismatch_sentence(each.mismatch, report.backends), each.effect.summary)
        for each in report.harmless
    ]
    harmless = [f"Not a cause: {where} differs on identical inputs. {effect}" for where, _, effect in rows]
    brief = document.at_most(MOST_HARMLESS, harmless, lambda n: f"The report lists {n} more that are no cause.")
    noise = f"{text.noise_sentence(report.noise)} {text.plain(report.noise.summary)}".strip() if report.noise else ""
    lines: list[Block] = [noise, ByMedium(terminal=brief), text.rest_sentence(report)]
    if report.unresolved and (folder := report.unresolved.slice):
        size = f"The smallest failing slice so far has {text.count(len(report.unresolved.nodes), 'node')}: "
        lines.append(FileLinks(report.out / folder, folder, ["model.onnx"], before=size))
    steps = [f"Next: {command} {does}." for command, does in text.next_steps(report)]
    lines.append(ByMedium(terminal=steps, page=Section("", steps, id="next")))
    table = Table(("where", "what", "effect"), rows[:MOST_ROWS], id="harmless")
    return [Section("", lines), ByMedium(page=Section("Differences that are no cause", table))]
