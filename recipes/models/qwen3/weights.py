"""transformers' Qwen3 and Qwen3-MoE."""

from functools import cached_property
from typing import Any

from transformers import Qwen3ForCausalLM, Qwen3MoeForCausalLM

from recipes.backend.hf.language import PublishedLanguage
from recipes.backend.hf.links import Links, gated_mlp, layers
from recipes.models.qwen3 import Qwen3, Qwen3Moe
from recipes.spec.data import Text
from recipes.spec.plan import Plan

HEAD_NORMS = {".q_norm": ".q_layernorm", ".k_norm": ".k_layernorm"}
ROUTED = {
    ".input_layernorm": ".self_attention.linear_qkv.layer_norm",
    ".post_attention_layernorm": ".pre_mlp_layernorm",
    ".mlp.gate": ".mlp.router",
}


class PublishedQwen3(PublishedLanguage):
    plan: Plan[Qwen3, Text]

    def network_class(self) -> Any:
        return Qwen3MoeForCausalLM if isinstance(self.plan.architecture, Qwen3Moe) else Qwen3ForCausalLM

    def positions(self) -> dict[str, Any]:
        return {"rope_theta": 1_000_000, "max_position_embeddings": self.plan.data.seq_length}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """As the files have them. The library stacks a layer's experts when it loads them."""
        found: dict[str, tuple[int, ...]] = {}
        for name, weight in self.skeleton.named_parameters():
            layer, _, own = name.rpartition(".")
            if layer.endswith(".experts"):
                parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
                count, rows, columns = weight.shape
                found |= {
                    f"{layer}.{n}.{part}.weight": (rows // len(parts), columns) for n in range(count) for part in parts
                }
            else:
                found[name] = tuple(weight.shape)
        return found

    def links(self) -> Links:
        return self.decoder("model", "lm_head")

    def rest_of_block(self, theirs: str, ours: str, index: int) -> Links:
        yield from layers(f"{theirs}.self_attn", f"{ours}.self_attention", HEAD_NORMS)
        if isinstance(qwen := self.plan.architecture, Qwen3Moe):
            yield from layers(theirs, ours, ROUTED)
            for expert in range(qwen.experts):
                yield from gated_mlp(f"{theirs}.mlp.experts.{expert}", f"{ours}.mlp.experts.{expert}", qwen.text.ffn)
        else:
            yield from super().rest_of_block(theirs, ours, index)
