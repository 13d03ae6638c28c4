"""Writes a repro folder: the model, its test data, and a script."""

import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from bisect_nn.core.results import REPRO_VERSION, SIDES, Blame, SideName, other
from bisect_nn.core.side import Outputs
from bisect_nn.core.store import fetch
from bisect_nn.graph import weights
from bisect_nn.graph.case import Case
from bisect_nn.graph.metadata import without_metadata
from bisect_nn.graph.proto_values import write_proto_value
from bisect_nn.onnx_search.probe.pair import Outcome, Sides
from bisect_nn.onnx_search.repro.script import ScriptWriter
from bisect_nn.report.files import write_json, write_text
from bisect_nn.report.repro import LOCAL_PATHS


@dataclass(frozen=True)
class Repro:
    outcome: Outcome
    blame: Blame
    title: str
    pair: Sides

    def __post_init__(self) -> None:
        object.__setattr__(self, "outcome", _without_metadata(self.outcome))

    @property
    def suspect(self) -> SideName:
        """The side whose outputs are `actual`. Without a verdict on blame, that is b."""
        mismatch = self.outcome.mismatch
        return (mismatch and mismatch.side) or (self.blame if self.blame in SIDES else "b")

    @property
    def expected(self) -> Outputs:
        return self.outcome.results[other(self.suspect)].outputs


def _without_metadata(outcome: Outcome) -> Outcome:
    """An error may quote the name of a dim, so it follows the model."""
    model, dims = without_metadata(outcome.case.model)
    mismatch = outcome.mismatch
    if mismatch and mismatch.failure and dims:
        words = "|".join(map(re.escape, sorted(dims, key=len, reverse=True)))
        message = re.sub(rf"(?<!\w)({words})(?!\w)", lambda word: dims[word[0]], mismatch.failure.message)
        mismatch = replace(mismatch, failure=replace(mismatch.failure, message=message))
    return replace(outcome, case=replace(outcome.case, model=model), mismatch=mismatch)


def write_case(folder: Path, case: Case, outputs: Outputs | None) -> None:
    """In the layout of ONNX's own test cases."""
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    weights.save(without_metadata(case.model)[0], case.folder, folder / "model.onnx")
    for k, entry in enumerate(entry for entry in case.model.graph.input if entry.name in case.feeds):
        write_proto_value(data / f"input_{k}.pb", fetch(case.feeds[entry.name]), entry)
    for k, entry in enumerate(case.model.graph.output if outputs else ()):
        write_proto_value(data / f"output_{k}.pb", fetch((outputs or {})[entry.name]), entry)


def write_repro(folder: Path, repro: Repro) -> tuple[str, ...]:
    """Returns the names of the user's own files that it copied in."""
    pair = repro.pair
    write_case(folder, repro.outcome.case, repro.expected)
    writer = ScriptWriter(repro.outcome, repro.suspect, repro.blame in SIDES, repro.title, pair)
    write_text(folder / "repro.py", writer.source())
    tolerance = {"rtol": pair.tolerance.rtol, "atol": pair.tolerance.atol}
    mismatch = repro.outcome.mismatch
    about: dict[str, object] = {"a": pair.a.public, "b": pair.b.public, **tolerance, "suspect": repro.suspect}
    about |= {"kind": mismatch and mismatch.kind, "mismatch": mismatch}
    write_json(folder / "repro.json", {"schema_version": REPRO_VERSION, **about})
    local = {}
    for path in writer.paths:
        if not path.attached:
            local[path.setting] = os.path.abspath(shutil.which(path.path) or path.path)
        elif os.path.isdir(path.path):
            shutil.copytree(
                path.path, folder / path.fallback, ignore=lambda _, names: [n for n in names if ".json" not in n]
            )
        else:
            shutil.copyfile(path.path, folder / path.fallback)
    if local:
        write_json(folder / LOCAL_PATHS, local)
    return tuple(path.fallback for path in writer.paths if path.attached)
