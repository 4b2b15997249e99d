"""NeMo's Qwen2.5-VL."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from nemo.collections.llm.gpt.model.base import transformer_engine_layer_spec
from nemo.collections.llm.gpt.model.qwen2 import Qwen2Config
from nemo.collections.vlm.qwen2vl.model.base import MCoreQwen2VLModel, Qwen2VLConfig, Qwen25VLVisionConfig
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import InterpolationMode, pil_to_tensor, resize
from transformers import Qwen2_5_VLConfig

from recipes.backend.data.module import Sample
from recipes.backend.data.processors import qwen_processor
from recipes.backend.device import dtype_of, sent
from recipes.backend.models.base import shared_config
from recipes.backend.models.images import WithImages, placed
from recipes.backend.models.language import LanguageModel, decoder_config, projector_config, stage_of, vision_config
from recipes.models.qwen25vl import FRAMES, MERGED, TOKEN_SIDE, Qwen25VL
from recipes.models.qwen25vl.vision import Grids, Vision
from recipes.models.transformer import PATCH, Grid
from recipes.spec.data import SizedImages
from recipes.spec.plan import Plan


class Network(WithImages, MCoreQwen2VLModel):
    def see(self, patches: Tensor, grids: Grids) -> Tensor:  # type: ignore[override]
        return self.vision_projection(self.vision_model(patches, grids))


class Qwen25VLModel(LanguageModel):
    plan: Plan[Qwen25VL, SizedImages]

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
        # A second's worth of positions. Published weights bring their own.
        network.language_model.tokens_per_second = Qwen2_5_VLConfig().vision_config.tokens_per_second

    def varies_in_size(self, tower: str) -> bool:
        return tower == "vision" or super().varies_in_size(tower)

    def pixels(self, frames: list[Image.Image], grid: Grid) -> Sample:
        # As transformers' processor resizes. It would choose the size itself, and knows nothing of our clips.
        size = [grid.rows * TOKEN_SIDE, grid.columns * TOKEN_SIDE]
        resized = [resize(pil_to_tensor(frame), size, InterpolationMode.BICUBIC) for frame in frames]
        processor = qwen_processor(self.plan.data.max_image_tokens)
        patches = processor(resized, do_resize=False, return_tensors="pt", input_data_format="channels_first")[
            "pixel_values"
        ]
        if len(frames) > 1:  # the processor has filled each patch with copies of one frame
            single = patches.view(grid.slices, FRAMES, -1, 3, FRAMES, PATCH**2)[:, :, :, :, 0]
            patches = single.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
        return {"images": [patches], "grids": [tuple(grid)]}

    def image_inputs(self, batch: Sample) -> dict[str, Any]:
        grids, within = [Grid(*each) for each in batch["grids"]], self.positions if self.plan.data.pack else None
        places = positions(batch["tokens"] < 0, grids, self.towers[-1].root.tokens_per_second, within)
        # To the tower, each slice of a clip is an image.
        slices = tuple((1, each.rows * MERGED, each.columns * MERGED) for each in grids for _ in range(each.slices))
        return {"positions": places, "patches": batch["images"].to(dtype_of(self.plan)), "grids": slices}


def positions(is_image: Tensor, grids: Sequence[Grid], per_second: float, within: Tensor | None = None) -> Tensor:
    """The time, height and width of each token, as [3, batch, sequence]. NeMo's function knows one tokenizer's ids.

    `within` has each token's place in its own sample, where samples are packed.
    """
    # For each token: its offsets from its image's start, and how far it moves the start of what follows.
    rows = []
    for grid in grids:
        rows.append(own := numpy.indices((grid.slices, grid.rows, grid.columns, 1)).reshape(4, -1).T.copy())
        own[:, 0] = own[:, 0] * grid.seconds * per_second
        own[-1, 3] = own.max() + 1
    of_text = torch.arange(4, device=is_image.device).eq(3).long().expand(*is_image.shape, 4)
    *offsets, moves = placed(is_image, sent(torch.from_numpy(numpy.concatenate(rows))), of_text).unbind(2)
    starts = moves.cumsum(1) - moves
    if within is not None:
        starts = starts - starts.gather(1, torch.arange(is_image.shape[1], device=within.device) - within)
    return starts + torch.stack(offsets)
