"""Makes text safe to show, and words the sentences that the descriptions and the issue share."""

import math
import re
from collections.abc import Mapping, Sequence

from bisect_nn.backends.spec import find_backend
from bisect_nn.core.interface import command
from bisect_nn.core.printable import plain, printable
from bisect_nn.core.results import (
    RESULT_OF,
    SEEN,
    SIDES,
    BackendInfo,
    Difference,
    Dims,
    Failure,
    Finding,
    Mismatch,
    Node,
    Noise,
    Report,
    SideName,
    Source,
    Tried,
)
from bisect_nn.core.settings import PYTORCH_SIDE

Backends = Mapping[SideName, BackendInfo]


def markdown(text: object) -> str:
    """Escapes text so that Markdown, and GitHub's mentions and references, leave it alone."""
    return re.sub(
        r"[\\`*<>|&~$@#]|\](?=[(\[:])|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.",
        lambda match: f"&#{ord(match[0])};",
        plain(text),
    )


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else "∞" if math.isinf(value) else f"{value:.3g}"


def count(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def node_label(node: Node) -> str:
    name = f"'{plain(node.name, 120)}'" if node.name else f"that makes '{plain(next(iter(node.outputs), ''), 120)}'"
    return f"{plain(node.op_type)} {name}" + "".join(f" in {plain(scope, 160)}" for scope in reversed(node.inside))


def nodes_label(nodes: Sequence[Node], most: int = 10) -> str:
    """Names up to `most` nodes, and always the last, since in a chain it is the one that raises."""
    if len(nodes) <= most:
        return ", ".join(map(node_label, nodes))
    return ", ".join([*map(node_label, nodes[: most - 1]), f"{len(nodes) - most} more", node_label(nodes[-1])])


def difference_sentence(difference: Difference, a: str, b: str) -> str:
    name, values = plain(difference.tensor, 120), f"{plain(difference.a)} on {a}, {plain(difference.b)} on {b}"
    name = name if name.startswith((RESULT_OF, *SEEN)) else f"'{name}'"
    if difference.kind in ("shape", "dtype"):
        return f"{name} has {difference.kind} {values}"
    share = f"{difference.count:,} of {count(difference.size, 'element')}"
    size = "in NaN or infinity" if difference.error is None else f"relative error {difference.error:.2g}"
    return f"{name} differs in {share}, {size}; at {list(difference.index)}: {values}"


def message_of(failure: Failure) -> str:
    """Gives the whole message, since runtimes put a C++ signature before the reason, or a dump after it."""
    return printable(failure.message)


def _fails(failure: Failure, backend: BackendInfo) -> str:
    return "The export fails" if failure.stage == "export" else f"{backend.spec} fails to {failure.stage}"


def mismatch_sentence(mismatch: Mismatch, backends: Backends) -> str:
    if mismatch.failure and mismatch.side:
        return f"{_fails(mismatch.failure, backends[mismatch.side])}: {message_of(mismatch.failure)}"
    assert mismatch.difference is not None
    if mismatch.side:
        runs = difference_sentence(mismatch.difference, "one run", "another")
        return f"{backends[mismatch.side].spec} disagrees with itself: {runs}"
    return difference_sentence(mismatch.difference, backends["a"].spec, backends["b"].spec)


def symptom_sentence(report: Report) -> str:
    """Says how the whole model mismatches, without repeating an error that a finding shows."""
    symptom = report.symptom
    if symptom is None:
        return ""
    for number, finding in enumerate(report.findings, 1):
        own = finding.mismatch.failure
        if own and symptom.failure and symptom.side and own.message == symptom.failure.message:
            return f"{_fails(own, report.backends[symptom.side])}, with the error of finding {number}"
    return mismatch_sentence(symptom, report.backends)


def headline(report: Report) -> str:
    a, b = (plain(backend.spec) for backend in report.backends.values())
    rounding = "rounding" if "precision" in report.stages else "amplified rounding"
    return {
        "agree": f"{a} and {b} agree",
        "noise": f"{a} and {b} differ by {rounding}, not by a bug",
        "diverges": f"{a} and {b} diverge: {count(len(report.findings), 'finding')}",
        "unresolved": f"{a} and {b} differ, and the cause is unresolved" if report.symptom else "Unresolved",
    }[report.verdict]


def model_sentence(report: Report) -> str:
    is_only_a_module = report.stages and not report.nodes  # it has no nodes until it is exported to ONNX
    nodes = "" if is_only_a_module else f", {count(report.nodes, 'node')}"
    return f"{plain(report.model)}{nodes}; inputs: {plain(report.inputs)}"


def compiles_sentence(report: Report, sides: Sequence[SideName] = SIDES) -> str:
    return ", ".join(f"{report.compiles[side]} on {report.backends[side].spec}" for side in sides)


def footer(report: Report, cost: str) -> str:
    machine = f"bisect-nn {report.environment['bisect-nn']} on {report.environment['cpu']}"
    return f"Tolerance: {report.tolerance}. {cost}. {machine}."


def dims_label(dims: Dims) -> str:
    if dims == "symbolic":
        return "compiled once for all sizes"
    return ", ".join(f"{plain(name, 40)}={size}" for name, size in dims.items())


def tried_sentence(tried: Sequence[Tried]) -> str:
    return "; ".join(dict.fromkeys(filter(None, (dims_label(each.dims) for each in tried))))


def ranges_sentence(report: Report) -> str:
    """Says for each open dim what was declared, and between which sizes it was compared."""
    parts = []
    for name, (least, most) in report.ranges.items():
        sizes = [each.dims[name] for each in report.tried if isinstance(each.dims, dict) and name in each.dims]
        declared = f"{least} to {most}" if most else f"{least} or more" if least > 1 else "any size"
        parts.append(
            f"{plain(name, 40)}: {declared}" + (f", tried {min(sizes)} to {max(sizes)}" if len({*sizes}) > 1 else "")
        )
    return "; ".join(parts)


def user_lines(finding: Finding) -> list[str]:
    """Lists where the user's own code makes the nodes."""
    lines = list(finding.exported_from)
    if where := finding.pytorch:
        code = f": {where.code}" if where.code else ""
        line = f"{where.file}:{where.line}{code}" if where.line else ""
        inside = ", ".join(filter(None, [where.module and f"module {where.module}", where.op]))
        lines = [line, inside, *(lines if is_before_runtime(finding) else ())]
    return [plain(line) for line in lines if line]


def is_before_runtime(finding: Finding) -> bool:
    """Tells whether a stage of the export is at fault, and so no runtime."""
    return finding.stage not in (None, "runtime")


def blame_sentence(finding: Finding, backends: Backends) -> str:
    if finding.is_models_fault:
        return "Neither side: the model's own annotations are wrong."
    if finding.blame == "undecided":
        has_votes = any(vote.wrong != "undecided" for vote in finding.votes)
        return "Undecided: the votes conflict." if has_votes else "Undecided: no voter could tell."
    blamed = "both sides" if finding.blame == "both" else backends[finding.blame].spec
    return f"The evidence points to {blamed}."


def vote_sentences(finding: Finding, backends: Backends) -> list[str]:
    names = {"undecided": "abstains", "both": "votes against both"}
    names |= {side: f"votes against {backend.spec}" for side, backend in backends.items()}
    return [plain(f"{vote.voter} {names[vote.wrong]}: {vote.reason}") for vote in finding.votes]


def origin_sentence(finding: Finding) -> str:
    if finding.origin in ("optimiser", "rewriter"):
        passes = f": {', '.join(finding.passes)}" if finding.passes else ""
        return f"It lies in the {finding.origin}{passes}."
    failure = finding.mismatch.failure
    if failure and failure.stage == "import" and finding.blame == finding.mismatch.side:
        return "It lies in the importer."
    return "It lies in the importer or the kernel, not in an optional pass." if finding.origin != "unknown" else ""


def size_sentence(finding: Finding, backends: Backends) -> str:
    if loss := finding.precision_loss:
        a, b = backends["a"].spec, backends["b"].spec
        return f"Precision loss: against float64, the relative error is {loss.a:.2g} on {a} and {loss.b:.2g} on {b}."
    return "It is rounding-sized, but over the tolerance that you set." if finding.rounding_sized else ""


def source_label(source: Source | None) -> str:
    symbol = f", in {source.symbol}" if source and source.symbol else ""
    return plain(f"{source.file}:{source.line}{symbol}") if source else ""


def filing_sentences(finding: Finding, backends: Backends) -> str:
    """Says what to know before filing it with the blamed project."""
    if finding.blame not in SIDES or is_before_runtime(finding) or finding.origin == "rewriter":
        return ""
    if backends[finding.blame].name == PYTORCH_SIDE:
        return ""
    form = find_backend(backends[finding.blame].name)[1].issue_form
    request = "The backend says that it does not support this, so issue.md is a feature request."
    return " ".join(filter(None, [request if form.is_feature_request(finding) else "", form.contested(finding)]))


def next_steps(report: Report) -> list[tuple[str, str]]:
    """Lists other commands that suit the result, each with what it does."""
    steps = []
    if report.is_part_of_a_fix:
        return []
    if report.backends["b"].name == PYTORCH_SIDE:
        is_mendable = any(each.stage in ("capture", "translation", "compiler", "precision") for each in report.findings)
        is_mendable = is_mendable and report.backends["a"].spec == PYTORCH_SIDE and "model" not in report.stages
        return [(command("fix"), "with the same arguments writes a script that avoids it")] if is_mendable else []
    is_direct = "optimiser" not in (report.stages or ["optimiser"])  # from PyTorch to a compiler, without ONNX
    mendable = (each.repro and not each.is_models_fault and each.stage != "capture" for each in report.findings)
    if any(mendable) and not is_direct:
        steps.append((command("fix"), "with the same arguments tries to rewrite the model so that both sides agree"))
    loses_precision = report.is_narrow and any(finding.precision_loss for finding in report.findings)
    if report.verdict == "noise" or loses_precision:
        does = "converts the float32 original to float16 or int8, and leaves in float32 the nodes that need it"
        steps.append((command("precision"), does))
    return steps


def names_label(names: Sequence[str], most: int = 8, longest: int = 60) -> str:
    listed = ", ".join(plain(name, longest) for name in names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def retained_sentence(finding: Finding) -> str:
    kept = finding.retained
    kinds = {"weights": kept.weights, "inputs": kept.inputs, "files": kept.files}
    parts = [f"{what} ({names_label(names)})" for what, names in kinds.items() if names]
    if kept.names:
        parts.append("names")
    settings = f" It keeps the operators' settings ({names_label(kept.settings, 5)})." if kept.settings else ""
    if parts:
        return f"It still holds your {' and '.join(parts)}: look before you attach it.{settings}"
    return f"It holds none of your weights, inputs or names.{settings}"


def noise_sentence(noise: Noise) -> str:
    if noise.first is None:
        return ""
    start = f"The sides first part at {node_label(noise.first)}"
    if noise.amplifier is None:
        return f"{start}, and the difference builds up slowly."
    if noise.amplifier == noise.first:
        return f"{start}, on a rounding tie."
    return f"{start}, and {node_label(noise.amplifier)} amplifies it."


def rest_sentence(report: Report) -> str:
    if report.unresolved:
        what = "The other nodes were not shown to agree" if report.findings else "No cause was found"
        return f"{what}: {plain(report.unresolved.reason).rstrip('.')}."
    if report.findings and not report.stages:
        return "Given the right results of these nodes, all other nodes agree."
    return ""
