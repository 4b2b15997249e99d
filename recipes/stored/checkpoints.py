"""A run's checkpoints: `checkpoints/step-N`, with a safetensors file from each rank.

`checkpoint.json` is written last and removed first, so a folder that has it is complete.
"""

import contextlib
import os
import re
import shutil
import signal
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from recipes.files.atomic import write_json
from recipes.spec.accelerators import is_emulated
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan
from recipes.stored.objects import Kinds, read_object
from recipes.stored.plans import plan_as_json, plan_from_json
from recipes.stored.weights import tensors_in

VERSION = 1
FOLDER, MANIFEST, INDEX = "checkpoints", "checkpoint.json", "index.json"
KINDS: Kinds = {"step": int, "position": int, "sizes": list, "plan": dict, "published": dict | None}
EARLIER = "copy it again, or name an earlier checkpoint's folder"

# A variable that a batch script sets if it can requeue a job that has saved and stopped.
SAVES_ON_SIGNAL = "MEGARECIPES_SAVES_ON_SIGNAL"
NOTICES = (signal.SIGUSR1, signal.SIGTERM)  # Slurm sends the first near the time limit, and the second on preemption
# Set on any rank, this makes all of them save and stop after the step that is under way.
stop_requested = threading.Event()


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @classmethod
    def at(cls, run: Path, step: int) -> "Checkpoint":
        return cls(run / FOLDER / f"step-{step:06}")

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The checked content of checkpoint.json.

        Beside KINDS it may have a `val_loss`, and the fingerprints of the `data` and of a `base` that it leaves out.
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
    return [Checkpoint(path) for path in sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))]


def last_checkpoint(path: str | Path) -> Checkpoint | None:
    """A run folder's last complete checkpoint; or the one that `path` is."""
    candidates = [*checkpoints_of(Path(path)), Checkpoint(Path(path))]
    return next((checkpoint for checkpoint in reversed(candidates) if checkpoint.is_complete), None)


def best_checkpoint(run: Path) -> Checkpoint | None:
    """The complete checkpoint with the lowest validation loss, if any has one."""
    validated = []
    for each in checkpoints_of(run):
        with contextlib.suppress(RecipeError):
            validated += [each] if each.is_complete and each.manifest.get("val_loss") is not None else []
    return min(validated, key=lambda each: each.manifest["val_loss"], default=None)


def required_checkpoint(path: str | Path) -> Checkpoint:
    if not os.path.isdir(path):
        raise refusal("checkpoint", f"{path} is not a folder", "name the run folder that the launch printed")
    if checkpoint := last_checkpoint(path):
        return checkpoint
    raise refusal("checkpoint", f"{path} has no complete checkpoint", "train with --save or --save-every N")


def stop_on_notice() -> bool:
    """Set `stop_requested` when Slurm gives notice, in a job that can requeue itself. Returns whether this is one."""
    if not os.getenv(SAVES_ON_SIGNAL):
        return False
    for number in NOTICES:
        signal.signal(number, lambda *_: stop_requested.set())
    return True
