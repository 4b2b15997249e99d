"""diffusers' Wan 2.2."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers import WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn

from recipes.backend.hf.base import within
from recipes.models.wan.weights import PublishedWan
from recipes.models.wan22 import EXPERTS


class Experts(nn.ModuleDict):
    """The two transformers as one model, with the methods that we use of diffusers' models."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Experts":
        return cls({name: WanTransformer3DModel.from_config(config) for name in EXPERTS})

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> "Experts":
        return cls({name: WanTransformer3DModel.from_pretrained(folder / name, **options) for name in EXPERTS})

    @property
    def config(self) -> Any:
        return self[EXPERTS[0]].config

    def save_config(self, folder: Path) -> None:
        for name, expert in self.items():
            expert.save_config(folder / name)

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> None:
        for expert in self.values():
            expert.enable_group_offload(*args, **kwargs)

    def forward(self, calls: dict[str, dict[str, Tensor]], return_dict: bool) -> tuple[list[Tensor]]:
        return ([self[name](**inputs, return_dict=False)[0] for name, inputs in calls.items()],)


class PublishedWan5B(PublishedWan):
    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        kind = WanImageToVideoPipeline if self.plan.data.references else WanPipeline
        return kind(**self.beside_transformer(encoders), transformer=network, expand_timesteps=True)


class PublishedWanExperts(PublishedWan):
    plan: Any
    network = Experts

    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        kind = WanImageToVideoPipeline if self.plan.data.references else WanPipeline
        return kind(**self.beside_transformer(encoders), **network, boundary_ratio=self.plan.architecture.boundary)

    def stand_ins(self, model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
        return {
            expert: lambda name=name, **inputs: model(calls={name: inputs})[0] for name, expert in self.skeleton.items()
        }

    def kohya_name(self, layer: str) -> str:
        return super().kohya_name(layer.partition(".")[2])

    def save_adapters(self, folder: Path, adapters: dict[str, Tensor], trained: dict[str, Tensor]) -> None:
        """One file for each expert, as diffusers loads them."""
        for name in EXPERTS:
            (folder / name).mkdir()
            super().save_adapters(folder / name, within(name, adapters), trained)
