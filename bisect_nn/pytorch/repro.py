"""Writes a fault's excerpt as a script that needs only PyTorch and the tool at fault, and the issue for that tool."""

import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from bisect_nn.backends.issue_form import Draft, IssueForm, paragraphs
from bisect_nn.backends.onnxscript.rewriter import OnnxScript
from bisect_nn.backends.protocol import Script
from bisect_nn.core.errors import without_local_paths
from bisect_nn.core.results import BackendInfo, Finding, Retained, SideName
from bisect_nn.core.store import fetch_tensor
from bisect_nn.core.tolerance import DEFAULT_LIMITS, is_uniform
from bisect_nn.environments.machine import environment
from bisect_nn.onnx_search.probe.recording import Believed
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.repro import literals
from bisect_nn.pytorch.excerpts import Trial
from bisect_nn.pytorch.faults import Fault
from bisect_nn.pytorch.projects import PyTorchIssueForm
from bisect_nn.pytorch.routes import is_direct
from bisect_nn.report.files import write_text
from bisect_nn.report.templating import render
from bisect_nn.report.text import fenced, markdown

SAVED = "values.npz"
MOST_LINES = 120
# Any other operator is the user's own, and its name is theirs too.
_PUBLIC_OPERATORS = ("aten.", "prims.", "quantized.", "quantized_decomposed.")


@dataclass(frozen=True)
class Written:
    printed: list[str]
    elements: int
    retained: Retained


def write_script(fault: Fault, folder: Path) -> Written | None:
    """None unless the script was seen to reproduce the fault. The user's values are the last resort."""
    trial = fault.trial
    if trial is None or not all((trial.eager.line(k).op or "").startswith(_PUBLIC_OPERATORS) for k in trial.operations):
        return None
    arrays = {name: fetch_tensor(value) for name, value in trial.values().items()}
    example = trial.feeds(trial.exported_at.values) if trial.exported_at else {}
    arrays |= {f"example_{name}": fetch_tensor(value) for name, value in example.items()}
    runtime = _runtime(fault, trial)
    for drawn in _drawn_values(arrays):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        own = {name: literals.array_source(array) for name, array in arrays.items() if name not in drawn}
        if saved := {name: arrays[name] for name, source in own.items() if source is None}:
            np.savez(folder / SAVED, allow_pickle=False, **saved)
        values = drawn | {name: source or f'saved["{name}"]' for name, source in own.items()}
        paths = _copy_files(runtime, folder)
        source = _source(fault, trial, runtime, values, bool(saved), paths)
        write_text(folder / "repro.py", source)
        if source.count("\n") < MOST_LINES and (ran := trial.host.run_script(folder / "repro.py")).reproduces:
            kept = [name for name in own if not is_uniform(arrays[name])]
            weights, inputs = (tuple(name for name in kept if (name[0] == "w") == wanted) for wanted in (True, False))
            retained = Retained(weights, inputs, (), False, tuple(paths.values()))
            return Written(ran.lines, sum(array.size for array in arrays.values()), retained)
    shutil.rmtree(folder, ignore_errors=True)
    return None


def _runtime(fault: Fault, trial: Trial) -> Script | None:
    """None when the fault comes before anything is run."""
    if fault.mismatch.failure and fault.mismatch.failure.stage == "export":
        return None
    if is_direct(trial.side):
        side = trial.side if fault.stage == "runtime" else trial.side.unoptimised
        return side.part("from_torch").script(side.backend)
    return Believed.beside([]).spec.backend.script(onnx.ModelProto())


def _copy_files(runtime: Script | None, folder: Path) -> dict[str, str]:
    """Those that the side's options name."""
    names = {}
    for variable, path in runtime.paths.items() if runtime else ():
        names[variable] = variable + Path(path).suffix * Path(path).is_file()
        (shutil.copyfile if Path(path).is_file() else shutil.copytree)(path, folder / names[variable])
    return names


def _drawn_values(arrays: Mapping[str, np.ndarray]) -> Iterator[dict[str, str]]:
    """Random ones for all, then for the large floats alone, and then for none."""
    everything = {name: source for name, array in arrays.items() if (source := _drawn(array))}
    large = {
        name: source for name, source in everything.items() if arrays[name].dtype.kind == "f" and arrays[name].size > 1
    }
    yield everything
    yield from [large] * (large != everything)
    yield from [{}] * bool(large)


def _drawn(array: np.ndarray) -> str | None:
    """Of about the same size and sign. One digit of each tells nothing of the model."""
    if not array.size or is_uniform(array) or array.dtype.isbuiltin != 1:
        return None
    cast = f".astype(np.{array.dtype.name})"
    if array.dtype.kind == "b":
        return f"np.asarray(rng.random({array.shape}) < 0.5)"
    if array.dtype.kind in "iu":
        return f"np.asarray(rng.integers({array.min()}, {int(array.max()) + 1}, {array.shape})){cast}"
    finite = array[np.isfinite(array)].astype(np.float64)
    size = float(f"{np.sqrt(np.mean(finite**2)) if finite.size else 1:.0e}") or 1.0
    least = finite.min() if finite.size else -1
    draw = f"rng.uniform({size / 2:g}, {2 * size:g}" if least > 0 else f"rng.normal(0, {size:g}"
    return f"{draw}, {array.shape}){'.clip(0)' * bool(least == 0)}{cast}"


def _source(
    fault: Fault,
    trial: Trial,
    runtime: Script | None,
    values: Mapping[str, str],
    is_saved: bool,
    paths: Mapping[str, str],
) -> str:
    excerpt, failure, direct = trial.excerpt, fault.mismatch.failure, is_direct(trial.side)
    options = dict(trial.options)
    if direct:
        options = {key: value for key, value in options.items() if key == "dynamic_shapes"}
    elif fault.stage == "translation":
        options |= trial.unoptimising
    spelled = "".join(f", {key}={value!r}" for key, value in options.items())
    stdlib = {
        "sys",
        *(runtime.stdlib if runtime else ()),
        *["os"] * (is_saved or bool(paths)),
        *["tempfile"] * (not direct),
    }
    dtype = fetch_tensor(trial.expected[0]).dtype.name if trial.expected else ""
    return render(
        "torch_repro.py.jinja",
        title=re.sub(r"[^\w ()+,.:='-]", "?", fault.title, flags=re.ASCII),
        stdlib=sorted(stdlib),
        runtime=runtime,
        direct=direct,
        needs=OnnxScript.name * (options.get("dynamo") or False),
        source=excerpt.source,
        options=re.sub(r"'d\d+_\d+'", "torch.export.Dim.DYNAMIC", spelled) if direct else spelled,
        paths=paths,
        saved=SAVED * is_saved,
        weights={name: values[name] for name in excerpt.weights},
        feeds=[values[name] for name in excerpt.inputs],
        example=[values[f"example_{name}"] for name in excerpt.inputs if trial.exported_at],
        phrase=literals.string(Symptom(failure.kind, "b", failure).phrase) if failure else None,
        limit=f"{DEFAULT_LIMITS.get(dtype, DEFAULT_LIMITS['float32']):g}",
        label=trial.side.title if direct else "exported",
    )


def write_issue(
    fault: Fault, finding: Finding, written: Written, folder: Path, builds: Mapping[SideName, BackendInfo]
) -> None:
    """All that it quotes comes from the script."""
    assert fault.trial is not None
    side, machine = fault.trial.side, {key: markdown(value) for key, value in environment().items()}
    form: IssueForm = PyTorchIssueForm()
    if is_direct(side) and fault.stage != "capture":
        form = side.backend.issue_form
    elif fault.stage == "optimiser" and fault.trial.options["dynamo"]:  # PyTorch's tracker takes translations itself
        form = OnnxScript.issue_form
    versions = [markdown(f"{build.name} {build.version}") for build in builds.values()]
    versions += [f"{machine['system']} {machine['architecture']}", f"Reduced by bisect-nn {machine['bisect-nn']}"]
    attach = f" It reads the attached {SAVED}." * (folder / SAVED).exists()
    draft = Draft(
        finding,
        expected="The converted module should give what PyTorch gives in eager mode.",
        actual=paragraphs("The script prints:", fenced("\n".join(written.printed[:40])), *map(markdown, fault.notes)),
        traceback="",
        environment="\n".join(f"- {line}" for line in versions),
        steps=paragraphs(
            f"Run this script.{attach}", fenced((folder / "repro.py").read_text(encoding="utf-8"), "python")
        ),
        version=markdown(builds["b"].version),
        options={key: markdown(value.rpartition("/")[2]) for key, value in side.options.items()},
        machine=machine,
        test=None,
    )
    text = render("issue.md.jinja", prefix=form.bug_prefix, title=fault.title, sections=form.bug(draft))
    write_text(folder / "issue.md", without_local_paths(text))
