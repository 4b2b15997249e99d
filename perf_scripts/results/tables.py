"""A report as a table, in each format but HTML."""

import csv
import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from perf_scripts.results.figures import Figures
from perf_scripts.results.text import aligned, for_csv, for_latex, for_markdown, printable
from recipes.spec.devices import size

VERSION = 1  # of the JSON and the CSV
CPU_NOTE = "CPU ranks say nothing of a GPU's speed, and their memory includes Python and its libraries."


def digits(value: float) -> str:
    """Format a number with three significant digits and no exponent."""
    return (
        f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 9)}f}"
        if 0 < abs(value) < 1e15
        else f"{value:g}"
    )


# Each heading, with its figure and how that is shown. Those of text come first.
TEXT_COLUMNS = 4
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "run": ("name", str),
    "state": ("state", str),
    "model": ("model", str),
    "device": ("device", str),
    "ranks": ("ranks", str),
    "steps": ("steps", str),
    "s/step": ("step_seconds", digits),
    "spread": ("step_spread_seconds", digits),
    "slowest rank": ("slowest_rank_seconds", digits),
    "samples/s": ("samples_per_second", digits),
    "tokens/s": ("tokens_per_second", digits),
    "TFLOP/s": ("tflops_per_device", digits),
    "of peak": ("utilization", "{:.1%}".format),
    "data wait": ("data_wait", "{:.1%}".format),
    "memory": ("peak_bytes", size),
    "predicted": ("predicted_peak_bytes", size),
    "watts": ("watts_per_device", digits),
    "loss": ("loss", "{:.4f}".format),
    "val loss": ("val_loss", "{:.4f}".format),
    "grad norm": ("grad_norm", digits),
}


@dataclass(frozen=True)
class Table:
    """Figures as text for people to read. A column that no run has a figure for is left out."""

    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, runs: Sequence[Figures]) -> "Table":
        kept = {
            heading: (name, show)
            for place, (heading, (name, show)) in enumerate(COLUMNS.items())
            if place < TEXT_COLUMNS or any(getattr(run, name) is not None for run in runs)
        }
        rows = [["-" if (v := getattr(run, name)) is None else show(v) for name, show in kept.values()] for run in runs]
        notes = [f"{run.name} ({run.state}): {run.error[:300]}" for run in runs if run.error]
        if any(run.device == "CPU" for run in runs):
            notes.append(CPU_NOTE)
        return cls(list(kept), rows, notes)


def as_terminal(runs: Sequence[Figures]) -> str:
    table = Table.of(runs)
    lines = aligned([table.header, *table.rows], right=range(TEXT_COLUMNS, len(COLUMNS)))
    notes = ["", *map(printable, table.notes)] if table.notes else []
    return "\n".join([*lines, *notes]) + "\n"


def as_markdown(runs: Sequence[Figures]) -> str:
    table = Table.of(runs)
    rule = ["---"] * TEXT_COLUMNS + ["---:"] * (len(table.header) - TEXT_COLUMNS)
    lines = [f"| {' | '.join(row)} |" for row in (table.header, rule, *([*map(for_markdown, r)] for r in table.rows))]
    return "\n".join([*lines, *(f"\nNote: {for_markdown(note)}" for note in table.notes)]) + "\n"


def as_latex(runs: Sequence[Figures]) -> str:
    """The table as a whole LaTeX document, on a page as wide as it is."""
    table = Table.of(runs)
    header, *rows = (" & ".join(map(for_latex, row)) + r" \\" for row in (table.header, *table.rows))
    letters = sum(max(map(len, column)) + 3 for column in zip(table.header, *table.rows, strict=True))
    lines = [
        r"\documentclass{article}",
        rf"\usepackage[paperwidth={min(2 * letters + 20, 5000)}mm,paperheight=210mm,margin=10mm]{{geometry}}",
        r"\usepackage{longtable}",
        r"\begin{document}",
        r"\begin{longtable}{" + "l" * TEXT_COLUMNS + "r" * (len(table.header) - TEXT_COLUMNS) + "}",
        header + r" \hline\endhead",
        *rows,
        r"\end{longtable}",
        *(rf"\par\noindent {for_latex(note)}" for note in table.notes),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(runs: Sequence[Figures]) -> str:
    def cell(value: object) -> object:
        return (
            for_csv(value)
            if isinstance(value, str)
            else " ".join(map(str, value))
            if isinstance(value, list)
            else value
        )

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*(each.name for each in fields(Figures)), "version"])
    writer.writerows([*map(cell, vars(run).values()), VERSION] for run in runs)
    return text.getvalue()


def as_json(runs: Sequence[Figures]) -> str:
    return json.dumps({"version": VERSION, "runs": [asdict(run) for run in runs]}, indent=2) + "\n"
