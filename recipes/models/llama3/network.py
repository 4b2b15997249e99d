"""NeMo's Llama 3."""

from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import ModuleSpec
from nemo.collections.llm.gpt.model.llama import Llama3Config8B

from recipes.backend.kernels.layers import has_transformer_engine
from recipes.backend.models.language import LanguageModel, decoder_config
from recipes.models.llama3 import Llama3
from recipes.spec.data import Text
from recipes.spec.plan import Plan


def cuda_graphs_of(plan: Plan) -> dict[str, Any]:
    """The layers record themselves if their config asks. The schedule captures them if the outermost config does."""
    is_on = plan.kernels.cuda_graphs
    return {"cuda_graph_impl": "local" if is_on else "none", "use_te_rng_tracker": is_on}


def llama3_config(plan: Plan[Llama3, Text]) -> Llama3Config8B:
    """The config of a Llama decoder. Every size of Llama 3 has the 8B's settings, but for its dimensions."""
    kernels = plan.kernels

    def layer(config: Llama3Config8B) -> ModuleSpec:
        return get_gpt_layer_with_transformer_engine_spec(
            use_te_op_fuser=config.use_transformer_engine_op_fuser, use_te_activation_func=config.use_te_activation_func
        )

    return Llama3Config8B(
        **{"bias_activation_fusion": not kernels.te_activation} | decoder_config(plan),
        **cuda_graphs_of(plan),
        transformer_layer_spec=layer,
        rotary_base=plan.architecture.rope_base,
        apply_rope_fusion=has_transformer_engine(),
        use_transformer_engine_op_fuser=kernels.te_op_fuser,
        use_te_activation_func=kernels.te_activation,
        activation_func_fp8_input_store=kernels.fp8_activation_input,
        tp_comm_overlap=plan.communication.tp_comm_overlap,
    )


class Llama3Model(LanguageModel):
    plan: Plan[Llama3, Text]

    def __init__(self, plan: Plan[Llama3, Text]) -> None:
        super().__init__(plan)
        self.config = llama3_config(plan)
