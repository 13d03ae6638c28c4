"""Writes `issue.md` in the blamed backend's form, and a zip of what may be attached.

All that it quotes comes from the repro. The finding's names, messages and values are those of the user's model.
"""

import re
from pathlib import Path

import numpy as np

from bisect_nn.backends.issue_form import Draft, IssueForm, TestCase, paragraphs
from bisect_nn.core.results import SIDES, Finding, other
from bisect_nn.core.store import TENSOR, LazyValue, fetch
from bisect_nn.graph import edit
from bisect_nn.onnx_search.repro import literals
from bisect_nn.onnx_search.repro.folder import Repro
from bisect_nn.report import text
from bisect_nn.report.repro import array_source, environment_of, steps_in, string, write_issue_files
from bisect_nn.report.text import fenced, markdown


def write_issue(
    folder: Path, finding: Finding, repro: Repro, backends: text.Backends, environment: dict[str, str]
) -> None:
    spec, good, case = repro.pair.spec(repro.suspect), backends[other(repro.suspect)], repro.outcome.case
    form = spec.backend.issue_form.for_finding(finding) if finding.blame in SIDES else IssueForm()
    assert repro.outcome.mismatch is not None
    difference = repro.outcome.mismatch.difference
    name = difference.tensor if difference else case.outputs[0]
    machine = {key: markdown(value) for key, value in environment.items()}
    draft = Draft(
        finding,
        expected=f"{markdown(good.spec)} gives:\n\n{fenced(_shown(repro.expected[name]))}",
        actual=paragraphs(_actual(repro, name, backends), _explanation(finding, repro, backends)),
        traceback=_traceback(repro),
        environment=environment_of(finding, backends, machine),
        steps=steps_in(folder),
        version=markdown(backends[repro.suspect].version),
        options={key: markdown(value.rpartition("/")[2]) for key, value in spec.options.items()},
        machine=machine,
        test=_test_case(repro, good.name),
    )
    write_issue_files(folder, form, repro.title, draft)


def _actual(repro: Repro, name: str, backends: text.Backends) -> str:
    outcome, mismatch = repro.outcome, repro.outcome.mismatch
    assert mismatch is not None
    if failure := mismatch.failure:
        shown = f"{failure.kind} in the {failure.stage} stage: {text.message_of(failure)}"
    elif mismatch.side and outcome.differing:
        shown = "\nand on another run\n".join(_shown(outputs[name]) for outputs in outcome.differing)
    else:
        shown = _shown(outcome.results[repro.suspect].outputs[name])
    difference = markdown(text.mismatch_sentence(mismatch, backends)) + "." if mismatch.difference else ""
    return paragraphs(f"{markdown(backends[repro.suspect].spec)} gives:", fenced(shown), difference)


def _explanation(finding: Finding, repro: Repro, backends: text.Backends) -> str:
    sentences = [text.blame_sentence(finding, backends), text.origin_sentence(finding)]
    sentences += [text.size_sentence(finding, backends), *repro.outcome.notes]
    if finding.blame in SIDES:
        sentences.append(repro.pair.spec(finding.blame).backend.issue_form.for_finding(finding).contested(finding))
    # After its second colon, a vote quotes a message about the user's own slice.
    votes = [": ".join(vote.split(": ")[:2]) for vote in text.vote_sentences(finding, backends)]
    # The type of a function's call is a name of the user's, unless the repro has it too.
    root = finding.root and finding.root.op_type
    is_shown = any(node.op_type == root for node in edit.all_nodes(repro.outcome.case.model))
    origin = [f"The fault begins at the {markdown(root)} node."] if is_shown else []
    origin += [f"Its code is at {_code(text.source_label(finding.source))}."] if finding.source else []
    return paragraphs(
        " ".join(origin),
        markdown(" ".join(filter(None, sentences))),
        "\n".join(f"- {markdown(vote)}" for vote in votes),
        f"Workaround:\n\n{fenced(finding.workaround)}" if finding.workaround else "",
    )


def _code(label: str) -> str:
    return "`" + label.replace("`", "'") + "`"


def _traceback(repro: Repro) -> str:
    failure = repro.outcome.mismatch and repro.outcome.mismatch.failure
    frames = [f'  File "{f.file}", line {f.line}, in {f.symbol}' for f in failure.traceback] if failure else []
    return fenced("\n".join(["Traceback (most recent call last):", *map(text.plain, frames)])) if frames else ""


def _test_case(repro: Repro, other_side: str) -> TestCase | None:
    case, mismatch = repro.outcome.case, repro.outcome.mismatch
    arrays = {name: value for name, held in case.feeds.items() if isinstance(value := fetch(held), np.ndarray)}
    feeds = {string(name): array_source(array) for name, array in arrays.items()}
    graph = None if case.model.functions else literals.graph_source(case.model.graph, arrays)
    if graph is None or mismatch is None or len(feeds) < len(case.feeds) or None in feeds.values():
        return None
    inputs = literals.listed((f"{name}: {source}" for name, source in feeds.items()), "{}")
    if "```" in graph + inputs:  # a name would end the fence around it
        return None
    ops = list(dict.fromkeys(node.op_type for node in case.operators))
    name = re.sub(r"\W", "_", "_".join([*ops[:4], mismatch.kind]), flags=re.ASCII).lower()
    opsets = {entry.domain: entry.version for entry in case.model.opset_import}
    return TestCase(name, graph, inputs, case.model.ir_version, opsets, mismatch, other_side)


def _shown(value: LazyValue) -> str:
    layout = f"{value.dtype} {list(value.shape)}\n" if isinstance(value, TENSOR) else ""
    return layout + "\n".join(text.plain(line) for line in str(fetch(value)).splitlines()[:40])
