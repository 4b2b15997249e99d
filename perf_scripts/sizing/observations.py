"""Measured peaks, from run folders or from a scaling file of milabench's."""

import contextlib
import re
from pathlib import Path
from typing import Any

from launchers.run_folder import RunFolder
from perf_scripts.sizing.fit import Reading
from recipes.api.recipe import Recipe
from recipes.estimate.state import gradient_bytes
from recipes.spec.faults import RecipeError, did_you_mean, refusal, shown, some
from recipes.spec.yaml import plain_key, read_yaml

MOST_READINGS = 1000
MOST_VALUES = 100_000
# The parts of a plan that decide how much memory a sample takes.
SHAPING = ("architecture", "hardware", "parallelism", "sharding", "kernels", "memory", "tuning", "data")


def parse_bytes(text: object, what: str) -> float:
    found = re.fullmatch(r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(\.\d*)?\s*([kmgt]?)(i?)b", str(text).strip().lower())
    if not found:
        raise refusal("value", f"{what} is {shown(text)}, not a size with its unit", "write it as 24000MiB or 80GB")
    whole, fraction, prefix, binary = found.groups()
    return float(whole.replace(",", "") + (fraction or "")) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")


def readings_in(path: Path, name: str | None, like: Recipe | None = None) -> list[Reading]:
    """The readings in a scaling file or a folder of runs.

    `name` chooses a series of a file, or a preset among runs. Runs count if their plan is `like` this one.
    """
    return from_runs(path, name, like) if path.is_dir() else _from_file(path, name)


def from_runs(folder: Path, model: str | None, like: Recipe | None) -> list[Reading]:
    """The peaks of the runs whose plan is `like` this one, newest first.

    Without `like`, the newest run sets the plan.
    """
    readings = []
    for plan in sorted(folder.glob("*/plan.json"), reverse=True):
        run = RunFolder(plan.parent)
        with contextlib.suppress(RecipeError, OSError, ValueError, KeyError):  # a broken run measured nothing
            if run.is_emulated:
                continue
            recipe, peak = run.recipe(), (run.result()["effective"] or {})["peak_bytes"]
            like = like or (recipe if model in (None, recipe.model) else None)
            if like and _shape(recipe) == _shape(like):
                readings.append(Reading(recipe.batch.micro_batch_size, peak))
    return readings[:MOST_READINGS]


def _shape(recipe: Recipe) -> list[object]:
    return [recipe.training.precision, gradient_bytes(recipe), *(getattr(recipe, part) for part in SHAPING)]


def _from_file(path: Path, name: str | None) -> list[Reading]:
    entries = {key: _plain(entry).get("observations") for key, entry in read_yaml(path, MOST_VALUES).items()}
    series = {key.strip().lower(): listed for key, listed in entries.items() if isinstance(listed, list)}
    if not series:
        fix = "write `NAME: {observations: [{batch_size: 8, memory: 1200 MiB}, ...]}`"
        raise refusal("observations", f"{path} has no observations", fix)
    chosen = name.strip().lower() if name else next(iter(series)) if len(series) == 1 else ""
    if chosen not in series:
        problem = f"has no series {shown(name)}" if name else "has several series"
        fix = did_you_mean(chosen, series, f"give --name one of {some(list(series))}")
        raise refusal("observations", f"{path} {problem}", fix)
    if len(series[chosen]) > MOST_READINGS:
        raise refusal("observations", f"{chosen} has over {MOST_READINGS:,} readings", "keep the newest")
    return [_reading(_plain(each), f"{path.name}, {chosen}, reading {n}") for n, each in enumerate(series[chosen], 1)]


def _plain(entry: Any) -> dict[str, Any]:
    return {plain_key(key): value for key, value in entry.items()} if isinstance(entry, dict) else {}


def _reading(entry: dict[str, Any], place: str) -> Reading:
    if not (found := re.fullmatch(r"([1-9]\d{0,8})(\.0*)?", str(entry.get("batch_size")).strip())):
        message = f"{place}: batch_size is {shown(entry.get('batch_size'))}"
        raise refusal("observations", message, "give each reading a batch_size of 1 or more")
    return Reading(int(found[1]), parse_bytes(entry.get("memory"), f"{place}: memory"))
