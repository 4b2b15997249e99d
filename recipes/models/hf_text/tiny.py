"""A config made narrow, and what a model that small shows about its mathematics."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipes.backend.patches.transformers import is_fused, known_packing
from recipes.models.hf_text.library import read_config
from recipes.models.hf_text.packing import attend_without_a_mask

VOCABULARY = 320  # one token for each byte, and the special ones
# The most that a key may be. Heads keep their size, on which rotary settings depend, and a model keeps its depth.
LIMITS = {
    r"vocab_size.*": VOCABULARY,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim|n_inner).*": 64,
    r"(q|kv|o)_lora_rank": 32,
    r"(moe_)?n(um)?_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k": 2,
    r"n_group|topk_group": 1,
    r"linear_num_(key|value)_heads": 2,
}
HEADS = 2


def narrowed(stored: Mapping[str, Any]) -> dict[str, Any]:
    config = read_config(stored)
    text = config.get_text_config()
    found = {key: value for key, value in config.to_dict().items() if key != "quantization_config"}
    section = (
        found if text is config else next(found[key] for key in config.sub_configs if getattr(config, key) is text)
    )
    names = [
        text.attribute_map.get(name, name) for name in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    ]
    hidden, heads, groups = (section.get(name) for name in names)
    if type(hidden) is type(heads) is int and heads > HEADS:
        section[names[0]], section[names[1]] = -(-hidden // heads // 8) * 8 * HEADS, HEADS
        section |= {names[2]: HEADS if groups == heads else 1} if groups else {}
    return _limited(found)


def _limited(section: Mapping[str, Any]) -> dict[str, Any]:
    def limited(key: str, value: Any) -> Any:
        if isinstance(value, dict | list):
            return _limited(value) if isinstance(value, dict) else [limited(key, each) for each in value]
        if type(value) is int and re.search(r"token_(id|index)$", key) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 16
        limits = (most for pattern, most in LIMITS.items() if type(value) is int and re.fullmatch(pattern, key))
        return min([value, *limits]) if type(value) is int else value

    return {key: limited(str(key), value) for key, value in section.items()}


def _logits(model: Any, tokens: Tensor, **inputs: Tensor) -> Tensor:
    with known_packing("position_ids" in inputs):
        return model(input_ids=tokens[None], use_cache=False, **inputs).logits[0]


@torch.no_grad()
def dependencies(model: Any) -> tuple[bool, bool, bool]:
    """Whether a token's logits are free of later tokens; of a sample packed before its own; and so without a mask."""
    for weight in model.eval().parameters():  # a weight that starts at zero would hide a path
        weight.add_(torch.randn_like(weight) * 0.05)
    tokens, places = torch.arange(3, 35), torch.arange(16).repeat(1, 2)
    alone = _logits(model, tokens[:16])

    def is_same(logits: Tensor) -> bool:
        return bool((logits - alone).abs().max() <= 1e-4 * alone.abs().max())

    def packs(model: Any, **inputs: Tensor) -> bool:
        try:
            return is_same(_logits(model, tokens.roll(16), position_ids=places, **inputs)[16:])
        except (TypeError, ValueError, RuntimeError, LookupError):  # it takes no such inputs
            return False

    settings = model.config.get_text_config().to_dict().items()
    # Sinks, caps and dropout in attention may change too little here to be seen.
    is_plain = not any(value and re.search("att.*(drop|cap)", key) for key, value in settings)
    if is_plain := is_plain and is_fused(model):
        attend_without_a_mask(maskless := copy.deepcopy(model))
    return is_same(_logits(model, tokens)[:16]), packs(model), is_plain and packs(maskless, packed=places)


def compiles(model: Any, blocks: list[nn.Module]) -> bool:
    """Whether torch traces each block whole, in a few graphs that serve any length."""
    graphs = []

    def note(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    def call(forward: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
        return forward(block, *args, **kwargs)

    run = torch.compile(call, backend=note, fullgraph=True, dynamic=True)
    for block in blocks:
        block.forward = lambda *args, block=block, **kwargs: run(type(block).forward, block, args, kwargs)
    try:
        _logits(model.train(), torch.arange(3, 27))
        first = len(graphs)
        _logits(model, torch.arange(3, 43))
    except Exception:  # the compiler raises many types
        return False
    return len(graphs) == first
