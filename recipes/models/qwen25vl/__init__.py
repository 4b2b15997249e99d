"""Qwen2.5-VL: a windowed vision tower for images of any size, and a decoder with 3-D positions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import ceil, isqrt
from typing import Any, ClassVar, Self

from recipes.models.transformer import FREE_KEYS, PATCH, Chat, Grid, Language, Stack, two_layers
from recipes.spec.architecture import Adapted, Published, Weights
from recipes.spec.data import SizedImages
from recipes.spec.work import Work

MERGED = 2  # patches on a side that become one token
WINDOW = 4  # tokens on a side of a window of attention
TOKEN_SIDE = PATCH * MERGED
MOST_SLICES, LEAST_SLICE_TOKENS = 16, 4  # of a clip
FRAMES = 2  # frames in a patch; a still image fills both
# The windows of the decoder are off unless use_sliding_window is set, and the rate of tokens is that of videos.
OWN_FREE_KEYS = {"sliding_window", "max_window_layers", "tokens_per_second", "in_chans", "spatial_patch_size"}


@dataclass(frozen=True)
class Qwen25VL(Language):
    vision: Stack = field()  # not optional here; `field` drops the inherited default
    full_attention_every: int = 8  # the other vision blocks attend within windows
    norm_eps: float = field(default=1e-6, kw_only=True)

    backend = "recipes.models.qwen25vl.network:Qwen25VLModel"
    offers = frozenset({"fp8"})
    mlp_copies = 4  # NeMo's Qwen leaves SwiGLU unfused
    unsupported: ClassVar = {"cp": "NeMo's Qwen2.5-VL would split the tokens before it places the images among them"}
    chat: ClassVar = Chat(
        "",
        "<|im_start|>{role}\n",
        "<|im_end|>\n",
        image=("<|vision_start|>", "", "<|vision_end|>"),
        more=("<|box_start|>", "<|box_end|>"),
    )
    frames_in_a_slice = FRAMES
    coordinates = r"bbox_2d|point_2d|<\|box_start\|>|<points "

    def published(self) -> Published:
        stack, every = self.vision, self.full_attention_every
        vision = {"depth": stack.layers, "hidden_size": stack.hidden, "intermediate_size": stack.ffn}
        vision |= {
            "num_heads": stack.heads,
            "out_hidden_size": self.text.hidden,
            "window_size": WINDOW * MERGED * PATCH,
        }
        # Time, height and width share a head's frequencies 2 : 3 : 3.
        positions = {"mrope_section": [share * self.text.head_size // 16 for share in (2, 3, 3)]}
        config = {
            "model_type": "qwen2_5_vl",
            "text_config": self.published_decoder(rope_scaling=positions),
            "vision_config": {**vision, "fullatt_block_indexes": list(range(every - 1, stack.layers, every))},
        }
        derived = {"layer_types": ["full_attention"] * self.text.layers}
        return Published(
            "recipes.models.qwen25vl.weights:PublishedQwen25VL", config, free=FREE_KEYS | OWN_FREE_KEYS, derived=derived
        )

    def following(self, config: Mapping[str, Any]) -> Self:
        found = config["vision_config"]
        sizes = {"layers": found["depth"], "hidden": found["hidden_size"], "ffn": found["intermediate_size"]}
        vision = replace(self.vision, **sizes, heads=found["num_heads"], kv_groups=found["num_heads"])
        every = min(found["fullatt_block_indexes"], default=vision.layers) + 1
        return replace(self.following_decoder(config["text_config"]), vision=vision, full_attention_every=every)

    def flaws(self) -> Iterator[str]:
        yield from self.text.flaws("text", 16, gated=True, layer_norm=False, bias=False, qkv_bias=True, head_dim=None)
        yield from self.vision.vision_flaws(4, gated=True)

    def most_image_tokens(self, data: SizedImages) -> int:
        return data.max_image_tokens

    def image_grid(self, data: SizedImages, height: int, width: int) -> Grid:
        return Grid(*_rows_and_columns(height, width, data.max_image_tokens))

    def clip_grid(self, data: SizedImages, height: int, width: int, seconds: float) -> Grid:
        """The whole clip, in as many tokens as an image may have.

        A slice is a second, as Qwen's are, or else several whole ones: transformers rounds that figure down.
        """
        stride = max(ceil(round(seconds) / min(MOST_SLICES, data.max_image_tokens // LEAST_SLICE_TOKENS)), 1)
        slices = max(ceil(round(seconds) / stride), 1)
        return Grid(*_rows_and_columns(height, width, data.max_image_tokens // slices), slices, stride)

    def vision_weights(self, vision: Stack) -> Iterator[Weights]:
        merged, h = vision.hidden * MERGED**2, self.text.hidden
        yield Weights("patch embeddings", "vision", whole=3 * FRAMES * PATCH**2 * vision.hidden + vision.norm)
        # transformers joins its q, k and v too.
        yield vision.block("vision blocks", "vision", separate=Adapted(mlp=vision.hidden))
        yield Weights("projector", "projector", whole=h, split=(merged + 1) * merged + merged * h)

    def count_vision_work(self, vision: Stack, data: SizedImages, work: Mapping[str, Work]) -> None:
        """Count the vision tower's work on the largest square image."""
        side, blocks = isqrt(data.max_image_tokens), work["vision blocks"]
        patches, merged = (side * MERGED) ** 2, vision.hidden * MERGED**2
        whole, rest = divmod(side, WINDOW)
        in_window = ((whole * WINDOW**2 + rest**2) * MERGED**2) ** 2 / patches  # the mean over all patches
        full = vision.layers // self.full_attention_every / vision.layers
        work["patch embeddings"].linear(patches, 3 * FRAMES * PATCH**2, vision.hidden, on_data=True)
        vision.normalize(work["patch embeddings"], patches)
        vision.attend(blocks, patches, full * patches + (1 - full) * in_window)
        if blocks.trained:
            blocks.keep(patches * vision.hidden / blocks.layout.tp)  # the windows' outputs, joined
        vision.mlp(blocks, patches, self.mlp_copies)
        two_layers(work["projector"], side**2, merged, merged, self.text.hidden)


def _rows_and_columns(height: int, width: int, most: int) -> tuple[int, int]:
    """At most `most` tokens that keep an image's shape. Qwen's own function lets a thin strip exceed that."""
    rows, columns = (max(round(side / TOKEN_SIDE), 1) for side in (height, width))
    if rows * columns <= most:
        return rows, columns
    shrink = (height * width / most) ** 0.5
    rows, columns = (min(max(int(side / shrink), 1), most) for side in (height, width))
    return rows, columns
