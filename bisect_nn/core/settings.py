"""The options of a run. Imports nothing heavy, so that the command line can check them first."""

from dataclasses import dataclass

from bisect_nn.core.errors import UsageError
from bisect_nn.core.interface import setting

DEFAULT_TIMEOUT = 300.0
DEFAULT_TRIAGE_BUDGET = 1800.0  # for each model
BELIEVED = "ort:opt=off"  # gives the values that slices are fed with, unless a run is given another
EVALUATOR = "reference"  # votes on which side is wrong
PYTORCH_SIDE = "pytorch"  # runs a module, and no file
SKIP_COMMIT = 125  # the exit code for `git bisect run`
# The idle threads of NumPy's BLAS would spin on the cores that the other processes start on.
NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4"}
STRATEGIES = ("auto", "bisect")


@dataclass(frozen=True)
class Settings:
    a: str = "ort"
    b: str = "tvm"
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    strategy: str = "auto"
    timeout: float = DEFAULT_TIMEOUT
    budget: float | None = None
    shrink: bool = True
    python: str | None = None  # the interpreter of each side that names no environment of its own
    jobs: int | None = None
    grad: bool = False  # a module's gradients are compared too

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise UsageError(f"There is no strategy {self.strategy!r}. Use auto or bisect.")
        for name, seconds in ("timeout", self.timeout), ("budget", self.budget):
            if seconds is not None and not seconds > 0:
                raise UsageError(f"{setting(name)} is {seconds}. Give a number of seconds above 0.")
        for name, value in ("rtol", self.rtol), ("atol", self.atol), ("seed", self.seed):
            if value is not None and not 0 <= value < float("inf"):
                raise UsageError(f"{setting(name)} is {value}. Give a number that is 0 or more.")
        for side in ("a", "b") if self.python else ():
            object.__setattr__(self, side, _under(getattr(self, side), str(self.python)))


def _under(spec: str, python: str) -> str:
    name, _, options = spec.strip().partition(":")
    keys = {item.partition("=")[0].strip() for item in options.split(",")}
    if name in ("dump", PYTORCH_SIDE) or keys & {"python", "version"}:
        return spec
    return f"{name}:{options}{',' * bool(options)}python={python}"
