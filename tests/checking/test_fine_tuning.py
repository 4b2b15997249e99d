"""Epochs, held-out samples, and what follows from LoRA and from a published scheduler."""

import io
import json
from collections import Counter

import pytest

from perf_scripts.terminal.progress import progress
from recipes.datasets.media import Media
from recipes.datasets.selection import Selection
from tests.helpers import dry_run, faults, recipe_of
from tests.inputs import chat, flag, planned, refused, write_lines, write_pair


@pytest.fixture
def chats(tmp_path):
    return write_lines(tmp_path / "a.jsonl", [chat("q", f"{n:018}") for n in range(100)])  # of 42 tokens


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--epochs 4", 50),
        ("--epochs 8", 100),
        ("--epochs 0.1", 2),
        ("--epochs 4 --val-fraction 0.2", 40),
        ("--epochs 4 --pack", 17),
    ],
)
def test_epochs_set_the_steps(chats, flags, steps):
    """Three chats fill a sequence of 128, so 34 hold them all."""
    found = planned(f"llm --global-batch-size 8 {flags} --data", chats)
    assert found["plan"]["training"]["max_steps"] == steps


def test_epochs_follow_a_file_that_has_changed_and_exclude_steps(chats):
    assert recipe_of("llm", data=chats, epochs=8, global_batch_size=8).training.max_steps == 100
    write_lines(chats, [chat()] * 5)
    assert recipe_of("llm", data=chats, epochs=8, global_batch_size=8).training.max_steps == 5
    assert "both set the length" in refused("llm --epochs 1 --max-steps 3 --data", chats)


def test_a_held_out_image_has_no_repeat_in_training(tmp_path):
    for index in range(5):
        write_pair(tmp_path / "3_a" / f"{index}.png", str(index), flag().rotate(index * 10))
    recipe = recipe_of("flux", data=tmp_path, val_fraction=0.4)
    media = Media(recipe)
    trained, held = (Counter(sample.caption for sample in Selection(media, None, each)) for each in (False, True))
    assert (list(trained.values()), list(held.values())) == ([3, 3, 3], [1, 1]) and len(trained + held) == 5
    found = planned("flux --val-fraction 0.4 --data", tmp_path)["data"]
    assert (found["samples"], found["validation_samples"]) == (9, 2)
    assert "is in --val-data too" in refused("flux --data", tmp_path, "--val-data", tmp_path)


def test_a_held_out_picture_is_not_trained_on_from_a_subfolder_or_as_a_copy(tmp_path):
    for index, name in enumerate(["a", "b", "val/c", "val/d"]):
        write_pair(tmp_path / f"{name}.png", name, flag().rotate(index * 10))
    write_pair(tmp_path / "copy of c.png", "another caption", flag().rotate(20))
    found = planned("flux --show-samples 9 --data", tmp_path, "--val-data", tmp_path / "val")
    assert [each["caption"] for each in found["data"]["shown"]] == ["a", "b"]
    assert found["data"]["validation_samples"] == 2 and "not training on 3 duplicates" in found["said"]


def test_a_held_out_chat_has_no_duplicate_in_training(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat(answer=str(number)) for number in range(10)] * 5)
    found = planned("llm --val-fraction 0.2 --show-samples 50 --data", path)
    assert (found["data"]["samples"], found["data"]["validation_samples"]) == (40, 2)
    assert len({each["text"] for each in found["data"]["shown"]}) == 8
    assert "not training on 8 duplicates" in found["said"]


def test_held_out_data_is_checked_as_the_rest_is(tmp_path, chats):
    held = write_lines(tmp_path / "b.jsonl", [chat(zq=1), {}])
    assert "in --val-data, 1 record cannot be trained on: b.jsonl line 2" in refused(
        "llm --data", chats, "--val-data", held
    )
    found = planned("llm --skip-bad --data", chats, "--val-data", held)
    assert (
        found["data"]["validation_samples"] == 1
        and "in --val-data, no part of training reads these fields: 'zq'" in found["said"]
    )
    assert "of 1 sample leaves none to train on" in refused(
        "llm --val-fraction 0.5 --data", write_lines(held, [chat()])
    )


def test_lora_has_a_rate_of_its_own_which_the_plan_shows():
    shown = dry_run("flux --model flux-dev --finetune lora").stderr
    assert "at a rate of 0.0001;" in shown and "LoRA of rank 16, alpha 32" in shown
    assert recipe_of("flux", "flux-dev", finetune="full").optimizer.lr == 1e-5


def with_scheduler(folder, **config):
    (folder / "scheduler").mkdir()
    (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("preset", "config", "expected"),
    [
        (
            "diffusion sdxl",
            {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
            {"objective": "v", "zero_snr": True},
        ),
        ("diffusion wan-1.3b", {"prediction_type": "flow_prediction", "flow_shift": 3.0}, {"flow_shift": 3}),
        ("flux flux-schnell", {"shift": 2}, {"flow_shift": 2}),
        # 1,024 pixels are 4,096 patches, for which the shift is e to the power of max_shift.
        ("flux flux-dev", {"shift": 3.0, "use_dynamic_shifting": True, "max_shift": 1.15}, {"flow_shift": 3.16}),
    ],
)
def test_the_scheduler_sets_the_objective_and_the_shift(tmp_path, preset, config, expected):
    recipe = recipe_of(*preset.split(), init_from=with_scheduler(tmp_path, **config))
    assert {
        name: value
        for name, value in recipe.settings.items()
        if recipe.implied_by(name) == "the scheduler of --init-from"
    } == expected


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"prediction_type": "sample"}, "prediction_type 'sample'"),
        ({"beta_end": 0.02}, "beta_end 0.02"),
        ({"shift": "3"}, "no usable number for shift"),
    ],
)
def test_a_scheduler_that_cannot_be_followed_is_refused(tmp_path, config, complaint):
    assert complaint in refused("diffusion --model sdxl --init-from", with_scheduler(tmp_path, **config))


def test_progress_shows_the_time_left():
    show = progress(recipe_of("llm", max_steps=1003), stream := io.StringIO())
    for step, seconds in enumerate([60, 4, 4], start=1):
        show({"step": step, "loss": 1, "seconds": seconds, "val_loss": 2})
    assert stream.getvalue().endswith("validation loss 2.0000  1:06:40 left\n")


def test_sampling_is_refused_an_image_or_encoders_that_the_job_could_not_load(tmp_path, conversations):
    (tmp_path / "cat.png").write_text("no image")
    outcome = dry_run("vlm --sample-prompt What? --data", conversations, "--sample-image", tmp_path / "cat.png")
    assert outcome.rules == ["sampling-files"] and "cannot be read as an image" in outcome.stderr
    options = {"data": "features", "encoded": True, "encoders": "/gone/flux"}
    assert "sampling-files" in [each.rule for each in faults("flux", **options, sample_prompt="a")]
    assert "sampling-files" not in [each.rule for each in faults("flux", **options)]


def test_turning_off_what_needs_checkpoints_needs_none():
    assert dry_run("llm --no-keep-best").status == 0
