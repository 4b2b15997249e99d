"""A sweep from its checked cells to its results."""

import shlex
from dataclasses import asdict
from typing import Any

from perf_scripts.planning.parser import Command
from perf_scripts.results.comparison import Comparison, Side, compare, differing
from perf_scripts.results.figures import figures_of
from perf_scripts.results.inference import CONFIDENCE, require_scipy
from perf_scripts.results.runs import FINISHED
from perf_scripts.results.text import aligned, printable
from perf_scripts.sweeps.cells import Cell, Checked
from perf_scripts.sweeps.folder import SweepFolder
from perf_scripts.sweeps.running import run_missing
from perf_scripts.terminal import display
from recipes.resolving.rehearsal import not_exercised
from recipes.spec.devices import size
from recipes.spec.faults import RecipeError, plural, refusal, table
from recipes.spec.options import as_typed
from recipes.stored.plans import plan_as_json


def run_sweep(checked: Checked, repeats: int, command: Command, report: dict[str, Any]) -> SweepFolder | None:
    """Shows the cells, and runs them. Returns their folder once there are results in it."""
    if command.show_samples is not None:
        raise refusal("usage", "--show-samples is for one plan", "drop --show-samples")
    if command.trace:
        raise refusal("usage", "--trace is for one plan", "drop --trace, or trace each setting by itself")
    cells = checked.cells
    report |= {"repeats": repeats, "cells": [_as_json(cell) for cell in cells], "dropped": checked.dropped_as_json()}
    if not cells:
        raise RecipeError(list(dict.fromkeys(fault for faults in checked.dropped.values() for fault in faults))[:20])
    warnings = list(dict.fromkeys(warning for cell in cells for warning in cell.verdict.warnings))
    report["warnings"] = [warning.as_json() for warning in warnings]
    print(_overview(checked, repeats), end="\n\n")
    if warnings:
        print(f"{plural(len(warnings), 'warning')}\n{table(warnings)}\n")
    if command.show_settings:
        print("".join(f"{printable(cell.name)}: {display.settings(cell.verdict.recipe)}\n\n" for cell in cells), end="")
    if command.dry_run:
        print("nothing was submitted (--dry-run)")
        return None
    require_scipy()
    sweep = SweepFolder.find_or_create(checked, command.fresh)
    report["sweep_dir"] = str(sweep.path)
    with sweep.held():
        print(f"the runs are in {sweep.path}", flush=True)
        try:
            report["state"] = run_missing(sweep, repeats)
        finally:
            for cell, shown in zip(cells, report["cells"], strict=True):
                runs = [
                    asdict(figures_of(run)) | {"losses": [s["loss"] for s in run.steps]} for run in sweep.runs(cell)
                ]
                shown |= {"folder": str(sweep.of(cell)), "runs": runs}
    if report["state"] == "submitted":
        return None
    print(f"\nfor tables and plots: megarecipes report {shlex.quote(str(sweep.path))} -o report.html\n")
    return sweep


def sides_of(sweep: SweepFolder) -> dict[Cell, Side]:
    """A side for each cell that has a finished, timed run."""
    runs = {cell: sweep.runs(cell) for cell in sweep.cells}
    timed = (cell for cell in runs if any(run.state in FINISHED and run.timed for run in runs[cell]))
    return {cell: Side.of(cell.name, runs[cell]) for cell in timed}


def show_results(sweep: SweepFolder, report: dict[str, Any]) -> None:
    """Print each cell against the first of its model.

    The intervals widen with their number, so that all hold together.
    """
    sides = sides_of(sweep)
    firsts: dict[tuple[str, str], Side] = {}
    for side in sides.values():
        firsts.setdefault((side.recipe.family, side.recipe.model), side)
    confidence = 1 - (1 - CONFIDENCE) / max(len(sides) - len(firsts), 1)
    rows = [["cell", "runs", "device", "s/step", "memory", "time for a sample", "verdict", "losses"]]
    for cell, shown in zip(sweep.cells, report["cells"], strict=True):
        if cell not in sides:
            rows.append([cell.name, "0", *["-"] * 4, "no run finished past warm-up", ""])
            continue
        side = sides[cell]
        first = firsts[side.recipe.family, side.recipe.model]
        found = None if side is first else compare(first, side, confidence=confidence)
        shown["comparison"] = found and found.as_json()
        memory = size(side.peak_bytes) if side.peak_bytes else "-"
        figures = [str(len(side.runs)), str(side.runs[0].device), f"{side.step_seconds:.4g}", memory]
        rows.append([cell.name, *figures, *(_judged(found) if found else ["1", "baseline", ""])])
    losses = [sides[cell].val_loss if cell in sides else None for cell in sweep.cells]
    if any(losses):
        column = ["validation loss", *(f"{loss:.4f}" if loss else "-" for loss in losses)]
        rows = [[*row, text] for row, text in zip(rows, column, strict=True)]
    print("\n".join(aligned(rows, right=(1, 3, 4))))


def _judged(found: Comparison) -> list[str]:
    losses = {True: "agree", False: "DIFFER", None: "not comparable"}[found.losses_agree]
    assumed = " (noise assumed)" if len(found.a.runs) == len(found.b.runs) == 1 else ""
    return [f"{found.ratio.value:.3f} ({found.interval})", found.ratio.verdict + assumed, losses]


def _overview(checked: Checked, repeats: int) -> str:
    rows, first = [], checked.cells[0].verdict.recipe
    for cell in checked.cells:
        recipe, notes = cell.verdict.recipe, [f"same plan as {name}" for name in cell.same_as]
        if (recipe.family, recipe.model) != (first.family, first.model):
            first = recipe
        # What a varied flag drags along is measured with it.
        moved = [name for name in differing(first.settings, recipe.settings) if name not in cell.settings]
        implied = [as_typed(name, recipe.settings[name]) for name in moved if not recipe.was_given(name)]
        if implied:
            notes.insert(0, f"also {' '.join(implied)}")
        what = f"{recipe.family} {recipe.model} on {recipe.hardware}"
        rows.append([cell.name, what, f"estimated {size(recipe.estimate().peak_bytes)}", "; ".join(notes)])
    lines = [f"{plural(len(rows), 'cell')}, {plural(repeats, 'run')} of each", *aligned(rows, indent="  ")]
    on_cpu = (cell.verdict for cell in checked.cells if cell.verdict.recipe.hardware.is_cpu)
    left_out = dict.fromkeys(what for each in on_cpu for what in not_exercised(each.rehearsed or each.recipe))
    lines += [f"  not exercised on CPU ranks: {what}" for what in left_out]
    lines += [f"\ndropped {printable(name)}\n{table(faults)}" for name, faults in checked.dropped.items()]
    return "\n".join(lines)


def _as_json(cell: Cell) -> dict[str, Any]:
    found = {"name": cell.name, "settings": cell.settings, "same_as": cell.same_as, "sbatch": cell.verdict.sbatch}
    return found | {"plan": plan_as_json(cell.verdict.recipe), "estimate": asdict(cell.verdict.recipe.estimate())}
