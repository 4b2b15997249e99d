"""diffusers' Wan 2.1."""

import re
from typing import Any

from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch import nn
from transformers import UMT5EncoderModel

from recipes.backend.hf.denoiser import PublishedDenoiser
from recipes.models.wan import Wan
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan

# The parts of a layer's name, as Wan's own code has them.
MAKERS = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "net.0.proj": "0", "net.2": "2"}


class PublishedWan(PublishedDenoiser):
    plan: Plan[Wan, CaptionedClips]
    network = WanTransformer3DModel

    def kohya_name(self, layer: str) -> str:
        return re.sub("|".join(MAKERS), lambda part: MAKERS[part[0]], layer)

    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        return WanPipeline(**self.beside_transformer(encoders), transformer=network)

    def beside_transformer(self, encoders: Any) -> dict[str, Any]:
        flow = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
        return {
            "tokenizer": encoders.tokenizer("tokenizer"),
            "text_encoder": encoders.t5("text_encoder", UMT5EncoderModel, self.plan.architecture.text_size),
            "vae": encoders.video_vae(self.plan.architecture.channels),
            "scheduler": self.scheduler(flow),
        }

    def sampling(self) -> dict[str, Any]:
        return {"max_sequence_length": self.plan.data.text_length, "num_frames": self.plan.data.frames}
