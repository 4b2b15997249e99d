"""What an export holds, and where it goes."""

from pathlib import Path
from typing import NamedTuple

from recipes.stored.checkpoints import FOLDER, Checkpoint


class Form(NamedTuple):
    dtype: str | None = None  # the run's if None
    adapter_only: bool = False
    kohya: bool = False  # whether the adapter has kohya's keys
    ema: bool = True  # whether to take the moving average, where the run kept one

    def folder_for(self, checkpoint: Checkpoint) -> Path:
        """Its usual place: in the run folder, or beside a checkpoint that has been moved out of it."""
        parent = checkpoint.path.parent
        marks = [self.dtype, "kohya" if self.kohya else self.adapter_only and "adapter", not self.ema and "no-ema"]
        name = "-".join(str(each) for each in (checkpoint.path.name, *marks) if each)
        return (parent.parent if parent.name == FOLDER else parent) / "exports" / name
