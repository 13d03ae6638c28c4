"""MindSpore Lite, from its Python package under any interpreter, or from an unpacked release package."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_nn.backends.abilities import DumpedTensor
from bisect_nn.backends.issue_form import IssueForm
from bisect_nn.backends.mslite import calls
from bisect_nn.backends.protocol import (
    Backend,
    Job,
    Option,
    Options,
    Run,
    Script,
    Traits,
    content_id,
    require_a_relu,
    source_of,
)
from bisect_nn.core.errors import CannotRun, UsageError

if TYPE_CHECKING:
    import onnx

CONVERTER = "tools/converter/converter/converter_lite"
LIBRARY = "runtime/lib/libmindspore-lite.so"
_ASK_VERSION = "import numpy, mindspore_lite; print(mindspore_lite.__version__)"
_DUMP_FILE = re.compile(
    r"(?P<node>.+)_(?P<role>input|output)_(?P<index>\d+)_shape_(?P<dims>(?:\d+_)*)_?"
    r"(?P<dtype>[A-Za-z]+\d*)(?:_(?P<layout>[A-Za-z0-9_]+?))?(?:\.bin)+"
)


class _IssueForm(IssueForm):
    admits_a_limit = "(?i)unsupported|not support|can't find kernel"


class MindSporeLite(Backend):
    name = "mslite"
    title = "MindSpore Lite"
    issue_form = _IssueForm()
    traits = Traits(module="mindspore_lite")
    slow = True
    install = "pip install mindspore-lite numpy, under Python 3.7, and give mslite:interpreter=THAT/bin/python"
    dump_format = "MindSpore Lite's .bin files"
    option_table = (
        Option("opt", "the converter's optimisation", ("none", "general"), "general"),
        Option("layout", "of the converted model's 4-D inputs", ("NHWC", "NCHW"), "NHWC"),
        Option("interpreter", "a Python (3.7 or later) that has mindspore-lite and numpy", names="interpreter"),
        Option("release", "the folder of an unpacked release package, in place of the Python package", names="code"),
    )

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.level, self.layout = self.values["opt"], self.values["layout"]
        if "interpreter" in options and "release" in options:
            raise UsageError("mslite takes interpreter= or release=, not both. Leave one out.")
        python = options.get("interpreter", sys.executable)
        self.python = os.path.abspath(shutil.which(python) or python)
        self.release = os.path.abspath(options["release"]) if "release" in options else None
        for part in CONVERTER, LIBRARY:
            if self.release and not os.path.isfile(os.path.join(self.release, part)):
                raise CannotRun(f"{self.release} has no {part}. Give the folder of an unpacked release package.")

    def version(self) -> str:
        if not self.release:
            return calls.checked([self.python, "-c", _ASK_VERSION], "/").split()[-1]
        require_a_relu(self, "Give a release package of 2.0 or later that was built for this machine.")
        named = re.search(r"\d+\.\d+\.\d+\w*", os.path.basename(self.release))
        return f"{named[0] if named else 'release package'}, library {content_id(f'{self.release}/{LIBRARY}')}"

    def compile(self, job: Job) -> Run:
        import onnx

        from bisect_nn.graph.walk import with_output_types

        folder = tempfile.TemporaryDirectory(dir=job.scratch)  # lives as long as `run`
        model = with_output_types(job.model())
        wanted = calls.fit_ends(model, job.shapes)
        names = [entry.name for entry in model.graph.output]
        if len(names) < len(wanted) or job.shapes.keys() - {entry.name for entry in model.graph.input}:
            job.note("MindSpore Lite cannot take an unused input or a repeated output, so those were left out.")
        if calls.spell_out_convs(model):
            job.note("MindSpore Lite's converter needs a Conv's strides, dilations and group, so they were filled in.")
        onnx.save(model, os.path.join(folder.name, "model.onnx"))
        job.stage("import")
        if self.release:
            calls.convert_with_program(self.release, folder.name, self.level, self.layout)
        else:
            calls.in_process(self.python, folder.name, calls.convert, self.level, self.layout)
        job.stage("compile")
        how = [calls.predict_with_library, os.path.join(self.release, LIBRARY)] if self.release else [calls.predict]
        return lambda feeds: calls.infer(self.python, folder.name, names, wanted, self.layout, feeds, *how)

    def is_unsupported(self, error: BaseException) -> bool:
        lacks = re.search("not support onnx data type|(?i:unsupported op)", str(error))  # its "data type" is the op
        return isinstance(error, NotImplementedError) or bool(lacks)

    def levels(self) -> list[tuple[Options, str]]:
        how = "converter_lite --optimize=none" if self.release else 'converter.optimize = "none"'
        return [({**self.options, "opt": "none"}, how)] if self.level != "none" else []

    @staticmethod
    def dumped_tensor(file: Path) -> DumpedTensor | None:
        if (parts := _DUMP_FILE.fullmatch(file.name)) is None:
            return None
        shape = tuple(map(int, re.findall(r"\d+", parts["dims"])))
        return DumpedTensor(parts["node"], int(parts["index"]), parts["role"] == "input", parts["dtype"].lower(), shape)

    def script(self, model: onnx.ModelProto) -> Script:
        python = "interpreter" if "interpreter" in self.options else "sys.executable"
        if self.release:
            own = source_of(calls.convert_with_program) + source_of(calls.predict_with_library)
            convert = f"convert_with_program(release, folder, {self.level!r}, {self.layout!r})"
            predict = f"predict_with_library, os.path.join(release, {LIBRARY!r})"
        else:
            own = source_of(calls.convert) + source_of(calls.predict)
            convert, predict = f"in_process({python}, folder, convert, {self.level!r}, {self.layout!r})", "predict"
        lines = [
            own,
            source_of(calls.fit_ends) + source_of(calls.spell_out_convs),
            source_of(calls.checked) + source_of(calls.in_process) + source_of(calls.infer),
            "model = onnx.ModelProto.FromString(model.SerializeToString())",
            "wanted = fit_ends(model, {name: value.shape for name, value in feeds.items()})",
            "spell_out_convs(model)",
            "names = [entry.name for entry in model.graph.output]",
            "with tempfile.TemporaryDirectory() as folder:",
            '    onnx.save(model, os.path.join(folder, "model.onnx"))',
            f"    {convert}",
            f"    return infer({python}, folder, names, wanted, {self.layout!r}, feeds, {predict})",
        ]
        paths = {"interpreter": self.python, "release": self.release or ""}
        stdlib = ("inspect", "os", "re", "signal", "subprocess", "tempfile", "textwrap")
        return Script("", "\n".join(lines), stdlib=stdlib, paths={k: v for k, v in paths.items() if k in self.options})


BACKEND = MindSporeLite
