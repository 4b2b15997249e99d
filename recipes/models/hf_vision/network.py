"""One of transformers' image-text models under MegatronStrategy."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from PIL import Image
from torch import nn

from recipes.backend.data.module import Sample
from recipes.backend.data.text import Picture
from recipes.backend.device import dtype_of
from recipes.models.hf_text.network import HuggingFaceModel
from recipes.models.hf_vision.chats import ProcessedChats, Processor


class HuggingFaceVisionModel(HuggingFaceModel):
    plan: Any

    @cached_property
    def processor(self) -> Processor:
        return Processor(self.plan, self.vocabulary)

    def picture(self, image: Image.Image) -> Picture:
        return self.processor.picture(image)

    def sequences(self, reader: Any, documents: Any) -> Any:
        return ProcessedChats(reader, documents, self.processor)

    def is_compiled(self, tower: str) -> bool:
        """Vision towers read the sizes of their images from tensors."""
        return tower == "language" and super().is_compiled(tower)

    def tower_roots(self, network: nn.Module) -> Mapping[str, nn.Module]:
        """A tower may be several modules, anywhere in the model. Its root is a tree of those, at their paths."""
        facts = self.plan.architecture
        borders = [f"model.{each}" for each in (*facts.vision_modules, *facts.projector_modules)]

        def mirror(module: nn.Module, path: str, tower: str) -> nn.Module:
            made = nn.Module()
            for name, part in (*module.named_children(), *module.named_parameters(recurse=False)):
                if any(each.startswith(f"{path}{name}.") for each in borders):
                    setattr(made, name, mirror(part, f"{path}{name}.", tower))
                elif facts.tower_of(f"{path}{name}".removeprefix("model.")) == tower:
                    setattr(made, name, part)
            made.config, made.whole = network.config, [network]
            return made

        return {tower: mirror(network, "", tower) for tower in facts.towers}

    def forward_step(self, batch: Sample) -> Any:
        self._mark_trained(batch.get("trained"))
        images = self.processor.arguments(batch["tokens"], batch, dtype_of(self.plan))
        return self(batch["tokens"], batch["labels"], **images)
