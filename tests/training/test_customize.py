"""The hooks of --customize, against plain torch; and NeMo's way of changing a recipe."""

import math
import sys

import pytest

from launchers import RunFolder
from recipes import Recipe, RecipeError
from tests.helpers import ROOT, TWINS, recipe_of
from tests.ranks import on_ranks, trained, trained_in

EXAMPLE = f"{ROOT}/examples/customize.py:customize"
SETTINGS = {"max_steps": 4, "lr": 1e-3, "weight_decay": 0.1, "clip_grad": 0}


def in_plain_torch(source, optimizer, options, rates, smoothing):
    """The losses of transformers' Llama on the first four samples, which are all that a step of the example takes."""
    import torch

    from recipes.backend.data.module import collate
    from recipes.backend.models.base import make_model
    from tests.training.published import seeded_model

    network, samples = seeded_model("llm", "tiny").requires_grad_(), make_model(recipe_of("llm")).samples()
    network.save_pretrained(source)
    batch, losses = collate([samples[index] for index in range(4)]), []
    # Megatron decays no norm.
    groups = [
        {"params": [w for w in network.parameters() if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer = getattr(torch.optim, optimizer)(groups, **options)
    for rate in rates:
        for group in optimizer.param_groups:
            group["lr"] = rate
        logits = network(batch["tokens"]).logits.transpose(1, 2)
        (loss := torch.nn.functional.cross_entropy(logits, batch["labels"], label_smoothing=smoothing)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_the_example_trains_as_plain_torch_does_across_layouts_and_a_resume(tmp_path):
    (expected,) = on_ranks(1, in_plain_torch, tmp_path / "source", "RMSprop", {"momentum": 0.5}, [1e-3] * 4, 0.1)
    shared = SETTINGS | {"customize": EXAMPLE, "init_from": tmp_path / "source"}
    first = trained_in(tmp_path / "a", recipe_of("llm", **shared, tp=2, stop_after=2))
    rest = trained_in(tmp_path / "b", recipe_of("llm", **shared, fsdp_double_buffer=True, resume=tmp_path / "a"))
    assert first.losses + rest.losses == pytest.approx(expected, rel=2e-4)


SHARING = """class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] /= len(self.param_groups[0]["params"])
            super().step()
    build.optimizer.use(Counting)"""


def customized(tmp_path, body):
    (tmp_path / "own.py").write_text(f"import torch\ndef tune(build):\n    {body}")
    return f"{tmp_path}/own.py:tune"


@pytest.mark.parametrize(
    ("schedule", "share"), [("linear", lambda x: 1 - x), ("cosine", lambda x: (1 + math.cos(math.pi * x)) / 2)]
)
def test_adams_settings_and_the_schedules(tmp_path, schedule, share):
    rates = [2e-4 + 8e-4 * share(step / 4) for step in range(4)]
    (expected,) = on_ranks(
        1, in_plain_torch, tmp_path / "source", "AdamW", {"betas": (0.5, 0.7), "eps": 1e-3}, rates, 0
    )
    four = customized(tmp_path, "build.data.use_samples(lambda samples: [samples[n] for n in range(4)])")
    options = {"adam_beta1": 0.5, "adam_beta2": 0.7, "adam_eps": 1e-3, "lr_schedule": schedule, "min_lr": 2e-4}
    recipe = recipe_of(
        "llm", **SETTINGS, **options, customize=four, init_from=tmp_path / "source", num_gpus=1, save=False
    )
    assert trained(recipe).losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("family", "model"), [twin for twin in TWINS if twin[0] in ("flux", "diffusion", "vlm")])
def test_a_loss_of_ones_own_gets_the_prediction_and_its_target(tmp_path, family, model):
    loss = (
        "torch.nn.functional.cross_entropy(p.transpose(1, 2), t, reduction='none')"
        if family == "vlm"
        else "(p - t) ** 2"
    )
    tripled = customized(
        tmp_path, f"build.model.use_loss(lambda p, t, batch: 3 * {loss} * (len(p) == len(batch['loss_mask'])))"
    )
    options = {"max_steps": 1, "num_gpus": 1, "global_batch_size": 1}
    own, usual = (trained(recipe_of(family, model, **options, customize=each)) for each in (tripled, None))
    if model == "tiny-dit":  # whose usual loss is weighted by at least 1 / sigma_data ** 2
        assert 0 < own.losses[0] / 3 < usual.losses[0] / 4
    else:
        assert own.losses[0] == pytest.approx(3 * usual.losses[0], rel=1e-5)
        assert own.grad_norms[0] == pytest.approx(3 * usual.grad_norms[0], rel=1e-4)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (SHARING, "shares a state between its parameters"),
        ("build.optimizer.use(torch.optim.SGD, lr=1)", "give --lr"),
        ("return build._replace(data=None)", "would not be used"),
    ],
)
def test_a_change_that_would_not_hold_is_refused(tmp_path, body, said):
    with pytest.raises(AssertionError, match=said):
        trained(recipe_of("llm", num_gpus=1, customize=customized(tmp_path, body)))


def work_in_an_added_family(packages, log_dir):
    from launchers import worker

    sys.path.append(str(packages))
    folder = RunFolder.create(recipe_of("wide", num_gpus=1, max_steps=2, customize=EXAMPLE), log_dir)
    copy = folder.path / "custom" / "customize.py"
    copy.write_text(copy.read_text().replace("has done", "has, by the copy, done"))
    return worker.main(folder, 0), folder


def test_the_worker_trains_an_added_family_with_the_run_folders_code(added_family, tmp_path):
    ((status, folder),) = on_ranks(1, work_in_an_added_family, added_family, tmp_path)
    assert (status, folder.result()["effective"]["towers"]["language"]["blocks"]) == (0, 2)
    assert "rank 0 has, by the copy, done step 2" in folder.log(0).read_text()


def changed_as_in_nemo():
    import fiddle
    import nemo_run as run
    from lightning.pytorch.callbacks import LambdaCallback

    partial = recipe_of("llm", "llama3-70b").partial()
    assert isinstance(partial, run.Partial) and Recipe.from_partial(partial) == recipe_of("llm", "llama3-70b")
    partial.trainer.strategy.tensor_model_parallel_size = 3
    with pytest.raises(RecipeError, match="--tp 3 does not divide"):
        fiddle.build(partial)()
    with pytest.raises(AttributeError, match="val_check_interval"):
        partial.trainer.val_check_interval = 5

    partial, steps = recipe_of("llm").partial(), []
    partial.trainer.devices, partial.trainer.max_steps, partial.optim.config.lr = 1, 3, 0.01
    partial.model.config.num_layers //= 2
    partial.trainer.callbacks.append(run.Config(LambdaCallback, on_train_batch_end=lambda *_: steps.append(1)))
    return Recipe.from_partial(partial), fiddle.build(partial)(), len(steps)


def test_a_partial_resolves_checks_and_trains_what_was_changed():
    ((recipe, effective, steps),) = on_ranks(1, changed_as_in_nemo)
    assert recipe.values == recipe_of("llm", num_gpus=1, max_steps=3, lr=0.01, num_layers=2).values
    assert (effective["towers"]["language"]["blocks"], steps) == (2, 3)
