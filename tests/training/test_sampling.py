"""Samples during training: those that the library makes from the export, in any layout, and training as without."""

import base64
import io
import re

import numpy
import pytest
from PIL import Image

from launchers import RunFolder
from recipes.stored.samples import samples_in
from tests.helpers import call, recipe_of
from tests.inputs import chat, write_lines
from tests.ranks import on_ranks, trained_in
from tests.training.published import seeded_model
from tests.training.test_layouts import FLUX, LANGUAGE, WAN, cases

LLM, NEVA, LLAMA4, QWEN = LANGUAGE
SDXL = "diffusion", "tiny"
PROMPT, STEPS = "a <b>cat</b>", 2
LAYOUTS = [
    ([FLUX], {"fsdp_double_buffer": True, "finetune": "lora"}),
    ([SDXL], {"overlap_param_gather": True}),
    ([WAN], {"cp": 2}),
    ([NEVA], {"pp": 2, "vp": 2}),
    ([LLAMA4], {"ep": 2}),
    ([QWEN], {"tp": 2}),
    ([LLM, QWEN], {"fsdp_double_buffer": True}),  # these cache their keys, as Llama 4 does above
    ([LLM], {"cp": 2, "fsdp": True, "pack": True}),
]


def save_model(twin, folder):
    seeded_model(*twin).save_pretrained(folder)


def sample_export(run, *flags):
    return call("sample", run, "--prompt", PROMPT, "--json", *flags).json


def pixels(file):
    return numpy.asarray(Image.open(file)).astype(int)


@pytest.mark.parametrize(("family", "model", "layout"), cases(LAYOUTS))
def test_a_layout_samples_as_the_library_does_from_the_export(tmp_path, real_data, photos, family, model, layout):
    on_ranks(1, save_model, (family, model), tmp_path / "model")
    image = photos / "chelsea.png" if (family, model) in (NEVA, LLAMA4, QWEN) else None
    shared = {"data": real_data(family, model), "init_from": tmp_path / "model", "global_batch_size": 2}
    shared |= {"max_steps": 2, "lr": 0.01, **layout}
    shared |= {"data": photos, "frames": 1} if (family, model) == WAN else {}  # a clip's file is lossy
    steps = 12 if (family, model) in LANGUAGE and "fsdp_double_buffer" in layout else STEPS
    sampling = {"sample_prompt": PROMPT, "sample_steps": steps, "sample_image": image}
    sampling |= {"sample_every": 1} if family == "llm" else {}
    run = trained_in(tmp_path, recipe_of(family, model, **shared, **sampling))
    plain = trained_in(tmp_path / "plain", recipe_of(family, model, **shared, save=False))
    assert (run.losses, run.grad_norms) == (plain.losses, plain.grad_norms)
    (expected,) = on_ranks(1, sample_export, tmp_path, "--steps", steps, *(["--image", image] if image else []))
    assert list(samples_in(tmp_path)) == ([0, 1, 2] if family == "llm" else [0, 2])
    first, *_, last = (files[1] for files in samples_in(tmp_path).values())
    if "text" in expected:
        assert first.read_bytes().decode() != last.read_bytes().decode() == expected["text"] != ""
    else:
        ours, theirs = pixels(last), pixels(expected["output"])
        assert abs(ours - theirs).mean() < 0.02 * abs(pixels(first) - theirs).mean()


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    kinds = {"images": events.Images, "tensors": events.Tensors}
    return {tag: [each.step for each in read(tag)] for kind, read in kinds.items() for tag in events.Tags()[kind]}


def train_with_offline_wandb(folder, recipe):
    import os

    from tests.ranks import train_in

    os.environ |= {"WANDB_MODE": "offline", "WANDB_CONFIG_DIR": str(folder), "WANDB_DATA_DIR": str(folder)}
    train_in(folder, recipe)
    return in_tensorboard(folder)


@pytest.mark.parametrize(("twin", "kind"), [(FLUX, "png"), (WAN, "mp4"), (LLM, "table.json")], ids=lambda each: each[0])
def test_samples_reach_the_loggers_and_the_report(tmp_path, real_data, twin, kind):
    data = write_lines(tmp_path / "a.jsonl", [chat(PROMPT, "<i>&")]) if twin == LLM else real_data(*twin)
    options = {"sample_prompt": [PROMPT, "b"], "sample_steps": STEPS, "tensorboard": True, "wandb": True, "num_gpus": 1}
    options |= (
        {"max_steps": 30, "lr": 0.005, "sample_steps": 4} if twin == LLM else {"max_steps": 1, "precision": "bf16"}
    )
    recipe = recipe_of(*twin, data=data, **options, global_batch_size=1)
    folder, steps = RunFolder.create(recipe, tmp_path / "runs").path, [0, options["max_steps"]]
    (logged,) = on_ranks(1, train_with_offline_wandb, folder, recipe)
    assert list(logged.values()) == [steps, steps]
    assert len(list(folder.glob(f"wandb/offline-*/files/media/**/*.{kind}"))) == 4
    page = call("report", folder, "--format", "html").stdout
    assert page.count('<th scope="row">') == 2 and "a &lt;b&gt;cat" in page and PROMPT not in page
    embedded = [base64.b64decode(each) for each in re.findall(r';base64,([^"]*)"', page)]
    if twin == LLM:
        assert "<td>&lt;i&gt;&amp;</td>" in page
    elif twin == WAN:
        assert embedded == [file.read_bytes() for file in sorted(folder.glob("samples/*"))]
    else:
        assert [Image.open(io.BytesIO(each)).size for each in embedded] == [(recipe.data.width, recipe.data.height)] * 4


def decoding_peak(recipe):
    """On fake tensors, of a VAE with the published one's dimensions."""
    import diffusers
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        vae = diffusers.AutoencoderKL(**blocks, **sizes) if recipe.family == "flux" else diffusers.AutoencoderKLWan()
        with MemTracker() as tracker:
            tracker._mod_tracker.__exit__()  # which takes a second call of a module for a second step
            vae.decode(torch.empty(1, *recipe.architecture.feature_shapes(recipe.data)["latents"]))
    return max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())


@pytest.mark.parametrize(
    ("family", "model", "options", "encoders"),
    [("flux", "flux-dev", {}, 4 * 84e6), ("diffusion", "wan-1.3b", {"frames": 13}, 4 * 127e6)],
)
def test_the_estimate_has_room_for_the_vae_and_for_decoding(family, model, options, encoders):
    """The VAEs have 84 and 127 million parameters in fp32. The text encoders are gone by then."""
    options = options | {"data": "features", "encoded": True, "height": 320, "width": 576, "recompute": "full"}
    recipe = recipe_of(family, model, **options, sample_prompt="a")
    found, (decoding,) = recipe.estimate().bytes, on_ranks(1, decoding_peak, recipe)
    assert found.sampling + found.activations + found.backward - encoders == pytest.approx(decoding, rel=0.03)
    assert recipe_of(family, model, **options).estimate().bytes.sampling == 0
