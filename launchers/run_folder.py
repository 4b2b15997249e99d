"""The run folder: all that a run leaves behind, and the only channel between its launcher and its workers."""

import contextlib
import json
import os
import re
import shlex
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launchers.machine import launch_faults
from recipes.api.recipe import Recipe
from recipes.files.atomic import write_bytes, write_json
from recipes.files.paths import absolute
from recipes.spec.faults import RecipeError, refusal
from recipes.stored.checkpoints import best_checkpoint, last_checkpoint
from recipes.stored.objects import Kinds, read_object
from recipes.stored.plans import plan_as_json, read_plan

VERSION = 1  # of every file here but the plan, which has its own
CUT_SHORT = "cut-short"  # an empty file: a signal or a hang stopped the run before its end, and it can be requeued
SUCCEEDED = "succeeded"  # an empty file: a user's own task has ended well on every rank
HUNG = "the job hung"  # opens the error of a run that its watchdog ended
START = "megarecipes: start"  # opens each start's part of a log
# These come after their cause, whatever the nodes' clocks say.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by|remote process exited|^Dist(Backend|Network|Store)Error|rank \d+ cannot load"
)
NO_ROOM = 2**20  # bytes; a disk with less is full
# What the readers of each file count on.
KINDS: dict[str, Kinds] = {
    "result.json": {"state": str, "losses": list, "effective": dict | None, "error": dict | None},
    "job.json": {"id": str | None, "login": dict, "run_dir": str},
    "launch.json": {"flags": list},
    "error": {"rank": int, "message": str, "time": float | int},
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, recipe: Recipe, log_dir: str | os.PathLike[str] = "runs") -> "RunFolder":
        """Check the recipe, and save its plan in a new folder under `log_dir`."""
        recipe.check()
        return cls.for_checked(recipe, log_dir)

    @classmethod
    def for_checked(
        cls, recipe: Recipe, log_dir: str | os.PathLike[str], work: dict[str, Any] | None = None
    ) -> "RunFolder":
        """As `create`, for a recipe that has been checked.

        With `work`, the workers do not train: they call its "function", given as `module:name`, with its other items.
        """
        if faults := launch_faults(recipe):
            raise RecipeError(faults)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{recipe.family}-{recipe.model}-{os.urandom(3).hex()}"
        folder = cls(absolute(log_dir) / name)
        try:
            folder.path.mkdir(parents=True)
            folder.log(0).parent.mkdir()
            folder._write("plan.json", plan_as_json(recipe))
            if recipe.custom.customize:
                recipe.custom.copy_in(folder.path).parent.mkdir()
                write_bytes(recipe.custom.copy_in(folder.path), recipe.custom.file.read_bytes())
            if work:
                folder._write("work.json", work)
            if recipe.data.path:
                from recipes.reading import hand_over

                hand_over(recipe, folder.path)
        except OSError as error:
            message = f"cannot create a run folder in {log_dir}: {error.strerror}"
            raise refusal("log-dir", message, "give --log-dir a folder that you can write to") from None
        return folder

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """Open a folder that a user named. Raises RecipeError if it is no run folder."""
        folder = cls(absolute(path))
        if not os.path.isfile(folder.path / "plan.json"):
            raise refusal("run", f"{path} is not a run folder", "name the folder that the launch printed")
        return folder

    def recipe(self) -> Recipe:
        return Recipe.of(read_plan(self.path / "plan.json"))

    def has_ended(self) -> bool:
        """Whether its last step has been saved."""
        checkpoint = last_checkpoint(self.path)
        return checkpoint is not None and checkpoint.is_final

    def has_steps_to_save(self) -> bool:
        return (self.path / "metrics.jsonl").exists() and self.recipe().saving.save and not self.work()

    def work(self) -> dict[str, Any] | None:
        return self._read(self.path / "work.json")

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def steps(self) -> list[dict[str, Any]]:
        """The metrics of each finished step. Where a requeued run did a step twice, the second counts."""
        steps: list[dict[str, Any]] = []
        for step in self.steps_from(0)[0]:
            while steps and steps[-1]["step"] >= step["step"]:
                steps.pop()
            steps.append(step)
        return steps

    def result(self) -> dict[str, Any]:
        """The run's `state`, `losses`, `validation`, `effective`, `error`, `checkpoint` and `best_checkpoint`.

        The state is "unfinished" until it has ended.
        """
        stored = self._read(self.path / "result.json")
        if stored is None and (self.path / SUCCEEDED).exists():
            stored = self._result("succeeded")
        elif stored is None:
            errors = self.errors()
            stored = self._result("failed" if errors else "unfinished", error=errors[0] if errors else None)
        return {"run_dir": str(self.path), "checkpoint": None, "validation": [], "best_checkpoint": None, **stored}

    def steps_from(self, offset: int) -> tuple[list[dict[str, Any]], int]:
        try:
            with open(self.path / "metrics.jsonl", "rb") as file:
                file.seek(offset)
                whole, newline, _ = file.read().rpartition(b"\n")  # the last line may be half written
        except FileNotFoundError:
            return [], offset
        return [*filter(None, map(_step, whole.splitlines()))], offset + len(whole + newline)

    def add_step(self, metrics: dict[str, Any]) -> None:
        with open(self.path / "metrics.jsonl", "a") as file:
            file.write(json.dumps({"version": VERSION, **metrics}) + "\n")

    def save_environment(self, environment: dict[str, Any]) -> None:
        self._write("environment.json", environment)

    def environment(self) -> dict[str, Any] | None:
        return self._read(self.path / "environment.json")

    @property
    def is_emulated(self) -> bool:
        """Whether it ran on the emulated GPU, and so measured nothing."""
        return bool((self.environment() or {}).get("emulated"))

    def save_label(self, label: dict[str, Any]) -> None:
        self._write("label.json", label)

    def label(self) -> dict[str, Any]:
        """The run's `name` in reports, if it has one. A run of a sweep also has `sweep` and `repeat`."""
        return self._read(self.path / "label.json") or {}

    def save_launch(self, flags: list[str]) -> None:
        self._write("launch.json", {"flags": flags})

    def resume_command(self) -> str:
        """The command that carries on from the last checkpoint, launched as this run was."""
        flags = (self._read(self.path / "launch.json") or {}).get("flags", [])
        return shlex.join(["megarecipes", self.recipe().family, "--resume", str(self.path), *flags])

    def save_error(self, rank: int, message: str) -> None:
        error = {"rank": rank, "message": message, "time": time.time()}
        self._write(f"logs/rank-{rank}.error.json", error)

    def save_job(self, job: dict[str, Any]) -> None:
        self._write("job.json", job)

    def job(self) -> dict[str, Any] | None:
        """Where to find a run that was submitted to a cluster."""
        return self._read(self.path / "job.json")

    def errors(self) -> list[dict[str, Any]]:
        """The ranks' errors, the cause first. Once one rank has failed, the others fail for want of it."""
        errors = (self._read(path) for path in self.path.glob("logs/rank-*.error.json"))
        ordered = sorted(filter(None, errors), key=lambda e: (bool(LOST_PEER.search(e["message"])), e["time"]))
        return [{"rank": e["rank"], "message": e["message"], "log": str(self.log(e["rank"]))} for e in ordered]

    def slow_ranks(self) -> list[str]:
        """A sentence on each rank that was steadily slower than the others."""
        return [file.read_text().strip() for file in sorted(self.path.glob("logs/rank-*.slow.txt"))]

    def finish(self, state: str, **details: Any) -> dict[str, Any]:
        """Record how the run ended, and return its result. A failure is returned even if it cannot be written down."""
        if state == "failed" and shutil.disk_usage(self.path).free < NO_ROOM:
            message = f"No space left on device, in {self.path}; free some space, or give another --log-dir"
            details["error"] = {"rank": None, "message": message, "log": str(self.log(0))}
        result = self._result(state, **details)
        with contextlib.suppress(*([] if state == "succeeded" else [OSError])):
            self._write("result.json", result)
        return {"run_dir": str(self.path), **result}

    def _result(self, state: str, effective: Any = None, error: Any = None) -> dict[str, Any]:
        steps, best = self.steps(), best_checkpoint(self.path)
        losses = [step["loss"] for step in steps if "loss" in step]
        validated = {
            "validation": validation_in(steps),
            "best_checkpoint": str(best.path) if best else None,
        }
        saved = last_checkpoint(self.path)
        checkpoint = str(saved.path) if saved else None
        return {
            "state": state,
            "losses": losses,
            "effective": effective,
            "error": error,
            "checkpoint": checkpoint,
        } | validated

    def _read(self, path: Path) -> dict[str, Any] | None:
        if not path.exists():
            return None
        kinds = KINDS.get(path.name if path.parent == self.path else "error", {})
        content = read_object(path, kinds, "run-folder", "copy the run folder again, or remove that file", VERSION)
        return {key: value for key, value in content.items() if key != "version"}

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / name, {"version": VERSION, **content})


def validation_in(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each validation's `step` and `loss`. The metrics of step 1 also have the loss from before it."""
    first = [{"step": 0, "loss": step["initial_val_loss"]} for step in steps[:1] if "initial_val_loss" in step]
    return first + [{"step": step["step"], "loss": step["val_loss"]} for step in steps if "val_loss" in step]


def _step(line: bytes) -> dict[str, Any] | None:
    """Parse a line of metrics.jsonl. None for a line that a crash cut short."""
    try:
        step = json.loads(line)
    except ValueError:
        return None
    return step if isinstance(step, dict) and "step" in step else None
