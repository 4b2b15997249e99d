"""Writes one rank's part of each checkpoint in the background. Rank 0 then completes it, and removes old ones."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from recipes.backend.weights.files import write_tensors
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import Checkpoint, outdated
from recipes.stored.weights import WeightsError

PATIENCE_SECONDS = 1800  # for another rank's file, after which it is taken to be on another file system


class CheckpointWriter:
    def __init__(self, plan: Plan, run: Path, rank: int) -> None:
        self.plan, self.run, self.rank = plan, run, rank
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, step: int, tensors: Mapping[str, Tensor], **details: Any) -> None:
        self._thread = threading.Thread(target=self._write, args=(step, tensors, details), daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the save that is under way, and raise its error if it has failed."""
        if self._thread:
            self._thread.join(seconds)
        if self._error:
            raise self._error

    def _write(self, step: int, tensors: Mapping[str, Tensor], details: dict[str, Any]) -> None:
        checkpoint = Checkpoint.at(self.run, step)
        try:
            checkpoint.path.mkdir(parents=True, exist_ok=True)
            write_tensors(checkpoint.file(self.rank), tensors, checked=True)
            if self.rank == 0:
                self._await_ranks(checkpoint)
                checkpoint.complete(self.plan, step=step, **details)
                for old in outdated(self.run, self.plan.saving):
                    old.remove()
        except OSError as error:
            if not checkpoint.is_complete:
                checkpoint.remove()  # which leaves room for the log and the result
            fix = "free some space, keep fewer with --keep-last, or give another --log-dir"
            self._error = WeightsError(f"cannot save step {step} in {checkpoint.path}: {error.strerror}; {fix}")
        except Exception as error:
            self._error = error

    def _await_ranks(self, checkpoint: Checkpoint) -> None:
        """Wait until every rank's file exists.

        A collective on this thread would be out of order with those of training.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS
        for rank in range(self.plan.hardware.num_gpus):
            while not checkpoint.file(rank).exists():
                if time.monotonic() > deadline:
                    raise WeightsError(f"rank 0 cannot see {checkpoint.file(rank)}; all nodes must share --log-dir")
                time.sleep(0.02)
