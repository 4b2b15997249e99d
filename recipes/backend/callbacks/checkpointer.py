"""The callback that saves checkpoints: when they are due, when a signal comes, and before a fault in the data."""

import contextlib
import math
import os
import time
from itertools import chain
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import distributed

from recipes.backend.callbacks.start import Start
from recipes.backend.weights.files import key_of
from recipes.backend.weights.live import held_weights, optimizer_of
from recipes.backend.weights.random_state import random_shards
from recipes.backend.weights.shards import RANDOM, SPARE, WEIGHT, Shard
from recipes.backend.weights.writer import CheckpointWriter
from recipes.files.text import DataError
from recipes.spec.features.saving import MOST_PAUSE
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import Checkpoint, best_checkpoint, best_of, checkpoints_of
from recipes.stored.stopping import DeferredSignals, stop_requested

LAST_WRITE_SECONDS = 60  # that a failing run waits for the save that is under way


class Checkpointer(pl.Callback):
    def __init__(self, plan: Plan, folder: Path, start: Start) -> None:
        self.plan, self.folder, self.start = plan, folder, start
        self.val_loss: float | None = None  # of the step that has just ended, if that was validated
        self.has_notice = False  # of a signal; all ranks learn of it in the same step
        self.signals: DeferredSignals | None = None
        self.writer: CheckpointWriter | None = None

    def on_fit_start(self, trainer: pl.Trainer, *args: Any) -> None:
        self.writer = CheckpointWriter(self.plan, self.folder, trainer.global_rank)
        self.hosts = distributed.new_group(backend="gloo")  # agreeing over NCCL would wait for the device
        for checkpoint in checkpoints_of(self.folder) if trainer.is_global_zero else ():
            if not checkpoint.is_complete:
                checkpoint.remove()
        self.earlier_best = self.start.earlier_best()
        best = best_of([*filter(None, [best_checkpoint(self.folder), self.earlier_best])])
        self.best_loss = best.manifest["val_loss"] if best else math.inf
        self.saved_step, self.saved_at, self.pause = trainer.global_step, time.monotonic(), 0.0

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        if self.plan.data.path or self.plan.custom.customize:
            self.stop_for(trainer, trainer.datamodule.next_fault())
        self.val_loss = None

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        assert self.writer
        self.writer.wait(0)
        self.signals = self.signals or DeferredSignals()  # until now, there was nothing to lose
        saving, step = self.plan.saving, trainer.global_step
        is_early, stops = self._on_any_rank(not self._is_time(), stop_requested.is_set())
        if stops:
            self.has_notice = True
            stop_requested.set()  # on the ranks that no signal has reached too
        if stops or step in (saving.stop_after, trainer.max_steps):
            trainer.should_stop = True
        is_best = saving.keep_best and self.val_loss is not None and self.val_loss < self.best_loss
        if is_best:
            self.best_loss = self.val_loss
        if trainer.should_stop or not is_early or is_best or (saving.save_every and step % saving.save_every == 0):
            self._save(trainer)

    def on_train_end(self, *args: Any) -> None:
        self._finish_writing()
        if signals := self.signals:
            self.signals = None
            signals.release()

    def on_exception(self, trainer: pl.Trainer, model: pl.LightningModule, error: BaseException) -> None:
        if self.signals:
            self.signals.release(deliver=False)
        if self.writer and isinstance(error, Exception):  # a second Ctrl-C waits for nothing
            with contextlib.suppress(Exception):
                self.writer.wait(LAST_WRITE_SECONDS)
        checkpoint = self.start.checkpoint()
        error.add_note(f"the last good checkpoint is {checkpoint.path}" if checkpoint else "there is no checkpoint")

    def stop_for(self, trainer: pl.Trainer, fault: BaseException | None) -> None:
        """If any rank has a `fault`, all of them save the steps so far, and raise. Call it on every rank."""
        if not self._on_any_rank(fault is not None)[0]:
            return
        faults: list[Any] = [None] * trainer.world_size
        distributed.all_gather_object(faults, fault and f"{type(fault).__name__}: {fault}", self.hosts)
        if trainer.global_step > self.saved_step:
            self._save(trainer)
        self._finish_writing()
        rank, cause = next((rank, cause) for rank, cause in enumerate(faults) if cause)
        raise fault or DataError(f"rank {rank} cannot load its data: {cause}")

    def _on_any_rank(self, *conditions: bool) -> list[int]:
        held = torch.tensor(conditions, dtype=torch.uint8)
        distributed.all_reduce(held, distributed.ReduceOp.MAX, self.hosts)
        return held.tolist()

    def _is_time(self) -> bool:
        """Whether --save-minutes have passed. Unless it was given, saves also keep within their share of the run."""
        minutes, passed = self.plan.saving.save_minutes, time.monotonic() - self.saved_at
        if minutes is None or passed < 60 * minutes:
            return False
        assert self.writer
        return self.plan.was_given("save_minutes") or (self.pause < MOST_PAUSE * passed and not self.writer.is_busy)

    def _finish_writing(self) -> None:
        """Wait for rank 0 too. It completes the checkpoint, and a launcher kills it if another rank fails first."""
        assert self.writer
        self.writer.wait()
        distributed.barrier(self.hosts)

    def _save(self, trainer: pl.Trainer) -> None:
        assert self.writer
        for callback in trainer.callbacks:
            if hasattr(callback, "flush"):
                callback.flush()  # a step whose loss is not finite must not be saved
        began, start, step = time.monotonic(), self.start, trainer.global_step
        self.writer.wait()  # so that the host holds one copy at a time
        shards = chain(
            optimizer_of(trainer).saved(),
            (
                (WEIGHT, each.shard)
                for each in held_weights(trainer)
                if each.is_unique and not (each.is_trained or start.base)
            ),
            ((RANDOM, shard) for shard in random_shards(trainer.global_rank)),
            ((SPARE, Shard.whole(name, tensor)) for name, tensor in start.spare.items() if trainer.is_global_zero),
        )
        # Offloaded state is written from where it is, while training waits. A copy would double the host's memory.
        in_place = self.plan.memory.offload_optimizer
        copies = {key_of(kind, shard): shard.values.to("cpu", copy=not in_place) for kind, shard in shards}
        details = {"published": start.published, "base": start.base, "data": start.data, "wandb": start.wandb_id}
        if best := self.earlier_best:
            details["earlier_best"] = os.path.relpath(best.path, Checkpoint.at(self.folder, step).path)
        self.writer.start(step, copies, position=trainer.datamodule.position, val_loss=self.val_loss, **details)
        self.writer.wait(None if in_place else 0)
        self.saved_step, self.saved_at = step, time.monotonic()
        self.pause = self.saved_at - began
