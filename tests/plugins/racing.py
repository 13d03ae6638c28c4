"""A backend whose Sin is wrong on every second run, unless it has one thread."""

import itertools

from planted import Planted, plant

from bisect_nn import Script
from bisect_nn.backends.protocol import Switch, source_of


class Racing(Planted):
    name = "racing"
    options_help = {"threads": "N"}  # noqa: RUF012

    @property
    def faults(self):
        return [] if self.options.get("threads") == "1" else ["Sin.values"]

    def one_thread(self):
        return Switch({"threads": "1"}, "threads=1", "a race") if self.faults else None

    def compile(self, job):
        sessions = itertools.cycle([plant(job.model(), []), plant(job.model(), self.faults)])
        return lambda feeds: next(sessions).run(None, feeds)

    def script(self, model):
        body = f"{source_of(plant)}\nreturn plant(model, {self.faults} * (next(RUNS) % 2)).run(None, feeds)"
        imports = "import onnx.inliner\nimport onnxruntime as ort"
        return Script(imports, body, setup="RUNS = itertools.count()", stdlib=("itertools", "os", "signal", "time"))
