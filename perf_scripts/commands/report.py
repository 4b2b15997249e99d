"""tabulate and plot what runs measured"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from perf_scripts.planning.parser import Parser
from perf_scripts.results import tables
from perf_scripts.results.figures import figures_of
from perf_scripts.results.page import as_html
from perf_scripts.results.runs import find_runs
from recipes.files.atomic import write_bytes
from recipes.spec.faults import refusal

TABLES = {
    "table": tables.as_terminal,
    "markdown": tables.as_markdown,
    "csv": tables.as_csv,
    "json": tables.as_json,
    "latex": tables.as_latex,
}
FORMATS = [*TABLES, "html"]
SHORT = {"md": "markdown", "tex": "latex", "htm": "html", "terminal": "table"}


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser("report", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of them such as a sweep's")
    parser.add_argument(
        "--format", type=_format, choices=FORMATS, help="when unset, that of --output's suffix, or table"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write it there, and not to stdout")
    parsed = parser.parse_intermixed_args(arguments)
    output = Path(os.path.expanduser(parsed.output)) if parsed.output else None
    chosen = parsed.format or (_format(output.suffix[1:]) if output else "table")
    runs = find_runs(parsed.runs)
    figures = [figures_of(run) for run in runs]
    text = as_html(runs, figures) if chosen == "html" else TABLES.get(chosen, tables.as_terminal)(figures)
    report["runs"] = [asdict(each) for each in figures]
    if output:
        _write(output, text)
    print(f"wrote {output}\n" if output else text, end="")


def _write(path: Path, text: str) -> None:
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(text.encode())
        else:
            write_bytes(path.resolve(), text.encode())
    except OSError as error:
        raise refusal("output", f"cannot write {path}: {error.strerror}", "name a file in a folder of yours") from None


def _format(word: str) -> str:
    return SHORT.get(word.lower(), word.lower())
