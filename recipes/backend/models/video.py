"""What the transformers over the latents of Wan's VAE share: the encoders, and a sequence split among ranks."""

import torch
from transformers import UMT5EncoderModel

from recipes.backend.data.encoders import Pipeline, tokenize
from recipes.backend.data.module import Sample
from recipes.backend.models.denoiser import DenoiserModel, Encode
from recipes.models.denoiser import REFERENCES
from recipes.models.video import VideoTransformer
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan


class VideoModel(DenoiserModel):
    plan: Plan[VideoTransformer, CaptionedClips]

    def encoders(self, pipeline: Pipeline) -> Encode:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean  # slow to import, and a cache has no need of it

        vae = pipeline.video_vae(self.plan.architecture.channels)
        mean, std = (
            torch.tensor(vae.config[name]).view(-1, 1, 1, 1).cuda() for name in ("latents_mean", "latents_std")
        )
        t5 = pipeline.t5("text_encoder", UMT5EncoderModel, self.plan.architecture.text_size)
        tokenizer = pipeline.tokenizer("tokenizer")

        def encode(batch: Sample) -> Sample:
            pixels = batch["pixels"] if batch["pixels"].ndim == 5 else batch["pixels"].unsqueeze(2)
            text = tokenize(tokenizer, list(map(prompt_clean, batch["caption"])), self.plan.data.text_length)
            clips = {"latents": pixels}
            if REFERENCES in self.plan.architecture.feature_shapes(self.plan.data):  # the first frame, and then grey
                clips[REFERENCES] = torch.cat([pixels[:, :, :1], torch.zeros_like(pixels[:, :, 1:])], dim=2)
            latents = {name: (vae.encode(each).latent_dist.mode() - mean) / std for name, each in clips.items()}
            return {
                **{name: each if name == "latents" else each.unsqueeze(1) for name, each in latents.items()},
                # As in Wan's own pipeline, padding is zeros.
                "prompt_embeds": t5(**text).last_hidden_state * text["attention_mask"].unsqueeze(-1),
            }

        return encode
