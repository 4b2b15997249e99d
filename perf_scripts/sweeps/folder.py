"""A sweep's folder: sweep.json, and for each cell a folder of its runs. The same sweep finds it again."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import launchers
import recipes
from launchers.environment import describe
from launchers.peaks import note_launch
from launchers.run_folder import RunFolder
from launchers.slurm.login import Login
from launchers.slurm.mounts import input_paths
from perf_scripts.planning.verdict import Verdict
from perf_scripts.results.runs import Run, find_runs
from perf_scripts.sweeps.cells import Cell, Checked
from recipes.checks.downloads import downloads
from recipes.files.atomic import write_json
from recipes.files.paths import absolute
from recipes.spec.data import Conversations
from recipes.spec.faults import refusal
from recipes.stored.hub import Repository
from recipes.stored.plans import plan_as_json

VERSION = 1
# How a job waits and who pays for it change no measurement, so a sweep may go on with others.
QUEUEING = ("detach", "time_limit", "account", "qos", "reservation", "job_name", "sbatch")


@dataclass(frozen=True)
class SweepFolder:
    path: Path
    cells: list[Cell]

    @classmethod
    def find_or_create(cls, checked: Checked, fresh: bool) -> "SweepFolder":
        log_dir = absolute(checked.cells[0].verdict.launch.log_dir)
        suffix = f"sweep-{_identity(checked.cells)}"
        if not fresh and (earlier := sorted(log_dir.glob(f"*-{suffix}/sweep.json"))):
            return cls(earlier[-1].parent, checked.cells)
        while os.path.exists(path := log_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{suffix}"):
            time.sleep(0.2)
        folder = cls(path, checked.cells)
        cells = [
            {"name": cell.name, "settings": cell.settings, "same_as": cell.same_as, "folder": folder.of(cell).name}
            for cell in checked.cells
        ]
        content = {"version": VERSION, "cells": cells, "dropped": checked.dropped_as_json()}
        try:
            path.mkdir(parents=True, exist_ok=True)
            write_json(path / "sweep.json", content)
        except OSError as error:
            message = f"cannot create a sweep's folder in {log_dir}: {error.strerror}"
            raise refusal("log-dir", message, "give --log-dir a folder that you can write to") from None
        return folder

    def of(self, cell: Cell) -> Path:
        place = str(self.cells.index(cell) + 1).zfill(len(str(len(self.cells))))
        return self.path / f"{place}-{re.sub(r'[^A-Za-z0-9.=-]+', '_', cell.name)[:80]}"

    def runs(self, cell: Cell) -> list[Run]:
        return find_runs(sorted(plan.parent for plan in self.of(cell).glob("*/plan.json")))

    def new_run(self, cell: Cell, repeat: int) -> RunFolder:
        folder = RunFolder.for_checked(cell.verdict.recipe, self.of(cell))
        folder.save_label({"name": cell.name, "sweep": self.path.name, "repeat": repeat})
        note_launch(cell.verdict.recipe, folder, cell.verdict.cluster)
        return folder

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with open(self.path / "sweep.json", "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # any other is from a file system without locks
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise refusal("sweep", f"another command is running {self.path}", "wait for it to end") from None
            yield


def _identity(cells: list[Cell]) -> str:
    """A hash of the plans, inputs, code, packages and variables. A sweep goes on only while all are the same."""
    here, facts = describe(), []
    for cell in cells:
        cluster = asdict(cell.verdict.cluster) if cell.verdict.cluster else {}
        where = {name: value for name, value in cluster.items() if name not in QUEUEING}
        where["overlay"] = cell.verdict.launch.overlay
        facts.append(
            [cell.name, plan_as_json(cell.verdict.recipe) | {"origins": None}, cell.verdict.launch.variables, where]
        )
    digest = hashlib.sha256(json.dumps([VERSION, facts, here["packages"], here["variables"]]).encode())
    for inputs in dict.fromkeys(_inputs(cell.verdict) for cell in cells):
        digest.update(_state_of(*inputs).encode())
    for custom in (cell.verdict.recipe.custom for cell in cells):
        digest.update(custom.file.read_bytes() if custom.customize else b"")
    for package in (recipes, launchers):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:10]


def _inputs(verdict: Verdict) -> tuple[Login, tuple[str, ...], tuple[str, ...]]:
    """Where a cell's data, weights and tokenizer are; and the folders that hold its chats' images among other files."""
    recipe, login = verdict.recipe, verdict.cluster.login if verdict.cluster else Login()
    paths = [each + suffix for each in input_paths(recipe) for suffix in ("", ".bin", ".idx")]  # of a Megatron prefix
    paths += [str(Repository(each.name).cached_at / "refs") for each in downloads(recipe)]
    data = recipe.data
    has_images = isinstance(data, Conversations) and not data.image_folder and "vision" in recipe.architecture.towers
    beside = [os.path.dirname(each.path) for each in data.sources if has_images and not os.path.isdir(each.path)]
    return login, tuple(paths), tuple(beside)


def _state_of(login: Login, paths: tuple[str, ...], beside: tuple[str, ...]) -> str:
    """A hash of the files' names, sizes and times. It is taken where they are, which may be on the cluster."""
    searches = [(paths, ".*"), (beside, r".*\.(png|jpe?g|webp|bmp|gif|tiff?|mp4|mov|mkv|webm|avi)")]
    finds = [
        f"find -L {shlex.join(places)} -regextype posix-extended -name '*-sweep-??????????' -prune -o "
        f"-type f -iregex '{names}' -printf '%p %s %T@ %C@\\n';"
        for places, names in searches
        if places
    ]
    if not finds:
        return ""
    return login.run("sh", "-c", f"({' '.join(finds)}) | sort | sha256sum").stdout or os.urandom(8).hex()
