"""Writes JSON, and writes files so that a kill never leaves half of one."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def as_json(value: Any) -> Any:
    """Dataclasses become objects. JSON has no NaN or infinity, so those become null."""
    if dataclasses.is_dataclass(value):
        fields = [f.name for f in dataclasses.fields(value) if f.metadata.get("json", True)]
        return {name: as_json(getattr(value, name)) for name in sorted(fields, key=lambda n: n != "schema_version")}
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: Any) -> str:
    return json.dumps(as_json(value), indent=2, allow_nan=False) + "\n"


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))
