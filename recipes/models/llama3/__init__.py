"""Llama 3: a dense decoder with grouped-query attention."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from recipes.models.transformer import FREE_KEYS, Chat, Language, Stack
from recipes.spec.architecture import Published

VOCABULARY = 128_256
TOKENIZER = "meta-llama/Meta-Llama-3-8B"
LLAMA3_8B = Stack(layers=32, hidden=4096, ffn=14336, heads=32, kv_groups=8)
LLAMA3_70B = Stack(layers=80, hidden=8192, ffn=28672, heads=64, kv_groups=8)
TINY = Stack(layers=4, hidden=64, ffn=192, heads=4, kv_groups=2)
TINY_VOCABULARY = 320  # one token for each byte, and the special ones


@dataclass(frozen=True)
class Llama3(Language):
    backend = "recipes.models.llama3.network:Llama3Model"
    chat: ClassVar = Chat("<|begin_of_text|>", "<|start_header_id|>{role}<|end_header_id|>\n\n", "<|eot_id|>")
    offers = frozenset(
        {"fp8", "cuda_graphs", "te_op_fuser", "te_activation", "fp8_activation_input", "tp_comm_overlap"}
    )
    init_std = 0.01
    rope_base: ClassVar[int] = 500_000

    def published(self) -> Published | None:
        text = self.text
        if not text.gated or text.layer_norm or (text.qkv_bias and not text.bias):
            return None
        return Published(
            "recipes.models.llama3.weights:PublishedLlama3", self.published_llama(), free=FREE_KEYS | {"pretraining_tp"}
        )

    def published_llama(self) -> dict[str, Any]:
        biases = {"attention_bias": self.text.bias, "mlp_bias": self.text.bias}
        return self.published_decoder(model_type="llama", head_dim=self.text.head_size, **biases)

    def following(self, config: Mapping[str, Any]) -> Self:
        found = self.following_decoder(config)
        return replace(found, text=replace(found.text, bias=config["attention_bias"] and config["mlp_bias"]))


@dataclass(frozen=True)
class SmolLM2(Llama3):
    tied: bool = field(default=True, kw_only=True)

    chat: ClassVar = Chat("", "<|im_start|>{role}\n", "<|im_end|>\n")
    rope_base = 100_000
