"""With nothing said, a plan trains what its user meant. The expected figures are those of docs/defaults.md."""

import json
import os

import numpy
import pytest
from safetensors.numpy import save_file

from tests.helpers import FAMILIES, call, dry_run, recipe_of
from tests.inputs import chat, planned, refused, write_lines
from tests.real_data import write_tokenizer


@pytest.fixture(scope="module")
def on_chats(tmp_path_factory):
    """The settings of a plan on that many short chats."""
    home = tmp_path_factory.mktemp("chats")
    tokenizer = write_tokenizer(home / "tokenizer")

    def settings(line, count):
        chats = write_lines(home / f"{count}.jsonl", [chat()] * count)
        found = planned(line, "--tokenizer", tokenizer, "--data", chats)
        parts = (part for name, part in found["plan"].items() if isinstance(part, dict) and name != "origins")
        return {name: value for part in parts for name, value in part.items()} | {"said": found["said"]}

    return settings


@pytest.mark.parametrize("gpu", ["h100", "rtx-5090"])
def test_fine_tuning_on_data_starts_from_the_published_weights_on_any_gpu(photos, gpu):
    plan = planned(f"flux -f lora --gpu {gpu} --num-gpus 1 --data", photos)["plan"]
    assert (plan["model"], plan["saving"]["init_from"]) == ("flux-dev", "black-forest-labs/FLUX.1-dev")
    assert plan["data"]["guidance"] == 1


def test_a_benchmark_needs_no_weights():
    assert planned("flux --model flux-dev -f lora")["plan"]["saving"]["init_from"] is None


@pytest.mark.parametrize("line", ["diffusion --model dit-xl", "flux --model flux-dev --arch joint_blocks=2"])
def test_a_model_without_published_weights_is_not_fine_tuned(photos, line):
    assert "has no published weights to fine-tune" in refused(f"{line} -f full --data", photos)


def test_published_weights_imply_fine_tuning_and_its_rate():
    recipe = recipe_of("llm", "smollm2-135m", init_from="HuggingFaceTB/SmolLM2-135M")
    assert (recipe.tuning.finetune, recipe.optimizer.lr) == ("full", 2e-5)


@pytest.mark.parametrize("name", ["", "flux1-dev.safetensors"])
def test_weights_without_a_scheduler_have_the_published_shift(tmp_path, name):
    save_file({"a": numpy.zeros(1)}, tmp_path / "flux1-dev.safetensors")
    assert recipe_of("flux", "flux-dev", init_from=tmp_path / name).data.flow_shift == 3.16


def test_a_projector_alone_has_the_rate_of_llavas_first_stage():
    assert planned("neva --model neva-llama3-8b --freeze vision,language")["plan"]["optimizer"]["lr"] == 1e-3


@pytest.mark.parametrize(
    ("count", "batch", "steps", "warmup"),
    [
        (20_000, 128, 157, 5),  # one pass at LLaVA's batch
        (72, 2, 100, 3),  # three passes at most make 100 steps only at this batch
        (10, 1, 30, 1),
    ],
)
def test_fine_tuning_follows_the_number_of_chats(on_chats, count, batch, steps, warmup):
    found = on_chats("llm --model smollm2-135m -f lora --num-gpus 1 --no-pack", count)
    assert [found[name] for name in ("global_batch_size", "max_steps", "warmup_steps")] == [batch, steps, warmup]
    assert (found["lr_schedule"], found["min_lr"]) == ("cosine", 0)


def test_data_that_makes_few_steps_on_many_gpus_is_named(on_chats):
    assert "makes only 3 steps" in on_chats("llm --model smollm2-135m -f lora --num-gpus 64 --no-pack", 72)["said"]


def test_pretraining_follows_nemos_recipe(on_chats):
    found = on_chats("llm --model llama3-8b --num-gpus 64 --max-steps 100000", 72)
    nemo = {"warmup_steps": 2000, "lr_schedule": "cosine", "lr": 3e-4, "min_lr": 3e-5, "adam_beta2": 0.95}
    nemo |= {"adam_eps": 1e-5, "weight_decay": 0.1}
    assert {name: found[name] for name in nemo} == nemo


def test_a_few_pictures_are_repeated_for_at_most_100_passes(photos):
    plan = planned("flux --model flux-dev -f lora --num-gpus 1 --data", photos)["plan"]
    assert (plan["batch"]["global_batch_size"], plan["training"]["max_steps"]) == (1, 400)  # of 4 pictures


def test_tokens_set_the_steps_and_a_ratio_the_warm_up():
    plan = planned("llm --model llama3-8b --max-tokens 1000000000 --warmup-ratio 0.01")["plan"]
    assert (plan["training"]["max_steps"], plan["optimizer"]["warmup_steps"]) == (954, 10)  # 128 x 8,192 a step


def test_a_relative_megatron_prefix_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for suffix in ("bin", "idx"):
        (tmp_path / f"web_text_document.{suffix}").touch()
    assert recipe_of("llm", data="web_text_document").data.path == f"{os.getcwd()}/web_text_document"


@pytest.mark.parametrize(
    ("line", "index", "name"),
    [
        ("flux --model flux-dev", {"_class_name": "FluxKontextPipeline"}, "Kontext"),
        ("diffusion --model wan-14b", {"_class_name": "WanPipeline", "transformer_2": ["diffusers", "W"]}, "Wan 2.2"),
    ],
)
def test_a_model_that_is_trained_in_another_way_is_refused_by_its_name(tmp_path, line, index, name):
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    faults = dry_run(line, "--init-from", tmp_path).json["faults"]
    assert [name in each["message"] for each in faults if each["rule"] == "other-model"] == [True]


def test_the_plan_shows_the_course_and_warns_if_the_requeues_cannot_cover_it():
    line = "flux --model flux-dev -a A --time-limit 1:00:00 --save --max-steps 100000 --warmup-steps 50 --min-lr 0"
    outcome = dry_run(line)
    assert "50 steps of warm-up, then cosine decay to 0" in outcome.stderr and "guidance 3.5" in outcome.stderr
    assert "11 starts of --time-limit 1:00:00 cannot cover that" in outcome.stderr
    assert "cannot cover" not in dry_run(line, "--requeues", 500).stderr


@pytest.mark.parametrize("family", [family.name for family in FAMILIES])
def test_help_opens_with_examples_and_fits_two_screens(family):
    short, whole = (call(family, flag).stdout for flag in ("--help", "--help-all"))
    assert short.startswith("examples:") and len(short.splitlines()) <= 60
    assert "--adam-eps" not in short and "(default: 1e-08)" in " ".join(whole.split())
