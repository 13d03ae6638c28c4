"""Turns the form into the arguments of a job. Each message is the command line's, and is kept by field."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.utils import secure_filename

from bisect_nn.errors import UsageError
from bisect_nn.results import SIDES
from bisect_nn.runtimes.spec import find_backend, harmless_options
from bisect_nn.settings import Settings
from bisect_nn.web import child, uploads
from bisect_nn.web.jobs import JOBS
from bisect_nn.web.site import Site, scratch
from bisect_nn.web.store import Model, new_id
from bisect_nn.workflows.precision.request import Request

DEFAULTS = {"job": "find", "a": Settings.a, "b": Settings.b, "to": "fp16"}
DUMP = "dump"
_NUMBERS: dict[str, Callable[[str], float]] = {"seed": int} | dict.fromkeys(
    ("rtol", "atol", "timeout", "budget", "max_error"), float
)


class Form:
    """`values` are the fields as entered. That of a file is the id of its upload, so the form keeps files too."""

    def __init__(self, site: Site, model: Model, values: dict[str, str]) -> None:
        self.site, self.model, self.values = site, model, DEFAULTS | values
        self.errors: dict[str, str] = {}
        self._input_fields = {f"input.{k}": tensor.name for k, tensor in enumerate(model.inputs)}
        self._to_check: dict[str, dict[str, Any]] = {"dumps": {}, "models": {}, "specs": {}}

    @contextmanager
    def beside(self, field: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.errors[field] = str(error)

    def receive(self, files: "MultiDict[str, FileStorage]") -> None:
        for field in "inputs", *self._input_fields, "a.dump", "b.dump", "model_b":
            if chosen := [file for file in files.getlist(f"{field}.files") if file.filename]:
                with self.beside(field):
                    key, stem = new_id(), secure_filename(Path(chosen[0].filename or "").stem)[:80]
                    name = stem if stem and len(chosen) == 1 else "uploaded"  # a report knows a dump by its folder
                    uploads.keep(chosen, self.site.store.uploads(self.model) / key / name, self.site.limits)
                    self.values[field] = key

    def upload(self, field: str) -> Path | None:
        key = self.values.get(field, "")
        folder = self.site.store.uploads(self.model) / key
        return folder if key.isalnum() and len(key) < 100 and folder.is_dir() else None

    def kept(self, field: str) -> list[str]:
        folder = self.upload(field)
        return [file.name for file in uploads.files_in(folder)] if folder else []

    def has_entries(self, *prefixes: str) -> bool:
        """Whether a folded group of fields has something to show."""
        return any(field.startswith(prefixes) for field in (*filter(self._text, self.values), *self.errors))

    def _text(self, field: str) -> str:
        return self.values.get(field, "").strip()

    def _shapes(self) -> dict[str, str]:
        shapes = {}
        for k, tensor in enumerate(self.model.inputs):
            if text := self._text(f"shape.{k}"):
                shapes[f"shape.{k}"] = f"{tensor.name}:" + re.sub(
                    r"(?<=\d)\s*[x\u00d7, ]\s*(?=\d)", "x", text.strip("[]()")
                )
        return shapes

    def _inputs(self) -> dict[str, list[str]]:
        inputs = {}
        if folder := self.upload("inputs"):
            inside = uploads.innermost(folder)
            files = uploads.files_in(folder)
            if any(re.fullmatch(r"input_\d+\.pb", file.name) for file in files):  # ONNX test data goes by folder
                inputs["inputs"] = [str(inside if inside.is_dir() else inside.parent)]
            else:  # the zip for the device also holds each input as raw bytes
                inputs["inputs"] = [str(file) for file in [f for f in files if f.suffix == ".npz"] or files]
        for field, name in self._input_fields.items():
            if folder := self.upload(field):
                inputs[field] = [f"{name}={file}" for file in uploads.files_in(folder)]
        return inputs

    def _number(self, field: str) -> dict[str, Any]:
        text, kind = self._text(field), _NUMBERS[field]
        with self.beside(field):
            try:
                given: dict[str, Any] = {field: kind(text)} if text else {}
            except ValueError:
                raise UsageError(f"--{field.replace('_', '-')}: invalid {kind.__name__} value: {text!r}.") from None
            Request("fp16", **given) if field == "max_error" else Settings(**given)
            return given
        return {}

    def input_arguments(self) -> dict[str, Any]:
        return {
            "model": str(self.site.store.model_path(self.model)),
            "inputs": [source for sources in self._inputs().values() for source in sources],
            "shapes": list(self._shapes().values()),
            **self._number("seed"),
        }

    def _side(self, side: str) -> str:
        key = self.values[side]
        if key == DUMP:
            if self.values["job"] != "compare":
                find_backend(DUMP)  # raises the command line's advice
            if (folder := self.upload(f"{side}.dump")) is None:
                self.errors.setdefault(f"{side}.dump", "Choose the dump's files, or a zip of its folder.")
                return DUMP
            path = uploads.innermost(folder)
            path = path if path.is_dir() or path.suffix.lower() in (".npz", ".json") else path.parent
            self._to_check["dumps"][f"{side}.dump"] = str(path)
            return f"dump:path={path}"
        backend = self.site.sides.backend_of(key)
        prefix = f"{side}.{backend}."
        options = {f.removeprefix(prefix): self._text(f) for f in self.values if f.startswith(prefix) and self._text(f)}
        for option, value in options.items():
            with self.beside(prefix + option if option in harmless_options(backend) else side):
                self.site.sides.with_options(key, {option: value})
        if any(field == side or field.startswith(prefix) for field in self.errors):
            return key
        spec = str(self.site.sides.with_options(key, options))
        if options:  # without any, the list of sides has shown whether it loads
            self._to_check["specs"][prefix + next(iter(options)) if len(options) == 1 else side] = spec
        return spec

    def _setting(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        if name in _NUMBERS:
            return self._number(name)
        if name == "shrink":
            return {"shrink": False} if self._text("no_shrink") else {}
        if name == "weights_only":
            return {name: True} if text and self.values["to"] == "int8" else {}
        if name == "model_b":
            if folder := self.upload(name):
                self._to_check["models"][name] = str(uploads.model_in(folder))
            return dict(self._to_check["models"])
        return {name: text} if text else {}

    def job_arguments(self) -> dict[str, Any]:
        """Only good when there are no `errors` afterwards."""
        if self.values["job"] not in JOBS:
            self.errors["job"] = "Choose a job."
            return {}
        arguments: dict[str, Any] = {}
        for side in SIDES:
            with self.beside(side):
                arguments[side] = self._side(side)
        arguments |= self.input_arguments() | {"jobs": self.site.jobs}
        for name in JOBS[self.values["job"]].settings:
            with self.beside(name):
                arguments |= self._setting(name)
        self.check(arguments)
        return {name: value for name, value in arguments.items() if value not in (None, [])}

    def check(self, arguments: dict[str, Any]) -> None:
        """What only the files and the runtimes themselves can tell."""
        # An input without a rank has no default shape, so its empty field may be the mistake.
        unranked = {f"shape.{k}": "" for k, t in enumerate(self.model.inputs) if t.is_dynamic and not t.default_shape}
        fields: dict[str, Any] = {"shapes": unranked | self._shapes(), "inputs": self._inputs(), **self._to_check}
        if any(fields.values()):
            with self.beside(""):
                found = child.ask(child.check, scratch(), arguments["model"], arguments.get("seed", 0), **fields)
                self.errors = found | self.errors
