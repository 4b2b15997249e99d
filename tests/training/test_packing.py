"""A sample has the same loss packed, padded or alone, in any layout."""

import pytest

from tests.helpers import recipe_of
from tests.inputs import chat, flag, write_clock, write_lines, write_pair
from tests.ranks import on_ranks, trained, trained_in
from tests.training.published import PLACEHOLDER, seeded_model
from tests.training.test_compiled import WITHOUT_CODE, compiled_run
from tests.training.test_layouts import assert_same_training

TEXTS = [chat("q" * (1 + 3 * n), "abcdefghij"[n] * (1 + 7 * n % 40)) for n in range(10)]
PICTURED = [chat("<image>?", image="a.png"), chat("<image> or <image>?", "Both.", images=["b.png", "a.png"])]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    home = tmp_path_factory.mktemp("chats")
    write_pair(home / "a.png", None, flag(84, 56))
    write_pair(home / "b.png", None, flag(56, 56).rotate(90))
    write_clock(home / "a.mkv", [n / 8 for n in range(16)])
    records = {"llm": TEXTS, "vlm": [chat("<video>?", video="a.mkv"), *PICTURED, *TEXTS[:4]]}
    return lambda family: write_lines(home / f"{family}.jsonl", records.get(family, PICTURED + TEXTS[:4]))


def losses_by_sample(recipe):
    """The loss of each trained token of each sample, from weights that are large enough for context to matter."""
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.data.module import collate

    model, data, trainer, _ = recipe.build()
    found = []

    @torch.no_grad()
    def look(*_):
        for weight in (each for each in model.parameters() if each.ndim > 1):
            weight.mul_(10)
        samples = model.samples()
        for start in range(0, len(samples), 2):
            batch = collate([samples[index] for index in range(start, min(start + 2, len(samples)))])
            losses = model.forward_step(batch) * batch["loss_mask"]
            for row, lengths in zip(losses, batch["lengths"], strict=True):
                found.extend(each[each > 0].tolist() for each in row[: sum(lengths)].split(lengths))
        trainer.should_stop = True

    trainer.callbacks.append(LambdaCallback(on_train_start=look))
    trainer.fit(model, data)
    return len(model.samples()), sorted(found, key=lambda each: (len(each), sum(each)))


@pytest.mark.parametrize("family", ["llm", "neva", "llama4", "vlm"])
def test_a_packed_sample_has_the_loss_that_it_has_alone(chats, family):
    recipes = (
        recipe_of(family, data=chats(family), num_gpus=1, max_steps=1, global_batch_size=1, pack=pack)
        for pack in (True, False)
    )
    (rows, packed), (count, alone) = (on_ranks(1, losses_by_sample, recipe)[0] for recipe in recipes)
    assert rows < count == len(packed)
    for ours, theirs in zip(packed, alone, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def packed_attention_errors():
    """Against a dense mask, for a whole sequence and for a part of it that starts within a sample."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    from recipes.backend.kernels.packed import attend_packed

    rows = [(5, 1, 7, 6, 2, 3), (24,), (9, 15)]
    positions = torch.stack([torch.cat([torch.arange(count) for count in row]) for row in rows])
    owners, errors = (positions == 0).cumsum(1), []
    mask = (owners[:, None, :, None] == owners[:, None, None, :]).tril()
    for first, last in ((0, 24), (8, 16)):
        inputs = query, key, value = [torch.randn(24, 3, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
        dense = scaled_dot_product_attention(*(each.permute(1, 2, 0, 3) for each in inputs), mask, enable_gqa=True)
        outputs = (
            attend_packed(query[first:last], key[:last], value[:last], positions, first, None),
            dense.permute(2, 0, 1, 3).flatten(2)[first:last],
        )
        slope = torch.randn_like(outputs[0])
        ours, theirs = ([each, *torch.autograd.grad(each, inputs, slope)] for each in outputs)
        errors += [(a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True)]
    return errors


def test_packed_attention_and_its_gradients_are_those_of_a_mask():
    assert max(on_ranks(1, packed_attention_errors)[0]) < 1e-5


SHORT = {"max_steps": 3, "global_batch_size": 4}


@pytest.mark.parametrize(
    ("family", "pack", "layout"),
    [
        ("llm", True, {"cp": 2, "recompute": "full"}),
        ("llm", True, {"pp": 2, "vp": 2}),
        ("llm", False, {"pp": 2, "vp": 2}),
        ("neva", False, {"tp": 2}),
        ("vlm", True, {"fsdp_double_buffer": True}),
        ("vlm", False, {"pp": 2}),
    ],
    ids=str,
)
def test_a_layout_changes_neither_the_losses_nor_the_counts(chats, family, pack, layout):
    run, alone = (
        trained(recipe_of(family, data=chats(family), pack=pack, **SHORT, **each)) for each in (layout, {"num_gpus": 1})
    )
    assert_same_training(run, alone)
    assert [(step["samples"], step["tokens"]) for step in run.steps] == [
        (step["samples"], step["tokens"]) for step in alone.steps
    ]


@pytest.mark.parametrize(("pack", "layout"), [(True, {"recompute": "full"}), (False, {"cp": 2})])
def test_chats_of_any_length_take_no_new_graph(chats, pack, layout):
    shared = {"data": chats("llm"), "pack": pack, **SHORT}
    run, graphs, _ = on_ranks(2, compiled_run, recipe_of("llm", **shared, **layout, compile=True), WITHOUT_CODE)[0]
    assert_same_training(run, trained(recipe_of("llm", **shared, num_gpus=1)))
    assert graphs == [1 if pack else 2] * 3  # with free sizes, torch tells the first block's input, a view, apart


def test_a_packed_run_resumes_in_another_layout_and_counts_real_tokens(tmp_path, chats):
    shared = {"data": chats("llm"), "pack": True, **SHORT}
    whole = trained(recipe_of("llm", **shared, num_gpus=1))
    trained_in(tmp_path, recipe_of("llm", **shared, num_gpus=1, stop_after=1))
    assert trained_in(tmp_path / "next", recipe_of("llm", **shared, resume=tmp_path)).losses == pytest.approx(
        whole.losses[1:], rel=1e-5
    )
    # A chat has 24 tokens of markup, and all but its last token are input.
    tokens = sum(23 + sum(len(turn["content"]) for turn in each["messages"]) for each in TEXTS)
    epoch = recipe_of("llm", data=chats("llm"), num_gpus=2, max_steps=1, global_batch_size=10)
    assert [(step["samples"], step["tokens"]) for step in trained(epoch).steps] == [(10, tokens)]


def clip_losses(recipe):
    """Ours and transformers', which is given the frames through its own processor."""
    import numpy
    import torch
    from transformers import Qwen2VLVideoProcessor

    from recipes.backend.data.module import collate

    network = seeded_model("vlm", "tiny")
    network.config.vision_config.tokens_per_second = 3
    network.config.video_token_id = network.config.text_config.video_token_id = PLACEHOLDER - 1
    network.save_pretrained(recipe.saving.init_from)
    model, data, trainer, _ = recipe.build()
    trainer.fit(model, data)
    batch = collate([model.samples()[0]])
    frames = numpy.stack([numpy.full((56, 56, 3), grey, numpy.uint8) for grey in (0, 50, 100, 150)])  # two a second
    clip = Qwen2VLVideoProcessor(do_resize=False, do_sample_frames=False)(videos=[frames], return_tensors="pt")
    with torch.no_grad():
        tokens = torch.where(batch["tokens"] < 0, PLACEHOLDER - 1, batch["tokens"])
        clip["mm_token_type_ids"] = 2 * (tokens == network.config.video_token_id)
        logits = network(input_ids=tokens, **clip, second_per_grid_ts=torch.ones(1)).logits
        theirs = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        ours = model.forward_step(batch)
    return [each[batch["loss_mask"] > 0].tolist() for each in (ours, theirs)]


def test_a_clip_gives_transformers_loss(tmp_path, chats):
    recipe = recipe_of(
        "vlm", "tiny", data=chats("vlm"), init_from=tmp_path, num_gpus=1, max_steps=1, lr=1e-9, min_lr=0.0, save=False
    )
    ((ours, theirs),) = on_ranks(1, clip_losses, recipe)
    assert len(ours) == 3 and ours == pytest.approx(theirs, abs=2e-4)
