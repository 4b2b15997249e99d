"""diffusers' Wan 2.2, trained by flow matching."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.special import ndtr, ndtri

from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of
from recipes.backend.models.diffusers import DiffusersNetwork
from recipes.models.denoiser import REFERENCES
from recipes.models.video import FRAME_STRIDE
from recipes.models.wan.network import WanModel
from recipes.models.wan22 import EXPERTS
from recipes.models.wan22.weights import Experts


class Wan5BModel(WanModel):
    def forward_step(self, batch: Sample) -> Tensor:
        if not self.plan.data.references:
            return super().forward_step(batch)
        latents, time = batch["latents"], self.shifted(self.share(batch["level"]))
        times = time.view(-1, 1, 1, 1, 1).expand_as(latents[:, :1]).clone()
        times[:, :, 0] = 0  # the VAE is causal, so these latents are those of the first frame alone
        inputs = self.inputs(batch, times) | {"timestep": 1000 * times[..., ::2, ::2].flatten(1)}
        rest = batch | {"latents": latents[:, :, 1:]}
        return self.loss(self(**inputs)[:, :, 1:], (batch["noise"] - latents)[:, :, 1:], rest)


class WanExpertsModel(WanModel):
    plan: Any

    def network(self, vp_stage: int | None) -> nn.Module:
        return DiffusersNetwork(self.config, Experts({name: self.transformer() for name in EXPERTS}))

    def times(self, level: Tensor) -> list[Tensor]:
        """A time for each expert: what --timesteps and the shift would draw within that expert's range."""
        data, boundary = self.plan.data, self.plan.architecture.boundary
        unshifted = torch.tensor(boundary / (data.flow_shift - (data.flow_shift - 1) * boundary))
        below = float(unshifted if data.timesteps == "uniform" else ndtr(unshifted.logit()))  # the share of all draws
        quantiles = below + ndtr(level) * (1 - below), ndtr(level) * below
        return [self.shifted(self.share(ndtri(each))) for each in quantiles]

    def forward_step(self, batch: Sample) -> Tensor:
        calls = {
            name: self.inputs(batch, time.view(-1, 1, 1, 1, 1))
            for name, time in zip(EXPERTS, self.times(batch["level"]), strict=True)
        }
        if REFERENCES in batch:
            first = batch[REFERENCES][:, 0].to(dtype_of(self.plan))
            mask = torch.zeros_like(first[:, :FRAME_STRIDE])
            mask[:, :, 0] = 1
            for inputs in calls.values():
                inputs["hidden_states"] = torch.cat([inputs["hidden_states"], mask, first], dim=1)
        return sum(self.loss(each, batch["noise"] - batch["latents"], batch) for each in self(calls=calls)) / len(calls)
