"""transformers' Llama."""

from typing import Any

from transformers import LlamaForCausalLM

from recipes.backend.hf.language import PublishedLanguage
from recipes.backend.hf.links import Links
from recipes.models.llama3 import Llama3
from recipes.spec.data import Text
from recipes.spec.plan import Plan


class PublishedLlama3(PublishedLanguage):
    plan: Plan[Llama3, Text]
    network = LlamaForCausalLM

    def positions(self) -> dict[str, Any]:
        return {"rope_theta": self.plan.architecture.rope_base, "max_position_embeddings": self.plan.data.seq_length}

    def links(self) -> Links:
        return self.decoder("model", "lm_head")
