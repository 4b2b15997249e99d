"""What is accepted fits its GPUs: unset options are chosen to fit, and a plan that still does not is refused."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import FULL_PRESETS, H100_BYTES, call, dry_run
from tests.inputs import chat, planned, write_lines, write_pair
from tests.real_data import write_tokenizer

MIB = {"rtx-4090": 24_564, "l40s": 46_068, "a100": 81_920, "h100": 81_559, "h200": 143_771}  # from nvidia-smi
ONE_4090 = "llm --model llama3-8b -f lora --gpu rtx-4090 --num-gpus 1"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize("name", ["rtx-4090", "rtx4090", "RTX 4090", "RTX_4090", "NVIDIA GeForce RTX 4090"])
def test_a_card_is_known_by_any_spelling_and_has_the_memory_that_its_driver_reports(name):
    hardware = planned("llm --model smollm2-135m --gpu", name)["plan"]["hardware"]
    assert hardware["gpu"] == "rtx-4090"
    assert hardware["gpu_memory_gb"] == pytest.approx(MIB["rtx-4090"] * 2**20 / 1e9, abs=0.05)


def test_a_plan_above_the_card_is_refused_unless_the_check_is_off():
    line = f"{ONE_4090} --recompute none --offload-layers 0"
    outcome = dry_run(line)
    assert (outcome.status, outcome.rules) == (2, ["state-fits"])
    assert planned(line, "--no-memory-check")["estimate"]["peak_bytes"] > 40e9
    mended = call(*shlex.split(outcome.json["command"])[1:]).json
    assert mended["plan"]["hardware"]["num_gpus"] == 1 and mended["estimate"]["peak_bytes"] < MIB["rtx-4090"] * 2**20


def test_recompute_is_chosen_only_for_the_lengths_that_need_it(tmp_path, tokenizer):
    def recompute(words):
        chats = write_lines(tmp_path / f"{words}.jsonl", [chat(), chat("Count.", "one " * words)] * 50)
        return planned(ONE_4090, "--tokenizer", tokenizer, "--data", chats)["plan"]["memory"]["recompute"]

    assert (recompute(10), recompute(1900)) == ("none", "full")


def test_only_as_many_blocks_are_recomputed_as_it_takes():
    line = ONE_4090.replace("4090", "5090")
    found = dry_run(line).json
    count = found["plan"]["memory"]["recompute_layers"]
    assert 0 < count < 32 and "little-room" not in [each["rule"] for each in found["warnings"]]
    fewer = dry_run(line, "--recompute", found["plan"]["memory"]["recompute"], "--recompute-layers", count - 1)
    assert "little-room" in [each["rule"] for each in fewer.json["warnings"]]


def test_a_larger_card_recomputes_less():
    def recompute(memory_gb, *more):
        return planned("diffusion --model wan-1.3b --gpu-memory-gb", memory_gb, *more)["plan"]["memory"]["recompute"]

    assert [*map(recompute, (24, 48, 80, 141))] == ["full", "all-but-attention", "cheap", "none"]
    assert recompute(80, "--no-compile") == recompute(80, "--recompute", "full") == "full"


def test_one_micro_batch_on_one_gpu_fits_where_two_would_not():
    """By hand: SDXL's 2.57B parameters take 46.2 GB with a buffer of gradients, and 41.1 GB without."""
    line = "diffusion --model sdxl --gpu l40s --num-gpus 1 --global-batch-size 2 --no-offload-optimizer"
    assert planned(line)["plan"]["batch"]["micro_batch_size"] == 2
    assert dry_run(line, "--micro-batch-size", 1).rules == ["state-fits"]


def test_a_pipeline_is_tried_with_an_offloaded_optimizer():
    """Only a pipeline with an offloaded optimizer fits, and offloaded activations rule a pipeline out."""
    plan = planned("llm --model llama3-70b --num-gpus 8 --no-fsdp --tp 4")["plan"]
    assert (plan["parallelism"]["pp"], plan["memory"]["offload_optimizer"]) == (2, True)


def test_the_layout_is_the_one_that_a_search_picks():
    flags = "--model llama3-70b -f lora --num-gpus 4"
    found, best = planned(f"llm {flags}"), call("search", *flags.split(), "--json").json["layouts"][0]
    assert found["estimate"]["peak_bytes"] == best["peak_bytes"] <= 0.9 * H100_BYTES
    assert all(found["plan"]["parallelism"][axis] == best[axis] for axis in ("tp", "pp", "cp"))


def test_the_encoders_run_once_where_they_would_not_fit_beside_the_model(photos):
    def encodes_once(gpu, *more):
        return planned("flux --model flux-dev -f lora --num-gpus 1 --gpu", gpu, "--data", photos, *more)["plan"]["data"]

    assert encodes_once("h100")["encode_once"]  # since it makes many passes
    one_step = "--max-steps", 1, "--global-batch-size", 1
    assert [encodes_once(gpu, *one_step)["encode_once"] for gpu in ("rtx-5090", "h100")] == [True, False]


def test_more_gpus_are_suggested_only_where_nothing_else_fits():
    assert "--num-gpus 1 " in dry_run("llm --model llama3-8b --gpu rtx-4090 --num-gpus 1 -f full").json["command"]
    assert "--num-gpus 1 " not in dry_run("llm --model llama3-70b --gpu rtx-4090 --num-gpus 1").json["command"]


@pytest.fixture(scope="module")
def data_of(tmp_path_factory):
    home = tmp_path_factory.mktemp("sizes")

    def data(family, count):
        if family not in ("flux", "diffusion"):
            return write_lines(home / f"{count}.jsonl", [chat("Count.", "one " * (n % 50 + 1)) for n in range(count)])
        for number in range(5):
            write_pair(home / str(count) / f"{count // 5}_flag" / f"{number}.png")  # kohya's repeats
        return home / str(count)

    return data


@settings(max_examples=25)
@given(
    st.sampled_from([each for each in FULL_PRESETS if not each[1].startswith("wan")]),
    st.sampled_from(sorted(MIB)),
    st.sampled_from([1, 2, 8, 64]),
    st.sampled_from([20, 75, 1000, 4000]),
    st.sampled_from(["none", "lora", "full"]),
)
def test_whatever_is_accepted_fits_and_has_a_sane_length(data_of, tokenizer, preset, gpu, num_gpus, count, finetune):
    family, model = preset
    is_text = family not in ("flux", "diffusion")
    flags = ["--tokenizer", tokenizer, "--no-pack"] if is_text else []
    line = f"{family} --model {model} --gpu {gpu} --num-gpus {num_gpus} -f {finetune} --data"
    outcome = dry_run(line, data_of(family, count), *flags)
    if outcome.status:
        assert set(outcome.rules) <= {"state-fits", "trained-weights"}
        return
    found = outcome.json
    assert found["estimate"]["peak_bytes"] <= (MIB[gpu] + 50) * 2**20
    assert found["plan"]["hardware"]["num_gpus"] == num_gpus
    steps, batch = found["plan"]["training"]["max_steps"], found["plan"]["batch"]["global_batch_size"]
    assert count <= steps * batch <= max((4 if is_text else 100) * count, batch)
    assert steps >= 20 or "few-steps" in [each["rule"] for each in found["warnings"]]
