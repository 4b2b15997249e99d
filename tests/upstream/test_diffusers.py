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
