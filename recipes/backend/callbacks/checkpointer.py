"""The callback that loads a run's first weights, and saves its checkpoints."""

import contextlib
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor, distributed

from recipes.backend.callbacks.validation import Validator
from recipes.backend.patches.lightning import continue_after
from recipes.backend.published.adapters import fill_from_adapter
from recipes.backend.published.base import published_model
from recipes.backend.published.importing import PublishedTiles
from recipes.backend.weights.files import StoredTiles, key_of
from recipes.backend.weights.live import averages, held_state, start_adam_at
from recipes.backend.weights.tiles import SPARE, WEIGHT, Tile
from recipes.backend.weights.writer import CheckpointWriter
from recipes.reading.fingerprint import fingerprint
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import Checkpoint, best_checkpoint, checkpoints_of, last_checkpoint, stop_requested
from recipes.stored.weights import WeightsError

RANDOM = "random"
LAST_WRITE_SECONDS = 60  # that a failing run waits for the save that is under way


class Checkpointer(pl.Callback):
    """Loads a run's first weights, and saves its checkpoints.

    If the folder already has a checkpoint of the same plan, the run was requeued, and carries on from it.
    """

    def __init__(self, plan: Plan, folder: Path, validator: Validator | None = None) -> None:
        self.plan, self.folder, self.validator = plan, folder, validator
        self.base: str | None = None  # the fingerprint of --init-from, where checkpoints leave its weights out
        self.published: dict[str, Any] | None = None  # the config of the model that the run started from
        self.spare: dict[str, Tensor] = {}  # and those of its tensors that training does not use
        self.writer: CheckpointWriter | None = None
        self.has_notice = False  # from Slurm; all ranks learn of it in the same step

    def on_fit_start(self, trainer: pl.Trainer, *args: Any) -> None:
        saving = self.plan.saving
        own = self._own_checkpoint()
        if own and (not _is_same_run(own.plan, self.plan) or own.is_final):
            raise WeightsError(f"{own.path} is of another plan, or of a run that has ended; use a new folder")
        self.data = fingerprint(self.plan, afresh=bool(own)) if saving.save and trainer.is_global_zero else None
        if own and self.data and own.manifest.get("data") not in (None, self.data):
            raise WeightsError(f"--data has changed since {own.path}; restore it, or --resume with --allow-changes")
        if checkpoint := own or self._resumed_checkpoint():
            self._restore(trainer, checkpoint)
        elif saving.init_from:
            self._import(trainer)
        if self.published:
            published = published_model(self.plan, self.published)
            for chunk in trainer.strategy.megatron_parallel:
                published.adopt(chunk.towers[-1].root)
        if saving.save:
            self.writer = CheckpointWriter(self.plan, self.folder, trainer.global_rank)
            self.hosts = distributed.new_group(backend="gloo")  # agreeing over NCCL would wait for the device
            for checkpoint in checkpoints_of(self.folder) if trainer.is_global_zero else ():
                if not checkpoint.is_complete:
                    checkpoint.remove()
            best = best_checkpoint(self.folder)
            self.saved_at, self.best_loss = time.monotonic(), best.manifest["val_loss"] if best else math.inf

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        if not self.writer:
            return
        self.writer.wait(0)
        saving, step = self.plan.saving, trainer.global_step
        is_old = saving.save_minutes is not None and time.monotonic() - self.saved_at >= 60 * saving.save_minutes
        wishes = torch.tensor([is_old, stop_requested.is_set()], dtype=torch.uint8)
        distributed.all_reduce(wishes, distributed.ReduceOp.MAX, self.hosts)
        is_old, stops = wishes.tolist()
        if stops:
            self.has_notice = True
            stop_requested.set()  # on the ranks that no signal has reached too
        if stops or step in (saving.stop_after, trainer.max_steps):
            trainer.should_stop = True
        val_loss = self.validator.loss if self.validator else None
        is_best = saving.keep_best and val_loss is not None and val_loss < self.best_loss
        if is_best:
            self.best_loss = val_loss
        if trainer.should_stop or is_old or is_best or (saving.save_every and step % saving.save_every == 0):
            self._save(trainer, self.writer, val_loss)

    def on_train_end(self, *args: Any) -> None:
        if self.writer:
            self.writer.wait()

    def on_exception(self, trainer: pl.Trainer, model: pl.LightningModule, error: BaseException) -> None:
        if self.writer:
            with contextlib.suppress(Exception):
                self.writer.wait(LAST_WRITE_SECONDS)
        checkpoint = self._own_checkpoint() or self._resumed_checkpoint()
        error.add_note(f"the last good checkpoint is {checkpoint.path}" if checkpoint else "there is no checkpoint")

    def _own_checkpoint(self) -> Checkpoint | None:
        return last_checkpoint(self.folder) if self.plan.saving.save else None

    def _resumed_checkpoint(self) -> Checkpoint | None:
        return last_checkpoint(self.plan.saving.resume) if self.plan.saving.resume else None

    def _save(self, trainer: pl.Trainer, writer: CheckpointWriter, val_loss: float | None) -> None:
        for callback in trainer.callbacks:
            if hasattr(callback, "flush"):
                callback.flush()  # a step whose loss is not finite must not be saved
        writer.wait()  # so that the host holds one copy at a time
        tiles = [
            (held.kind, held.tile) for held in held_state(trainer) if held.saved and (held.is_trained or not self.base)
        ]
        tiles += [(RANDOM, Tile.whole(f"{trainer.global_rank}.{name}", s)) for name, s in _random_states().items()]
        tiles += [(SPARE, Tile.whole(name, tensor)) for name, tensor in self.spare.items() if trainer.is_global_zero]
        copies = {key_of(kind, tile): tile.values.to("cpu", copy=True) for kind, tile in tiles}
        details = {"published": self.published, "base": self.base, "val_loss": val_loss, "data": self.data}
        writer.start(trainer.global_step, copies, position=trainer.datamodule.position, **details)
        self.saved_at = time.monotonic()

    def _import(self, trainer: pl.Trainer) -> None:
        weights, tiles = PublishedTiles(self.plan), [held.tile for held in held_state(trainer) if held.kind == WEIGHT]
        weights.fill(tiles)
        if self.plan.saving.init_adapter:
            fill_from_adapter(weights.model, tiles)
        self.published = weights.source.config
        if self.plan.tuning.finetune == "lora":
            self.base = weights.source.fingerprint()
        else:
            self.spare = weights.spare()

    def _restore(self, trainer: pl.Trainer, checkpoint: Checkpoint) -> None:
        stored, step = StoredTiles(checkpoint), checkpoint.step
        start_adam_at(trainer, step)
        if self.plan.optimizer.ema:
            averages(trainer)  # which makes them
        state, self.base = list(held_state(trainer)), checkpoint.manifest.get("base")
        if self.base:
            PublishedTiles(self.plan, self.base).fill([held.tile for held in state if not held.is_trained])
        for held in state:
            if held.is_trained or not self.base:
                stored.fill(held.kind, held.tile)
        self.published = checkpoint.manifest["published"]
        self.spare = {name: stored.whole(SPARE, name) for name in stored.names(SPARE)}
        before = checkpoint.plan
        # Noise and order follow from the position. A generator's own state suits only the layout that it had.
        if (before.hardware, before.parallelism) == (self.plan.hardware, self.plan.parallelism):
            _set_random_states(
                {name: stored.whole(RANDOM, f"{trainer.global_rank}.{name}") for name in _random_states()}
            )
        trainer.datamodule.position = checkpoint.manifest["position"]
        continue_after(trainer, step)
        for config in trainer.lr_scheduler_configs:
            config.scheduler.last_epoch = step - 1
            config.scheduler.step()


def _is_same_run(stored: Plan, plan: Plan) -> bool:
    """Whether the plans are equal but for their kernels, whose defaults are not those of every release."""
    kernels = replace(stored.kernels, library=plan.kernels.library, compile=plan.kernels.compile)
    return replace(stored, kernels=kernels).values == plan.values


def _random_states() -> dict[str, Tensor]:
    """This rank's generator states, by name. Generators that the tracker holds for CUDA graphs are left out."""
    tracked = {name: state for name, state in get_cuda_rng_tracker().get_states().items() if torch.is_tensor(state)}
    return {"device": torch.cuda.get_rng_state(), **tracked}


def _set_random_states(states: dict[str, Tensor]) -> None:
    (torch.cuda.set_rng_state if torch.cuda.is_available() else torch.set_rng_state)(states.pop("device"))
    tracker = get_cuda_rng_tracker()
    tracker.set_states(tracker.get_states() | states)
