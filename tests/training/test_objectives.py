"""What a denoiser is asked to predict, and at which timesteps, against diffusers' schedulers."""

import pytest

from tests.helpers import recipe_of
from tests.training.probes import probed, record_calls
from tests.training.test_layouts import FLUX, WAN

ONE_STEP = {"num_gpus": 1, "max_steps": 1, "global_batch_size": 4, "micro_batch_size": 4}


def errors_from_v(model, trainer):
    import torch
    from diffusers import EulerDiscreteScheduler

    passes, losses = record_calls(model, "forward"), record_calls(model, "loss")

    def finish():
        ((_, inputs, _),), (((_, target, batch), *_),) = passes, losses
        theirs = EulerDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", rescale_betas_zero_snr=True
        )
        signal = theirs.alphas_cumprod[inputs["timestep"]].view(-1, 1, 1, 1)
        noisy = signal.sqrt() * batch["latents"] + (1 - signal).sqrt() * batch["noise"]
        v = signal.sqrt() * batch["noise"] - (1 - signal).sqrt() * batch["latents"]
        return [
            torch.dist(ours, expected, torch.inf).item() for ours, expected in ((inputs["sample"], noisy), (target, v))
        ]

    return finish


def test_sdxl_learns_v_with_no_signal_at_the_end():
    assert max(probed(recipe_of("diffusion", objective="v", zero_snr=True, **ONE_STEP), errors_from_v)) < 1e-3


def inputs_seen(model, trainer):
    passes = record_calls(model, "forward")
    return lambda: {
        name: value.tolist() for name, value in passes[0][1].items() if name in ("timestep", "timesteps", "guidance")
    }


@pytest.mark.parametrize(("twin", "name", "scale"), [(FLUX, "timesteps", 1), (WAN, "timestep", 1000)])
def test_the_shift_and_the_draw_move_the_timesteps(twin, name, scale):
    from math import log
    from statistics import NormalDist

    plain = [each / scale for each in probed(recipe_of(*twin, **ONE_STEP), inputs_seen)[name]]
    more = {"guidance": 1.0} if twin == FLUX else {}
    moved = probed(recipe_of(*twin, **ONE_STEP, flow_shift=3.0, timesteps="uniform", **more), inputs_seen)
    uniform = [NormalDist().cdf(log(each / (1 - each))) for each in plain]
    # Esser et al., "Scaling Rectified Flow Transformers", equation 23. FLUX's timesteps are thousandths.
    assert [each / scale for each in moved[name]] == pytest.approx(
        [3 * each / (1 + 2 * each) for each in uniform], abs=0.01
    )
    assert moved.get("guidance") == ([1.0] * 4 if more else None)
