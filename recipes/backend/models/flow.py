"""Flow matching for any of diffusers' image transformers. A model's `FlowAdapter` says all that is its own."""

from pkgutil import resolve_name

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recipes.backend.data.encoders import Pipeline
from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of, own_device
from recipes.backend.models.denoiser import DenoiserModel, Encode, latents_of
from recipes.backend.models.diffusers import DiffusersNetwork, placeholder_config
from recipes.backend.patches.diffusers import run_on
from recipes.backend.transforms.context_parallel import split_sequence
from recipes.models.image_transformer import ImageTransformer
from recipes.spec.data import Captioned
from recipes.spec.plan import Plan


class FlowModel(DenoiserModel):
    plan: Plan[ImageTransformer, Captioned]

    def __init__(self, plan: Plan[ImageTransformer, Captioned]) -> None:
        super().__init__(plan)
        self.adapter = resolve_name(plan.architecture.adapter)(plan, None)
        self.config, self.block_types = placeholder_config(plan), self.adapter.block_types

    def network(self, vp_stage: int | None) -> nn.Module:
        model = self.adapter.make()
        self.adapter.prepare(model)
        if self.plan.parallelism.cp > 1:
            split_sequence(model, *self.adapter.splitting(model))
        return DiffusersNetwork(self.config, model)

    def takes_adapter(self, layer: str) -> bool:
        targets, parts = self.plan.tuning.lora_targets, self.plan.architecture.parts_of(f"blocks.0.{layer}")
        return any(part.target in targets or not targets for part in parts)

    def varies_in_size(self, tower: str) -> bool:
        return self.plan.data.varies_in_size or bool(self.plan.data.path and self.plan.architecture.varies_with_caption)

    def encoders(self, encoders: Pipeline) -> Encode:
        pipeline, length = self.adapter.pipeline(self.adapter.skeleton, encoders), self.plan.data.text_length
        run_on(pipeline, own_device())

        def encode(batch: Sample) -> Sample:
            # One caption at a time, as in a call of the pipeline. Rows of zeros then mark the padding.
            references = batch.get("references", [()] * len(batch["caption"]))
            texts = [
                self.adapter.encode_text(pipeline, *each)[:length]
                for each in zip(batch["caption"], references, strict=True)
            ]
            embedded = torch.stack([pad(text, (0, 0, 0, length - len(text))) for text in texts])
            return latents_of(batch, lambda pixels: self.adapter.encode_image(pipeline, pixels)) | {
                "prompt_embeds": embedded
            }

        return encode

    def forward_step(self, batch: Sample) -> Tensor:
        latents, noise, sigma = batch["latents"], batch["noise"], self.shifted(self.share(batch["level"]))
        noised = torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1)).to(dtype_of(self.plan))
        inputs = batch | {"prompt_embeds": batch["prompt_embeds"].to(noised.dtype)}
        return self.loss(self.adapter.velocity(self, noised, sigma, inputs), noise - latents, batch)
