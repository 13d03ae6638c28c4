"""A run as the user has described it: what the form shows, and the arguments of its job."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.utils import secure_filename

from bisect_nn.backends.rewritten import REWRITE
from bisect_nn.backends.spec import parse_spec
from bisect_nn.commands.compare.feeds import GivenInputs
from bisect_nn.commands.precision.request import PrecisionRequest
from bisect_nn.core.errors import UsageError
from bisect_nn.core.results import SIDES
from bisect_nn.core.settings import Settings
from bisect_nn.web import child, mapping, uploads
from bisect_nn.web.fields import DUMP, fields_of
from bisect_nn.web.settings import SETTINGS, Field
from bisect_nn.web.site import SiteState
from bisect_nn.web.store import StoredModel, StoredRun, new_id

_GONE = "What was uploaded here before has been deleted with its run. Choose the files again."


class Form:
    """A run's fields, with their `values` as entered. That of a file is its upload's id, so files are kept too."""

    def __init__(self, site: SiteState, model: StoredModel, values: Mapping[str, str]) -> None:
        self.site, self.model, self.fields = site, model, fields_of(model, site.sides)
        defaults = {name: each.default for name, each in self.fields.items() if each.kind == "choice"}
        self.values = defaults | {name: value.strip() for name, value in values.items()}
        self.errors: dict[str, str] = {}

    @classmethod
    def of(cls, site: SiteState, run: StoredRun) -> "Form":
        has_map = (site.store.folder(run) / mapping.MAP).exists()
        return cls(site, site.store.models[run.model], run.form | {"map": run.id if has_map else ""})

    def applies(self, field: Field) -> bool:
        return all(self.values.get(name) in allowed for name, allowed in field.when.items())

    @property
    def chosen(self) -> dict[str, str]:
        """All that the run is made from: the fields that are shown and filled in."""
        shown = (name for name, field in self.fields.items() if self.applies(field))
        return {name: self.values[name] for name in shown if self.values.get(name)}

    def summary(self) -> list[str]:
        """What sets this run apart, besides its job and its sides."""
        said = []
        for name, value in self.chosen.items():
            field = self.fields[name]
            if name.partition(".")[0] not in ("job", *SIDES) or field.kind == "files":
                text = "corrected" if name == "map" else self.kept(name) or field.choices.get(value, value)
                said.append(field.label if field.kind == "tick" else f"{field.label}: {text}")
        return said

    def has_entries(self, *prefixes: str) -> bool:
        """Whether a folded group of fields has something to show."""
        return any(name.startswith(prefixes) for name in (*filter(self.values.get, self.values), *self.errors))

    def options(self, prefix: str) -> list[str]:
        """The fields of a runtime's own options."""
        return [name for name in self.fields if name.startswith(prefix) and not name.startswith(prefix + REWRITE)]

    def receive(self, files: "MultiDict[str, FileStorage]") -> None:
        shown = [field for field in self.fields.values() if field.kind in ("file", "files") and self.applies(field)]
        new = {field.name: [file for file in files.getlist(f"{field.name}.files") if file.filename] for field in shown}
        for field in shown:
            if new[field.name] or new.get(field.replaced_by):
                self.values.pop(field.name, None)
            if chosen := new[field.name]:
                with child.noting_error(self.errors, field.name):
                    key, stem = new_id(), secure_filename(Path(chosen[0].filename or "").stem)[:80]
                    name = stem if stem and len(chosen) == 1 else "uploaded"  # a report knows a dump by its folder
                    uploads.keep(chosen, self.site.store.uploads(self.model) / key / name, self.site.limits)
                    self.values[field.name] = key

    def _upload(self, name: str) -> Path | None:
        key = self.chosen.get(name, "")
        folder = self.site.store.uploads(self.model) / key
        return folder if key.isalnum() and len(key) < 100 and folder.is_dir() else None

    def _mapped_run(self) -> StoredRun | None:
        run = self.site.store.runs.get(self.values.get("map", ""))
        has_map = run and run.model == self.model.id and (self.site.store.folder(run) / mapping.MAP).exists()
        return run if has_map else None

    def kept(self, name: str) -> str:
        """What the field holds from before, in words."""
        if name == "map":
            return f"the corrections of run {run.number}" if (run := self._mapped_run()) else ""
        folder = self._upload(name) if self.fields[name].kind in ("file", "files") else None
        return uploads.described(folder) if folder else ""

    def check_offers(self) -> None:
        """Note an error where an earlier run, or a page left open, names what this server no longer has."""
        for name, value in self.chosen.items():
            field = self.fields[name]
            if field.kind in ("file", "files", "kept") and not self.kept(name):
                self.errors.setdefault(name, _GONE)
            elif field.kind == "choice" and value not in field.choices:
                advice = " Start it with --side, or choose another." if name.partition(".")[0] in SIDES else ""
                self.errors[name] = f"This server does not offer {value!r} here.{advice}"

    def _shapes(self) -> dict[str, str]:
        texts = {k: self.chosen.get(f"shape.{k}", "").strip("[]()") for k in range(len(self.model.inputs))}
        dims = {k: re.sub(r"(?<=\d)\s*[x\u00d7, ]\s*(?=\d)", "x", text) for k, text in texts.items() if text}
        return {f"shape.{k}": f"{self.model.inputs[k].name}:{text}" for k, text in dims.items()}

    def _inputs(self) -> dict[str, list[str]]:
        inputs, names = {}, [tensor.name for tensor in self.model.inputs]
        apart = {name for k, name in enumerate(names) if self._upload(f"input.{k}")}
        if folder := self._upload("inputs"):
            with child.noting_error(self.errors, "inputs"):
                inputs["inputs"] = uploads.input_sources(folder, names, apart)
        for k, name in enumerate(names):
            if folder := self._upload(f"input.{k}"):
                inputs[f"input.{k}"] = [f"{name}={file}" for file in uploads.files_in(folder)]
        return inputs

    def _setting(self, field: Field, text: str) -> dict[str, Any]:
        if field.kind == "tick":
            return {field.name.removeprefix("no_"): not field.name.startswith("no_")}
        if field.kind == "choice":
            return {field.name: text}
        try:
            given: dict[str, Any] = {field.name: int(text) if field.kind == "integer" else float(text)}
            if not math.isfinite(given[field.name]):
                raise ValueError
        except (ValueError, OverflowError):
            wanted = "a whole number" if field.kind == "integer" else "a finite number"
            raise UsageError(f"“{field.label}” is {text!r}. Give {wanted}, or leave it empty.") from None
        PrecisionRequest(self.fields["to"].default, **given) if field.name == "max_error" else Settings(**given)
        return given

    def _spec(self, side: str) -> str:
        key = self.values[side]
        prefix = f"{side}.{self.site.sides.backends[key]}."
        names = [name for name in self.values if name.startswith(prefix) and self.values[name]]
        hidden = self.fields.keys() - self.chosen.keys()  # an option without a field is refused, not left out
        options = {name.removeprefix(prefix): self.values[name] for name in names if name not in hidden}
        for option, value in options.items():
            with child.noting_error(self.errors, prefix + option if prefix + option in self.fields else side):
                self.site.sides.with_options(key, {option: value})
        is_refused = any(name == side or name.startswith(prefix) for name in self.errors)
        return "" if is_refused else str(self.site.sides.with_options(key, options))

    def _files_and_settings(self) -> tuple[child.Files, dict[str, Any]]:
        """What only a child may open, and the settings. Both are good only if there are no `errors` afterwards."""
        self.check_offers()
        chosen, settings = self.chosen, dict[str, Any]()
        for field in (field for field in SETTINGS if field.name in chosen):
            with child.noting_error(self.errors, field.name):
                settings |= self._setting(field, chosen[field.name])
        # An input without a rank has no default shape, so its empty field may be the mistake.
        unranked = {f"shape.{k}": "" for k, t in enumerate(self.model.inputs) if t.is_dynamic and not t.default_shape}
        path, seed = self.site.store.model_path(self.model), settings.get("seed", 0)
        files = child.Files(path, unranked | self._shapes(), self._inputs(), seed, chosen.get("layout"))
        for side in (side for side in SIDES if side not in self.errors):
            with child.noting_error(self.errors, side):
                if self.values[side] != DUMP:
                    files.specs[side] = self._spec(side)
                elif folder := self._upload(f"{side}.dump"):
                    files.dumps[side] = uploads.dump_in(folder)
        if folder := self._upload("model_b"):
            with child.noting_error(self.errors, "model_b"):
                files.models["model_b"] = uploads.model_in(folder)
        return files, settings

    def _check(self, files: child.Files, folder: Path | None = None) -> GivenInputs:
        """What only the files and the runtimes themselves can tell. `folder` may take converted inputs."""
        # Without options, the list of sides has shown whether one loads.
        tried = [side for side in files.specs if files.specs[side] and self.has_entries(f"{side}.")]
        if tried or files.shapes or files.inputs or files.dumps or files.models:
            with child.noting_error(self.errors, ""):
                messages, given = child.ask(child.check, files, tried, None if self.errors else folder)
                self.errors = messages | self.errors
                return given
        return files.given

    def write_inputs(self, path: Path) -> None:
        """Write the inputs that a run of this form starts with as a zip, unless there are `errors` afterwards."""
        files = self._files_and_settings()[0]
        self._check(files)
        if not self.errors:
            with child.noting_error(self.errors, "inputs"):
                child.ask(child.device_inputs, files, path)

    def make_run(self) -> StoredRun | None:
        """The run that the form describes, not yet saved. None if there are `errors`."""
        (files, arguments), key = self._files_and_settings(), new_id()
        job, folder = self.values["job"], self.site.store.run_folder(key)
        for side in (side for side in SIDES if self.values[side] == DUMP):
            if job != "compare":
                self.errors[side] = "A dump cannot be run again in parts. Choose the job Compare, or another side."
            elif side not in files.dumps:
                self.errors.setdefault(f"{side}.dump", "Choose the dump's files, or a zip of its folder.")
        earlier = self._mapped_run() if "map" in self.chosen else None
        mapped = [side for side in SIDES if side in files.dumps or (side == "b" and files.models)]
        if earlier and not mapped:
            self.errors["map"] = "A mapping is for a dump or a second model. Choose one, or untick this."
        given = self._check(files, None if job == "compare" else folder)
        if self.errors:
            return None
        sides = files.specs | {side: f"dump:path={path}" for side, path in files.dumps.items()}
        arguments |= {"inputs": given.sources, "shapes": given.shapes, "jobs": self.site.jobs}
        arguments |= {name: str(path) for name, path in files.models.items()}
        arguments |= {"input_layout": given.layout} if job == "compare" else {}
        arguments = {"model": str(files.model), **{side: sides[side] for side in SIDES}, **arguments}
        a, b = (DUMP if side in files.dumps else parse_spec(sides[side]).public for side in SIDES)
        filled = {name: value for name, value in arguments.items() if value not in (None, [])}
        run = self.site.store.new_run(key, self.model, job, (a, b), self.chosen, filled)
        return mapping.carried_over(self.site.store, earlier, run, mapped) if earlier else run
