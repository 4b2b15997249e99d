"""Users' text, made to stay text in each format."""

import re
import unicodedata
from collections.abc import Container, Iterator, Sequence

LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*`"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': "''"}
# Grave, acute, circumflex, tilde and diaeresis, which LaTeX's default fonts have.
ACCENTED = re.compile("[A-Za-z][\u0300-\u0303\u0308]")


def printable(text: str) -> str:
    """The text on one line, with control characters and what UTF-8 cannot hold escaped."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def for_csv(text: str) -> str:
    """The text as a CSV cell, with an apostrophe in front if a spreadsheet would take it for a formula."""
    return printable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)


def for_markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def for_latex(text: str) -> str:
    """The text escaped for LaTeX. A character that pdflatex has no glyph for is written as its code."""

    def plain(char: str) -> str:
        is_known = char.isascii() or (ord(char) < 256 and ACCENTED.fullmatch(unicodedata.normalize("NFD", char)))
        return LATEX.get(char, char) if is_known else f"(U+{ord(char):04X})"

    return re.sub("-(?=-)", "-{}", "".join(map(plain, printable(text))))


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = (), indent: str = "") -> Iterator[str]:
    """The lines of a table for the terminal."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(row))
        yield (indent + "  ".join(padded)).rstrip()
