"""The user's own measure of error. It is the only Python of theirs that `precision` runs."""

import math
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from bisect_nn.core.errors import UsageError
from bisect_nn.core.store import LazyValue, fetch

MetricArgument = str | Callable[[dict[str, Any], dict[str, Any], dict[str, Any]], float]


class UserMetric:
    def __init__(self, given: MetricArgument) -> None:
        self._function = _load(given) if isinstance(given, str) else given
        self.name = Path(given).name if isinstance(given, str) else getattr(given, "__name__", "metric")

    def __call__(self, *values: Mapping[str, LazyValue]) -> float:
        """Takes the expected outputs, the actual ones and the inputs. It gets copies, which it may change."""
        copies = [{name: deepcopy(fetch(value)) for name, value in each.items()} for each in values]
        try:
            with redirect_stdout(sys.stderr), np.errstate(all="ignore"):
                returned = self._function(*copies)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"The metric {self.name} raises {_where(error)}. It gets (expected, got, inputs): three dicts of "
                f"arrays by name. The outputs are {', '.join(map(repr, values[0]))[:300]}."
            ) from None
        try:
            number = float(np.asarray(returned).item())
        except (TypeError, ValueError):
            raise UsageError(f"The metric {self.name} returns {returned!r:.80}. Make it return one number.") from None
        return number if math.isfinite(number) else math.inf


def _load(given: str) -> Callable[..., Any]:
    file, _, name = given.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise UsageError(f"--metric is {given!r}. Give a Python file and a function in it, as task.py:error.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UsageError(f"The metric's file {file} does not exist. Check the path.")
    sys.path.insert(0, folder := str(path.resolve().parent))  # as for a script
    try:
        with redirect_stdout(sys.stderr):
            defined = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        raise UsageError(f"The metric's file cannot be loaded: {_where(error)}. Correct it.") from None
    finally:
        sys.path.remove(folder)
    if not callable(defined.get(name)):
        raise UsageError(f"{file} defines no function {name}. Write: def {name}(expected, got, inputs): ...")
    return defined[name]


def _where(error: BaseException) -> str:
    own = [f for f in traceback.extract_tb(error.__traceback__)[1:] if "runpy" not in f.filename]
    return f"{error!r:.300}" + (f" at line {own[0].lineno} of {Path(own[0].filename).name}" if own else "")
