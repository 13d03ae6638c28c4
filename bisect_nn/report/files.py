"""Writes files so that a kill never leaves half of one, and reads back JSON that a stranger may have edited."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from bisect_nn.core.errors import UsageError
from bisect_nn.core.files import read_json

T = TypeVar("T")
FileName = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]+\Z")]


def as_json(value: Any) -> Any:
    """Turns dataclasses into objects, and NaN and infinity, which JSON lacks, into null."""
    if value is None or isinstance(value, str | int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    if dataclasses.is_dataclass(value):
        kind: type = type(value)
        return {name: as_json(getattr(value, name)) for name in _json_fields(kind)}
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


@cache
def _json_fields(kind: Any) -> list[str]:
    names = [field.name for field in dataclasses.fields(kind) if field.metadata.get("json", True)]
    return sorted(names, key=lambda name: name != "schema_version")


def json_text(value: Any) -> str:
    return json.dumps(as_json(value), indent=2, allow_nan=False) + "\n"


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


@dataclass(frozen=True)
class _Versioned:
    schema_version: Annotated[int, msgspec.Meta(ge=1)]


def read_stored(path: Path, schema: type[T], newest_version: int, fix: str) -> T:
    """Reads the file as the dataclass `schema`. Fields that a later release added are passed over."""
    if not path.is_file():  # reading a pipe would never end
        raise UsageError(f"{path} is not a file. {fix}")
    try:
        # Not msgspec's own decoder, which refuses a byte order mark, and file names that are not UTF-8.
        content = read_json(path)
    except UsageError:
        raise UsageError(f"{path} is damaged: it cannot be read as JSON. {fix}") from None
    try:
        if msgspec.convert(content, _Versioned).schema_version > newest_version:
            raise UsageError(f"{path} is from a newer bisect-nn. Upgrade bisect-nn.")
        return msgspec.convert(content, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {str(error)[:200]}. {fix}") from None
