from unittest import mock

import pytest

from tests.training.hf_models import CONFIGS
from tests.upstream.helpers import in_ranks


def tiny(kind="qwen3"):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **CONFIGS[kind]))


@in_ranks()
def test_from_config():
    import torch

    model = tiny()
    assert not hasattr(type(model), "from_config")
    with pytest.raises(TypeError):
        type(model)(model.config, dtype=torch.bfloat16)


@in_ranks()
def test_is_fused():
    assert not hasattr(tiny().config, "attn_implementation")


@in_ranks()
def test_known_packing():
    import torch

    from recipes.backend.patches.transformers import known_packing

    model, tokens = tiny(), torch.arange(8)[None]
    with mock.patch.object(torch.Tensor, "__bool__", side_effect=InterruptedError):
        with known_packing(False):
            model(tokens, use_cache=False)
        with pytest.raises(InterruptedError):
            model(tokens, use_cache=False)


@in_ranks()
def test_conversions(tmp_path):
    from safetensors.torch import load_file

    (model := tiny("qwen3_moe")).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="gate_up_proj"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"))


@in_ranks()
def test_allow_side_effects():
    import torch
    from torch.utils.checkpoint import checkpoint

    model, hidden = tiny().model, torch.ones(1, 8, 64)
    angles = model.rotary_emb(hidden, torch.arange(8)[None])

    def recomputed(hidden):
        return checkpoint(model.layers[0], hidden, position_embeddings=angles, use_reentrant=False)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="side effect"):
        torch.compile(recomputed, backend="eager", fullgraph=True)(hidden)
