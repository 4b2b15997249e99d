"""What is refused about checkpoints and published weights, and the plan of a resumed run."""

import json
import shutil

import pytest

from launchers.machine import disk_faults
from launchers.run_folder import RunFolder
from recipes.stored.checkpoints import Checkpoint
from tests.helpers import call, dry_run, recipe_of


def safetensors(path, count=1):
    header = json.dumps({"weight/a@1@0,0": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(count))


def stopped_run(tmp_path, family="llm", model="tiny", step=10, **options):
    recipe = recipe_of(family, model, **options, stop_after=step)
    checkpoint = Checkpoint.at(RunFolder.create(recipe, tmp_path).path, step)
    checkpoint.path.mkdir(parents=True)
    for rank in range(recipe.hardware.num_gpus):
        safetensors(checkpoint.file(rank))
    checkpoint.complete(recipe, step=step, position=0, published=None)
    return checkpoint.path.parents[1]


def test_resume_alone_takes_the_runs_plan_without_its_stop(tmp_path):
    run = stopped_run(tmp_path, "diffusion", "tiny-wan", max_steps=30, lr=0.02, fsdp_double_buffer=True)
    report = dry_run("diffusion --resume", run).json
    plan = report["plan"]
    assert (report["faults"], report["warnings"], plan["model"], plan["optimizer"]["lr"]) == ([], [], "tiny-wan", 0.02)
    assert (plan["training"]["max_steps"], plan["saving"]["stop_after"], plan["saving"]["save"]) == (30, None, True)
    assert plan["sharding"]["fsdp_double_buffer"]
    other = dry_run("diffusion --no-fsdp-double-buffer --num-gpus 1 --resume", run).json
    assert (other["faults"], other["plan"]["sharding"]["fsdp"]) == ([], False)


def test_another_number_of_gpus_keeps_the_batch(tmp_path):
    run = stopped_run(tmp_path, "flux", "flux-dev")
    assert dry_run("flux --model flux-dev --num-gpus 16").json["plan"]["batch"]["global_batch_size"] == 128
    assert dry_run("flux --num-gpus 16 --resume", run).json["plan"]["batch"]["global_batch_size"] == 64


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--model llama4-scout --gpu h100 --no-memory-check", "model changes from llama4 tiny"),
        ("--lora-rank 8", "lora_rank changes the model"),
        ("--freeze none", "freeze changes the model"),
        ("--finetune full", "finetune changes the model"),
        ("--text-only", "architecture.vision"),
        ("--max-steps 10", "leaves nothing to run"),
        ("--stop-after 7", "leaves nothing to run"),
    ],
)
def test_a_change_to_the_model_is_refused_by_its_field(tmp_path, flags, said):
    outcome = dry_run(f"llama4 {flags} --resume", stopped_run(tmp_path, "llama4", finetune="lora"))
    assert "resume" in outcome.rules and said in outcome.stderr


def test_a_change_of_course_is_a_warning(tmp_path):
    (warning,) = dry_run("llm --seed 1 --resume", stopped_run(tmp_path)).json["warnings"]
    assert warning["rule"] == "resume-course" and "--seed from 1234 to 1" in warning["message"]


def test_a_run_that_never_saved_falls_back_on_the_one_that_it_resumed(tmp_path):
    first = stopped_run(tmp_path)
    second = RunFolder.create(recipe_of("llm", resume=first), tmp_path).path
    assert dry_run("llm --resume", second).json["plan"]["saving"]["resume"] == str(first)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda path: (path / "checkpoint.json").unlink(), "has no complete checkpoint"),
        (lambda path: (path / "rank-1.safetensors").unlink(), "rank-1.safetensors has 0 of its"),
        (lambda path: (path / "checkpoint.json").write_text("{"), "cannot read"),
        (lambda path: (path / "checkpoint.json").write_text('{"version": 2}'), "has version 2"),
        (lambda path: shutil.rmtree(path.parents[1]), "is not a folder"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, damage, said):
    run = stopped_run(tmp_path)
    damage(run / "checkpoints" / "step-000010")
    for outcome in (dry_run("llm --resume", run), call("export", run), call("sample", run, "--prompt", "a")):
        assert outcome.status == 2 and said in outcome.stderr


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({}, "has no config.json"),
        ({"config.json": "[]"}, "not a JSON object"),
        ({"config.json": "{}", "pytorch_model.bin": "pickle"}, "pickled weights"),
        ({"config.json": "{}", "model.safetensors": "version https://git-lfs"}, "git-lfs"),
        ({"config.json": "{}", "model.safetensors.index.json": '{"weight_map": {"a": "one"}}'}, "has no one"),
        ({"config.json": '\ufeff{"model_type": "mistral"}', "pytorch_model.bin": "pickle"}, "pickled weights"),
        ({"config.json": '{"model_type": "mistral", "quantization_config": {"bits": 4}}'}, "is quantized"),
        ({"config.json": '{"rope_scaling": {"rope_type": "yarn"}}'}, "rope_scaling is yarn"),
        ({"config.json": '{"quantization_config": {"bits": 4}}'}, "quantized"),
    ],
)
def test_weights_that_cannot_be_imported_are_refused(tmp_path, files, said):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    outcome = dry_run("llm --init-from", tmp_path)
    assert outcome.rules == ["init-from"] and said in outcome.stderr


def test_a_download_that_was_cut_short_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    safetensors(file := tmp_path / "model.safetensors", count=100)
    file.write_bytes(file.read_bytes()[:-1])
    assert "and its header describes" in dry_run("llm --init-from", tmp_path).stderr


def test_an_id_is_checked_by_its_config_and_brings_its_tokenizer():
    report = dry_run("llm --model smollm2-135m --init-from HuggingFaceTB/SmolLM2-135M-Instruct").json
    assert (report["faults"], report["plan"]["data"]["tokenizer"]) == ([], "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (
        "hidden_size is 576, not 4096" in dry_run("llm --model llama3-8b --init-from HuggingFaceTB/SmolLM2-135M").stderr
    )


def test_checkpoints_that_exceed_the_disk_are_refused(tmp_path):
    # 12 bytes for each of 70,553,706,496 parameters, and one checkpoint more than those that are kept.
    recipe = recipe_of("llm", "llama3-70b", max_steps=5000, save_every=1, keep_last=1999)
    (fault,) = disk_faults(recipe, str(tmp_path / "new"))
    assert fault.message.startswith("2,000 checkpoints of 846.6 GB")
    assert disk_faults(recipe_of("llm", save=True), str(tmp_path)) == []


@pytest.mark.parametrize(
    ("family", "flags", "said"),
    [
        ("llm", "--image cat.png", "no vision tower"),
        ("llm", "--seed 1", "drop --output and --seed"),
        ("neva", "--image no-such.png", "cannot be read as an image"),
        ("flux", "--output a.mp4", "is not a .png"),
        ("flux", "--steps 0", "--steps takes"),
    ],
)
def test_a_sample_that_cannot_be_made_is_refused(tmp_path, family, flags, said):
    outcome = call("sample", stopped_run(tmp_path, family), "--prompt", "a cat", *flags.split())
    assert outcome.status == 2 and said in outcome.stderr


def test_an_export_overwrites_nothing(tmp_path):
    outcome = call("export", stopped_run(tmp_path), "--output", tmp_path)
    assert outcome.status == 2 and "exists already" in outcome.stderr


def test_the_plan_says_when_it_saves_and_which_checkpoints_stay():
    unasked, asked = (dry_run(f"llm --save {flags}").stderr for flags in ("", "--save-every 5"))
    assert "every 10 minutes" in unasked and "these stay: the newest 2\n" in unasked
    assert "minutes" not in asked and "all those of --save-every" in asked
