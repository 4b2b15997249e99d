"""A layout changes where the arithmetic is done, and not its result. The reference is a single rank."""

import pytest

from tests.helpers import ALL_TWINS, TWINS, recipe_of
from tests.ranks import Run, on_ranks, trained

LANGUAGE = [("llm", "tiny"), ("neva", "tiny"), ("llama4", "tiny"), ("vlm", "tiny")]
FLUX, WAN, DIT = ("flux", "tiny"), ("diffusion", "tiny-wan"), ("diffusion", "tiny-dit")
TWENTY = {"max_steps": 20, "global_batch_size": 2}
LAYOUTS = [
    (TWINS, {}),
    (ALL_TWINS, {"fsdp_double_buffer": True}),
    ([("llm", "tiny-qwen3")], {"tp": 2, "pp": 2}),
    ([("llm", "tiny-qwen3-moe")], {"tp": 2, "ep": 2}),
    ([LANGUAGE[1], LANGUAGE[2], WAN], {"fsdp": True}),
    ([LANGUAGE[3], WAN], {"fsdp_double_buffer": True, "double_buffer_pool": "megatron"}),
    ([LANGUAGE[1], WAN], {"fsdp": True, "nccl_ub": True}),
    ([LANGUAGE[0]], {"distributed_optimizer": False, "nccl_ub": True}),
    ([LANGUAGE[0], FLUX], {"overlap_param_gather": True}),
    ([LANGUAGE[0]], {"overlap_grad_reduce": False}),
    ([*LANGUAGE, FLUX, DIT], {"tp": 2}),
    ([LANGUAGE[0]], {"tp": 2, "sequence_parallel": False}),
    (LANGUAGE, {"pp": 2}),
    (LANGUAGE, {"pp": 2, "vp": 2}),
    ([*LANGUAGE[:3], WAN, DIT, FLUX], {"cp": 2}),
    ([LANGUAGE[2]], {"ep": 2}),
    ([LANGUAGE[2]], {"tp": 2, "ep": 2}),
    ([LANGUAGE[2]], {"tp": 2, "ep": 2, "etp": 1}),
    ([LANGUAGE[2]], {"tp": 2, "fsdp_double_buffer": True}),
    ([LANGUAGE[2]], {"ep": 2, "fsdp_double_buffer": True}),
    ([LANGUAGE[2]], {"ep": 2, "tp": 2, "etp": 1, "fsdp": True, "num_gpus": 4}),
    ([LANGUAGE[0]], {"fsdp_shard_size": 2}),
    ([LANGUAGE[0]], {"fsdp_shard_size": 2, "tp": 2, "fsdp_double_buffer": True}),
    ([FLUX], {"fsdp_shard_size": 2, "fsdp_double_buffer": True}),
    ([LANGUAGE[1]], {"cp": 2, "fsdp_double_buffer": True}),
    ([LANGUAGE[0]], {"tp": 2, "cp": 2, "pp": 2, "vp": 2}),
    ([LANGUAGE[1], LANGUAGE[3], FLUX, ("diffusion", "tiny")], {"micro_batch_size": 2}),
]


def cases(table):
    return [
        pytest.param(*twin, options, id=f"{twin[0]}-{twin[1]}-" + ",".join(f"{k}={v}" for k, v in options.items()))
        for twins, options in table
        for twin in twins
    ]


def assert_same_training(run, reference, rel=1e-4):
    assert run.losses == pytest.approx(reference.losses, rel=rel)
    # Adam hides a wrongly scaled gradient from the loss. The norm shows it.
    assert run.grad_norms == pytest.approx(reference.grad_norms, rel=3 * rel)


@pytest.mark.parametrize(("family", "model", "layout"), cases(LAYOUTS))
def test_a_layout_trains_as_one_rank_does(real_data, family, model, layout):
    shared = {"data": real_data(family, model), "max_steps": 3}
    recipe = recipe_of(family, model, **shared, **layout)
    run = trained(recipe)
    assert_same_training(run, trained(recipe_of(family, model, **shared, num_gpus=1)))
    live, asked = run.effective, recipe.settings
    names = ("fsdp", "fsdp_double_buffer", "distributed_optimizer", "tp", "pp", "vp", "cp", "ep", "micro_batch_size")
    names += ("overlap_grad_reduce", "overlap_param_gather", "fsdp_shard_size")
    assert {name: live[name] for name in names} == {name: asked[name] for name in names}
    assert live["ranks"] > 1 and live["sequence_parallel"] == asked["sequence_parallel"]
    assert live["nccl_ub"] is False  # gloo registers nothing, and the report must not say otherwise


def in_small_buckets(recipe):
    """A twin fills one of Megatron's buckets, which would hide a weight that is read before its own is gathered."""
    from recipes.backend.callbacks.steps import StepRecorder

    model, data, trainer, _ = recipe.build()
    trainer.strategy.ddp_config.bucket_size, steps = 2000, []
    trainer.callbacks.append(StepRecorder(steps.append))
    trainer.fit(model, data)
    # Megatron cuts only the first pipeline stage into buckets.
    wrapper = trainer.strategy.megatron_parallel[0].module
    if trainer.is_global_zero:
        assert len(wrapper.loose if recipe.sharding.fsdp else wrapper.bucket_groups) > 1
    return Run(steps, {})


OVERLAPPED = [
    ([LANGUAGE[0]], {"pp": 2, "vp": 2, "num_gpus": 4}),
    ([("llm", "tiny-tied"), LANGUAGE[3], ("diffusion", "tiny"), WAN, DIT], {}),
    ([LANGUAGE[1]], {"cp": 2}),
    ([LANGUAGE[1]], {"finetune": "lora"}),
    ([LANGUAGE[3]], {"pp": 2, "num_gpus": 4, "recompute": "full"}),
]


@pytest.mark.parametrize(("family", "model", "layout"), cases(OVERLAPPED))
def test_the_presets_overlapped_gather_gives_no_stale_weight(real_data, family, model, layout):
    shared = {"data": real_data(family, model), "max_steps": 3, "finetune": layout.get("finetune", "none")}
    recipe = recipe_of(family, model, **shared | layout, overlap_param_gather=True)
    run, *_ = on_ranks(recipe.hardware.num_gpus, in_small_buckets, recipe)
    assert_same_training(run, trained(recipe_of(family, model, **shared, num_gpus=1)))


# The Llama that is not tied has its embeddings in the pool, and only a norm outside it.
@pytest.mark.parametrize(("family", "model"), [("llm", "tiny-tied") if each == LANGUAGE[0] else each for each in TWINS])
def test_the_weights_outside_the_blocks_may_fill_several_buckets(real_data, family, model):
    shared = {"data": real_data(family, model), "max_steps": 3}
    run, _ = on_ranks(2, in_small_buckets, recipe_of(family, model, **shared, fsdp_double_buffer=True))
    assert_same_training(run, trained(recipe_of(family, model, **shared, num_gpus=1)))


@pytest.mark.parametrize("layout", [{}, {"fsdp": True}, {"fsdp_double_buffer": True}], ids=str)
def test_flux_agrees_for_twenty_steps(photos, layout):
    run = trained(recipe_of("flux", data=photos, **TWENTY, **layout))
    assert len(run.losses) == 20
    assert_same_training(run, trained(recipe_of("flux", data=photos, **TWENTY, num_gpus=1)))


@pytest.mark.parametrize(("family", "model"), [*LANGUAGE, WAN, DIT])  # tests/gpu trains the larger two in bf16
def test_bf16_stays_close_to_fp32(real_data, family, model):
    shared = {"data": real_data(family, model), **(TWENTY if family == "flux" else {"max_steps": 3})}
    run = trained(recipe_of(family, model, **shared, precision="bf16", fsdp_double_buffer=True))
    reference = trained(recipe_of(family, model, **shared, num_gpus=1))
    assert run.effective["precision"] == "bf16" and run.losses != reference.losses
    assert run.losses == pytest.approx(reference.losses, rel=0.02)


def test_fsdp_on_one_rank_trains_correctly_and_reports_no_double_buffering(text):
    run = trained(recipe_of("llm", data=text, max_steps=3, num_gpus=1, fsdp_double_buffer=True))
    assert_same_training(run, trained(recipe_of("llm", data=text, max_steps=3, num_gpus=1)))
    pool = [run.effective[name] for name in ("fsdp_double_buffer", "pool_bytes", "pooled_blocks", "pooled_fraction")]
    assert pool == [False, 0, [], 0]


def test_the_seed_changes_the_run(text):
    losses = [trained(recipe_of("llm", data=text, max_steps=3, num_gpus=1, seed=seed)).losses for seed in (1, 1234)]
    assert losses[0][0] != losses[1][0]


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_the_pool_serves_every_block_and_the_peak_is_measured(real_data, family, model):
    recipe = recipe_of(family, model, data=real_data(family, model), max_steps=3, fsdp_double_buffer=True)
    live = trained(recipe).effective
    assert live["pooled_fraction"] == 1.0
    assert len(live["pooled_blocks"]) == sum(group.blocks for group in recipe.architecture.weights())
    assert recipe.estimate().peak_bytes < live["peak_bytes"] < 4e9  # a rank also holds Python, torch and NeMo
