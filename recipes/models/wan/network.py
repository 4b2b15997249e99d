"""diffusers' Wan 2.1, trained by flow matching. Its attention runs on torch's fused, memory-efficient kernels."""

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of
from recipes.backend.models.diffusers import DiffusersNetwork, placeholder_config
from recipes.backend.models.video import VideoModel
from recipes.backend.patches.diffusers import context_parallel_plan, keep_rotary_tables_exact
from recipes.backend.transforms.context_parallel import split_sequence
from recipes.models.wan import Wan
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan


class WanModel(VideoModel):
    plan: Plan[Wan, CaptionedClips]
    block_types = (WanTransformerBlock,)

    def __init__(self, plan: Plan[Wan, CaptionedClips]) -> None:
        super().__init__(plan)
        self.config = placeholder_config(plan)

    def network(self, vp_stage: int | None) -> nn.Module:
        return DiffusersNetwork(self.config, self.transformer())

    def transformer(self) -> nn.Module:
        wan = self.plan.architecture
        longest = max(map(max, wan.grids(self.plan.data)))
        model = WanTransformer3DModel.from_config(wan.published().config, rope_max_seq_len=longest)
        keep_rotary_tables_exact(model.rope)
        if self.plan.parallelism.cp > 1:
            split_sequence(model, context_parallel_plan(model), [block.attn1 for block in model.blocks])
        return model

    def inputs(self, batch: Sample, time: Tensor) -> dict[str, Tensor]:
        """The transformer's arguments. `time` has the latents' axes."""
        return {
            "hidden_states": torch.lerp(batch["latents"], batch["noise"], time).to(dtype_of(self.plan)),
            "timestep": time.flatten() * 1000,
            "encoder_hidden_states": batch["prompt_embeds"].to(dtype_of(self.plan)),
        }

    def forward_step(self, batch: Sample) -> Tensor:
        time = self.shifted(self.share(batch["level"])).view(-1, 1, 1, 1, 1)
        return self.loss(self(**self.inputs(batch, time)), batch["noise"] - batch["latents"], batch)
