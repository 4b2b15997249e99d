"""Each optimizer steps as its library's does in a plain loop, and resumes in another layout."""

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained, trained_in
from tests.training.hf_models import remember_facts, save_models
from tests.training.test_customize import customized
from tests.training.test_layouts import LANGUAGE, assert_same_training, cases

STEPS = {"max_steps": 4, "lr": 3e-3, "lr_schedule": "constant", "weight_decay": 0.1, "clip_grad": 0, "adam_eps": 1e-6}
STEPS |= {"gpu": "cpu", "global_batch_size": 4, "seq_length": 64}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """In transformers' own class, whose matrices are those of a plain loop."""
    (facts,) = on_ranks(1, save_models, home := tmp_path_factory.mktemp("hf"), ["mistral"])
    remember_facts(facts)
    return STEPS | {"init_from": home / "mistral"}


def plain_loop(recipe, kind):
    import torch
    from transformers import AutoModelForCausalLM

    from recipes.backend.data.module import Stream, collate
    from recipes.backend.models.base import make_model

    model, losses = AutoModelForCausalLM.from_pretrained(recipe.saving.init_from), []
    inner = [each for each in model.model.layers.parameters() if each.ndim == 2 and kind == "muon"]
    rest = [each for each in model.parameters() if not any(each is other for other in inner)]
    groups = [{"params": [each for each in rest if each.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    if kind == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        optimizers = [AdamW8bit(groups, lr=3e-3, eps=1e-6)]
    elif kind == "muon":
        optimizers = [torch.optim.AdamW(groups, lr=3e-3, eps=1e-6)]
        optimizers.append(torch.optim.Muon(inner, lr=3e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"))
    else:
        optimizers = [getattr(torch.optim, kind)(groups, lr=3e-3)]
    samples = Stream(make_model(recipe).samples(), recipe.training.seed)
    for step in range(4):
        batch = collate([samples[4 * step + index] for index in range(4)])
        loss = torch.nn.functional.cross_entropy(model(batch["tokens"]).logits.transpose(1, 2), batch["labels"])
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kind", ["adamw8bit", "muon", "Adafactor", "NAdam"])
def test_the_steps_are_the_librarys_across_a_resume_in_another_layout(mistral, tmp_path, kind):
    own = {"customize": customized(tmp_path, f"build.optimizer.use(torch.optim.{kind})")}
    shared = mistral | ({"optimizer": kind} if kind.islower() else own)
    first = trained_in(tmp_path / "a", recipe := recipe_of("llm", None, **shared, num_gpus=1, stop_after=2))
    elsewhere = {"num_gpus": 2, "fsdp_double_buffer": True, "offload_optimizer": True, "resume": tmp_path / "a"}
    rest = trained_in(tmp_path / "b", recipe_of("llm", None, **shared, **elsewhere))
    (expected,) = on_ranks(1, plain_loop, recipe, kind)
    assert (rest.effective["optimizer"], rest.effective["offload_optimizer"]) == (kind.lower(), True)
    assert first.losses + rest.losses == pytest.approx(expected, rel=2e-5)
    assert expected != pytest.approx(trained(recipe_of("llm", None, **mistral, num_gpus=1)).losses, rel=2e-5)


def test_8_bit_moments_resume_exactly_in_the_same_layout(tmp_path):
    shared = STEPS | {"optimizer": "adamw8bit", "max_steps": 6, "ema": 0.9, "offload_optimizer": True}
    first = trained_in(tmp_path / "a", recipe_of("llm", **shared, stop_after=3))
    rest = trained_in(tmp_path / "b", recipe_of("llm", **shared, resume=tmp_path / "a"))
    assert first.losses + rest.losses == pytest.approx(trained(recipe_of("llm", **shared)).losses, rel=3e-7)


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    cases(
        [
            ([LANGUAGE[0]], {"tp": 2, "pp": 2}),
            ([LANGUAGE[2]], {"ep": 2}),
            ([LANGUAGE[0]], {"distributed_optimizer": False}),
        ]
    ),
)
def test_muon_sees_whole_matrices_in_any_layout(family, model, layout):
    shared = STEPS | {"optimizer": "muon", "seq_length": 128}
    run = trained(recipe_of(family, model, **shared, **layout))
    assert_same_training(run, trained(recipe_of(family, model, **shared, num_gpus=1)), rel=1e-3)  # it computes in bf16


@pytest.mark.parametrize("layout", [{}, {"fsdp": True}, {"distributed_optimizer": False}], ids=str)
def test_offloading_the_optimizer_changes_no_loss(layout):
    shared = STEPS | layout | {"precision": "bf16"}
    assert (
        trained(recipe_of("llm", **shared, offload_optimizer=True)).losses == trained(recipe_of("llm", **shared)).losses
    )
