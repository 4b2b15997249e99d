"""A run that stops and carries on is the run that never stopped, in any layout."""

import json
import os
import random
import shutil
import signal
import threading
import time
from dataclasses import replace

import pytest

from launchers import RunFolder
from recipes.api.recipe import Recipe
from recipes.stored.checkpoints import checkpoints_of, last_checkpoint
from tests import ranks
from tests.helpers import ROOT, TWINS, dry_run, recipe_of
from tests.inputs import write_lines
from tests.ranks import on_ranks, trained, trained_in
from tests.training.test_layouts import DIT, FLUX, LANGUAGE, assert_same_training

LLM, NEVA, LLAMA4, QWEN = LANGUAGE
SCHEDULE = {"warmup_steps": 2, "min_lr": 1e-4}
DOUBLE_BUFFERED, ONE_RANK = {"fsdp_double_buffer": True}, {"num_gpus": 1}
KILLS = int(os.getenv("MEGARECIPES_KILLS", "4"))


def in_parts(folder, twin, shared, *parts):
    """One run from several, each a layout and the step to stop after."""
    steps, before = [], None
    for number, (layout, stop) in enumerate(parts):
        steps += trained_in(
            folder / str(number), recipe_of(*twin, **shared, **layout, stop_after=stop, resume=before)
        ).steps
        before = folder / str(number)
    assert [step["step"] for step in steps] == list(range(1, shared["max_steps"] + 1))
    return ranks.Run(steps, {})


@pytest.mark.parametrize("twin", TWINS, ids="-".join)
def test_half_the_steps_on_two_ranks_and_half_on_one_are_the_whole_run(tmp_path, real_data, twin):
    half = 10 if twin in (FLUX, LLM) else 3
    shared = {"data": real_data(*twin), "max_steps": 2 * half, "global_batch_size": 2}
    run = in_parts(tmp_path, twin, shared, (DOUBLE_BUFFERED, half), (ONE_RANK, None))
    # The routers' choices magnify the rounding that a layout changes.
    assert_same_training(run, trained(recipe_of(*twin, **shared, **ONE_RANK)), rel=1e-3 if twin == LLAMA4 else 2e-4)


@pytest.mark.parametrize(
    "options",
    [
        DOUBLE_BUFFERED | {"precision": "bf16"},
        {"precision": "bf16"},
        {"precision": "bf16", "distributed_optimizer": False},
    ],
    ids=str,
)
def test_the_same_layout_carries_on_to_the_bit(tmp_path, conversations, options):
    shared = {"data": conversations, "max_steps": 5, "finetune": "full", **SCHEDULE, **options}
    run, unbroken = in_parts(tmp_path, NEVA, shared, ({}, 1), ({}, None)), trained(recipe_of(*NEVA, **shared))
    assert [(s["loss"], s["lr"]) for s in run.steps] == [(s["loss"], s["lr"]) for s in unbroken.steps]


@pytest.mark.parametrize(
    ("twin", "options", "layouts"),
    [
        (LLM, {}, [{"pp": 2, "vp": 2}, {"tp": 2}, {"fsdp_shard_size": 2}, {"cp": 2, "overlap_param_gather": True}]),
        (LLAMA4, {}, [{"ep": 2}, {"ep": 2, "fsdp": True}, {"tp": 2, "fsdp_double_buffer": True}, {"pp": 2}]),
        (QWEN, {"finetune": "lora", "freeze": "none"}, [{"tp": 2}, DOUBLE_BUFFERED]),
        (FLUX, {"finetune": "lora"}, [{"tp": 2}, {"distributed_optimizer": False}]),
        (DIT, {}, [{"tp": 2}, {}]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_a_checkpoint_moves_between_layouts(tmp_path, real_data, twin, options, layouts):
    shared = {"data": real_data(*twin), "max_steps": 2 * len(layouts), **SCHEDULE, **options}
    run = in_parts(tmp_path, twin, shared, *((layout, 2 * number) for number, layout in enumerate(layouts, 1)))
    assert_same_training(run, trained(recipe_of(*twin, **shared, **ONE_RANK)))


def with_dropout(recipe, folder):
    from recipes.models.llama3 import network as llama3

    config = llama3.llama3_config

    def dropping(recipe):
        made = config(recipe)
        made.hidden_dropout = 0.5
        return made

    llama3.llama3_config = dropping
    return ranks.train_in(folder, recipe).losses


def test_the_random_state_carries_on(tmp_path):
    def losses(folder, **options):
        return ranks.on_ranks(1, with_dropout, recipe_of("llm", max_steps=4, **ONE_RANK, **options), tmp_path / folder)[
            0
        ]

    unbroken = losses("whole")
    assert losses("a", stop_after=2) + losses("b", resume=tmp_path / "a") == unbroken
    assert unbroken != trained(recipe_of("llm", max_steps=4, **ONE_RANK)).losses


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"save_every": 3, "keep_last": 2}, [6, 8]),
        ({"save_every": 2}, [2, 4, 6, 8]),
        ({"save_every": 3, "save_minutes": 1}, [3, 6, 7, 8]),
        ({"save_minutes": 1, "keep_last": 3}, [6, 7, 8]),
    ],
    ids=str,
)
def test_checkpoints_that_were_asked_for_stay_and_the_others_rotate(tmp_path, options, kept):
    recipe = recipe_of("llm", max_steps=8, global_batch_size=1, **options, **ONE_RANK)
    on_ranks(1, saves_on_a_clock, recipe, tmp_path, 60, 0)
    assert [each.step for each in checkpoints_of(tmp_path)] == kept


def saves_on_a_clock(recipe, folder, step_seconds, save_seconds):
    """The steps that are saved, by a clock that only steps and saves move."""
    from types import SimpleNamespace

    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.callbacks import checkpointer
    from recipes.backend.train import train

    now, saved, start = [0], [], checkpointer.CheckpointWriter.start

    def slowly(self, step, *args, **details):
        start(self, step, *args, **details)
        self.wait()
        saved.append(step)
        now[0] += save_seconds

    checkpointer.time, checkpointer.CheckpointWriter.start = SimpleNamespace(monotonic=lambda: now[0]), slowly
    tick = LambdaCallback(on_train_batch_start=lambda *_: now.__setitem__(0, now[0] + step_seconds))
    train(recipe, folder, lambda metrics: None, [tick])
    return saved


@pytest.mark.parametrize(("save_seconds", "saved"), [(5, [2, 4, 6, 8, 10, 12]), (25, [2, 7, 12])])
def test_a_run_saves_every_ten_minutes_unless_that_would_take_over_a_fiftieth(tmp_path, text, save_seconds, saved):
    """Steps take 5 minutes. 25 seconds are 2% of 1,250, which is passed after five steps."""
    recipe = recipe_of("llm", data=text, max_steps=12, global_batch_size=1, **ONE_RANK)
    assert on_ranks(1, saves_on_a_clock, recipe, tmp_path, 300, save_seconds) == [saved]


class FailsFrom:
    def __init__(self, samples, draws):
        self.samples, self.draws = samples, draws

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.draws -= 1
        if self.draws < 0:
            raise OSError("the disk has gone")
        return self.samples[index]


def with_data_that_fails(recipe, folder, held_out, draws):
    """On the second rank alone, while the first is in the middle of its step."""
    model, data, trainer, _ = recipe.build(folder)
    if os.environ["RANK"] == "1" and held_out:
        validator = next(each for each in trainer.callbacks if type(each).__name__ == "Validator")
        validator.samples = FailsFrom(model.samples(held_out=True), draws)
    elif os.environ["RANK"] == "1":
        data.use_samples(lambda samples: FailsFrom(samples, draws))
    with pytest.raises(Exception) as raised:
        trainer.fit(model, data)
    return str(raised.value)


@pytest.mark.parametrize(("held_out", "draws"), [(False, 7), (True, 2)])
def test_a_fault_in_the_data_saves_the_steps_before_it(tmp_path, text, held_out, draws):
    """A rank draws two samples a step; or one of the held-out pair, twice before step 1 and again after step 3."""
    pair = write_lines(tmp_path / "pair.jsonl", [{"text": "a" * 200}])
    options = {"data": text, "max_steps": 6, "val_data": pair, "val_every": 3, "fsdp": True}
    errors = on_ranks(2, with_data_that_fails, recipe_of("llm", **options), tmp_path / "first", held_out, draws)
    assert errors == ["rank 1 cannot load its data: OSError: the disk has gone", "the disk has gone"]
    resumed = trained_in(tmp_path / "second", recipe_of("llm", **options, resume=tmp_path / "first"))
    assert resumed.losses == trained(recipe_of("llm", **options)).losses[3:]


def interrupted_in_a_script(recipe, folder):
    from lightning.pytorch.callbacks import LambdaCallback

    model, data, trainer, _ = recipe.build(folder)
    ctrl_c = lambda trainer, *_: trainer.global_step == 2 and signal.raise_signal(signal.SIGINT)  # noqa: E731
    trainer.callbacks.append(LambdaCallback(on_train_batch_start=ctrl_c))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises((KeyboardInterrupt, SystemExit)):  # Lightning turns the one into the other
        trainer.fit(model, data)


def test_ctrl_c_in_a_users_own_script_saves_and_then_interrupts_it(tmp_path):
    on_ranks(1, interrupted_in_a_script, recipe_of("llm", save=True, **ONE_RANK), tmp_path)
    assert [each.step for each in checkpoints_of(tmp_path)] == [3]


def test_a_folder_with_another_plans_checkpoint_is_not_resumed(tmp_path):
    trained_in(tmp_path, recipe_of("llm", stop_after=1, **ONE_RANK))
    with pytest.raises(AssertionError, match="is of another plan"):
        trained_in(tmp_path, recipe_of("llm", save=True, seed=1, **ONE_RANK))


def test_the_first_releases_checkpoint_carries_on(tmp_path):
    fixture = ROOT / "tests" / "fixtures" / "checkpoint-v1"
    before, expected = Recipe.of(last_checkpoint(fixture).plan), json.loads((fixture / "losses.json").read_text())
    recipe = replace(before, saving=replace(before.saving, resume=str(fixture), stop_after=None))
    (run, _) = ranks.on_ranks(2, ranks.train_in, tmp_path, recipe)
    assert run.losses == pytest.approx(expected, rel=1e-5)


def test_a_released_run_with_data_and_adapters_carries_on(tmp_path):
    """The fixture stopped after two steps of four. losses.json has the last two of the same run, unbroken."""
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "adapters-v1", tmp_path / "moved")
    outcome = dry_run("llm --resume", fixture, "--data", fixture / "chats.jsonl")
    assert outcome.json["faults"] == []
    (tmp_path / "plan.json").write_text(json.dumps(outcome.json["plan"]))
    run = trained_in(tmp_path / "next", RunFolder(tmp_path).recipe())
    assert run.losses == pytest.approx(json.loads((fixture / "losses.json").read_text()), rel=1e-5)


def killed_somewhere(folder, recipe, victim, step, delay, in_save):
    """Kills one rank a random time after a step, or a random way into that step's save."""
    import torch

    from recipes.backend.train import train
    from recipes.backend.weights import writer

    def die(seconds):
        if torch.distributed.get_rank() == victim:
            threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()

    write = writer.write_tensors

    def write_and_die(path, tensors, **options):
        if int(path.parent.name.removeprefix("step-")) == step:
            die(delay * (0.01 if in_save else 0.3))
        write(path, tensors, **options)

    writer.write_tensors = write_and_die
    train(recipe, folder, lambda metrics: None)
    time.sleep(1)


def test_kills_lose_no_complete_checkpoint(tmp_path, text):
    """MEGARECIPES_KILLS=20 runs the full set."""
    options, rng, torn = {"data": text, "max_steps": 8, **SCHEDULE, **DOUBLE_BUFFERED}, random.Random(0), 0
    unbroken, recipe = trained(recipe_of("llm", **options)), recipe_of("llm", **options, save_every=1, keep_last=1)
    for kill in range(KILLS):
        folder, step = tmp_path / str(kill), rng.randint(2, 5)
        with pytest.raises(AssertionError, match=r"died|Connection|closed"):
            ranks.on_ranks(2, killed_somewhere, folder, recipe, rng.randrange(2), step, rng.random(), kill % 2 == 0)
        torn += not all(each.is_complete for each in checkpoints_of(folder))
        # Rank 0 began to write `step` only once the one before was complete. Another rank may be one save ahead.
        saved = last_checkpoint(folder).step
        assert saved >= step - 2
        resumed = trained_in(folder, recipe)  # as a requeued job does
        assert resumed.losses == unbroken.losses[saved:]
        assert [each.path.name for each in checkpoints_of(folder)] == ["step-000008"]
    assert torn >= KILLS // 4
    print(f"{KILLS} kills, {torn} of them during a save")


def test_a_loss_that_is_not_finite_is_never_saved(tmp_path):
    recipe = recipe_of("flux", lr=1000, clip_grad=0, save_every=1, **ONE_RANK)
    with pytest.raises(AssertionError, match=r"FloatingPointError: step \d+ has loss") as raised:
        trained_in(tmp_path, recipe)
    good = last_checkpoint(tmp_path)
    assert f"step {good.step + 1} has loss" in str(raised.value)
    assert f"the last good checkpoint is {good.path}" in str(raised.value)
