"""CSV files that go through a spreadsheet: names are never formulas, and any way of saving reads back."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import charset_normalizer

from bisect_nn.core.errors import UsageError, listing
from bisect_nn.core.files import require_content

# A few names are too little text to tell one code page from another, so only the commonest is offered.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
# A spreadsheet would run these as formulas, or rewrite them as numbers, dates or booleans.
_UNSAFE = re.compile(
    r"[=+\-@'\s]|(?![1-9]\d{0,9}$|0$)[\d.][\d.,:/eE%+\- ]*$|(true|false)$|.*\s$", re.IGNORECASE | re.DOTALL
)


def _guarded(cell: object) -> object:
    if not (isinstance(cell, str) and _UNSAFE.match(cell)):
        return cell
    return f"'{cell}'" if cell[-1].isspace() else f"'{cell}"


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
    """Reads the rows under the header that has the `required` columns, each with its line number."""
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
    """Reads a file's text, in any encoding that Windows and spreadsheets save."""
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook. Save it as plain text, such as CSV.")
    # Tensor names are not prose, so how likely a reading looks decides only the byte order of UTF-16.
    readings = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    best = min(readings, key=lambda r: ("\0" in str(r), r.encoding != "utf_8", r.encoding != "cp1252"), default=None)
    if best is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(best)
