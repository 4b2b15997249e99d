"""NeMo's Qwen3."""

from nemo.collections.llm.gpt.model.base import transformer_engine_layer_spec
from nemo.collections.llm.gpt.model.qwen3 import Qwen3Config

from recipes.backend.kernels.layers import has_transformer_engine
from recipes.backend.models.experts import ModelWithExperts, experts_config
from recipes.backend.models.language import decoder_config
from recipes.models.qwen3 import Qwen3, Qwen3Moe
from recipes.spec.data import Text
from recipes.spec.plan import Plan


class Qwen3Model(ModelWithExperts):
    def __init__(self, plan: Plan[Qwen3, Text]) -> None:
        super().__init__(plan)
        qwen, routing = plan.architecture, {}
        if isinstance(qwen, Qwen3Moe):
            # The published configs leave the balance loss off, and so does fine-tuning.
            self.balance_weight = 0 if plan.saving.init_from else 1e-3
            routing = experts_config(plan, self.balance_weight) | {
                "moe_router_topk": qwen.experts_per_token,
                "moe_router_pre_softmax": not qwen.renormalized,
                "moe_token_dispatcher_type": "alltoall",
            }
        self.config = Qwen3Config(
            **decoder_config(plan),
            **routing,
            transformer_layer_spec=transformer_engine_layer_spec,
            apply_rope_fusion=has_transformer_engine(),
        )
