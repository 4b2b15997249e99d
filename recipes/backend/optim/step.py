"""The optimizer's step: one pass over the gradients for their norm, and one in which AdamW scales, clips and updates.

Megatron's own step reads the count of tokens and the norm on the host, and makes a pass for each factor.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from nemo import lightning as nl
from torch import Tensor, distributed
from torch.optim.adamw import adamw

from recipes.backend.optim.elementwise import OwnOptimizer
from recipes.backend.patches.torch import ManyTensors
from recipes.backend.weights.live import Trained, flat, start_moments, trained_shares, unchained
from recipes.backend.weights.shards import MOMENTS

BATCH_VALUES = 2**27  # bf16 gradients are widened about so many at a time


class Batch(NamedTuple):
    """Flat tensors that one call of the kernel updates."""

    settings: dict[str, Any]  # their group in Adam, which has the current learning rate
    masters: list[Tensor]
    gradients: list[Tensor]
    moments: list[list[Tensor]]
    steps: list[Tensor]
    weights: list[Tensor]


class Part:
    """The tensors of one of Megatron's optimizers."""

    def __init__(self, optimizer: Any, chunks: list[Any]) -> None:
        self.ranks, adam = optimizer.get_grad_stats_parallel_group(), optimizer.optimizer
        shares = trained_shares(optimizer, chunks) if adam else {}
        self.counted = [
            share.gradient
            for master, share in shares.items()
            if param_is_not_shared(master) and param_is_not_tensor_parallel_duplicate(master)
        ]
        self.batches = [batch for group in adam.param_groups for batch in _batches(adam, group, shares)] if adam else []


def _batches(adam: torch.optim.Optimizer, group: dict[str, Any], shares: dict[Tensor, Trained]) -> Iterator[Batch]:
    batches: dict[int, list[Tensor]] = {}
    values = 0
    for master in filter(shares.__contains__, group["params"]):
        if master not in adam.state:
            start_moments(adam, master, step=0)
        batches.setdefault(values // BATCH_VALUES, []).append(master)
        values += len(shares[master].gradient)
    for masters in batches.values():
        yield Batch(
            group,
            [flat(master) for master in masters],
            [shares[master].gradient for master in masters],
            [[flat(adam.state[master][kind]) for master in masters] for kind in MOMENTS],
            [adam.state[master]["step"] for master in masters],
            [shares[master].weight for master in masters],
        )


class FusedAdam(nl.MegatronOptimizerModule):
    """Megatron's optimizer, with its sharding and its state, and a step that never waits for the device."""

    tokens: Tensor  # that the summed gradients are to be divided by
    own: OwnOptimizer | None = None

    def use(self, kind: type[torch.optim.Optimizer], **options: Any) -> None:
        """Update the weights with `kind(weights, **options)`, at the plan's learning rate and weight decay."""
        self.own = OwnOptimizer(kind, options, decays=self.config.weight_decay > 0)

    def optimizers(self, model: Any) -> list[torch.optim.Optimizer]:
        (optimizer,) = super().optimizers(model)
        self.chunks, self.chained = list(model), unchained(optimizer.mcore_optimizer)
        self.__dict__.pop("parts", None)
        self.own_optimizers: dict[int, torch.optim.Optimizer] = {}  # by batch
        optimizer.mcore_optimizer.step = self.step
        wrapper = self.chunks[0].module
        if wrapper.ddp_config.use_megatron_fsdp and parallel_state.get_tensor_model_parallel_world_size() == 1:
            # Only the sums over tensor parallel ranks read these views, which are fp32 copies of bf16 gradients.
            wrapper.module.attach_grad_to_optimizer_state = lambda: None
        return [optimizer]

    def finalize_model_grads(self, model: Any, tokens: Tensor, **groups: Any) -> None:
        super().finalize_model_grads(model, None, **groups)
        distributed.all_reduce(tokens, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        distributed.all_reduce(tokens, group=parallel_state.get_pipeline_model_parallel_group())  # the last has them
        self.tokens = tokens.clamp(min=1).float()

    @cached_property
    def parts(self) -> list[Part]:
        """Made on the first step, once a checkpoint has put its moments in place."""
        return [Part(optimizer, self.chunks) for optimizer in self.chained]

    @torch.no_grad()
    def step(self) -> tuple[bool, Tensor, None]:
        norm, divisor = self._norm() / self.tokens, self.tokens
        if self.config.clip_grad > 0:
            divisor = divisor * ((norm + 1e-6) / self.config.clip_grad).clamp(min=1)
        for index, batch in enumerate(batch for part in self.parts for batch in part.batches):
            if self.own:
                self._update_by(self.own, index, batch, divisor)
            else:
                _update(batch, divisor)
            if batch.weights[0].dtype != torch.float32:
                ManyTensors.copy(batch.weights, batch.masters)
        settings = self.chunks[0].module.ddp_config
        if isinstance(self.chained[0], DistributedOptimizer) and (
            settings.use_megatron_fsdp or not settings.overlap_param_gather
        ):
            for chunk in self.chunks:
                chunk.module.start_param_sync()
        return True, norm, None

    def _update_by(self, own: OwnOptimizer, index: int, batch: Batch, divisor: Tensor) -> None:
        if index not in self.own_optimizers:
            self.own_optimizers[index] = own.over(batch.masters, batch.moments, int(batch.steps[0]))
        own.update(self.own_optimizers[index], [each.float() / divisor for each in batch.gradients], batch.settings)

    def _norm(self) -> Tensor:
        total = torch.zeros_like(self.tokens)
        for part in self.parts:
            square = ManyTensors.norms(part.counted).square().sum() if part.counted else torch.zeros_like(total)
            distributed.all_reduce(square, group=part.ranks)
            total += square
        return total.sqrt()


def _update(batch: Batch, divisor: Tensor) -> None:
    settings = {name: batch.settings[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    beta1, beta2 = batch.settings["betas"]
    gradients = [gradient.float() for gradient in batch.gradients]
    state = (*batch.moments, [], batch.steps)
    adamw(batch.masters, gradients, *state, fused=True, grad_scale=divisor, beta1=beta1, beta2=beta2, **settings)
