"""diffusers' Wan 2.1, trained by flow matching. Its attention runs on torch's fused, memory-efficient kernels."""

from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of
from recipes.backend.kernels.attention import gathered
from recipes.backend.models.diffusers import DiffusersNetwork, placeholder_config
from recipes.backend.models.video import VideoModel, own_part
from recipes.backend.patches.diffusers import keep_rotary_tables_exact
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
        wan = self.plan.architecture
        longest = max(map(max, wan.grids(self.plan.data)))
        model = WanTransformer3DModel.from_config(wan.published().config, rope_max_seq_len=longest)
        keep_rotary_tables_exact(model.rope)
        if self.plan.parallelism.cp > 1:
            _split_sequence(model)
        return DiffusersNetwork(self.config, model)

    def forward_step(self, batch: Sample) -> Tensor:
        latents, dtype = batch["latents"], dtype_of(self.plan)
        noise, level = batch["noise"], batch["level"]
        time = self.shifted(self.share(level))
        predicted = self(
            hidden_states=torch.lerp(latents, noise, time.view(-1, 1, 1, 1, 1)).to(dtype),
            timestep=time * 1000,
            encoder_hidden_states=batch["prompt_embeds"].to(dtype),
        )
        return self.loss(predicted, noise - latents, batch)


def _split_sequence(model: WanTransformer3DModel) -> None:
    """Each rank runs the blocks on its part of the tokens. All ranks get the whole prediction, and the same loss."""
    model.rope.register_forward_hook(lambda _, __, tables: tuple(own_part(table, dim=1) for table in tables))
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: (own_part(inputs[0], dim=1), *inputs[1:]))
    model.proj_out.register_forward_hook(lambda _, __, output: gathered(output, dim=1))
    for block in model.blocks:
        block.attn1.set_processor(_AcrossRanks(block.attn1.processor))


class _AcrossRanks:
    """An attention processor that runs diffusers' own, and hands its kernel the keys and values of all ranks."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.gathering = processor, _Gathering()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.gathering:
            return self.processor(*args, **kwargs)


class _Gathering(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            kwargs = kwargs | {name: gathered(kwargs[name], dim=2) for name in ("key", "value")}
        elif function is Tensor.unflatten:  # which torch 2.9 cannot trace from within a mode
            function = torch.unflatten
        return function(*args, **kwargs or {})
