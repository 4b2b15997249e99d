"""Passes through the model that is training, in its own layout, which leave the training as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from recipes.backend.data.module import Sample
from recipes.backend.device import own_device
from recipes.backend.patches.megatron import any_shape
from recipes.spec.features.parallelism import Parallelism


@contextmanager
def evaluating(chunks: list[Any]) -> Iterator[None]:
    modes = {module: module.training for chunk in chunks for module in chunk.modules()}
    for chunk in chunks:
        chunk.eval()
    with torch.no_grad(), any_shape(nn.ModuleList(chunks)):
        yield
    for module, mode in modes.items():
        module.training = mode


def round_of(layout: Parallelism) -> int:
    """Interleaved stages take micro batches in rounds of this many."""
    return layout.pp if layout.vp > 1 else 1


def masked_mean(chunks: list[Any], batch_at: Callable[[int], tuple[Sample, bool]], count: int, length: int) -> float:
    """The mean of the model's output under `loss_mask`, over all ranks' micro batches of one sample each.

    `batch_at` gives each of this rank's `count` batches, and whether it counts. `length` is that of their sequences.
    """
    totals = torch.zeros(2, dtype=torch.float64, device=own_device())

    def forward(batches: Iterator[tuple[Sample, bool]], chunk: Any) -> tuple[Tensor, Any]:
        loaded, counts = next(batches)
        batch = chunk.data_step(iter([(loaded,)]))

        def add(output: Tensor, **unused: Any) -> None:
            if counts:
                totals.add_(torch.stack([(output * batch["loss_mask"]).sum(), batch["loss_mask"].sum()]))

        return chunk.training_step(batch), add

    batches = [map(batch_at, range(count)) for _ in chunks]
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=batches if len(chunks) > 1 else batches[0],
        model=chunks,
        num_microbatches=count,
        seq_length=length,
        micro_batch_size=1,
        forward_only=True,
        collect_non_loss_data=True,
    )
    torch.distributed.all_reduce(totals)  # ranks that hold copies add to both alike
    return (totals[0] / totals[1]).item()
