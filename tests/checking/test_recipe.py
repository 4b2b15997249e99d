import dataclasses
import itertools

import pytest

from recipes import RecipeError, flux, llm, neva
from recipes.checks import faults_of
from recipes.estimate.passes import kept_logits
from recipes.estimate.state import fused_towers
from recipes.resolving.rehearsal import not_exercised, rehearsal_of
from recipes.spec.features.memory import PARTIAL
from tests.helpers import FULL_PRESETS, recipe_of

# From the published checkpoints.
PUBLISHED = {
    "flux-dev": 11_901_408_320,
    "flux-schnell": 11_891_178_560,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama4-scout": 108_641_793_536,
    "llama4-maverick": 401_583_781_376,
    "qwen25vl-7b": 8_292_166_656,
    "qwen25vl-32b": 33_452_718_336,
    "sdxl": 2_567_463_684,
    "wan-1.3b": 1_418_996_800,
    "wan-14b": 14_288_491_584,
    # Less the two parts of CLIP that LLaVA never runs: the last block and the final norm.
    "neva-llama3-8b": 8_354_748_416 - (12 * 1024**2 + 13 * 1024) - 2 * 1024,
}


@pytest.mark.parametrize(("family", "model"), [preset for preset in FULL_PRESETS if preset[1] in PUBLISHED])
def test_parameters_are_the_published_ones(family, model):
    assert recipe_of(family, model).estimate().parameters == PUBLISHED[model]


def test_a_recipe_is_frozen_and_hashable():
    recipe = flux.pretrain_recipe(model="flux-dev", num_gpus=16, fsdp_double_buffer=True, nccl_ub=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.sharding.fsdp = False
    assert {recipe} == {flux.pretrain_recipe(nccl_ub=True, fsdp_double_buffer=True, num_gpus=16)}
    assert recipe.values == flux.pretrain_recipe(num_gpus=16, fsdp=True, nccl_ub=True).values


def test_recipes_that_the_checks_tell_apart_are_not_equal():
    plain, given = llm.pretrain_recipe("tiny"), llm.pretrain_recipe("tiny", lora_rank=16)
    assert plain.settings == given.settings and faults_of(plain) != faults_of(given)
    assert plain != given


@pytest.mark.parametrize(("fsdp", "double_buffer", "nccl_ub"), list(itertools.product([None, True, False], repeat=3)))
def test_every_combination_of_the_three_flags(fsdp, double_buffer, nccl_ub):
    recipe = flux.pretrain_recipe("tiny", fsdp=fsdp, fsdp_double_buffer=double_buffer, nccl_ub=nccl_ub)
    sharding, rules = recipe.sharding, [fault.rule for fault in faults_of(recipe)]
    assert sharding.nccl_ub == bool(nccl_ub)
    assert sharding.fsdp == (fsdp if fsdp is not None else bool(double_buffer))
    assert sharding.fsdp_double_buffer == (double_buffer if double_buffer is not None else bool(fsdp and nccl_ub))
    if fsdp is False and double_buffer:
        assert rules == ["double-buffer"]
    elif fsdp and nccl_ub and double_buffer is False:
        assert rules == ["user-buffers"]
    else:
        assert rules == []


def test_the_plan_says_what_implied_a_flag():
    assert flux.pretrain_recipe("tiny", fsdp_double_buffer=True).origin("fsdp") == "implied by --fsdp-double-buffer"
    assert "--nccl-ub" in flux.pretrain_recipe("tiny", fsdp=True, nccl_ub=True).origin("fsdp_double_buffer")
    assert flux.pretrain_recipe("flux-dev").origin("fsdp") == "implied by the size of the model"


@pytest.mark.parametrize("off", ["distributed_optimizer", "overlap_grad_reduce"])
def test_a_presets_overlapped_gather_gives_way_to_a_flag(off):
    assert recipe_of("llm", "llama3-70b").communication.overlap_param_gather
    assert not recipe_of("llm", "llama3-70b", fsdp=False, **{off: False}).communication.overlap_param_gather


def test_check_lists_every_fault_with_its_arithmetic():
    recipe = flux.pretrain_recipe(
        "tiny", num_gpus=8, micro_batch_size=2, global_batch_size=100, fsdp=False, fsdp_double_buffer=True
    )
    with pytest.raises(RecipeError) as refusal:
        recipe.check()
    assert str(refusal.value) == (
        "2 faults, nothing was submitted\n\n"
        "  double-buffer  --fsdp-double-buffer needs FSDP, which --no-fsdp turns off\n"
        "                 fix: drop --no-fsdp\n"
        "  global-batch   --global-batch-size 100 is not a multiple of 2 (micro batch) x 8 (data parallel) = 16\n"
        "                 fix: --global-batch-size 96 or 112"
    )


def test_wrong_types_and_unknown_keywords_are_faults():
    with pytest.raises(RecipeError) as refusal:
        flux.pretrain_recipe("flux-dve", num_gpus="8", fsdp="no", tp=True, lr=float("nan"), fsdp_double_bufer=True)
    assert [fault.rule for fault in refusal.value.faults] == ["model", *["value"] * 4, "unknown-option"]
    assert refusal.value.faults[0].fix == "did you mean flux-dev?"
    assert refusal.value.faults[-1].fix == "did you mean fsdp_double_buffer?"


def test_text_length_follows_the_preset_unless_given():
    lengths = [flux.pretrain_recipe(model).data.text_length for model in ("flux-dev", "flux-schnell")]
    assert lengths == [512, 256]
    assert flux.pretrain_recipe("flux-schnell", text_length=77).data.text_length == 77


def test_fine_tuning_freezes_the_vision_tower_and_pretraining_does_not():
    assert neva.finetune_recipe().tuning.freeze == ("vision",)
    assert neva.pretrain_recipe().tuning.freeze == ()
    with pytest.raises(RecipeError, match="call finetune_recipe"):
        neva.pretrain_recipe(finetune="lora")


def test_state_bytes_by_hand():
    n = 8_030_261_248
    ddp = llm.pretrain_recipe("llama3-8b", num_gpus=8, fsdp=False, tp=1, pp=1).estimate().bytes
    assert (ddp.weights, ddp.gradients, ddp.optimizer) == (2 * n, 4 * n, 12 * n // 8)
    sharded = flux.pretrain_recipe("flux-dev", num_gpus=16, fsdp_double_buffer=True).estimate().bytes
    assert sharded.weights + sharded.gradients + sharded.optimizer == 18 * 11_901_408_320 // 16
    # Two slots of a joint block, which is 648 MiB in bf16, and two of its fp32 gradients; or one, uncompiled.
    assert sharded.double_buffer == pytest.approx((2 + 4) * 648 * 2**20, rel=1e-3)
    eager = flux.pretrain_recipe("flux-dev", fsdp_double_buffer=True, compile=False).estimate().bytes
    assert eager.double_buffer == pytest.approx((2 + 2) * 648 * 2**20, rel=1e-3)


def test_only_small_logits_are_kept_and_only_large_blocks_fuse_their_gradients():
    def found(**options):
        recipe = recipe_of("llm", "llama3-8b", memory_check=False, **options)
        return kept_logits(recipe), fused_towers(recipe)

    fused = {"language"}
    assert found() == (8192 * 128_256, fused)  # twice as many tokens as the hidden size
    assert found(micro_batch_size=2) == found(recompute="full") == (0, fused)
    assert found(tp=4) == (8192 * 128_256 / 4, set())  # a block has 218M parameters
    assert found(compile=False) == found(finetune="lora") == (0, set())


def test_fsdp_takes_the_place_of_a_default_pipeline_but_not_of_a_given_one():
    assert llm.pretrain_recipe("llama3-70b").parallelism.pp == 4
    recipe = llm.pretrain_recipe("llama3-70b", fsdp_double_buffer=True)
    assert (recipe.parallelism.pp, recipe.parallelism.vp, faults_of(recipe)) == (1, 1, [])
    assert [fault.rule for fault in faults_of(llm.pretrain_recipe("llama3-70b", fsdp=True, pp=4))] == ["fsdp-layout"]


@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
@pytest.mark.parametrize("flags", [{}, {"fsdp": True, "nccl_ub": True, "max_steps": 7}])
def test_a_rehearsal_keeps_the_strategy_on_the_twin(family, model, flags):
    recipe = recipe_of(family, model, **flags)
    twin = rehearsal_of(recipe)
    assert faults_of(twin) == []
    assert twin.hardware.is_cpu and type(twin.architecture) is type(recipe.architecture)
    memory = (
        dataclasses.replace(recipe.memory, recompute="full") if recipe.memory.recompute in PARTIAL else recipe.memory
    )
    assert (twin.sharding, twin.memory, twin.training.precision) == (recipe.sharding, memory, "bf16")
    assert (memory != recipe.memory) == ("--recompute" in "".join(not_exercised(recipe)))
    assert vars(twin.parallelism) == {name: min(size, 2) for name, size in vars(recipe.parallelism).items()}
    assert twin.training.max_steps == flags.get("max_steps", 20)
    assert any("--nccl-ub" in item for item in not_exercised(twin)) == bool(flags)
