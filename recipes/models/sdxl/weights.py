"""diffusers' SDXL."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from PIL.Image import Image
from torch import Tensor, nn

from recipes.backend.data.encoders import Pipeline
from recipes.backend.hf.base import Request
from recipes.backend.hf.denoiser import PublishedDenoiser
from recipes.models.sdxl import Sdxl
from recipes.models.sdxl.text import CLASSES, blocks_of, load_clips, tokenizing
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan


class PublishedSdxl(PublishedDenoiser):
    plan: Plan[Sdxl, CaptionedClips]
    network = UNet2DConditionModel
    export: Path | None = None  # that is being sampled from

    def kohya_name(self, layer: str) -> str:
        """Stability's code numbers the resnets of all levels in one row: three to a level, after one convolution."""
        if layer.startswith("mid_block"):
            return layer.replace("mid_block.attentions.0", "middle_block.1")
        side, level, _, index, own = layer.split(".", 4)
        place = 3 * int(level) + int(index)
        return f"input_blocks.{place + 1}.1.{own}" if side == "down_blocks" else f"output_blocks.{place}.1.{own}"

    def pipeline(self, network: nn.Module, encoders: Any) -> StableDiffusionXLPipeline:
        tokenizers = [encoders.tokenizer(name) for name in ("tokenizer", "tokenizer_2")]
        for tokenizer in tokenizers:
            tokenizer.model_max_length = self.plan.data.text_length  # the pipeline has no argument for it
        usual = self.scheduler(
            EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
        )
        objective = "v_prediction" if self.plan.data.objective == "v" else "epsilon"
        trained = {"prediction_type": objective, "rescale_betas_zero_snr": self.plan.data.zero_snr}
        return StableDiffusionXLPipeline(
            encoders.image_vae(network.config.in_channels),
            *self._clips(encoders).values(),
            *tokenizers,
            network,
            EulerDiscreteScheduler.from_config(usual.config, **trained),
        )

    def sampling(self) -> dict[str, Any]:
        return {}

    def sample(self, export: Path, request: Request) -> list[Image]:
        self.export = export
        return super().sample(export, request)

    def sample_live(self, model: nn.Module, request: Request, embedded: Any) -> list[Image]:
        """Adapted text encoders embed the prompt anew. The pipeline's negative prompt is zeros, and stays so."""
        if self.plan.architecture.clips:
            ids = tokenizing(Pipeline(self.plan), self.plan.data.text_length)([request.prompt])
            ((_, negative, _, pooled_negative),) = embedded
            text, pooled = (each.to(self.dtype) for each in model(prompt_ids=ids))
            embedded = [(text, negative, pooled, pooled_negative)]
        return super().sample_live(model, request, embedded)

    def save_text_encoders(self, folder: Path, changes: dict[str, Tensor], dtype: torch.dtype) -> None:
        encoders = Pipeline(replace(self.plan, data=replace(self.plan.data, quantize_encoders=False)))
        clips = {name: deepcopy(clip).cpu().float() for name, clip in self._clips(encoders).items()}
        for layer, change in changes.items():
            blocks = blocks_of(clips[layer.partition(".")[0]])
            blocks.get_submodule(layer.partition(".layers.")[2]).weight.add_(change)
        for name, clip in clips.items():
            clip.to(dtype).save_pretrained(folder / name)

    def _clips(self, encoders: Any) -> dict[str, Any]:
        if self.export and self.plan.architecture.clips and encoders.with_text:
            return {
                name: cls.from_pretrained(self.export / name, dtype=self.dtype).cuda() for name, cls in CLASSES.items()
            }
        return load_clips(encoders, self.plan.architecture.clip_sizes)
