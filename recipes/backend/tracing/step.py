"""Trains for two steps, and writes down the allocator's peaks or the cause of the failure.

The emulator logs the work of the second step. A third may follow, with half its micro batches.
"""

import pkgutil
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from heapq import nlargest
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from recipes.backend.callbacks.validation import Validator
from recipes.backend.data import sources
from recipes.backend.data.module import Sample, Samples
from recipes.backend.patches import Changes, Patch
from recipes.backend.patches.megatron_fsdp.hooks import shards_unchecked
from recipes.backend.tracing.weights import without_weights
from recipes.backend.train import train
from recipes.files.atomic import write_json
from recipes.spec.plan import Plan

STEPS = 2  # the second finds Adam's moments in place, as all later ones do


@Patch
def with_lengths() -> Changes:
    """A rank loads the lengths of its chats only if it pads by them. A trace needs them, to take the longest."""
    yield sources, "pads_by_step", lambda plan: True


def traced(plan: Plan, record_step: Any, result: str, logger: str, logs: list[str]) -> None:
    """The work of a traced rank. No step is recorded, since neither its time nor its loss means anything.

    `logger` names the emulator's function that logs work, and `logs` has a file for each step from the second on.
    """
    try:
        with without_weights, shards_unchecked, with_lengths:
            train(plan, Path(result).parent, lambda step: None, [_Short(plan, pkgutil.resolve_name(logger), logs)])
        found: dict[str, Any] = {
            "tensor_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }
    except Exception as error:
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([each for each in frames if each.filename == str(plan.custom.file)] or frames)[-1]
        found = {"error": f"{type(error).__name__}: {error}", "line": f"{frame.filename}:{frame.lineno}"}
        found["is_out_of_memory"] = isinstance(error, torch.OutOfMemoryError)
    write_json(Path(result), found)


class _Short(pl.Callback):
    """Ends the run early. Its few samples are the longest, which take the most memory."""

    def __init__(self, plan: Plan, logged: Callable, logs: list[str]) -> None:
        self.batch, self.started, self.logged, self.logs = plan.batch.global_batch_size, 0, logged, logs

    def setup(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        trainer.datamodule.use_samples(lambda all: _Few(all, self.batch) if getattr(all, "lengths", None) else all)
        for validator in (each for each in trainer.callbacks if isinstance(each, Validator)):
            validator.samples = _Few(validator.samples, 1)

    def on_train_start(self, trainer: pl.Trainer, *args: Any) -> None:
        sampler, step = trainer.datamodule.data_sampler, trainer.strategy.optimizer_step
        start = sampler.on_megatron_step_start

        def logged_step(*args: Any, **kwargs: Any) -> Any:
            with self.logged(Path(self.logs[self.started - STEPS])) if self.started >= STEPS else nullcontext():
                return step(*args, **kwargs)

        def halved_start(step: Any) -> Any:
            step = start(step)
            return replace(step, num_microbatches=step.num_microbatches // 2) if self.started > STEPS else step

        trainer.strategy.optimizer_step, sampler.on_megatron_step_start = logged_step, halved_start

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        self.started += 1
        trainer.should_stop = self.started > len(self.logs)  # the step still ends, with its sample and its save


class _Few:
    """The longest samples, or else the first."""

    def __init__(self, samples: Samples, count: int) -> None:
        lengths: Sequence[int] | None = getattr(samples, "lengths", None)
        self.samples, everyone = samples, range(len(samples))
        self.chosen = nlargest(count, everyone, key=lengths.__getitem__) if lengths else everyone[:count]
        self.lengths = lengths and [lengths[each] for each in self.chosen]

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[self.chosen[index]]
