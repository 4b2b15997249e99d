"""What the decoders with routed experts share: their config, and the loss that balances the experts' load."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from recipes.backend.data.module import Sample
from recipes.backend.device import own_device
from recipes.backend.kernels.layers import has_transformer_engine
from recipes.backend.models.language import LanguageModel
from recipes.spec.plan import Plan


def experts_config(plan: Plan[Any, Any], balance_weight: float) -> dict[str, Any]:
    count, size = plan.architecture.expert_dimensions()
    return {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": size,
        # Megatron weighs the loss by one rank's share of the sequence, which would dilute it under TP and CP.
        "moe_aux_loss_coeff": balance_weight * plan.parallelism.tp * plan.parallelism.cp,
        "moe_grouped_gemm": has_transformer_engine(),
    }


class ModelWithExperts(LanguageModel):
    balance_weight: float = 0

    def tune(self, network: nn.Module) -> None:
        super().tune(network)
        # Its gradient is the sum of the balance losses, which gets them out of compiled and recomputed blocks.
        self.trained_share, self.routed_tokens = torch.ones((), device=own_device(), requires_grad=True), 0
        for layer in network.modules():
            if isinstance(layer, TopKRouter):
                layer.trained_share = self.trained_share

    def forward_step(self, batch: Sample) -> Tensor:
        if not self.balance_weight:
            return super().forward_step(batch)
        share, tokens = (batch["loss_mask"] * (batch["tokens"] >= 0)).mean(), batch["tokens"].numel()

        def start_backward(_: Tensor) -> None:
            self.trained_share.data.copy_(share)  # again, since a pipeline has run other micro batches meanwhile
            self.routed_tokens += tokens

        self.trained_share.data.copy_(share)
        if (output := super().forward_step(batch)).requires_grad:
            output.register_hook(start_backward)
        return output

    def step_metrics(self) -> dict[str, Tensor]:
        """The mean balance loss of the layers, before its weight. It is 1 where the experts are evenly loaded."""
        if not self.balance_weight or self.plan.kernels.cuda_graphs:  # which keep only the weights' gradients
            return {}
        layers, total = (
            sum(group.blocks for group in self.plan.architecture.groups if group.experts),
            self.trained_share.grad,
        )
        count = self.balance_weight * layers * self.routed_tokens * self.plan.data_parallel_size
        self.trained_share.grad, self.routed_tokens = None, 0
        return {"balance_loss": self.trained_share.new_zeros(()) if total is None else total / count}
