"""Describes the result of `check`."""

from bisect_nn.commands.check_result import Check
from bisect_nn.report import text
from bisect_nn.report.document import VERDICT_STYLES, Document, Phrase


def describe(result: Check) -> Document:
    both = " and ".join(f"{backend.spec} {backend.version}" for backend in result.backends.values())
    headline, lines = Phrase(f"{both} agree", "good"), []
    if result.mismatch and result.verdict == "noise":
        headline = Phrase(f"{both} differ only by rounding", VERDICT_STYLES["noise"])
        lines.append(text.mismatch_sentence(result.mismatch, result.backends))
    elif result.mismatch:
        headline = Phrase(f"{both} mismatch: {text.mismatch_sentence(result.mismatch, result.backends)}", "bad")
    if result.dims is not None:
        lines.append(f"The given inputs agree. It shows here: {text.dims_label(result.dims)}.")
    elif not result.mismatch and (sizes := text.tried_sentence(result.tried)):
        lines.append(f"Sizes tried: {sizes}")
    if result.same_fault is False:
        lines.append("That is not the fault that the repro recorded.")
    notes = [Phrase(text.plain(note), "soft") for note in (f"Inputs: {result.inputs}", *result.notes)]
    return Document(headline, [*lines, *notes])
