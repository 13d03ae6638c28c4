"""Writes `repro.py` from its template, with only the parts that this fault needs."""

import os
import re
from dataclasses import dataclass

from bisect_nn.core.results import SIDES, SideName, other
from bisect_nn.core.store import fetch
from bisect_nn.graph.case import names_in
from bisect_nn.onnx_search.probe.pair import Outcome, Sides
from bisect_nn.onnx_search.probe.symptom import Symptom
from bisect_nn.onnx_search.repro import literals
from bisect_nn.report.repro import LOCAL_PATHS, array_source, comparison_of, inert, script_from, string

# A probe runs in a warm worker, while a script's child has to import its backend first.
STARTUP_SECONDS = 10
MOST_REPEATS = 200  # of a side that is not repeatable; the script stops at the first difference


@dataclass(frozen=True)
class LocalPath:
    """A file that a side's options name. The script holds only the name of a setting for it."""

    side: SideName
    variable: str
    path: str
    attached: bool

    @property
    def setting(self) -> str:
        return f"{self.side}_{self.variable}".upper()

    @property
    def fallback(self) -> str:
        return self.setting.lower() + os.path.splitext(self.path)[1] * os.path.isfile(self.path)


class ScriptWriter:
    def __init__(self, outcome: Outcome, suspect: SideName, is_blamed: bool, title: str, pair: Sides) -> None:
        assert outcome.mismatch is not None
        self.outcome, self.mismatch, self.case = outcome, outcome.mismatch, outcome.case
        self.suspect, self.is_blamed, self.title, self.pair = suspect, is_blamed, title, pair
        self.scripts = {side: pair.spec(side).backend.script(self.case.model) for side in SIDES}
        self.paths = [
            LocalPath(side, variable, path, variable in script.attached)
            for side, script in self.scripts.items()
            for variable, path in script.paths.items()
        ]
        self.paths += [
            LocalPath(s, "python", pair.spec(s).options["python"], False) for s in SIDES if self._is_elsewhere(s)
        ]

    def _is_elsewhere(self, side: SideName) -> bool:
        return "python" in self.pair.spec(side).options

    def source(self) -> str:
        failure = self.mismatch.failure
        # A hang, a plain exit and running out of memory can only be watched from another process.
        is_watched = failure is not None and failure.kind in ("timeout", "crash") and failure.signal in (None, 9)
        sides = {side: self._side(side, is_watched and side == self.suspect) for side in SIDES}
        has_child = any(side["in_child"] for side in sides.values())
        stdlib = {"sys", *(name for script in self.scripts.values() for name in script.stdlib)}
        stdlib |= {"os", "subprocess", "tempfile"} if has_child else set()
        stdlib |= {"os"} if self.paths else set()
        stdlib |= {"json"} if any(not path.attached for path in self.paths) else set()
        model = literals.model_source(self.case.model)
        arrays = {name: array_source(fetch(value)) for name, value in self.case.feeds.items()}
        stdlib |= {"os"} if model is None or None in arrays.values() else set()
        entries = [entry for entry in self.case.model.graph.input if entry.name in arrays]
        feeds = [
            (string(e.name), arrays[e.name] or _loader(k, e.type.WhichOneof("value"))) for k, e in enumerate(entries)
        ]
        return script_from(
            "repro.py.jinja",
            title=inert(self.title),
            stdlib=sorted(stdlib),
            setups=dict.fromkeys(script.setup for script in self.scripts.values() if script.setup),
            imports=dict.fromkeys(line for side in sides.values() if not side["python"] for line in side["imports"]),
            model=model,
            feeds=feeds,
            reads_files=model is None or None in arrays.values() or bool(self.paths),
            local_paths=LOCAL_PATHS if any(not path.attached for path in self.paths) else None,
            sides=list(sides.values()),
            has_child=has_child,
            good=sides[other(self.suspect)],
            bad=sides[self.suspect],
            labels=("expected", "actual") if self.is_blamed else ("first", "second"),
            kind="watched" if is_watched else self.mismatch.kind,
            timeout=self.pair.timeout + STARTUP_SECONDS if self.mismatch.kind == "timeout" else None,
            repeats=MOST_REPEATS,
            fragment=string(Symptom.of(self.mismatch, names_in(self.case)).phrase) if failure else None,
            **self._comparison(),
        )

    def _side(self, side: SideName, is_watched: bool) -> dict:
        spec, script = self.pair.spec(side), self.scripts[side]
        name = re.sub(r"\W", "_", spec.name, flags=re.ASCII) + (
            f"_{side}" if self.pair.a.name == self.pair.b.name else ""
        )
        label = spec.title if self.pair.a.name != self.pair.b.name else spec.public
        paths = [path for path in self.paths if path.side == side]
        return {
            "function": f"run_{name}",
            "label": inert(label),
            "imports": script.imports.splitlines(),
            "body": script.body,
            "paths": [path for path in paths if path.variable != "python"],
            "python": next((path.setting for path in paths if path.variable == "python"), None),
            "in_child": is_watched or self._is_elsewhere(side),
        }

    def _comparison(self) -> dict:
        """Which output to compare, and the arguments of `allclose` that stand for the run's tolerance."""
        difference, differing = self.mismatch.difference, self.outcome.differing
        if difference is None or differing is None:
            return {"output": 0}
        a, b = (outputs[difference.tensor] for outputs in differing)
        output = self.case.outputs.index(difference.tensor)
        return {"output": output, "a_is_expected": self.suspect == "b", **comparison_of(a, b, self.pair.tolerance)}


def _loader(position: int, kind: str | None) -> str:
    path = f'os.path.join(HERE, "test_data_set_0", "input_{position}.pb")'
    if kind == "tensor_type":
        return f"onnx.numpy_helper.to_array(onnx.load_tensor({path}))"
    proto, reader = ("Sequence", "to_list") if kind == "sequence_type" else ("Optional", "to_optional")
    return f'onnx.numpy_helper.{reader}(onnx.{proto}Proto.FromString(open({path}, "rb").read()))'
