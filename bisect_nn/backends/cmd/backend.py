"""Any program that runs a model: `PROGRAM model.onnx inputs.npz outputs.npz`."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_nn.backends.protocol import Backend, Job, Option, Options, Run, Script, content_id, source_of
from bisect_nn.core.errors import CannotRun

if TYPE_CHECKING:
    import onnx


class Command(Backend):
    name = "cmd"
    slow = True
    option_table = (Option("run", "a program, called as PROGRAM model.onnx inputs.npz outputs.npz", is_required=True),)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        found = shutil.which(options["run"]) or shutil.which(os.path.join(".", options["run"]))
        if found is None:
            raise CannotRun(
                f"cmd cannot run {options['run']}: it is missing or not executable. "
                "Give one program, made executable with chmod +x; arguments go in a wrapper script."
            )
        self.program = os.path.abspath(found)

    def version(self) -> str:
        return f"program {content_id(self.program)}"

    def compile(self, job: Job) -> Run:
        folder = tempfile.TemporaryDirectory(dir=job.scratch)  # lives as long as `run`
        job.save(Path(folder.name, "model.onnx"))
        names = [entry.name for entry in job.skeleton.graph.output]
        return lambda feeds: call_program(self.program, folder.name, feeds, names)

    def script(self, model: onnx.ModelProto) -> Script:
        lines = [
            source_of(call_program),
            "with tempfile.TemporaryDirectory() as folder:",
            '    onnx.save(model, os.path.join(folder, "model.onnx"))',
            "    return call_program(program, folder, feeds, [entry.name for entry in model.graph.output])",
        ]
        stdlib = ("os", "signal", "subprocess", "tempfile", "zipfile")
        return Script("", "\n".join(lines), stdlib=stdlib, paths={"program": self.program})


BACKEND = Command


def call_program(program: Any, folder: Any, feeds: Any, names: Any) -> Any:
    import numpy as np

    model, inputs, outputs = (os.path.join(folder, name) for name in ("model.onnx", "inputs.npz", "outputs.npz"))
    with zipfile.ZipFile(inputs, "w") as archive:  # numpy.savez cannot take every tensor name
        for name, array in feeds.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype == object else array)
    if os.path.exists(outputs):
        os.remove(outputs)
    done = subprocess.run([program, model, inputs, outputs], stderr=subprocess.PIPE, text=True, errors="replace")
    print(done.stderr, end="", flush=True)
    if done.returncode < 0:  # its crash is this side's crash
        signal.raise_signal(-done.returncode)
    if done.returncode or not os.path.exists(outputs):
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the program gave no outputs (exit status {done.returncode}): {last_line}")
    with np.load(outputs, allow_pickle=False) as arrays:
        return [arrays[name] for name in names]
