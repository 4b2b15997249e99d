"""The optimizer's step: one pass over the gradients for their norm, and one that scales, clips and updates.

Megatron's own step reads the count of tokens and the norm on the host, and makes a pass for each factor.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.optimizer import DistributedOptimizer
from nemo import lightning as nl
from torch import Tensor, distributed

from recipes.backend.device import to_host
from recipes.backend.optim.adamw import AdamW, Step
from recipes.backend.optim.adamw8bit import AdamW8bit
from recipes.backend.optim.own import own_rule
from recipes.backend.optim.shares import Share, shares_of, unchained
from recipes.backend.optim.whole import WholeMatrices
from recipes.backend.patches.megatron import drop_gradient_buffer, no_master_weights
from recipes.backend.patches.torch import ManyTensors
from recipes.backend.weights.files import StoredShards
from recipes.backend.weights.shards import AVERAGE, WEIGHT, Shard
from recipes.estimate.state import has_gradient_buffer
from recipes.spec.faults import refusal
from recipes.spec.fixes import drop
from recipes.spec.plan import Plan

MUON = {"adjust_lr_fn": "match_rms_adamw"}  # so that it takes AdamW's rates


class ShardedOptimizer(nl.MegatronOptimizerModule):
    """Megatron's optimizer, with its sharding, and a step that never waits for the device."""

    tokens: Tensor  # that the summed gradients are to be divided by
    rule: AdamW

    def follow(self, plan: Plan) -> "ShardedOptimizer":
        self.offloads, self.ema, kind = plan.memory.offload_optimizer, plan.optimizer.ema, plan.optimizer.kind
        self.has_buffer = has_gradient_buffer(plan)
        if kind == "muon":
            self.rule = WholeMatrices(torch.optim.Muon, MUON, only_matrices=True, offloads=self.offloads)
        else:
            self.rule = AdamW8bit() if kind == "adamw8bit" else AdamW()
        return self

    def use(self, kind: type[torch.optim.Optimizer], **options: Any) -> None:
        """Update the weights with `kind(weights, **options)`, at the plan's learning rate and weight decay."""
        if self.rule.name != AdamW.name:
            raise refusal("customize", "--optimizer and --customize both choose the optimizer", drop("optimizer"))
        self.rule = own_rule(kind, options, self.config.weight_decay > 0, self.offloads)

    def optimizers(self, model: Any) -> list[torch.optim.Optimizer]:
        with no_master_weights if self.offloads and not model[0].module.ddp_config.use_megatron_fsdp else nullcontext():
            (optimizer,) = super().optimizers(model)
        self.chunks, self.chained, self.steps = list(model), unchained(optimizer.mcore_optimizer), 0
        self.groups = optimizer.param_groups
        for name in ("shares", "batches"):
            self.__dict__.pop(name, None)
        optimizer.mcore_optimizer.step, optimizer.mcore_optimizer.owner = self.step, self
        wrapper = self.chunks[0].module
        if wrapper.ddp_config.use_megatron_fsdp and parallel_state.get_tensor_model_parallel_world_size() == 1:
            # Only the sums over tensor parallel ranks read these views, which are fp32 copies of bf16 gradients.
            wrapper.module.attach_grad_to_optimizer_state = lambda: None
        if not self.has_buffer and get_num_microbatches() == 1:  # a user's own data module may have more
            drop_gradient_buffer(wrapper)
        return [optimizer]

    def finalize_model_grads(self, model: Any, tokens: Tensor, **groups: Any) -> None:
        super().finalize_model_grads(model, None, **groups)
        distributed.all_reduce(tokens, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        distributed.all_reduce(tokens, group=parallel_state.get_pipeline_model_parallel_group())  # the last has them
        self.tokens = tokens.clamp(min=1).float()

    @cached_property
    def shares(self) -> list[list[Share]]:
        """Those of each of Megatron's optimizers."""
        found = [list(shares_of(each, self.chunks)) for each in self.chained]
        for share in chain(*found) if self.offloads else ():
            share.master = to_host(share.weight.float())
        return found

    @cached_property
    def batches(self) -> dict[AdamW, list[list[Share]]]:
        """The batches of the rule and of plain AdamW. Their state is made here, on the first step or on resuming."""
        rest, stored = AdamW(), self.rule.stored
        rest.stored = stored
        taken: dict[AdamW, list[Share]] = {self.rule: [], rest: []}
        for share in chain(*self.shares):
            taken[rule := self.rule if self.rule.takes(share) else rest].append(share)
            state = rule.start(share, self.steps)
            if self.ema:
                state[AVERAGE] = torch.zeros_like(share.weight, dtype=torch.float32)
            if self.ema and stored:
                stored.fill_all(AVERAGE, share.shards(state[AVERAGE]))
            share.state = {name: to_host(each) if self.offloads and each.ndim else each for name, each in state.items()}
        return {rule: rule.batches(shares) for rule, shares in taken.items()}

    def restore(self, stored: StoredShards) -> None:
        self.rule.stored, self.steps = stored, stored.checkpoint.step
        self.batches  # noqa: B018  made now, so that a damaged checkpoint is named before the first step

    def saved(self) -> Iterator[tuple[str, Shard]]:
        """What this rank saves of the master weights and their state, each shard with its kind."""
        torch.cuda.synchronize()  # offloaded state may still be on its way
        for rule, batches in self.batches.items():
            yield from rule.saved(list(chain(*batches)))
        for share in (each for each in chain(*self.shares) if each.is_unique):
            yield from ((WEIGHT, shard) for shard in share.shards(share.master))
            yield from ((AVERAGE, shard) for shard in share.shards(share.state[AVERAGE])) if self.ema else ()

    @torch.no_grad()
    def step(self) -> tuple[bool, Tensor, None]:
        norm, divisor = self._norm() / self.tokens, self.tokens
        if self.config.clip_grad > 0:
            divisor = divisor * ((norm + 1e-6) / self.config.clip_grad).clamp(min=1)
        for rule, batches in self.batches.items():
            for index, batch in enumerate(batches):
                with _on_device(batch) if self.offloads else nullcontext(batch) as shares:
                    rule.update(shares, Step(self.steps + 1, self.groups[0]["lr"], divisor, index))
                    self._finish(shares)
        self.steps += 1
        settings = self.chunks[0].module.ddp_config
        if isinstance(self.chained[0], DistributedOptimizer) and (
            settings.use_megatron_fsdp or not settings.overlap_param_gather
        ):
            for chunk in self.chunks:
                chunk.module.start_param_sync()
        return True, norm, None

    def _finish(self, shares: list[Share]) -> None:
        """Bring the model's weights and their moving average up to the master weights."""
        masters, step = [share.master for share in shares], self.steps + 1
        if shares and (self.offloads or shares[0].weight.dtype != torch.float32):
            ManyTensors.copy([share.weight for share in shares], masters)
        if shares and self.ema:
            # As in diffusers' EMAModel, the decay rises from 0, so that a short run is not mostly its first weights.
            decay = min(self.ema, step / (9 + step)) if step > 1 else 0
            ManyTensors.lerp([share.state[AVERAGE] for share in shares], masters, 1 - decay)

    def _norm(self) -> Tensor:
        total = torch.zeros_like(self.tokens)
        for optimizer, shares in zip(self.chained, self.shares, strict=True):
            counted = [share.gradient for share in shares if share.counts_in_norm]
            square = ManyTensors.norms(counted).square().sum() if counted else torch.zeros_like(total)
            distributed.all_reduce(square, group=optimizer.get_grad_stats_parallel_group())
            total += square
        return total.sqrt()


@contextmanager
def _on_device(shares: list[Share]) -> Iterator[list[Share]]:
    """Copies of offloaded shares on the device, which are then written back. The host waits for neither."""

    def fetched(tensor: Tensor) -> Tensor:
        return tensor.to(shares[0].weight.device, non_blocking=True, copy=True)

    copies = [
        replace(each, master=fetched(each.master), state={k: fetched(v) for k, v in each.state.items()})
        for each in shares
    ]
    yield copies
    for share, copy in zip(shares, copies, strict=True):
        for target, source in zip(
            (share.master, *share.state.values()), (copy.master, *copy.state.values()), strict=True
        ):
            target.copy_(source, non_blocking=True)
    copies.clear()  # before the next batch is fetched
