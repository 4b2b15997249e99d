"""Llama 4: a decoder with routed and shared experts, with a vision tower or without."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, Self

from recipes.models.transformer import (
    FREE_KEYS,
    LEAST_TEXT_TOKENS,
    PATCH,
    Chat,
    Grid,
    Language,
    Stack,
    count_parts,
    held_tokens,
    two_layers,
)
from recipes.spec.architecture import Published, Weights, indivisible
from recipes.spec.data import TextOrConversations
from recipes.spec.work import Work

ATTENTION_CHUNK = 8192
NEXT_TILE, END_OF_ROW = "<|tile_x_separator|>", "<|tile_y_separator|>"
# The temperature of attention rises only at the end of a chunk.
OWN_FREE_KEYS = {"attn_temperature_tuning", "attn_scale", "output_router_logits", "vision_feature_layer"}


@dataclass(frozen=True)
class Llama4(Language):
    experts: int = 16
    expert_ffn: int = 8192
    dense_every_other: bool = False  # or else every block has experts
    long_context: bool = True  # Scout's scaled rotary embedding and normalized queries and keys
    image_size: int = 336
    adapter_size: int = 4096

    backend = "recipes.models.llama4.network:Llama4Model"
    offers = frozenset({"fp8"})
    chat: ClassVar = Chat(
        "<|begin_of_text|>",
        "<|header_start|>{role}<|header_end|>\n\n",
        "<|eot|>",
        image=("<|image_start|><|image|>", "<|patch|>", "<|image_end|>"),
        more=(NEXT_TILE, END_OF_ROW),
    )
    init_std = 0.01

    def for_data(self, data: TextOrConversations) -> Self:
        return replace(super().for_data(data), vision=None if data.text_only else self.vision)

    def implications(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
        if self.vision and settings["data"]:  # the whole image takes the room of one more tile
            room = (settings["seq_length"] - LEAST_TEXT_TOKENS) // self.tile_side**2 - 1
            yield "max_tiles", max(min(settings["max_tiles"], room), 1), "--seq-length"

    def published(self) -> Published:
        backend, size = "recipes.models.llama4.weights:PublishedLlama4", self.adapter_size
        text = self.published_decoder(
            model_type="llama4_text",
            head_dim=self.text.head_size,
            intermediate_size=self.expert_ffn,
            intermediate_size_mlp=self.text.ffn,
            num_local_experts=self.experts,
            num_experts_per_tok=1,
            interleave_moe_layer_step=2 if self.dense_every_other else 1,
            use_qk_norm=self.long_context,
            attention_chunk_size=ATTENTION_CHUNK,
        )
        layers = range(1, self.text.layers + 1)
        derived = {
            "moe_layers": [layer - 1 for layer in layers if layer % 2 == 0 or not self.dense_every_other],
            "no_rope_layers": [int(layer % 4 != 0) for layer in layers],
            "layer_types": ["chunked_attention" if layer % 4 else "full_attention" for layer in layers],
        }
        keys: dict[str, Any] = {"free": FREE_KEYS | OWN_FREE_KEYS, "derived": derived}
        if not self.vision:
            return Published(backend, text, within="text_config", **keys)
        adapter = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), size)
        vision = self.vision.published(image_size=self.image_size, patch_size=PATCH, rope_theta=10_000, **adapter)
        return Published(backend, {"model_type": "llama4", "text_config": text, "vision_config": vision}, **keys)

    def following(self, config: Mapping[str, Any]) -> Self:
        text = config.get("text_config", config)
        found = replace(
            self.following_decoder({**text, "intermediate_size": text["intermediate_size_mlp"]}),
            experts=text["num_local_experts"],
            expert_ffn=text["intermediate_size"],
            dense_every_other=text["interleave_moe_layer_step"] == 2,
            long_context=text["use_qk_norm"],
        )
        if not (self.vision and (vision := config.get("vision_config"))):
            return found
        sizes = {"image_size": vision["image_size"], "adapter_size": vision["vision_output_dim"]}
        return replace(found, vision=self.vision.following(vision), **sizes)

    def flaws(self) -> Iterator[str]:
        yield from self.text.flaws("text", 2, gated=True, layer_norm=False, bias=False, qkv_bias=False)
        for name, size in {"text.hidden": self.text.hidden, "expert_ffn": self.expert_ffn}.items():
            yield from indivisible(name, size, "for the experts' grouped products", 8)
        if self.experts < 2:
            yield "a router needs at least 2 experts"
        if self.dense_every_other:
            yield from indivisible("text.layers", self.text.layers, "with dense_every_other", 2)
        if self.vision:
            yield from self.vision.vision_flaws(4, gated=False)
            yield from indivisible("image_size", self.image_size, "two patches", 2 * PATCH)

    @property
    def tile_side(self) -> int:
        """In tokens. Pixel shuffle joins 2 x 2 patches."""
        return self.image_size // PATCH // 2

    def most_image_tokens(self, data: TextOrConversations) -> int:
        """A synthetic image is one tile."""
        return self.tile_side**2 * (data.max_tiles + 1 if data.path and data.max_tiles > 1 else 1)

    def image_grid(self, data: TextOrConversations, height: int, width: int) -> Grid:
        """As transformers' processor chooses: the fewest tiles that hold the image, or those that shrink it least."""

        def loss(tiles: tuple[int, int]) -> tuple[int, int]:
            scale = self.image_size * min(tiles[0] * width, tiles[1] * height)  # times the image's area
            return max(height * width - scale, 0), prod(tiles)

        most = data.max_tiles
        tiles = min(((rows, n) for rows in range(1, most + 1) for n in range(1, most // rows + 1)), key=loss)
        return Grid(self.tile_side, self.tile_side, prod(tiles) + (tiles != (1, 1)), tiles=tiles)

    def image_markup(self, grid: Grid) -> list[str | int]:
        rows, columns = grid.tiles if grid.slices > 1 else (0, 0)
        tile = grid.rows * grid.columns
        row: list[str | int] = [*(tile, NEXT_TILE) * (columns - 1), tile, END_OF_ROW]
        return ["<|image_start|>", *row * rows, "<|image|>", tile, "<|image_end|>"]

    def vision_weights(self, vision: Stack) -> Iterator[Weights]:
        rows = (self.image_size // PATCH) ** 2 + 2  # the positions, with the class token's, and the class token
        whole, split = rows * vision.hidden + 2 * vision.norm, 3 * PATCH**2 * vision.hidden
        yield Weights("patch embeddings", "vision", whole=whole, split=split)
        yield vision.block("vision blocks", "vision")
        yield Weights("adapter", "vision", split=(4 * vision.hidden + self.adapter_size) * self.adapter_size)
        yield Weights("projector", "projector", split=self.adapter_size * self.text.hidden)

    def language_blocks(self) -> Iterator[Weights]:
        text = self.text
        dense = text.layers // 2 if self.dense_every_other else 0
        if dense:
            yield text.block("dense blocks", "language", blocks=dense, stage="spread")
        attention = replace(text, ffn=0).block("expert blocks", "language", blocks=text.layers - dense, stage="spread")
        expert = 3 * text.hidden * self.expert_ffn
        router = self.experts * text.hidden
        yield replace(
            attention, whole=attention.whole + router, split=attention.split + expert, experts=self.experts * expert
        )

    def count_vision_work(self, vision: Stack, data: Any, work: Mapping[str, Work]) -> None:
        tokens, size, tp = self.most_image_tokens(data), self.adapter_size, work["adapter"].layout.tp
        keys = 4 * self.tile_side**2 + 1  # a tile's patches, and its class token
        patches = tokens // self.tile_side**2 * keys
        work["patch embeddings"].linear(4 * tokens, 3 * PATCH**2, vision.hidden / tp, on_data=True)
        vision.normalize(work["patch embeddings"], 2 * patches)
        vision.attend(work["vision blocks"], patches, keys)
        vision.mlp(work["vision blocks"], patches, copies=1)
        two_layers(work["adapter"], tokens, 4 * vision.hidden, size, size)
        work["adapter"].keep(tokens * size)
        work["projector"].linear(tokens, size, self.text.hidden / tp)

    def count_block_work(self, work: Mapping[str, Work], tokens: float, keys: int) -> None:
        text, routed = self.text, work["expert blocks"]
        layout, held, h = routed.layout, held_tokens(routed, tokens), text.hidden
        for name in work.keys() & {"dense blocks", "expert blocks"}:
            text.attend(work[name], tokens, keys, decoder=True)
            if self.long_context:
                text.normalize_heads(work[name], tokens)
        if self.dense_every_other:
            text.mlp(work["dense blocks"], tokens, self.mlp_copies, decoder=True)
        count_parts(routed, held * h)
        text.normalize(routed, held)
        with routed.inside("mlp", inputs=held * h):
            routed.linear(held, h, self.experts, adapters=0)
            routed.keep(held * layout.etp * h)  # sorted by expert, to be weighed by the router
            # Every token passes the shared expert and one routed one. The routed ones are taken to be evenly loaded.
            weighed = routed.cheap(held * layout.etp * h)
            for count, ranks, keeps in ((tokens, layout.tp, 0), (held * layout.etp, layout.etp, weighed)):
                routed.linear(count, h, 2 * self.expert_ffn / ranks, keeps=keeps, adapters=0)
                routed.keep(count * self.expert_ffn / ranks * self.mlp_copies)
                activated = routed.cheap(count * self.expert_ffn / ranks)
                routed.linear(count, self.expert_ffn / ranks, h, keeps=activated, adapters=0)
        if layout.ep * layout.etp > 1:  # on their way, tokens are exchanged, gathered, sorted and sorted back
            routed.widest = max(routed.widest, (4 * held * layout.etp * h, routed.widest[1]))

    def expert_dimensions(self) -> tuple[int, int]:
        return self.experts, self.expert_ffn
