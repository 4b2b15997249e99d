"""NeVA, NeMo's LLaVA: a CLIP vision tower, an MLP projector and a Llama 3 decoder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from recipes.models.llama3 import Llama3
from recipes.models.transformer import PATCH, Stack, two_layers
from recipes.spec.architecture import Published, Weights, indivisible
from recipes.spec.work import Work

FREE_KEYS = {"image_seq_length", "projection_dim", "initializer_factor"}


@dataclass(frozen=True)
class Neva(Llama3):
    vision: Stack = field()  # not optional here; `field` drops the inherited default
    image_size: int = 336

    backend = "recipes.models.neva.network:NevaModel"
    offers = Llama3.offers - {"tp_comm_overlap"} | {"init_vision"}

    def published(self) -> Published | None:
        if not (decoder := super().published()):
            return None
        clip = self.vision.published(model_type="clip_vision_model", image_size=self.image_size, patch_size=PATCH)
        clip |= {"num_hidden_layers": self.vision.layers + 1, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
        config: dict[str, Any] = {"model_type": "llava", "text_config": self.published_llama(), "vision_config": clip}
        config |= {"vision_feature_layer": -2, "vision_feature_select_strategy": "default"}
        spare = self.vision.block("last block", "vision").each + self.vision.norm
        config |= {"projector_hidden_act": "gelu"}
        return Published(
            "recipes.models.neva.weights:PublishedNeva", config, spare=spare, free=decoder.free | FREE_KEYS
        )

    def following(self, config: Mapping[str, Any]) -> Self:
        clip = config["vision_config"]
        vision = replace(self.vision.following(clip), layers=clip["num_hidden_layers"] - 1)
        return replace(super().following(config["text_config"]), vision=vision, image_size=clip["image_size"])

    def flaws(self) -> Iterator[str]:
        yield from super().flaws()
        yield from self.vision.vision_flaws(1, gated=False)
        yield from indivisible("image_size", self.image_size, "a patch", PATCH)

    def most_image_tokens(self, data: Any = None) -> int:
        return (self.image_size // PATCH) ** 2

    def vision_weights(self, vision: Stack) -> Iterator[Weights]:
        h = self.text.hidden
        # The patch projection, a position for each patch and for the class token, and the class token itself.
        rows = 3 * PATCH**2 + self.most_image_tokens() + 2
        yield Weights("patch embeddings", "vision", whole=rows * vision.hidden + vision.norm)
        yield vision.block("vision blocks", "vision")
        yield Weights("projector", "projector", whole=h, split=(vision.hidden + 1) * h + h * h)

    def count_vision_work(self, vision: Stack, data: Any, work: Mapping[str, Work]) -> None:
        patches, h = self.most_image_tokens(), self.text.hidden
        work["patch embeddings"].linear(patches, 3 * PATCH**2, vision.hidden, on_data=True)
        vision.normalize(work["patch embeddings"], patches + 1)
        vision.attend(work["vision blocks"], patches + 1, patches + 1, rotary=False)
        vision.mlp(work["vision blocks"], patches + 1, copies=2)  # CLIP's quick GELU
        two_layers(work["projector"], patches, vision.hidden, h, h)
