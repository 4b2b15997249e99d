"""Tiny models of transformers, of kinds that the project's code does not name."""

import json
from unittest import mock

from recipes.stored import facts

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 320, "intermediate_size": 96, "head_dim": 16, "max_position_embeddings": 128}
SIZES |= {"pad_token_id": 256, "eos_token_id": 257, "bos_token_id": None}
WINDOWED = SIZES | {"sliding_window": 8, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4 = WINDOWED | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
GEMMA4 |= {"num_kv_shared_layers": 1, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
CONFIGS = {
    "qwen3": SIZES | {"tie_word_embeddings": True},
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": WINDOWED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3": {"text_config": WINDOWED, "vision_config": VISION | {"image_size": 28}, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": GEMMA4,
        "vision_config": VISION | {"num_key_value_heads": 2, "use_clipped_linears": True},
    },
    "mistral": SIZES | {"sliding_window": 8},
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": SIZES | {"logits_scaling": 4.0},
    "phi": SIZES,  # its output layer has a bias
    "glm4_moe": SIZES | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt2": {"vocab_size": 320, "n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 128}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "qwen3_5_text": SIZES
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16)
    | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}


def save_models(home, kinds):
    """No weight or stored buffer keeps a constant first value, behind which a fault could hide. Returns their facts."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from recipes.backend.data.tokenizers import byte_tokenizer
    from recipes.models.hf_text.facts import examined

    for kind in kinds:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **CONFIGS[kind]))
        for tensor in model.state_dict().values():
            tensor.add_(torch.randn_like(tensor) * 0.1)
        model.save_pretrained(home / kind)
        byte_tokenizer().save_pretrained(home / kind)
    configs = (json.loads((home / kind / "config.json").read_text()) for kind in kinds)
    return {(json.dumps(config), None): examined(config) for config in configs}


def remember_facts(found):
    """Spares an import of torch for each model."""
    with mock.patch.object(facts, "_traced", lambda *key: found[key]):
        for key in found:
            facts.facts_of(*key)
