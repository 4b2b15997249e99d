"""What the terminal shows of a run that prepares a cache."""

import sys
from collections.abc import Callable
from shlex import quote
from typing import Any

from launchers.run_folder import RunFolder
from perf_scripts.terminal import outcome as summary
from recipes.spec.faults import plural

BAR = 30


def progress() -> Callable[[dict[str, Any]], None]:
    """A function that draws a progress bar. A terminal redraws it, and anything else gets a line whenever it grows."""
    first: dict[str, Any] = {}
    drawn = -1

    def show(step: dict[str, Any]) -> None:
        nonlocal first, drawn
        first, done, total = first or step, step["done"], step["samples"]
        line = f"  {'#' * (BAR * done // total):.<{BAR}}| {done:,}/{total:,} samples"
        if first["done"] < done < total:
            minutes = (total - done) * (step["time"] - first["time"]) / (done - first["done"]) / 60
            line += f", about {plural(round(minutes) or 1, 'minute')} left"
        if sys.stdout.isatty():
            print(f"\r{line}\033[K", end="\n" if done == total else "", flush=True)
        elif drawn != (drawn := BAR * done // total):
            print(line, flush=True)

    return show


def outcome(result: dict[str, Any], folder: RunFolder) -> str:
    title, out = result["state"], (folder.work() or {})["out"]
    for step in folder.steps()[-1:]:
        title += f" with {step['done']:,} of {plural(step['samples'], 'sample')} in {out}, {step['skipped']:,} skipped"
    if result["state"] == "succeeded":
        title += f"\n  {'to train':<15}--data {quote(out)}, with the same --model and data flags"
    elif result["state"] not in ("pending", "running", "unfinished"):
        title += f"\n  {'to go on':<15}run the same command again"
    return title + "\n" + summary.outcome(result, folder).partition("\n")[2]
