"""What the page calls the settings and commands that a message names."""

import shlex

from bisect_nn.core.interface import Interface
from bisect_nn.web.jobs import JOBS
from bisect_nn.web.settings import LAYOUT, SECOND_MODEL, SETTINGS

_FIELDS = {each.name: each for each in SETTINGS}
_LABELS = {name: each.label for name, each in _FIELDS.items()}
_LABELS |= {"a": "Side a", "b": "Side b", "shapes": "Shape", "model_b": SECOND_MODEL, "input_layout": LAYOUT}
_PHRASES = {"inputs": "your own inputs", "map": "the mapping"}


class Page(Interface):
    reads_files = False

    def setting(self, name: str, value: str = "") -> str:
        if name not in _LABELS:  # the others are flags of the server
            return _PHRASES.get(name) or super().setting(name, value)
        value = _FIELDS[name].choices.get(value, value) if name in _FIELDS else " ".join(shlex.split(value))
        return f"“{_LABELS[name]}”" + (f" set to {value}" if value else "")

    def command(self, name: str, arguments: str = "") -> str:
        titles = {job.function: job.title for job in JOBS.values()}
        return f"the job {titles[name]}" if name in titles else super().command(name, arguments)


PAGE = Page()
