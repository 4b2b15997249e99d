"""The callback that loads a run's first weights: from a checkpoint, or from a published model."""

import secrets
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from recipes.backend.hf.adapters import fill_from_adapter
from recipes.backend.hf.base import published_model
from recipes.backend.hf.importing import PublishedShards
from recipes.backend.patches.lightning import continue_after
from recipes.backend.weights.files import StoredShards
from recipes.backend.weights.live import held_weights, optimizer_of
from recipes.backend.weights.random_state import restore_random_states
from recipes.backend.weights.shards import SPARE, WEIGHT
from recipes.reading.fingerprint import fingerprint
from recipes.spec.plan import Plan
from recipes.stored.checkpoints import Checkpoint, best_of, checkpoints_of, last_checkpoint
from recipes.stored.weights import WeightsError

VALIDATED_ON = ("data", "val_data", "val_fraction")


class Start(pl.Callback):
    """Loads a run's first weights, and keeps what its checkpoints must say about them.

    If the folder already has a checkpoint of the same plan, the run was requeued, and carries on from it.
    """

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self.base: str | None = None  # the fingerprint of --init-from, where checkpoints leave its weights out
        self.data: str | None = None  # the fingerprint of --data
        self.published: dict[str, Any] | None = None  # the config of the model that the run started from
        self.spare: dict[str, Tensor] = {}  # and those of its tensors that training does not use

    def checkpoint(self) -> Checkpoint | None:
        """The one that the run would carry on from now."""
        resume = self.plan.saving.resume
        return self._own_checkpoint() or (last_checkpoint(resume) if resume else None)

    @cached_property
    def wandb_id(self) -> str | None:
        """A resumed run goes on logging to the same W&B run."""
        earlier = checkpoint.manifest.get("wandb") if (checkpoint := self.checkpoint()) else None
        return earlier or (secrets.token_hex(4) if self.plan.records.wandb else None)

    def earlier_best(self) -> Checkpoint | None:
        """The best checkpoint of the runs before this one, up to the step that it resumed from."""
        if not (last := self.checkpoint()) or last == self._own_checkpoint():
            return last and last.earlier_best
        if any(last.plan.settings[name] != self.plan.settings[name] for name in VALIDATED_ON):
            return None  # its losses are of other samples
        before = [each for each in checkpoints_of(last.path.parents[1]) if each.number < last.step]
        return best_of([*filter(None, [last.earlier_best]), *before, last])

    def on_fit_start(self, trainer: pl.Trainer, *args: Any) -> None:
        saving, own = self.plan.saving, self._own_checkpoint()
        if own and (_trained_by(own.plan) != _trained_by(self.plan) or own.is_final):
            raise WeightsError(f"{own.path} is of another plan, or of a run that has ended; use a new folder")
        self.data = fingerprint(self.plan, afresh=bool(own)) if saving.save and trainer.is_global_zero else None
        if own and self.data and own.manifest.get("data") not in (None, self.data):
            raise WeightsError(f"--data has changed since {own.path}; restore it, or --resume with --allow-changes")
        if checkpoint := self.checkpoint():
            self._restore(trainer, checkpoint)
        elif saving.init_from:
            self._import(trainer)
        if self.published:
            published = published_model(self.plan, self.published)
            for chunk in trainer.strategy.megatron_parallel:
                published.adopt(chunk.towers[-1].root, self.spare)

    def _own_checkpoint(self) -> Checkpoint | None:
        return last_checkpoint(self.folder) if self.plan.saving.save else None

    def _import(self, trainer: pl.Trainer) -> None:
        weights, shards = (
            PublishedShards(self.plan),
            [held.shard for held in held_weights(trainer)],
        )
        weights.fill(shards)
        if self.plan.saving.init_adapter:
            fill_from_adapter(weights, shards)
        self.published = weights.source.config
        self.base = weights.source.fingerprint() if self.plan.tuning.finetune == "lora" else None
        self.spare = weights.spare(only_buffers=bool(self.base))

    def _restore(self, trainer: pl.Trainer, checkpoint: Checkpoint) -> None:
        stored, step = StoredShards(checkpoint), checkpoint.step
        optimizer_of(trainer).restore(stored)
        state, self.base = list(held_weights(trainer)), checkpoint.manifest.get("base")
        if self.base:
            PublishedShards(self.plan, self.base).fill([held.shard for held in state if not held.is_trained])
        for held in state:
            if held.is_trained or not self.base:
                stored.fill(WEIGHT, held.shard)
        self.published = checkpoint.manifest["published"]
        self.spare = {name: stored.whole(SPARE, name) for name in stored.names(SPARE)}
        # Noise and order follow from the position. A generator's own state suits only the layout that it had.
        if _layout(checkpoint.plan) == _layout(self.plan):
            restore_random_states(stored, trainer.global_rank)
        trainer.datamodule.position = checkpoint.manifest["position"]
        continue_after(trainer, step)
        for config in trainer.lr_scheduler_configs:
            config.scheduler.last_epoch = step - 1
            config.scheduler.step()


def _layout(plan: Plan) -> object:
    return plan.hardware.gpu, plan.hardware.num_gpus, plan.parallelism


def _trained_by(plan: Plan) -> object:
    """All of a plan that decides what it trains."""
    return plan.family, plan.architecture, plan.affecting("nothing", "course", "training", "model")
