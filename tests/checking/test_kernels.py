"""Which kernels a plan gets, and what it says of them."""

import json

import pytest

from recipes.checks import faults_of
from recipes.resolving.rehearsal import not_exercised, rehearsal_of
from recipes.spec.family import find_family
from recipes.stored.plans import plan_as_json, read_plan
from tests.helpers import FULL_PRESETS, dry_run, recipe_of


@pytest.mark.parametrize(
    ("line", "library", "compiles"),
    [
        ("flux --model flux-dev --fsdp-double-buffer", "torch", True),
        ("flux --model flux-dev --no-compile", "torch", False),
        ("llm --model llama3-8b --finetune lora --recompute full", "torch", True),
        ("llm --model llama3-8b --precision fp8", "te", False),
        ("llm --model llama3-8b --precision fp8 --kernels torch --recompute full", "torch", True),
        ("diffusion --model sdxl --precision fp8 --fp8-recipe cs", "torch", True),
        ("llm --model llama3-8b --cuda-graphs", "te", False),
        ("llm --model llama3-8b --kernels TE", "te", False),
        ("llm --model llama3-70b", "torch", True),
        ("llama4 --model llama4-scout", "torch", True),
        ("llm --model tiny", None, False),
        ("llm --model tiny --compile", None, True),
    ],
)
def test_gpus_compile_torchs_kernels_unless_something_is_in_the_way(line, library, compiles):
    outcome = dry_run(line)
    kernels = outcome.json["plan"]["kernels"]
    assert (outcome.rules, kernels["library"], kernels["compile"]) == ([], library, compiles)


def test_a_layout_that_cannot_compile_says_so():
    assert "--no-compile, by --kernels te: torch cannot trace" in dry_run("llm --model llama3-70b --kernels te").stderr
    assert "--kernels te, by --precision fp8" in dry_run("llm --model llama3-8b --precision fp8").stderr


def test_a_twin_takes_bf16_where_transformer_engine_has_no_fp32():
    outcome = dry_run("llm --model tiny --gpu h100 --kernels te --cp 2")
    assert (outcome.rules, outcome.json["plan"]["training"]["precision"]) == ([], "bf16")


@pytest.mark.parametrize(("family", "model"), FULL_PRESETS)
def test_a_plan_from_before_the_options_runs_as_it_did(tmp_path, family, model):
    default = find_family(family).preset(model).defaults.get("recompute")
    stored = plan_as_json(recipe_of(family, model, **{"recompute": default} if default else {}))
    del stored["kernels"]["library"], stored["kernels"]["compile"], stored["training"]["grad_precision"]
    stored["origins"] = {
        name: origin for name, origin in stored["origins"].items() if name not in ("kernels", "compile")
    }
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    plan = read_plan(tmp_path / "plan.json")
    assert (plan.kernels.library, plan.kernels.compile, plan.training.grad_precision) == (None, False, "fp32")
    assert faults_of(plan) == [] or model == "z-image"  # which is newer, and fits this layout only compiled
    assert dry_run(family, "--config", tmp_path / "plan.json").json["plan"]["kernels"]["compile"] is False


def test_a_rehearsal_compiles_only_when_asked():
    unasked, asked = recipe_of("flux", "flux-dev"), recipe_of("flux", "flux-dev", compile=True)
    assert [rehearsal_of(recipe).kernels.compile for recipe in (unasked, asked)] == [False, True]
    assert ["--compile" in str(not_exercised(recipe)) for recipe in (unasked, asked)] == [True, False]


def test_a_config_names_the_option_or_its_section(tmp_path):
    for text in ("kernels: te", "kernels:\n  library: te", "kernels:\n  kernels: te"):
        (tmp_path / "run.yaml").write_text(text)
        outcome = dry_run("llm --model llama3-8b", "--config", tmp_path / "run.yaml")
        assert (outcome.rules, outcome.json["plan"]["kernels"]["library"]) == ([], "te")


def test_bf16_gradients_take_half_the_bytes():
    recipes = (recipe_of("llm", "llama3-8b", fsdp=False, tp=1, pp=1, grad_precision=each) for each in ("fp32", "bf16"))
    full, half = (recipe.estimate().bytes for recipe in recipes)
    assert (full.gradients, half.gradients) == (4 * 8_030_261_248, 2 * 8_030_261_248)


def test_fp8_copies_of_the_weights_are_whole_on_every_rank():
    def gathered(**options):
        return recipe_of("llm", "llama3-8b", fsdp=True, kernels="te", tp=1, **options).estimate().bytes.gathered

    blocks = 8_030_261_248 - 2 * 128_256 * 4096 - 4096
    assert gathered(precision="fp8") - gathered() == blocks
    assert gathered(precision="fp8", keep_fp8_transpose_cache=True) - gathered() == 2 * blocks
