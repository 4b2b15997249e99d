"""Measures the loss on the held-out samples, each of which counts once in any layout."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from recipes.backend.data.module import Sample, Samples, collate
from recipes.backend.device import own_device
from recipes.datasets.text.sequences import padded_length, pads_by_step
from recipes.spec.data import Text
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for

TIMES = 10  # in a run, without --val-every


class Validator(pl.Callback):
    """Logs `val_loss`. It draws from no generator and leaves the place in the data, so training goes on unchanged."""

    def __init__(self, plan: Plan[Any, Any], model: Any) -> None:
        self.plan, self.model = plan, model
        self.latest: tuple[int, float] | None = None  # a step, and its loss

    @cached_property
    def samples(self) -> Samples:
        return self.model.samples(held_out=True)

    def on_train_start(self, *args: Any) -> None:
        len(self.samples)  # so that bad data ends the run before its first step

    def on_train_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, *args: Any) -> None:
        step, last = trainer.global_step, self.plan.training.max_steps
        if step == last or step % (self.plan.training.val_every or -(-last // TIMES)) == 0:
            self.latest = step, self.measure(list(trainer.strategy.megatron_parallel))
            model.log("val_loss", self.latest[1], batch_size=1)

    def measure(self, chunks: list[Any]) -> float:
        """The mean over all trained tokens, or over all images. One sample is a micro batch, so shapes may differ."""
        layout, ranks = self.plan.parallelism, parallel_state.get_data_parallel_world_size()
        multiple = layout.pp if layout.vp > 1 else 1  # interleaved stages take micro batches in such rounds
        count = -(-len(self.samples) // (ranks * multiple)) * multiple
        indices = range(parallel_state.get_data_parallel_rank(), count * ranks, ranks)
        totals = torch.zeros(2, dtype=torch.float64, device=own_device())

        def forward(batches: Iterator[tuple[Sample, bool]], chunk: Any) -> tuple[Tensor, Any]:
            loaded, counts = next(batches)
            batch = chunk.data_step(iter([(loaded,)]))

            def add(losses: Tensor, **unused: Any) -> None:
                if counts:
                    totals.add_(torch.stack([(losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum()]))

            return chunk.training_step(batch), add

        batches = [map(self._batch, indices) for _ in chunks]
        modes = {module: module.training for chunk in chunks for module in chunk.modules()}
        with torch.no_grad():
            for chunk in chunks:
                chunk.eval()
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=batches if layout.vp > 1 else batches[0],
                model=chunks,
                num_microbatches=count,
                seq_length=self._shared_length or 1,
                micro_batch_size=1,
                forward_only=True,
                collect_non_loss_data=True,
            )
        for module, mode in modes.items():
            module.training = mode
        torch.distributed.all_reduce(totals)  # ranks that hold copies add to both alike
        return (totals[0] / totals[1]).item()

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
