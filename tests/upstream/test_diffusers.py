from unittest import mock

import pytest

from tests.helpers import recipe_of
from tests.training.published import seeded_model
from tests.upstream.helpers import in_ranks


@in_ranks()
def test_keep_rotary_tables_exact():
    import torch

    assert seeded_model("diffusion", "tiny-wan").bfloat16().rope.freqs_cos.dtype == torch.bfloat16


@in_ranks()
def test_decode_in_fp32(tmp_path):
    from recipes.backend.hf.base import Request, published_model

    seeded_model("flux", "tiny").save_pretrained(tmp_path)
    model, request = published_model(recipe_of("flux", precision="bf16")), Request("a cat", seed=0, steps=1)
    assert [frame.size for frame in model.sample(tmp_path, request)] == [(64, 64)]
    with mock.patch("recipes.backend.hf.denoiser.decode_in_fp32"), pytest.raises(RuntimeError, match="type"):
        model.sample(tmp_path, request)


@in_ranks()
def test_run_on():
    from recipes.backend.data.encoders import Pipeline
    from recipes.backend.hf.base import published_model

    model = published_model(recipe_of("flux"))
    assert model.pipeline(model.skeleton, Pipeline(model.plan, with_text=False))._execution_device.type == "meta"


@in_ranks()
def test_decoding_in_tiles():
    import torch

    from recipes.backend.data.encoders import Pipeline
    from recipes.backend.patches.diffusers import decoding_in_tiles

    for vae, shape in (
        (Pipeline(recipe_of("flux")).image_vae(16), ()),
        (Pipeline(recipe_of("flux")).video_vae(16), (1,)),
    ):
        sides = []
        vae.decoder.register_forward_pre_hook(lambda _, inputs, sides=sides: sides.append(inputs[0].shape[-1]))
        with decoding_in_tiles(vae, 64):
            assert vae.decode(torch.zeros(1, 16, *shape, 16, 16)).sample.shape[-2:] == (128, 128)
        assert max(sides) == 8 and not vae.use_tiling


@in_ranks()
def test_context_parallel_plan():
    from diffusers import WanTransformer3DModel

    assert [name for name in dir(WanTransformer3DModel) if "cp_plan" in name] == ["_cp_plan"]


@in_ranks()
def test_pipeline_latents():
    from diffusers import Flux2Pipeline

    assert [name for name in dir(Flux2Pipeline) if "encode" in name and "image" in name] == ["_encode_vae_image"]


@in_ranks()
def test_change_attention_inputs():
    """A processor hands its backend to the kernel's function, and offers nothing else between its layers and that."""
    from unittest import mock

    import torch
    from diffusers.models.transformers import transformer_wan

    attention = transformer_wan.WanAttention(8, heads=1, dim_head=8, processor=transformer_wan.WanAttnProcessor())
    attention.processor._attention_backend = "ours"
    with mock.patch.object(
        transformer_wan, "dispatch_attention_fn", side_effect=lambda query, *_, **__: query
    ) as kernel:
        attention(torch.zeros(1, 3, 8))
    assert kernel.call_args.kwargs["backend"] == "ours" and kernel.call_args.args[1].shape == (1, 3, 1, 8)
