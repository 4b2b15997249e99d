"""A report as one HTML page that loads nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

from launchers.run_folder import validation_in
from perf_scripts.results.figures import Figures
from perf_scripts.results.gallery import gallery
from perf_scripts.results.plots import Bars, Line, bar_plot, line_plot, text
from perf_scripts.results.runs import FINISHED, Run
from perf_scripts.results.tables import TEXT_COLUMNS, Table
from recipes.spec.devices import size
from recipes.spec.faults import plural
from recipes.spec.options import as_typed

MOST_PLOTTED = 48
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8064c8", "#808080")
STYLE = f"""
:root {{ color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }}
body {{ margin: 1.5rem auto; padding: 0 1rem; max-width: 84rem }}
h1 {{ font-size: 1.4rem }} h2 {{ font-size: 1.05rem; margin: 1.2rem 0 .4rem }}
.scroll {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25rem .45rem; text-align: right; border-bottom: 1px solid #8884 }}
td {{ white-space: pre }}
tr > :nth-child(-n+{TEXT_COLUMNS}) {{ text-align: left }}
.samples :is(th, td) {{ text-align: left; vertical-align: top; white-space: pre-wrap }}
.samples video {{ max-width: 24rem }}
.incomplete {{ background: #d55e0026 }}
.plots {{ display: grid; gap: 0 2rem; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)) }}
.legend {{ display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; padding: 0; list-style: none }}
.legend i {{ display: inline-block; width: .8em; height: .8em; margin-right: .4em }}
.scroll svg {{ min-width: 50rem }}
svg text {{ fill: currentColor; font-size: 12px }}
polyline {{ fill: none; stroke-width: 1.6; stroke-linecap: round; stroke-linejoin: round; opacity: .85 }}
.dashed {{ stroke-dasharray: 6 5; stroke-width: 2.4 }}
polyline:hover {{ stroke-width: 3.5 }}
.grid {{ stroke: #8884 }} .predicted {{ opacity: .4 }}
"""


def as_html(runs: Sequence[Run], figures: Sequence[Figures]) -> str:
    table = Table.of(figures)
    header = "".join(f'<th scope="col">{heading}</th>' for heading in table.header)
    rows = [
        ("<tr>" if run.state in FINISHED else '<tr class="incomplete">')
        + "".join(f"<td>{text(cell)}</td>" for cell in row)
        + "</tr>"
        for run, row in zip(runs, table.rows, strict=True)
    ]
    notes = list(table.notes)
    if len(runs) > MOST_PLOTTED:
        notes.append(f"The plots show the first {MOST_PLOTTED} runs.")
    title = f"megarecipes: {plural(len(runs), 'run')}"
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>",
        f'<div class="scroll"><table>\n<thead><tr>{header}</tr></thead>',
        *rows,
        "</table></div>",
        *(f"<p>{text(note)}</p>" for note in notes),
        *_plots(runs[:MOST_PLOTTED], figures[:MOST_PLOTTED]),
        *(part for run in runs[:MOST_PLOTTED] for part in gallery(run)),
        *_settings(runs[:MOST_PLOTTED]),
        "</html>",
    ]
    return "\n".join(parts) + "\n"


def _settings(runs: Sequence[Run]) -> list[str]:
    """For each group of runs, the options that are not their plain defaults."""
    parts = ["<h2>Settings</h2>"]
    for name, recipe in {run.group: run.recipe for run in runs if run.recipe}.items():
        flags = " ".join(as_typed(option, value) for option, value in recipe.changed(lambda _: True).items())
        line = f"{recipe.family} --model {recipe.model} {flags}"
        parts.append(f"<details><summary>{text(name)}</summary><code>{text(line)}</code></details>")
    return parts


def _plots(runs: Sequence[Run], figures: Sequence[Figures]) -> list[str]:
    colours = dict(zip(dict.fromkeys(run.group for run in runs), cycle(COLOURS)))
    legend = "".join(f'<li><i style="background: {colour}"></i>{text(name)}</li>' for name, colour in colours.items())
    devices = text(", ".join(dict.fromkeys(run.device for run in runs if run.device)))

    def lines(key: str, steps: Callable[[Run], list] = lambda run: run.steps) -> list[Line]:
        points = ([(step["step"], step[key]) for step in steps(run) if step.get(key) is not None] for run in runs)
        return [Line(run.name, colours[run.group], each) for run, each in zip(runs, points, strict=True)]

    validated = [
        replace(line, name=f"{line.name}, validation", is_dashed=True)
        for line in lines("loss", lambda run: validation_in(run.steps))
        if line.points
    ]
    plots = {
        "Loss" + (": training solid, validation dashed" if validated else ""): line_plot(
            "loss", lines("loss") + validated
        ),
        "Learning rate": line_plot("learning rate", lines("lr"), from_zero=True),
        "Gradient norm": line_plot("gradient norm", lines("grad_norm"), from_zero=True),
        f"Step time past warm-up, in seconds ({devices})": line_plot(
            "step time", lines("seconds", lambda run: run.timed), from_zero=True
        ),
    }
    fullest: dict[tuple[str, int], Bars] = {}  # of each group's repeats
    for run, found in sorted(zip(runs, figures, strict=True), key=lambda pair: pair[1].peak_bytes or 0):
        if predicted := found.predicted_peak_bytes:
            fullest[run.group, predicted] = Bars(run.group, colours[run.group], found.peak_bytes, predicted)
    bars = sorted(fullest.values(), key=lambda bar: list(colours).index(bar.name))
    return [
        f'<ul class="legend">{legend}</ul>\n<div class="plots">',
        *(f"<section><h2>{title}</h2>{plot}</section>" for title, plot in plots.items()),
        "</div>",
        f"<h2>Peak memory of the fullest rank ({devices})</h2>",
        f'<div class="scroll">{bar_plot("peak memory", bars, size)}</div>',
    ]
