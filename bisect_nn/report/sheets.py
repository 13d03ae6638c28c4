"""CSV files that go through a spreadsheet: names are never formulas, and any way of saving reads back."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bisect_nn.errors import UsageError, listing
from bisect_nn.tensors.files import require_content

# A spreadsheet would run these as formulas, or rewrite them as numbers, dates or booleans.
_UNSAFE = re.compile(
    r"[=+\-@'\s]|(?![1-9]\d{0,9}$|0$)[\d.][\d.,:/eE%+\- ]*$|(true|false)$|.*\s$", re.IGNORECASE | re.DOTALL
)


def _guarded(cell: object) -> object:
    return "'" + cell + "'" * cell[-1].isspace() if isinstance(cell, str) and _UNSAFE.match(cell) else cell


def _unguarded(cell: str) -> str:
    cell = cell.strip()
    if not cell.startswith("'"):
        return cell
    return cell[1:-1] if re.search(r"\s'$", cell) else cell[1:]


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(_guarded, row) for row in rows)])
    content = text.getvalue()
    return content if content.isascii() else "\ufeff" + content  # without the mark Excel misreads UTF-8


def read_rows(path: Path, required: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header that has the `required` columns, each with its line number."""
    require_content(path, "table")
    text = decoded(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        header, rows = None, []
        try:
            for cells in reader:
                names = [cell.strip().lower() for cell in cells]
                if set(required) <= set(names):
                    header = names
                elif header and any(names):
                    rows.append((reader.line_num, dict(zip(header, map(_unguarded, cells), strict=False))))
        except csv.Error:
            continue
        if header:
            return rows
    raise UsageError(f"{path} has no header row with the columns {listing(required)}. Start from mapping.csv.")


def decoded(path: Path) -> str:
    """The text of a file as Windows and spreadsheets save it."""
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook. Save it as plain text, such as CSV.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
