"""A run's checkpoints: `checkpoints/step-N`, with a safetensors file from each rank.

`checkpoint.json` is written last and removed first, so a folder that has it is complete.
"""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from recipes.files.atomic import write_json
from recipes.spec.accelerators import is_emulated
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.features.saving import ROTATED, Saving
from recipes.spec.plan import Plan
from recipes.stored.objects import Kinds, read_object
from recipes.stored.plans import plan_as_json, plan_from_json
from recipes.stored.weights import tensors_in

VERSION = 1
FOLDER, MANIFEST, INDEX = "checkpoints", "checkpoint.json", "index.json"
KINDS: Kinds = {"step": int, "position": int, "sizes": list, "plan": dict, "published": dict | None}
EARLIER = "copy it again, or name an earlier checkpoint's folder"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @classmethod
    def at(cls, run: Path, step: int) -> "Checkpoint":
        return cls(run / FOLDER / f"step-{step:06}")

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The checked content of checkpoint.json.

        Beside KINDS it may have a `val_loss`, the fingerprints of the `data` and of a `base` that it leaves out, the id
        of a `wandb` run, and the `earlier_best` checkpoint of the run that was resumed, as a path from this one.
        """
        manifest = read_object(self.path / MANIFEST, KINDS, "checkpoint", EARLIER, VERSION)
        if manifest.get("emulated") and not is_emulated():
            message = f"{self.path} was saved on an emulated GPU, and its weights mean nothing"
            raise refusal("checkpoint", message, "name a run that trained on GPUs or CPU ranks")
        for rank, size in enumerate(manifest["sizes"]):
            file = self.file(rank)
            if (found := file.stat().st_size if file.is_file() else 0) != size:
                raise refusal("checkpoint", f"{file} has {found:,} of its {size:,} bytes", EARLIER)
        self.holders  # noqa: B018  so that a damaged index is found before launch
        return manifest

    @cached_property
    def holders(self) -> dict[str, list[int]]:
        """The ranks whose files hold a part of each tensor."""
        return read_object(self.path / INDEX, {}, "checkpoint", EARLIER)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def number(self) -> int:
        """The step by its folder's name, which a damaged manifest does not hide."""
        return int(self.path.name.removeprefix("step-"))

    @property
    def earlier_best(self) -> "Checkpoint | None":
        path = self.manifest.get("earlier_best")
        return Checkpoint(Path(os.path.normpath(self.path / path))) if isinstance(path, str) else None

    @cached_property
    def plan(self) -> Plan:
        return plan_from_json(self.manifest["plan"], self.path / MANIFEST)

    @property
    def is_final(self) -> bool:
        """Whether its plan ends here."""
        return self.step in (self.plan.saving.stop_after, self.plan.training.max_steps)

    @property
    def is_complete(self) -> bool:
        return os.path.isfile(self.path / MANIFEST)

    def file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.safetensors"

    def complete(self, plan: Plan, **details: Any) -> None:
        """Write the index and the manifest, once every rank's file is there.

        The index spares a reader from opening them all.
        """
        files = [self.file(rank) for rank in range(plan.hardware.num_gpus)]
        holders: dict[str, list[int]] = {}
        for rank, file in enumerate(files):
            for name in dict.fromkeys(key.partition("@")[0] for key in tensors_in(file)):
                holders.setdefault(name, []).append(rank)
        write_json(self.path / INDEX, holders)
        sizes = [file.stat().st_size for file in files]
        details |= {"emulated": True} if is_emulated() else {}
        write_json(self.path / MANIFEST, {"version": VERSION, **details, "sizes": sizes, "plan": plan_as_json(plan)})

    def remove(self) -> None:
        (self.path / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)


def checkpoints_of(run: Path) -> list[Checkpoint]:
    """The run's checkpoints, complete or not, oldest first."""
    numbered = [path for path in run.glob(f"{FOLDER}/step-*") if re.fullmatch(r"step-\d+", path.name, re.ASCII)]
    return sorted(map(Checkpoint, numbered), key=lambda each: each.number)


def last_checkpoint(path: str | Path) -> Checkpoint | None:
    """A run folder's last complete checkpoint; or the one that `path` is."""
    candidates = [*checkpoints_of(Path(path)), Checkpoint(Path(path))]
    return next((checkpoint for checkpoint in reversed(candidates) if checkpoint.is_complete), None)


def best_checkpoint(run: Path) -> Checkpoint | None:
    """The complete checkpoint with the lowest validation loss, if any has one. It may be of a run that was resumed."""
    last = last_checkpoint(run)
    with contextlib.suppress(RecipeError):
        return best_of([*checkpoints_of(run), *filter(None, [last and last.earlier_best])])
    return None


def best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    validated = []
    for each in checkpoints:
        with contextlib.suppress(RecipeError):
            validated += [each] if each.is_complete and each.manifest.get("val_loss") is not None else []
    return min(validated, key=lambda each: each.manifest["val_loss"], default=None)


def outdated(run: Path, saving: Saving) -> list[Checkpoint]:
    """The complete checkpoints that a run no longer keeps."""
    complete = [each for each in checkpoints_of(run) if each.is_complete]
    best = best_checkpoint(run) if saving.keep_best else None
    every = None if saving.keep_last else saving.save_every
    older = complete[: -(saving.keep_last or ROTATED)]
    return [each for each in older if each != best and not (every and each.number % every == 0)]


def required_checkpoint(path: str | Path) -> Checkpoint:
    if not os.path.isdir(path):
        raise refusal("checkpoint", f"{path} is not a folder", "name the run folder that the launch printed")
    if checkpoint := last_checkpoint(path):
        return checkpoint
    fix = "start the run again, with --save if it has no --data; or wait for its first save, if it is still running"
    raise refusal("checkpoint", f"{path} has no complete checkpoint", fix)
