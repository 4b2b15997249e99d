"""What diffusers' models share."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from torch import Tensor, nn

from recipes.backend.data.encoders import Pipeline
from recipes.backend.patches.diffusers import decode_in_fp32
from recipes.backend.published.base import PublishedModel, Request
from recipes.backend.published.links import Link, Links
from recipes.backend.weights.files import write_tensors
from recipes.models.denoiser import DenoiserPlan
from recipes.stored.hub import Repository


class PublishedDenoiser(PublishedModel):
    """A diffusers model. Its default links suit a model that training runs in diffusers' own class."""

    plan: DenoiserPlan
    network: ClassVar[Any]

    def pipeline(self, network: nn.Module, encoders: Any) -> DiffusionPipeline:
        """diffusers' pipeline for `network`, with the encoders that training used."""
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        """The pipeline's arguments, beside the prompt and the size."""
        raise NotImplementedError

    def make(self) -> nn.Module:
        return self.network.from_config(dict(self.given_config or self.published.config))

    def links(self) -> Links:
        return (Link(name, f"denoiser.model.{name}") for name in self.shapes)

    def full_config(self) -> dict[str, Any]:
        return dict(self.skeleton.config)

    def save_config(self, folder: Path, dtype: torch.dtype) -> list[str]:
        self.skeleton.save_config(folder)
        return []

    def save_adapters(self, folder: Path, adapters: dict[str, Tensor], trained: dict[str, Tensor]) -> None:
        part = self.published.subfolder
        write_tensors(folder / "pytorch_lora_weights.safetensors", {f"{part}.{k}": v for k, v in adapters.items()})

    def scheduler(self, default: SchedulerMixin) -> SchedulerMixin:
        """The scheduler of the pipeline that the encoders come from, or `default` if that has none."""
        source = self.plan.data.encoders
        config = Repository(source).file("scheduler", default.config_name) if source else None
        return default.from_pretrained(config.parent) if config else default

    def sample(self, export: Path, request: Request) -> Any:
        network, data = self.network.from_pretrained(export, torch_dtype=self.dtype).cuda(), self.plan.data
        pipeline = self.pipeline(network, Pipeline(data.encoders, self.dtype))
        arguments = self.sampling() | ({"num_inference_steps": request.steps} if request.steps else {})
        generator = torch.Generator().manual_seed(request.seed)
        decode_in_fp32(pipeline)
        size = {"height": data.height, "width": data.width}
        (samples,) = pipeline(
            request.prompt, **size, **arguments, generator=generator, output_type="pil", return_dict=False
        )
        return samples[0]
