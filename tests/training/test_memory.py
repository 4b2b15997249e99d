"""Recompute, offload, frozen towers and LoRA: the same result, or less to train, for fewer bytes."""

from collections import Counter

import pytest

from tests.helpers import TWINS, recipe_of
from tests.ranks import trained
from tests.training.probes import probed
from tests.training.test_layouts import DIT, FLUX, LANGUAGE, WAN, assert_same_training, cases

ONE_SAMPLE = {"num_gpus": 1, "global_batch_size": 1}
SAVINGS = [
    (TWINS, {"recompute": "full"}),
    (TWINS, {"recompute": "selective"}),
    (TWINS, {"offload_layers": 2}),
    ([FLUX], {"offload_layers": 6, "recompute": "selective"}),
    ([LANGUAGE[1], FLUX], {"recompute_layers": 1}),
    ([LANGUAGE[1], WAN], {"recompute_modules": "mlp"}),
]


def saved_bytes(model, trainer):
    """What autograd is asked to keep on the device while each tower's blocks run; and the losses."""
    import torch

    from recipes.backend.callbacks.steps import StepRecorder

    saved, losses = Counter(), []

    def counting(tower, forward):
        def pack(tensor):
            if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                saved[tower] += tensor.nbytes
            return tensor.detach()

        def run(*args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return forward(*args, **kwargs)

        return run

    for tower in model.towers:
        for block in tower.blocks:
            block.forward = counting(tower.name, block.forward)
    trainer.callbacks.append(StepRecorder(lambda step: losses.extend([step["loss"], step["grad_norm"]])))
    return lambda: (dict(saved), losses)


@pytest.fixture(scope="module")
def measure(real_data):
    measured = {}

    def measure(family, model, **options):
        recipe = recipe_of(family, model, data=real_data(family, model), max_steps=2, **ONE_SAMPLE, **options)
        if recipe not in measured:
            measured[recipe] = probed(recipe, saved_bytes)
        return measured[recipe]

    return measure


@pytest.mark.parametrize(("family", "model", "options"), cases(SAVINGS))
def test_each_tower_saves_less_and_the_loss_is_unchanged(measure, family, model, options):
    (plain, reference), (saved, losses) = measure(family, model), measure(family, model, **options)
    assert losses == pytest.approx(reference, rel=1e-5) and len(losses) == 4
    assert set(plain) == set(recipe_of(family, model).architecture.towers) - {"projector"}
    for tower, before in plain.items():
        assert saved.get(tower, 0) < (0.35 if options == {"recompute": "full"} else 0.97) * before, tower


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases([(TWINS, {"fsdp_double_buffer": True, "recompute": "full"}), ([*LANGUAGE[:2], FLUX, DIT], {"tp": 2})])
    + cases([([LANGUAGE[1]], {"pp": 2}), ([LANGUAGE[3], WAN], {"fsdp_double_buffer": True, "offload_layers": 2})]),
)
def test_lora_trains_as_on_one_rank(real_data, family, model, options):
    shared = {"data": real_data(family, model), "max_steps": 3, "finetune": "lora"}
    reference = trained(recipe_of(family, model, **shared, num_gpus=1))
    assert min(reference.grad_norms) > 1e-3
    assert_same_training(trained(recipe_of(family, model, **shared, **options)), reference)


@pytest.mark.parametrize(
    ("family", "model", "options"), cases([([LANGUAGE[0], FLUX], {"tp": 2}), ([LANGUAGE[0]], {"fsdp": True})])
)
def test_separate_adapters_train_as_on_one_rank(family, model, options):
    shared = {"max_steps": 3, "global_batch_size": 2, "finetune": "lora", "lora_separate": True, "lr": 0.01}
    reference = trained(recipe_of(family, model, **shared, num_gpus=1))
    assert_same_training(trained(recipe_of(family, model, **shared, **options)), reference)


def trained_state(model, trainer):
    before = {name: weight.detach().clone() for name, weight in model.module.named_parameters()}

    def finish():
        weights = dict(model.module.named_parameters())
        state = [share.state for share in trainer.optimizers[0].mcore_optimizer.owner.shares[0]]
        return {
            "changed": [name for name, weight in weights.items() if not weight.equal(before[name])],
            "parameters": sum(weight.numel() for weight in weights.values()),
            "with_state": sum(moments["exp_avg"].numel() for moments in state),
        }

    return finish


@pytest.mark.parametrize(
    ("family", "model", "options"), cases([(TWINS, {"finetune": "lora"}), (LANGUAGE, {"finetune": "full"})])
)
def test_only_what_is_trained_changes_and_has_optimizer_state(real_data, family, model, options):
    recipe = recipe_of(family, model, data=real_data(family, model), max_steps=3, **ONE_SAMPLE, **options)
    found, estimate = probed(recipe, trained_state), recipe.estimate()
    assert (found["parameters"], found["with_state"]) == (estimate.parameters, estimate.trained_parameters)
    assert found["changed"] and not any("vision_model" in name for name in found["changed"])
    assert any("vision_projection" in name for name in found["changed"]) == ("vision" in recipe.architecture.towers)
    if options["finetune"] == "lora":
        assert all(any(part in name for part in ("lora_", "adapter", "vision_projection")) for name in found["changed"])


def test_a_projector_trains_between_two_frozen_towers(conversations):
    shared = {"data": conversations, "max_steps": 3, "freeze": "vision,language"}
    run = trained(recipe_of("neva", **shared, fsdp_double_buffer=True))
    assert_same_training(run, trained(recipe_of("neva", **shared, num_gpus=1)))
    assert [name for name, tower in run.effective["towers"].items() if tower.get("trained_parameters")] == ["projector"]
