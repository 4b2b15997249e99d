"""The moving average of the weights, held against diffusers' EMAModel."""

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained_in
from tests.training.test_adapters import exported, weights_in

STEPS, DECAY = 5, 0.3  # which the rising decay reaches in the fourth step


def against_diffusers(whole, resumed):
    """How far the resumed run's exports are from the average of the whole run's steps: with --ema, and without."""
    from diffusers.training_utils import EMAModel
    from safetensors.torch import load_file

    def weights(run, *flags):
        return list(load_file(exported(run, *flags) / "model.safetensors").values())

    steps = [weights(each) for each in sorted(whole.glob("checkpoints/*"))]
    average = EMAModel(steps[0], decay=DECAY)
    for step in steps:
        average.step([each.requires_grad_() for each in step])  # it would copy the others
    found = (zip(weights(resumed, *flags), average.shadow_params, strict=True) for flags in ([], ["--no-ema"]))
    return [max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs) for pairs in found]


def test_an_export_is_the_average_of_the_steps_also_across_a_resume_in_another_layout(tmp_path):
    shared = {"max_steps": STEPS, "lr": 0.01, "global_batch_size": 2}
    trained_in(tmp_path / "whole", recipe_of("llm", **shared, num_gpus=1, save_every=1, keep_last=STEPS))
    trained_in(tmp_path / "a", recipe := recipe_of("llm", **shared, ema=DECAY, fsdp_double_buffer=True, stop_after=2))
    trained_in(tmp_path / "b", recipe_of("llm", **shared, ema=DECAY, resume=tmp_path / "a", tp=2))
    ((averaged, last),) = on_ranks(1, against_diffusers, tmp_path / "whole", tmp_path / "b")
    assert averaged < 1e-3 < 2e-2 < last
    without = recipe_of("llm", **shared, fsdp_double_buffer=True).estimate()
    assert weights_in(tmp_path / "a", "average") == without.parameters
    assert recipe.estimate().bytes.optimizer - without.bytes.optimizer == pytest.approx(4 * without.parameters / 2)
