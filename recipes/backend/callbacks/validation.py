"""Measures the loss on the held-out samples, each of which counts once in any layout."""

from functools import cached_property
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state

from recipes.backend.callbacks.checkpointer import Checkpointer
from recipes.backend.data.module import Sample, Samples, collate
from recipes.backend.forward_only import evaluating, masked_mean, round_of
from recipes.datasets.text.sequences import pads_by_step
from recipes.files.text import DataError
from recipes.models.transformer import padded_length
from recipes.spec.data import Text
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for

TIMES = 10  # in a run, without --val-every


class Validator(pl.Callback):
    """Logs `initial_val_loss` before the first step, and `val_loss` after later ones.

    It draws from no generator and leaves the place in the data, so training goes on unchanged.
    """

    def __init__(self, plan: Plan[Any, Any], model: Any, checkpointer: Checkpointer | None) -> None:
        self.plan, self.model, self.checkpointer = plan, model, checkpointer
        self.loss: float | None = None  # the latest
        self.fault: Exception | None = None

    @cached_property
    def samples(self) -> Samples:
        return self.model.samples(held_out=True)

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self.stand_in = self._load(0)  # for a sample that goes bad, since the other ranks wait for this one's pass
        if trainer.global_step == 0:
            self._validate(trainer, model, "initial_val_loss")

    def on_train_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, *args: Any) -> None:
        step, last = trainer.global_step, self.plan.training.max_steps
        if step == last or step % (self.plan.training.val_every or -(-last // TIMES)) == 0:
            self._validate(trainer, model, "val_loss")

    def _validate(self, trainer: pl.Trainer, model: pl.LightningModule, name: str) -> None:
        self.loss = self.measure(list(trainer.strategy.megatron_parallel))
        if self.checkpointer:
            self.checkpointer.stop_for(trainer, self.fault)
            self.checkpointer.val_loss = self.loss
        elif self.fault:
            raise self.fault
        model.log(name, self.loss, batch_size=1)

    def measure(self, chunks: list[Any]) -> float:
        """The mean over all trained tokens, or over all images. One sample is a micro batch, so shapes may differ."""
        ranks, multiple = parallel_state.get_data_parallel_world_size(), round_of(self.plan.parallelism)
        count, rank = -(-len(self.samples) // (ranks * multiple)) * multiple, parallel_state.get_data_parallel_rank()
        with evaluating(chunks):
            return masked_mean(chunks, lambda turn: self._batch(rank + turn * ranks), count, self._shared_length or 1)

    @cached_property
    def _shared_length(self) -> int:
        """The length of all sequences of text; 0 where each may have its own."""
        plan = self.plan
        if not isinstance(plan.data, Text) or (plan.data.varies_in_size and not pads_by_step(plan)):
            return 0
        return padded_length(plan, max(getattr(self.samples, "lengths", None) or [plan.data.seq_length]))

    def _batch(self, index: int) -> tuple[Sample, bool]:
        """A micro batch, and whether it counts. All ranks need as many, so the last may be there to fill up."""
        try:
            return self._load(index), index < len(self.samples)
        except (DataError, OSError) as fault:
            self.fault = self.fault or fault
            return self.stand_in, False

    def _load(self, index: int) -> Sample:
        sample = self.samples[index % len(self.samples)]
        uncaptioned = {name: value for name, value in sample.items() if name != "caption"}  # so that none is dropped
        sample |= self.model.noise(seed_for("validation", index), uncaptioned)
        return collate([sample], lambda own: self._shared_length or padded_length(self.plan, own))
