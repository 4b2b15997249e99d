"""Qwen3: a decoder that normalizes its queries and keys. It is dense, or has routed experts in every block."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from recipes.models.transformer import FREE_KEYS, Chat, Language, count_parts, held_tokens
from recipes.spec.architecture import Published, Weights, indivisible
from recipes.spec.work import Work

WEIGHTS = "recipes.models.qwen3.weights:PublishedQwen3"
OWN_FREE_KEYS = FREE_KEYS | {"sliding_window", "max_window_layers"}  # which count only under use_sliding_window


@dataclass(frozen=True)
class Qwen3(Language):
    norm_eps: float = field(default=1e-6, kw_only=True)

    backend = "recipes.models.qwen3.network:Qwen3Model"
    chat: ClassVar = Chat("", "<|im_start|>{role}\n", "<|im_end|>\n")
    offers = frozenset({"fp8"})
    prefers_own_class = True

    def published(self) -> Published:
        config = self.published_decoder(model_type="qwen3", head_dim=self.text.head_size)
        derived = {"layer_types": ["full_attention"] * self.text.layers}
        return Published(WEIGHTS, config, free=OWN_FREE_KEYS, derived=derived)

    def following(self, config: Mapping[str, Any]) -> Self:
        return self.following_decoder(config)

    def flaws(self) -> Iterator[str]:
        return self.text.flaws("text", 2, gated=True, layer_norm=False, bias=False, qkv_bias=False)

    def language_blocks(self) -> Iterator[Weights]:
        (block,) = super().language_blocks()
        yield replace(block, whole=block.whole + 2 * self.text.head_size)

    def count_block_work(self, work: Mapping[str, Work], tokens: float, keys: int) -> None:
        block = work["language blocks"]
        self.text.attend(block, tokens, keys, decoder=True)
        self.text.normalize_heads(block, tokens)
        block.keep(tokens * self.text.queries / block.layout.tp)  # the queries are copied out for their norm
        self.count_mlp_work(block, tokens)

    def count_mlp_work(self, work: Work, tokens: float) -> None:
        self.text.mlp(work, tokens, self.mlp_copies, decoder=True)


@dataclass(frozen=True)
class Qwen3Moe(Qwen3):
    """`text.ffn` is the size of one expert."""

    experts: int = 128
    experts_per_token: int = 8
    renormalized: bool = True  # whether the weights of a token's experts add up to 1

    adaptable: ClassVar = {"attention": Language.adaptable["attention"]}

    def published(self) -> Published:
        config = self.published_decoder(
            model_type="qwen3_moe",
            head_dim=self.text.head_size,
            moe_intermediate_size=self.text.ffn,
            num_experts=self.experts,
            num_experts_per_tok=self.experts_per_token,
            norm_topk_prob=self.renormalized,
        )
        del config["intermediate_size"]  # of dense blocks, and it has none
        return Published(WEIGHTS, config, free=OWN_FREE_KEYS | {"intermediate_size", "output_router_logits"})

    def following(self, config: Mapping[str, Any]) -> Self:
        found = self.following_decoder({**config, "intermediate_size": config["moe_intermediate_size"]})
        routing = {"experts_per_token": config["num_experts_per_tok"], "renormalized": config["norm_topk_prob"]}
        return replace(found, experts=config["num_experts"], **routing)

    def flaws(self) -> Iterator[str]:
        yield from super().flaws()
        for name, size in {"text.hidden": self.text.hidden, "text.ffn": self.text.ffn}.items():
            yield from indivisible(name, size, "for the experts' grouped products", 8)
        if not 1 < self.experts_per_token <= self.experts:
            yield f"experts_per_token must be from 2 to the number of experts, {self.experts}"

    def language_blocks(self) -> Iterator[Weights]:
        text = self.text
        block = replace(text, ffn=0).block("language blocks", "language", stage="spread")
        whole = block.whole + 2 * text.head_size + self.experts * text.hidden
        yield replace(block, whole=whole, experts=self.experts * 3 * text.hidden * text.ffn)

    def count_mlp_work(self, work: Work, tokens: float) -> None:
        """The experts are taken to be evenly loaded."""
        work.experts_per_token = self.experts_per_token
        layout, h, held = work.layout, self.text.hidden, held_tokens(work, tokens)
        routed, ffn = held * layout.etp * self.experts_per_token, self.text.ffn / layout.etp
        count_parts(work, held * h)
        self.text.normalize(work, held)
        with work.inside("mlp", inputs=held * h):
            work.linear(held, h, self.experts, adapters=0)
            work.linear(routed, h, 2 * ffn, adapters=0)
            work.keep(routed * ffn * (2 if work.compiled else 4))
            work.linear(routed, ffn, h, keeps=work.cheap(routed * ffn), adapters=0)
        work.widest = max(work.widest, (3 * routed * h, work.widest[1]))

    def expert_dimensions(self) -> tuple[int, int]:
        return self.experts, self.text.ffn
