"""What all repros share: the frame of repro.py, values as source, issue.md, and the zip of what may be attached."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.core.errors import without_local_paths
from bisect_nn.core.results import BackendInfo, Finding, SideName
from bisect_nn.core.store import LazyValue, fetch_tensor, tensors_in
from bisect_nn.core.tolerance import DEFAULT_LIMITS, Tolerance, errors_between
from bisect_nn.report.files import write_text
from bisect_nn.report.templating import render
from bisect_nn.report.text import fenced, markdown

MOST_INLINE_ELEMENTS = 200
# Beside the script, and left out of what is attached.
LOCAL_PATHS = "local-paths.json"
_NOT_FOR_ATTACHING = {"unshrunk", LOCAL_PATHS, "repro.zip", "issue.md", "__pycache__"}


def script_from(template: str, **values: object) -> str:
    """Renders a template that extends the frame."""
    return re.sub(r"\n{4,}", "\n\n\n", render(template, **values))


def inert(text: str) -> str:
    """Makes text safe inside any string literal or docstring."""
    return re.sub(r"[^\w ()+,.:='-]", "?", text, flags=re.ASCII)


def string(text: str) -> str:
    plain = text.isascii() and text.isprintable()
    return json.dumps(text) if plain else ascii(text)


def array_source(array: object) -> str | None:
    """Spells an array as Python. None for one that is too long, or has no short spelling."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub" or array.dtype.isbuiltin != 1:
        return None
    dtype, flat = f"np.{array.dtype.name}" if array.dtype.kind != "b" else "bool", array.reshape(-1)
    if not flat.size:
        return f"np.zeros({array.shape}, {dtype})"
    if flat.size > 4 and (flat == flat[0]).all():
        return f"np.full({array.shape}, {_number(flat[0])}, {dtype})"
    if flat.size > MOST_INLINE_ELEMENTS:
        return None
    if not array.ndim:
        return f"np.array({_number(flat[0])}, {dtype})"
    reshape = f".reshape{array.shape}" if array.ndim > 1 else ""
    return f"np.array([{', '.join(map(_number, flat))}], {dtype}){reshape}"


def _number(value: np.generic) -> str:
    text = str(value)
    return (
        text.replace("nan", "np.nan").replace("inf", "np.inf")
        if text == "-0.0" or not text.endswith(".0")
        else text[:-2]
    )


def comparison_of(a: LazyValue, b: LazyValue, tolerance: Tolerance) -> dict[str, object]:
    """The values for the frame's `same`, with the arguments of `allclose` that stand for the tolerance."""
    pairs = zip(tensors_in(a), tensors_in(b), strict=False)
    alike = [(fetch_tensor(x), fetch_tensor(y)) for x, y in pairs if x.shape == y.shape]
    dtype = alike[0][0].dtype if alike else np.dtype(np.float32)
    limit = DEFAULT_LIMITS.get(dtype.name, 0.0)
    scales = [errors_between(x, y, tolerance.by_parts).scale for x, y in alike] or [1.0]
    rtol = limit if any(np.ndim(scale) for scale in scales) else 0.0
    atol = limit * min(float(np.min(scale)) for scale in scales)
    if tolerance.is_users:
        rtol, atol = tolerance.allclose
    is_exact = dtype.kind in "OUSb" or (dtype.kind in "iu" and not tolerance.is_users)
    return {
        "is_sequence": isinstance(a, list) or isinstance(b, list) or a is None or b is None,
        "close": None if is_exact else f"rtol={rtol:g}, atol={atol:.3g}",
        "widen": dtype.isbuiltin == 2 or dtype == np.float16,
    }


def environment_of(finding: Finding, backends: Mapping[SideName, BackendInfo], machine: Mapping[str, str]) -> str:
    lines = [
        *(markdown(f"{backend.spec} {backend.version}") for backend in backends.values()),
        f"onnx {machine['onnx']}, numpy {machine['numpy']}, Python {machine['python']}",
        f"{machine['system']} {machine['release']}, {machine['architecture']}",
        f"CPU: {machine['cpu']} ({machine['cpu features']})",
        f"Reduced by bisect-nn {machine['bisect-nn']}, fingerprint {finding.fingerprint}",
    ]
    return "\n".join(f"- {line}" for line in lines)


def steps_in(folder: Path) -> str:
    script, how = (folder / "repro.py").read_text(encoding="utf-8"), "Run this script."
    if "HERE" in script:
        how = "Unpack the attached repro.zip and run `python repro.py`:"
    elif (folder / "model.onnx").exists():
        how += " The attached repro.zip has the same model as an .onnx file."
    return paragraphs(how, fenced(script, "python"))


def write_issue_files(folder: Path, form: IssueForm, title: str, draft: Draft) -> None:
    is_request = form.is_feature_request(draft.finding)
    prefix, sections = (form.request_prefix, form.request(draft)) if is_request else (form.bug_prefix, form.bug(draft))
    issue = render("issue.md.jinja", prefix=prefix, title=title, sections=sections)
    write_text(folder / "issue.md", without_local_paths(issue))
    # GitHub does not accept .onnx attachments.
    with zipfile.ZipFile(folder / "repro.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and _NOT_FOR_ATTACHING.isdisjoint(path.relative_to(folder).parts):
                archive.write(path, path.relative_to(folder))
