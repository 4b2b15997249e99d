"""Each model is the one that it claims to be, and has its own objective."""

from functools import partial
from statistics import mean

import pytest

from tests.helpers import PRESETS, TWINS, recipe_of
from tests.ranks import on_ranks, trained
from tests.training.probes import probed, record_calls


def parameters_on_meta(recipe):
    import torch
    from megatron.core import parallel_state, tensor_parallel

    from recipes.backend.models.base import make_model

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = make_model(recipe)
    with torch.device("meta"):
        weights = list(model.network(None).parameters())
    return sum(weight.numel() for weight in weights), {weight.device.type for weight in weights}


@pytest.mark.parametrize(("family", "model"), PRESETS)
def test_every_preset_builds_with_the_estimated_parameters(family, model):
    recipe = recipe_of(family, model, num_gpus=1)
    assert on_ranks(1, parameters_on_meta, recipe) == [(recipe.estimate().parameters, {"meta"})]


def describe_strategy(recipe):
    from nemo import lightning

    strategy = recipe.strategy()
    ddp = strategy.ddp_config
    flags = (ddp.use_megatron_fsdp, ddp.fsdp_double_buffer, ddp.nccl_ub, ddp.data_parallel_sharding_strategy)
    return type(strategy) is lightning.MegatronStrategy, strategy.process_group_backend, *flags


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"fsdp_double_buffer": True}, (True, True, False, "optim_grads_params")),
        ({"fsdp": True, "nccl_ub": True}, (True, True, True, "optim_grads_params")),
        ({"fsdp": True}, (True, False, False, "optim_grads_params")),
        ({"fsdp": False, "nccl_ub": True}, (False, False, True, "no_shard")),
    ],
    ids=str,
)
def test_the_strategy_is_nemos_with_the_flags_set(flags, expected):
    recipe = recipe_of("flux", "flux-dev", gpu="h200", num_gpus=16, **flags)
    assert on_ranks(1, describe_strategy, recipe) == [(True, "nccl", *expected)]


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_each_twin_learns_on_its_real_input(real_data, family, model):
    losses = trained(recipe_of(family, model, data=real_data(family, model), max_steps=20, num_gpus=1)).losses
    assert mean(losses[-5:]) < 0.85 * mean(losses[:2])


def loss_on_fixed_noise(model, trainer):
    import torch

    from recipes.backend.data.module import collate

    samples = model.samples()
    batch = collate([samples[index % 4] | model.noise(index) for index in range(16)])

    @torch.no_grad()
    def evaluate():
        return float(model.forward_step(model.data_step(iter([(batch,)]))))

    before = evaluate()
    return lambda: (before, evaluate())


def test_flux_overfits_a_few_photographs(photos):
    before, after = probed(recipe_of("flux", data=photos, max_steps=40, num_gpus=1), loss_on_fixed_noise)
    assert after < before / 2


def denoising(model, trainer):
    """The last microbatch: what went into the loss, what went into the network, and what came out of each."""
    steps, passes = record_calls(model, "forward_step"), record_calls(model, "forward")

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return value.detach().numpy() if hasattr(value, "detach") else value

    return lambda: [plain(value) for value in (steps[-1][0][0], passes[-1][1], passes[-1][2], steps[-1][2])]


def assert_standard_normal(noise):
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.1)


ONE_BATCH = {"max_steps": 1, "num_gpus": 1, "micro_batch_size": 4}


def test_flux_matches_the_flow_and_honours_the_text_length(photos):
    batch, inputs, predicted, loss = probed(recipe_of("flux", data=photos, text_length=19, **ONE_BATCH), denoising)
    clean = batch["latents"].reshape(4, 16, 4, 2, 4, 2).transpose(2, 4, 0, 1, 3, 5).reshape(16, 4, 64)
    time = inputs["timesteps"][None, :, None]
    noise = (inputs["img"] - (1 - time) * clean) / time
    assert_standard_normal(noise)
    assert loss == pytest.approx(((predicted - (noise - clean)) ** 2).mean(), rel=1e-4)
    assert inputs["txt"].shape == (19, 4, 64) and len(set(inputs["timesteps"])) == 4


def test_wan_matches_the_flow(clips):
    batch, inputs, predicted, loss = probed(recipe_of("diffusion", "tiny-wan", data=clips, **ONE_BATCH), denoising)
    clean, time = batch["latents"], inputs["timestep"].reshape(4, 1, 1, 1, 1) / 1000
    noise = (inputs["hidden_states"] - (1 - time) * clean) / time
    assert_standard_normal(noise)
    assert clean.shape == (4, 16, 2, 8, 8)
    assert loss == pytest.approx(((predicted - (noise - clean)) ** 2).mean(), rel=1e-4)


def test_sdxl_predicts_the_noise_and_is_told_the_size(photos):
    import numpy

    batch, inputs, predicted, loss = probed(recipe_of("diffusion", data=photos, **ONE_BATCH), denoising)
    betas = numpy.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2  # SDXL's published schedule
    kept = numpy.cumprod(1 - betas)[inputs["timestep"]].reshape(4, 1, 1, 1)
    noise = (inputs["sample"] - kept**0.5 * batch["latents"]) / (1 - kept) ** 0.5
    assert_standard_normal(noise)
    assert loss == pytest.approx(((predicted - noise) ** 2).mean(), rel=1e-3)
    # The coffee is 80 x 120. Scaled to 64 x 96, its central crop starts 16 pixels from the left.
    assert [80, 120, 0, 16, 64, 64] in inputs["added_cond_kwargs"]["time_ids"].tolist()


def attention_operators(model, trainer):
    from torch.profiler import profile

    profiler = profile()
    profiler.start()

    def finish():
        profiler.stop()
        return {event.key for event in profiler.key_averages()}

    return finish


def test_wan_never_builds_the_score_matrix():
    operators = probed(recipe_of("diffusion", "tiny-wan", **ONE_BATCH), attention_operators)
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in operators
    assert not any("softmax" in name for name in operators)


def router_gradients_without_the_language_loss(trained, model, trainer):
    data_step = model.data_step

    def masked(batches):
        batch = data_step(batches)
        batch["loss_mask"][:, trained:] = 0
        return batch

    model.data_step = masked
    model.module.module.output_layer.own_loss = lambda logits, labels: 0 * logits.sum(dim=2)
    weights = {name: weight for name, weight in model.module.named_parameters() if "router" in name or "output" in name}
    return lambda: {name.split(".")[-2]: float(weight.main_grad.norm()) for name, weight in weights.items()}


def test_llama4s_balance_loss_has_one_weight_whatever_share_of_the_tokens_is_trained():
    recipe = recipe_of("llama4", text_only=True, **ONE_BATCH)
    few, many = (probed(recipe, partial(router_gradients_without_the_language_loss, count)) for count in (8, 128))
    assert many["router"] > 0 == many["output_layer"]
    assert few["router"] == pytest.approx(many["router"], rel=1e-4)


@pytest.mark.parametrize("layout", [{"num_gpus": 1}, {"pp": 2, "recompute": "full"}, {"tp": 2}, {"cp": 2}], ids=str)
def test_llama4s_balance_loss_is_reported(layout):
    """A new router spreads its scores almost evenly, for which the loss is 1."""
    steps = trained(recipe_of("llama4", max_steps=2, **layout)).steps
    assert [step["balance_loss"] for step in steps] == pytest.approx([1, 1], abs=0.15)


def qwen_positions():
    """Of an image, a clip of three slices of two seconds, and another image."""
    import torch
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLModel

    from recipes.models.qwen25vl.network import positions
    from recipes.models.transformer import Grid

    config = Qwen2_5_VLConfig(image_token_id=9, video_token_id=10, vision_start_token_id=8)
    tokens = torch.tensor([[1, 2, 8, *[9] * 15, 7, 3, 8, *[10] * 6, 7, 8, 9, 9, 7, 4]])
    images, clips = torch.tensor([[1, 6, 10], [1, 4, 2]]), torch.tensor([[3, 2, 4]])
    with torch.device("meta"):
        model = Qwen2_5_VLModel(config)
    expected, _ = model.get_rope_index(tokens, (tokens - 8).clamp(min=0), images, clips, torch.tensor([2]))
    grids = [Grid(3, 5), Grid(1, 2, slices=3, seconds=2), Grid(2, 1)]
    return positions(tokens >= 9, grids, config.vision_config.tokens_per_second).tolist(), expected.tolist()


def test_qwens_positions_are_those_of_transformers():
    ((found, expected),) = on_ranks(1, qwen_positions)
    assert found == expected and found[1] != found[2]


def test_the_schedule_warms_up_and_decays():
    steps = trained(recipe_of("llm", num_gpus=1, max_steps=6, lr=0.03, min_lr=0.01, warmup_steps=2)).steps
    cosine = [0.01 + 0.02 * share for share in (0.8535534, 0.5, 0.1464466)]
    assert [step["lr"] for step in steps] == pytest.approx([0.01, 0.02, 0.03, *cosine])


def test_the_wsd_schedule_holds_the_rate_until_the_last_tenth():
    options = {"max_steps": 30, "lr": 0.04, "min_lr": 0.01, "warmup_steps": 3, "global_batch_size": 1}
    steps = trained(recipe_of("llm", num_gpus=1, lr_schedule="wsd", **options)).steps
    assert [step["lr"] for step in steps] == pytest.approx([0.01, 0.02, 0.03, *[0.04] * 25, 0.03, 0.02])
