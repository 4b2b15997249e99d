"""NeMo's Qwen2.5-VL."""

from collections.abc import Sequence
from typing import Any

import torch
from nemo.collections.llm.gpt.model.base import transformer_engine_layer_spec
from nemo.collections.llm.gpt.model.qwen2 import Qwen2Config
from nemo.collections.vlm.qwen2vl.data.multimodal_tokens import IMAGE_TOKEN_INDEX
from nemo.collections.vlm.qwen2vl.model.base import MCoreQwen2VLModel, Qwen2VLConfig, Qwen25VLVisionConfig
from PIL import Image
from torch import Tensor, nn
from transformers import Qwen2VLImageProcessor

from recipes.backend.data.module import Sample
from recipes.backend.data.text import ImagePreprocessor, Picture
from recipes.backend.models.base import shared_config
from recipes.backend.models.images import WithImages
from recipes.backend.models.language import LanguageModel, decoder_config, projector_config, stage_of, vision_config
from recipes.backend.models.qwen25vl_vision import Grids, Vision
from recipes.backend.strategy import dtype_of
from recipes.models.qwen25vl import MERGED, Qwen25VL
from recipes.models.transformer import PATCH
from recipes.spec.data import SizedImages
from recipes.spec.plan import Plan

TOKEN_SIDE = PATCH * MERGED


class Network(WithImages, MCoreQwen2VLModel):
    def see(self, patches: Tensor, grids: Grids) -> Tensor:  # type: ignore[override]
        return self.vision_projection(self.vision_model(patches, grids))


class Model(LanguageModel):
    plan: Plan[Qwen25VL, SizedImages]
    varying_towers = ("vision",)

    def __init__(self, plan: Plan[Qwen25VL, SizedImages]) -> None:
        super().__init__(plan)
        qwen = plan.architecture
        self.published, merged = qwen.published().config, qwen.vision.hidden * MERGED**2
        self.config = Qwen2VLConfig(
            language_transformer_config=Qwen2Config(
                **decoder_config(plan), transformer_layer_spec=transformer_engine_layer_spec
            ),
            vision_transformer_config=vision_config(
                plan,
                qwen.vision,
                Qwen25VLVisionConfig,
                embed_dim=qwen.vision.hidden,
                fullatt_block_indexes=self.published["vision_config"]["fullatt_block_indexes"],
            ),
            vision_projection_config=projector_config(plan, "mcore_mlp", merged, ffn_hidden_size=merged),
            **shared_config(plan),
        )

    def network(self, vp_stage: int | None) -> nn.Module:
        # NeMo's shares of a head's frequencies are for heads of 128.
        shares = self.published["text_config"]["rope_scaling"]["mrope_section"]
        self.config.language_transformer_config.mrope_section = shares
        return Network(self.config, **stage_of(vp_stage))

    def tune(self, network: nn.Module) -> None:
        super().tune(network)
        if network.vision_model is not None:
            Vision.adopt(network.vision_model)

    def image_preprocessor(self) -> ImagePreprocessor:
        opening, _, closing = map(self.vocabulary.markup, self.plan.architecture.chat.image)
        most = self.plan.data.max_image_tokens
        processor = Qwen2VLImageProcessor(do_resize=False)

        def preprocess(image: Image.Image) -> Picture:
            rows, columns = token_grid(image.height, image.width, most)
            resized = image.resize((columns * TOKEN_SIDE, rows * TOKEN_SIDE), Image.Resampling.BICUBIC)
            found = processor(resized, return_tensors="pt", input_data_format="channels_last")
            fields = {"pixel_values": [found["pixel_values"]], "image_grid_thw": (1, rows * MERGED, columns * MERGED)}
            return Picture(opening + [IMAGE_TOKEN_INDEX] * (rows * columns) + closing, fields)

        return preprocess

    def image_inputs(self, batch: Sample) -> dict[str, Any]:
        is_image, grids = batch["tokens"] == IMAGE_TOKEN_INDEX, tuple(map(tuple, batch["image_grid_thw"]))
        places = torch.stack([positions(row, grid) for row, grid in zip(is_image, grids, strict=True)], dim=1)
        patches = batch["pixel_values"].to(dtype_of(self.plan))
        return {"is_image": is_image, "positions": places, "patches": patches, "grids": grids}


def token_grid(height: int, width: int, most: int) -> tuple[int, int]:
    """The rows and columns of at most `most` tokens that keep the image's shape.

    Qwen's own function lets a thin strip exceed that.
    """
    rows, columns = (max(round(side / TOKEN_SIDE), 1) for side in (height, width))
    if rows * columns <= most:
        return rows, columns
    shrink = (height * width / most) ** 0.5
    rows, columns = (min(max(int(side / shrink), 1), most) for side in (height, width))
    return rows, columns


def positions(is_image: Tensor, grid: Sequence[int]) -> Tensor:
    """The time, height and width position of each token. NeMo's own function knows only one tokenizer's ids."""
    rows, columns = grid[1] // MERGED, grid[2] // MERGED
    index = torch.arange(len(is_image), device=is_image.device)
    start = is_image.int().argmax()
    within = index - start
    text = torch.where(within < 0, index, index - rows * columns + max(rows, columns))
    image = start + torch.stack([torch.zeros_like(within), within // columns, within % columns])
    return torch.where(is_image, image, text)
