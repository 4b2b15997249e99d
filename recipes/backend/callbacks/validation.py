"""Measures the loss on the held-out samples, each of which counts once in any layout."""

from functools import cached_property
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state

from recipes.backend.data.module import Sample, Samples, collate
from recipes.backend.forward_only import evaluating, masked_mean, round_of
from recipes.datasets.text.sequences import padded_length, pads_by_step
from recipes.spec.data import Text
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for

TIMES = 10  # in a run, without --val-every


class Validator(pl.Callback):
    """Logs `val_loss`. It draws from no generator and leaves the place in the data, so training goes on unchanged."""

    def __init__(self, plan: Plan[Any, Any], model: Any) -> None:
        self.plan, self.model = plan, model
        self.loss: float | None = None  # of the step that has just ended, if that was validated

    @cached_property
    def samples(self) -> Samples:
        return self.model.samples(held_out=True)

    def on_train_start(self, *args: Any) -> None:
        len(self.samples)  # so that bad data ends the run before its first step

    def on_train_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, *args: Any) -> None:
        step, last = trainer.global_step, self.plan.training.max_steps
        self.loss = None
        if step == last or step % (self.plan.training.val_every or -(-last // TIMES)) == 0:
            self.loss = self.measure(list(trainer.strategy.megatron_parallel))
            model.log("val_loss", self.loss, batch_size=1)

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
        sample = self.samples[index % len(self.samples)]
        uncaptioned = {name: value for name, value in sample.items() if name != "caption"}  # so that none is dropped
        sample |= self.model.noise(seed_for("validation", index), uncaptioned)
        return collate([sample], lambda own: self._shared_length or padded_length(self.plan, own)), index < len(
            self.samples
        )
