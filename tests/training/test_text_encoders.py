"""LoRA on SDXL's text encoders."""

from pathlib import Path

import numpy
import pytest
from PIL import Image

from tests.helpers import call, recipe_of
from tests.ranks import on_ranks, trained, trained_in
from tests.training.test_layouts import assert_same_training
from tests.training.test_pipelines import convert_here, save_pipeline

SDXL = "diffusion", "tiny"


@pytest.fixture(scope="module")
def shared(tmp_path_factory, photos):
    on_ranks(1, save_pipeline, SDXL, source := tmp_path_factory.mktemp("sdxl") / "pipeline")
    return {"init_from": source, "data": photos, "finetune": "lora", "lr": 0.01, "global_batch_size": 2, "max_steps": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory, shared):
    options = {"train_text_encoder": True, "fsdp_double_buffer": True, "sample_prompt": "a cat", "sample_steps": 2}
    folder = tmp_path_factory.mktemp("run")
    return folder, trained_in(folder, recipe_of(*SDXL, **shared, **options))


def test_they_change_the_training_and_it_is_the_same_in_any_layout(shared, run):
    alone = shared | {"num_gpus": 1, "save": False}
    assert_same_training(run[1], trained(recipe_of(*SDXL, **alone, train_text_encoder=True, encode_once=True)))
    frozen = trained(recipe_of(*SDXL, **alone))
    assert frozen.losses[0] == pytest.approx(run[1].losses[0]) and frozen.grad_norms[0] < run[1].grad_norms[0]


def exports_apart(run, source):
    """How far the embeddings of the merged export are from diffusers' with each adapter, and with none."""
    import torch
    from diffusers import DiffusionPipeline
    from transformers import CLIPTextModel, CLIPTextModelWithProjection

    for name, flags in {"merged": (), "kohya": ("--kohya",)}.items():
        assert call("export", run, "--output", run / name, *flags).status == 0

    def embeddings(adapter=None, **parts):
        pipeline = DiffusionPipeline.from_pretrained(source, **parts)
        if adapter:
            pipeline.load_lora_weights(adapter.parent, weight_name=adapter.name)
        with torch.no_grad():
            return torch.cat([each.flatten() for each in pipeline.encode_prompt("a cat")[::2]])

    merged = embeddings(
        text_encoder=CLIPTextModel.from_pretrained(run / "merged" / "text_encoder"),
        text_encoder_2=CLIPTextModelWithProjection.from_pretrained(run / "merged" / "text_encoder_2"),
    )
    files = run / "merged" / "adapter" / "pytorch_lora_weights.safetensors", run / "kohya" / "kohya.safetensors", None
    sampled = call("sample", run, "--prompt", "a cat", "--steps", 2, "--output", run / "own.png")
    assert sampled.status == 0, sampled.stderr
    return [float((embeddings(file) - merged).abs().max()) for file in files]


def test_diffusers_loads_each_export_and_a_run_goes_on_from_kohyas(shared, run):
    folder = run[0]
    ((own, kohyas, plain),) = on_ranks(1, exports_apart, folder, shared["init_from"])
    assert max(own, kohyas) < 1e-4 < 1e-2 < plain
    live, exported = (
        numpy.asarray(Image.open(each), int) for each in (max(folder.glob("samples/*")), folder / "own.png")
    )
    assert abs(live - exported).max() <= 1

    file = Path(folder, "kohya", "kohya.safetensors")
    on_ranks(1, convert_here, file, recipe_of(*SDXL).architecture.adapter_loader)
    again = shared | {"max_steps": 1, "num_gpus": 1, "save": False}
    merged = again | {"init_from": folder / "merged", "encoders": folder / "merged"}
    for part in shared["init_from"].iterdir():
        if not (folder / "merged" / part.name).exists() and part.name not in ("unet", "model_index.json"):
            (folder / "merged" / part.name).symlink_to(part)
    assert (recipe := recipe_of(*SDXL, **again, init_adapter=file)).data.train_text_encoder
    assert trained(recipe).losses == pytest.approx(trained(recipe_of(*SDXL, **merged)).losses, rel=1e-5)
