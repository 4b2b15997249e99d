"""Trains one rank of a recipe."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from recipes.backend.build import build
from recipes.backend.callbacks.effective import EffectiveReader
from recipes.backend.callbacks.steps import StepRecorder
from recipes.backend.patches.lightning import keep_signal_handlers
from recipes.spec.plan import Plan


def train(
    plan: Plan, folder: Path, record_step: Callable[[dict[str, Any]], None], callbacks: Sequence[Any] = ()
) -> dict[str, Any]:
    """Train this rank. Returns what took effect, once every rank has finished."""
    model, data, trainer, _ = build(plan, folder)
    loggers, trainer.loggers = trainer.loggers, []  # Lightning would call them on the training thread
    recorder = StepRecorder(record_step, loggers, plan.records.profiled_steps(plan.training.max_steps))
    reader = EffectiveReader(recorder)
    # The recorder comes first, so that a save is no part of a step's time.
    trainer.callbacks = [recorder, *trainer.callbacks, *callbacks, reader]
    keep_signal_handlers(trainer)
    trainer.fit(model, data)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return reader.effective
