"""CSV as spreadsheets save it: with any of four separators, and perhaps with titles above the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from recipes.files.text import MOST_LINE_BYTES, DataError, read_lines

SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 20


def read_rows(path: Path, keys: tuple[str, ...], encoding: str | None) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows under the first line that names one of `keys` and another column, and where each stands."""
    lines = read_lines(path, encoding)
    first = list(islice(lines, MOST_TITLE_LINES))
    skipped, separator, header = _header(first, keys, path)
    line, overlong, taken = skipped + 1, list[str](), list[str]()

    def rest() -> Iterator[str]:
        for each in chain(first[skipped:], lines):
            taken.append(each if taken else _keeping_quotes(each, separator, quotes_all))
            yield taken[-1]

    quotes_all = '"' in first[skipped - 1]
    csv.field_size_limit(MOST_LINE_BYTES)
    reader = csv.reader(rest(), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            raw = "".join(taken)
            taken.clear()
            if raw.count('"') % 2 and any("\n" in cell for cell in cells):
                raise csv.Error("a quote is never closed")  # and has swallowed the rows after it
            if any(cell.strip() for cell in cells[len(header) :]):
                overlong.append(str(line))
            elif any(cell.strip() for cell in cells) and list(map(_column, cells)) != header:
                yield f"{path.name} line {line}", dict(zip(header, cells, strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}") from None
    if overlong:
        raise DataError(f"{path}, line {', '.join(overlong[:100])}: more cells than the header's {len(header)}")


def _keeping_quotes(line: str, separator: str, quotes_all: bool) -> str:
    """Quote each cell whose first quote is a part of its text, as in `"Starry Night" by van Gogh`.

    In a TSV that holds for a whole cell in quotes too, unless the header shows that its writer quotes every cell.
    """
    if '"' not in line:
        return line
    other = f"[^{re.escape(separator)}\\n]"
    rest = f"{other}*" if separator == "\t" and not quotes_all else f" *(?! ){other}+"
    own = rf' *"(?:(?!"){other})+"(?!"){rest}'
    cells = re.compile(rf'(?P<own>{own})| *"(?:[^"]|"")*+"?|{other}+')
    return cells.sub(lambda cell: '"' + cell[0].strip(" ").replace('"', '""') + '"' if cell["own"] else cell[0], line)


def _header(lines: list[str], keys: tuple[str, ...], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, start=1):
        for separator in SEPARATORS:
            names = list(
                map(_column, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
            )
            if sum(map(bool, names)) > 1 and set(names) & set(keys):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise DataError(f"{path}, line {number}: two columns are called {twice[0]}")
                return number, separator, names
    raise DataError(f"{path}: no header with {keys[0]} and another column")


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())
