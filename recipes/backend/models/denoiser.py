"""What diffusion models share: stored features, captioned media encoded on the device, or synthetic features."""

from collections.abc import Callable, Iterator
from functools import cached_property
from math import prod
from random import Random
from typing import Any

import torch

from recipes.backend.data.captioned import CaptionedSamples, SyntheticFeatures
from recipes.backend.data.encoded import EncodeOnce
from recipes.backend.data.encoders import Pipeline
from recipes.backend.data.module import Sample, Samples
from recipes.backend.models.base import RecipeModel
from recipes.backend.seeds import generator_for
from recipes.datasets.held_out import validation_plan
from recipes.datasets.mixture import mixed
from recipes.models.denoiser import REFERENCES, DenoiserPlan

Encode = Callable[[Sample], Sample]


def scaled(pixels: torch.Tensor) -> torch.Tensor:
    return pixels / 127.5 - 1


def latents_of(batch: Sample, encode: Callable[[torch.Tensor], torch.Tensor]) -> Sample:
    """The latents of a batch's images, and of those that they are edits of."""
    references = [encode(scaled(each)) for each in batch["references"].unbind(1)] if "references" in batch else []
    return {"latents": encode(batch["pixels"])} | ({REFERENCES: torch.stack(references, dim=1)} if references else {})


class DenoiserModel(RecipeModel):
    plan: DenoiserPlan
    encoded: EncodeOnce | None = None

    def encoders(self, pipeline: Pipeline) -> Encode:
        """A function from a batch of pixels and captions to latents and text embeddings."""
        raise NotImplementedError

    @cached_property
    def encode(self) -> Encode:
        # A closure keeps the encoders out of the module tree, where FSDP and the optimizer would find them.
        return torch.no_grad()(self.encoders(Pipeline(self.plan)))

    def samples(self, held_out: bool = False) -> Samples:
        plan = validation_plan(self.plan) if held_out else self.plan
        if not plan.data.path:
            return SyntheticFeatures(plan)
        originals = mixed(plan, lambda one: CaptionedSamples(one, held_out))
        return self.encoded.samples(originals, held_out) if self.encoded else originals

    def noise(self, seed: int, sample: Sample | None = None) -> Sample:
        data, sample = self.plan.data, sample or {}
        shape = self.plan.architecture.shapes_at(data, sample.get("size", (data.height, data.width)))["latents"]
        is_dropped = "caption" in sample and Random(seed).random() < data.caption_dropout
        if is_dropped:
            return self.draw(seed, shape) | (self.encoded.without_caption() if self.encoded else {"caption": ""})
        return self.draw(seed, shape)

    def draw(self, seed: int, shape: tuple[int, ...]) -> Sample:
        """The noise of latents of this shape, and one standard normal that sets its level."""
        drawn = torch.randn(1 + prod(shape), generator=generator_for(seed))
        return {"level": drawn[0], "noise": drawn[1:].view(shape)}

    def share(self, level: torch.Tensor) -> torch.Tensor:
        """From a standard normal to a number between 0 and 1, drawn as --timesteps says."""
        return torch.special.ndtr(level) if self.plan.data.timesteps == "uniform" else level.sigmoid()

    def shifted(self, sigma: torch.Tensor) -> torch.Tensor:
        shift = self.plan.data.flow_shift
        return shift * sigma / (1 + (shift - 1) * sigma)

    def loss(self, predicted: torch.Tensor, target: torch.Tensor, batch: Sample) -> torch.Tensor:
        """The mean squared error, or the mean of the user's own loss. The first axis is that of the samples."""
        if self.own_loss:
            return self.own_loss(predicted.float(), target, batch).mean()
        if "mask" not in batch:
            return torch.nn.functional.mse_loss(predicted.float(), target)
        return self.masked((predicted.float() - target).square(), batch).mean()

    def masked(self, losses: torch.Tensor, batch: Sample) -> torch.Tensor:
        """The losses, each times its place's value in the mask, as in kohya's scripts and OneTrainer."""
        if "mask" not in batch:
            return losses
        latents, mask = batch["latents"], batch["mask"]
        return losses * self.arranged(
            mask.view(len(mask), *[1] * (latents.ndim - 3), *mask.shape[1:]).expand_as(latents)
        )

    def arranged(self, latents: torch.Tensor) -> torch.Tensor:
        """A batch of latents in the form of the network's output."""
        return latents

    def with_features(self, batch: Sample) -> Sample:
        """The batch with latents and text embeddings for every sample.

        The encoders are loaded when they are first needed.
        """
        if "pixels" not in batch:
            return batch
        encoded = self.encode(batch | {"pixels": scaled(batch["pixels"])})
        if "latents" in batch:
            places = batch["is_raw"].int().argsort(stable=True).argsort()
            encoded = {name: torch.cat([batch[name], value])[places] for name, value in encoded.items()}
        # As a cache gives them. The order in memory would otherwise choose other kernels.
        return batch | {name: value.contiguous() for name, value in encoded.items()}

    def data_step(self, batches: Iterator[Any]) -> Sample:
        batch = self.with_features(super().data_step(batches))
        # The loss is one mean for the microbatch, and all microbatches are of one size.
        return batch | {"loss_mask": torch.ones(1, device=batch["latents"].device)}
