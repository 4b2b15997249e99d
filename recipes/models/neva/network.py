"""NeMo's NeVA."""

from nemo.collections.vlm.neva.model.base import MCoreNevaModel, NevaConfig
from nemo.collections.vlm.vision.clip_vit import CLIPViTL_14_336_Config
from PIL import Image
from torch import Tensor, nn

from recipes.backend.data.module import Sample
from recipes.backend.data.processors import neva_processor
from recipes.backend.models.base import shared_config
from recipes.backend.models.images import WithImages
from recipes.backend.models.language import LanguageModel, projector_config, stage_of, vision_config
from recipes.models.llama3.network import cuda_graphs_of, llama3_config
from recipes.models.neva import Neva
from recipes.models.transformer import Grid
from recipes.spec.data import Conversations
from recipes.spec.plan import Plan


class Network(WithImages, MCoreNevaModel):
    def see(self, images: Tensor) -> Tensor:  # type: ignore[override]
        patches = self.vision_model(images, num_unused_layers=0)[:, 1:]  # without the class token
        return self.vision_projection(patches.flatten(0, 1))


class NevaModel(LanguageModel):
    plan: Plan[Neva, Conversations]

    def __init__(self, plan: Plan[Neva, Conversations]) -> None:
        super().__init__(plan)
        neva = plan.architecture
        size = neva.image_size
        self.config = NevaConfig(
            language_transformer_config=llama3_config(plan),
            vision_transformer_config=vision_config(plan, neva.vision, CLIPViTL_14_336_Config, img_h=size, img_w=size),
            vision_projection_config=projector_config(
                plan, "mcore_mlp", neva.vision.hidden, ffn_hidden_size=neva.text.hidden
            ),
            vision_feature_layer=-1,  # the architecture has left CLIP's unused last layer out
            **shared_config(plan),
            **cuda_graphs_of(plan),
        )

    def network(self, vp_stage: int | None) -> nn.Module:
        return Network(self.config, **stage_of(vp_stage))

    def pixels(self, frames: list[Image.Image], grid: Grid) -> Sample:
        processor = neva_processor(self.plan.architecture.image_size)
        return {"images": [processor(frames, return_tensors="pt", input_data_format="channels_last")["pixel_values"]]}
