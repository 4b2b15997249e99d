"""Profiles of chosen steps on chosen ranks, and snapshots of memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core.utils import configure_nvtx_profiling

from recipes.backend.patches.nemo import enable_nvtx_ranges
from recipes.backend.patches.torch import AllocationHistory
from recipes.files.atomic import drafted
from recipes.spec.plan import Plan

MOST_ALLOCATIONS = 100_000


class Profile(pl.Callback):
    """A profiler that runs over the chosen steps.

    A subclass gives the context for all of them, `session`, and for each, `mark`.
    """

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.records, self.steps = plan.records, plan.records.profiled_steps(plan.training.max_steps)
        self.folder = folder
        self.in_session: ExitStack | None = None
        self.in_step = ExitStack()

    def session(self, rank: int) -> Any:
        raise NotImplementedError

    def mark(self, name: str) -> Any:
        raise NotImplementedError

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        step = trainer.global_step + 1
        if step in self.steps and self.records.profiles(trainer.global_rank):
            if self.in_session is None:  # a resumed run may start within the range
                self.in_session = ExitStack()
                self.in_session.enter_context(self.session(trainer.global_rank))
            self.in_step.enter_context(self.mark(f"step {step}"))

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self.in_step.close()
        if trainer.global_step + 1 not in self.steps:
            self.on_train_end()

    def on_train_end(self, *args: Any) -> None:
        if self.in_session:
            self.in_session.close()


class TorchProfile(Profile):
    @contextmanager
    def session(self, rank: int) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        self.folder.mkdir(parents=True, exist_ok=True)
        with drafted(self.folder / f"rank-{rank}.trace.json") as draft:
            profiler.export_chrome_trace(str(draft))

    def mark(self, name: str) -> Any:
        return torch.profiler.record_function(name)


class NsysProfile(Profile):
    """Marks steps for nsys, under which the worker runs. nsys records only while CUDA's profiler is on."""

    def setup(self, *args: Any, **kwargs: Any) -> None:
        enable_nvtx_ranges()
        configure_nvtx_profiling(True)  # Megatron's

    @contextmanager
    def session(self, rank: int) -> Iterator[None]:
        with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
            yield

    def mark(self, name: str) -> Any:
        return torch.cuda.nvtx.range(name)


class MemorySnapshot(pl.Callback):
    """Saves CUDA's allocation history when the run ends or fails.

    NeMo's callback saves nothing after running out of memory.
    """

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.records, self.folder = plan.records, Path(plan.records.memory_profile_dir or folder)
        self.history: AllocationHistory | None = None

    def setup(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if not self.records.profile_ranks or self.records.profiles(trainer.global_rank):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.history = AllocationHistory(MOST_ALLOCATIONS)

    def on_train_end(self, trainer: pl.Trainer, *args: Any) -> None:
        if self.history:
            self.history.save_and_stop(self.folder / f"rank-{trainer.global_rank}.memory.pickle")
            self.history = None

    on_exception = on_train_end
