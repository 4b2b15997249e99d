"""Validation: the same loss in any layout, and training as it is without."""

import json
import math
import re

import pytest

from launchers import RunFolder
from launchers.run_folder import validation_in
from recipes.stored.checkpoints import checkpoints_of
from tests.helpers import call, recipe_of
from tests.inputs import chat, write_lines
from tests.ranks import on_ranks, trained, trained_in
from tests.real_data import reworded
from tests.training.published import seeded_model
from tests.training.test_layouts import DIT, FLUX, LANGUAGE, WAN, cases

LLM, NEVA, LLAMA4, QWEN = LANGUAGE
SHORT = {"max_steps": 3, "global_batch_size": 2}
LAYOUTS = [
    ([FLUX, QWEN], {"fsdp_double_buffer": True}),
    ([NEVA], {"pp": 2, "vp": 2, "overlap_param_gather": True}),
    ([LLAMA4], {"ep": 2}),
    ([LLM], {"overlap_param_gather": True}),
    ([LLM, DIT], {"cp": 2}),
    ([LLM], {"tp": 2, "fsdp": True}),
]


def validation_of(run):
    return {each["step"]: each["loss"] for each in validation_in(run.steps)}


@pytest.mark.parametrize(("family", "model", "layout"), cases(LAYOUTS))
def test_a_layout_validates_as_one_rank_does_and_trains_as_without(real_data, family, model, layout):
    """Five chats, or three images, do not divide among two ranks."""
    data = real_data(family, model)
    held_out = {"val_fraction": 0.75} if family in ("flux", "diffusion") else {"val_data": reworded(data)}
    run, alone = (
        trained(recipe_of(family, model, data=data, **SHORT, **held_out, val_every=2, **each))
        for each in (layout, {"num_gpus": 1})
    )
    assert list(validation_of(run)) == [0, 2, 3] and validation_of(run) == pytest.approx(validation_of(alone), rel=1e-4)
    at_the_end = trained(recipe_of(family, model, data=data, **SHORT, **held_out, val_every=3, **layout))
    assert (run.losses, run.grad_norms) == (at_the_end.losses, at_the_end.grad_norms)


def transformers_loss(folder, answers):
    """Over the answers, with their end tokens, of chats that are tokenized here by hand."""
    import torch

    from recipes.backend.data.tokenizers import byte_tokenizer

    (network := seeded_model("llm", "tiny-tied")).save_pretrained(folder)
    encode, losses = byte_tokenizer(["<|im_start|>", "<|im_end|>"]).encode, []
    for answer in answers:
        asked, answered = (
            encode("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"),
            encode(f"{answer}<|im_end|>\n"),
        )
        logits = network(torch.tensor([asked + answered])).logits[0, len(asked) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answered), reduction="none").tolist()
    return sum(losses) / len(losses)


@pytest.mark.parametrize("pack", [True, False])
def test_the_loss_is_transformers_mean_over_the_held_out_answers(tmp_path, pack):
    answers = ["a", "a longer answer", "x" * 90]
    (expected,) = on_ranks(1, transformers_loss, tmp_path / "model", answers)
    files = {
        "data": write_lines(tmp_path / "a.jsonl", [chat()]),
        "val_data": write_lines(tmp_path / "b.jsonl", [chat("q", each) for each in answers]),
    }
    run = trained(recipe_of("llm", "tiny-tied", **files, init_from=tmp_path / "model", pack=pack, lr=0, max_steps=1))
    assert validation_of(run) == pytest.approx({0: expected, 1: expected}, rel=1e-5)


def test_a_denoiser_is_validated_on_fixed_noise_and_whole_captions(clips):
    shared = {"data": clips, "val_fraction": 0.5, "lr": 0, "num_gpus": 1, "max_steps": 2, "global_batch_size": 1}
    first, second = (validation_of(trained(recipe_of(*WAN, **shared, caption_dropout=share))) for share in (0.0, 1.0))
    assert first[1] == first[2] == second[1] and math.isfinite(first[1])


def test_the_best_checkpoint_is_kept_and_reported(tmp_path):
    """The model learns one answer by heart, so its loss on another falls and then rises."""
    files = {
        "data": write_lines(tmp_path / "a.jsonl", [chat("q", "aaaa")]),
        "val_data": write_lines(tmp_path / "b.jsonl", [chat("q", "aaab")]),
    }
    recipe = recipe_of(
        "llm",
        **files,
        keep_best=True,
        keep_last=1,
        val_every=3,
        max_steps=30,
        lr=0.003,
        num_gpus=1,
        global_batch_size=1,
    )
    folder = RunFolder.create(recipe, tmp_path / "runs")
    for step in trained_in(folder.path, recipe).steps:
        folder.add_step(step)
    result = folder.result()
    best = min(result["validation"], key=lambda each: each["loss"])["step"]
    assert [each["step"] for each in result["validation"]] == list(range(0, 31, 3)) and 3 < best < 27
    assert [each.step for each in checkpoints_of(folder.path)] == [best, 30]
    assert (
        result["best_checkpoint"].endswith(f"step-{best:06}")
        and f"lowest at step {best}," in call("status", folder.path).stdout
    )
    page = call("report", folder.path, "--format", "html").stdout
    assert re.search('aria-label="loss"((?!</svg>).)*<polyline((?!</svg>).)*class="dashed"', page)
    assert 'aria-label="learning rate"' in page and 'aria-label="gradient norm"' in page
    assert f"{result['validation'][-1]['loss']:.4f}" in call("report", folder.path).stdout

    # A resumed run only gets worse, so its export is the earlier run's best step.
    resumed = call("llm", "--resume", folder.path, "--max-steps", 33, "--dry-run", "--json").json["plan"]
    (later := tmp_path / "runs" / "later").mkdir()
    (later / "plan.json").write_text(json.dumps(resumed))
    trained_in(later, RunFolder(later).recipe())
    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    (exported,) = on_ranks(1, call, "export", moved / "later", "--json")
    assert exported.json["step"] == best and f"taking step {best}, whose validation loss" in exported.stderr
    (named,) = on_ranks(1, call, "export", moved / "later/checkpoints/step-000033", "--json")
    assert named.json["step"] == 33
