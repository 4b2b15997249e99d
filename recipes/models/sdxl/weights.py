"""diffusers' SDXL."""

from typing import Any

from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from recipes.backend.hf.denoiser import PublishedDenoiser
from recipes.models.sdxl import Sdxl
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan


class PublishedSdxl(PublishedDenoiser):
    plan: Plan[Sdxl, CaptionedClips]
    network = UNet2DConditionModel

    def kohya_name(self, layer: str) -> str:
        """Stability's code numbers the resnets of all levels in one row: three to a level, after one convolution."""
        if layer.startswith("mid_block"):
            return layer.replace("mid_block.attentions.0", "middle_block.1")
        side, level, _, index, own = layer.split(".", 4)
        place = 3 * int(level) + int(index)
        return f"input_blocks.{place + 1}.1.{own}" if side == "down_blocks" else f"output_blocks.{place}.1.{own}"

    def pipeline(self, network: nn.Module, encoders: Any) -> StableDiffusionXLPipeline:
        sizes, tokenizers = (
            self.plan.architecture.clip_sizes,
            [encoders.tokenizer(name) for name in ("tokenizer", "tokenizer_2")],
        )
        for tokenizer in tokenizers:
            tokenizer.model_max_length = self.plan.data.text_length  # the pipeline has no argument for it
        usual = self.scheduler(
            EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
        )
        objective = "v_prediction" if self.plan.data.objective == "v" else "epsilon"
        trained = {"prediction_type": objective, "rescale_betas_zero_snr": self.plan.data.zero_snr}
        return StableDiffusionXLPipeline(
            encoders.image_vae(network.config.in_channels),
            encoders.clip("text_encoder", CLIPTextModel, sizes[0]),
            encoders.clip("text_encoder_2", CLIPTextModelWithProjection, sizes[1]),
            *tokenizers,
            network,
            EulerDiscreteScheduler.from_config(usual.config, **trained),
        )

    def sampling(self) -> dict[str, Any]:
        return {}
