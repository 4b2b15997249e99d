"""Each GPU run's measured peak beside its estimate, kept by site in the user's cache.

A launch notes the estimate and the run folder, since a job may end long after it. Whoever looks next adds the peak.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launchers.run_folder import RunFolder
from launchers.slurm.cluster import Cluster
from recipes.api.recipe import Recipe
from recipes.files.atomic import write_json
from recipes.files.paths import cache_home
from recipes.spec.accelerators import is_emulated

VERSION = 1
MOST_KEPT = 50  # for each site


def note_launch(recipe: Recipe, folder: RunFolder, cluster: Cluster | None) -> None:
    """Runs whose memory the estimate does not describe are left out, and so are emulated ones."""
    if recipe.hardware.is_cpu or recipe.custom.customize or folder.work() or is_emulated():
        return
    home = _home(recipe, cluster)
    record = {"version": VERSION, "run_dir": str(folder.path), "model": recipe.model}
    with contextlib.suppress(OSError):  # a cache that cannot be written must not stop a run
        home.mkdir(parents=True, exist_ok=True)
        write_json(home / f"{folder.path.name}.json", record | {"estimated_bytes": recipe.estimate().peak_bytes})
        for old in _files(home)[MOST_KEPT:]:
            old.unlink()


def earlier_peaks(recipe: Recipe, cluster: Cluster | None) -> list[dict[str, Any]]:
    """The `run_dir`, `model`, `estimated_bytes` and `measured_bytes` of runs on this GPU here, newest first."""
    return [] if recipe.hardware.is_cpu else [*filter(None, map(_measured, _files(_home(recipe, cluster))))]


def _measured(file: Path) -> dict[str, Any] | None:
    """None for a run that has measured nothing yet, and for a record that is damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(file.read_bytes())
        if record["version"] != VERSION:
            return None
        if "measured_bytes" not in record:
            result = Path(record["run_dir"], "result.json")
            record["measured_bytes"] = json.loads(result.read_bytes())["effective"]["peak_bytes"]
            with contextlib.suppress(OSError):
                write_json(file, record)  # so that it outlives the run folder
        if min(record["measured_bytes"], record["estimated_bytes"]) > 0:
            return {name: record[name] for name in ("run_dir", "model", "estimated_bytes", "measured_bytes")}
    return None


def _files(home: Path) -> list[Path]:
    """A run folder's name starts with its time."""
    return sorted(home.glob("[!.]*.json"), reverse=True) if os.path.isdir(home) else []


def _home(recipe: Recipe, cluster: Cluster | None) -> Path:
    site = f"{(cluster.host or 'slurm') if cluster else 'local'}-{recipe.hardware.gpu}"
    return cache_home() / "peaks" / quote(site, safe="")[:200]
