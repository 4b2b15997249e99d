"""Runs as reports and comparisons read them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from launchers.run_folder import RunFolder
from launchers.slurm.job import Job
from recipes.api.recipe import Recipe
from recipes.files.paths import absolute
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.features.recording import past_warm_up

FINISHED = ("succeeded",)
MOST_DEPTH = 3  # a log folder, a sweep in it, and a cell in that


@dataclass(frozen=True)
class Run:
    path: Path
    state: str
    error: str | None = None
    recipe: Recipe | None = None  # None if the folder is unreadable
    label: dict[str, Any] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    effective: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def group(self) -> str:
        """The name that it shares with its repeats."""
        return self.label.get("name") or self.path.name

    @property
    def name(self) -> str:
        return self.group + (f" #{self.label['repeat']}" if "repeat" in self.label else "")

    @property
    def timed(self) -> list[dict[str, Any]]:
        """The steps past warm-up that no profiler slowed."""
        profiled = self.recipe.records.profiled_steps(self.recipe.training.max_steps) if self.recipe else ()
        return [step for step in past_warm_up(self.steps) if step["step"] not in profiled and step.get("seconds")]

    @property
    def device(self) -> str | None:
        name = self.effective.get("device") or (self.recipe.hardware.gpu if self.recipe else None)
        return "CPU" if name == "cpu" else name


def read_run(folder: RunFolder) -> Run:
    """Read a run folder. One that cannot be read gives a run in the state "unreadable", so that it hides no other."""
    try:
        if folder.is_emulated:
            return Run(folder.path, "emulated", "it ran on an emulated GPU, which measures nothing", folder.recipe())
        job = None if (folder.path / "result.json").exists() else Job.of(folder)
        result = job.result() if job else folder.result()
        return Run(
            folder.path,
            result["state"],
            result["error"] and result["error"]["message"],
            folder.recipe(),
            folder.label(),
            [step for step in folder.steps() if "loss" in step],
            result["effective"] or {},
            folder.environment() or {},
        )
    except RecipeError as error:
        return Run(folder.path, "unreadable", error.faults[0].message)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return Run(folder.path, "unreadable", f"{type(error).__name__}: {error}")


def find_runs(paths: Iterable[str | Path]) -> list[Run]:
    """Read the runs at these paths. Each path is a run folder, or a folder with some below it."""
    found: dict[Path, None] = {}
    for path in paths:
        below = list(_folders(absolute(path), MOST_DEPTH))
        if not below:
            raise refusal("run", f"{path} is not a run folder, and holds none", "name the folder that a launch printed")
        found |= dict.fromkeys(below)
    # A folder's name orders runs only to the second.
    beside = groupby((read_run(RunFolder(path)) for path in found), key=lambda run: run.path.parent)
    return [run for _, runs in beside for run in sorted(runs, key=lambda run: run.label.get("repeat", 0))]


def _folders(path: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(path / "plan.json"):
        yield path
    elif depth and os.path.isdir(path) and os.access(path, os.R_OK):
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and not os.path.exists(child / "work.json"):  # which is not training
                yield from _folders(child, depth - 1)
