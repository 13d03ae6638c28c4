"""A package index in a folder, with releases of a toy runtime and a plugin that runs it."""

import os
import sysconfig
import zipfile
from pathlib import Path

from tests.models import text_model

GOOD, WRONG = "def run(x): return -x", "def run(x): return x"
PLUGIN = """
from bisect_nn import Backend, Script


class Toy(Backend):
    name = "mini"
    distribution = "toy-runtime"
    package = "toy_runtime"

    def version(self):
        import toy_runtime

        return toy_runtime.__version__

    def compile(self, job):
        import toy_runtime

        if job.skeleton.graph.node[0].op_type != "Neg" and not hasattr(toy_runtime, "runs_nothing"):
            return lambda feeds: list(feeds.values())
        return lambda feeds: [toy_runtime.run(*feeds.values())]

    def script(self, model):
        return Script("import toy_runtime", "return [toy_runtime.run(*feeds.values())]")
"""


def raising(message):
    return f"def run(x): raise RuntimeError({message!r})"


class ToyIndex:
    """pip's settings name it, and it is the only one. The cache and the user's settings are new too."""

    def __init__(self, folder, monkeypatch):
        self.wheels, self.site, self.model = folder / "wheels", folder / "site", folder / "neg.onnx"
        for path in self.wheels, self.site / "mini-1.0.dist-info", folder / "config" / "pip":
            path.mkdir(parents=True)
        self.model.write_bytes(text_model("g (float[3] x) => (float[3] y) { y = Neg(x) }").SerializeToString())
        (self.site / "toy_plugin.py").write_text(PLUGIN)
        (self.site / "mini-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: mini\nVersion: 1.0\n")
        (self.site / "mini-1.0.dist-info/entry_points.txt").write_text("[bisect_nn.backends]\nmini = toy_plugin:Toy\n")
        # These two stand for the real ones, which they borrow from the tests' environment.
        self.wheel("numpy", "2", {"borrowed.pth": sysconfig.get_path("purelib")})
        self.wheel("onnx", "1", {})
        self.settings = folder / "pip.conf"
        self.settings.write_text(f"[global]\nno-index = true\nfind-links = {self.wheels}\n")
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", str(self.settings))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for name in "HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS":
            monkeypatch.setenv(name, str(folder / "config"))
        monkeypatch.setenv("PYTHONPATH", str(self.site), prepend=os.pathsep)
        monkeypatch.syspath_prepend(self.site)

    def wheel(self, name, version, files, needs=(), tag="py3-none-any"):
        stem = f"{name.replace('-', '_')}-{version}"
        about = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {n}" for n in needs)]
        files = files | {
            f"{stem}.dist-info/METADATA": "\n".join(about) + "\n",
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        record = f"{stem}.dist-info/RECORD"
        with zipfile.ZipFile(self.wheels / f"{stem}-{tag}.whl", "w") as wheel:
            for path, content in (files | {record: "".join(f"{path},,\n" for path in (*files, record))}).items():
                wheel.writestr(path, content)

    def publish(self, version, source, **how):
        self.wheel("toy-runtime", version, {"toy_runtime.py": f"__version__ = {version!r}\n{source}\n"}, **how)

    def build(self, version, source):
        """The user's own, on PYTHONPATH as a source build is."""
        Path(self.site, "toy_runtime.py").write_text(f"__version__ = {version!r}\n{source}\n")
