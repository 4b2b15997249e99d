"""The models that train in diffusers' own transformers, and FLUX Kontext, against their pipelines."""

import json
import shutil
from pathlib import Path

import av
import numpy
import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps

from tests.helpers import PIPELINES, PRESETS, call, recipe_of
from tests.inputs import refused
from tests.ranks import on_ranks, trained, trained_in
from tests.training.probes import fit_with, record_calls
from tests.training.test_layouts import assert_same_training, cases

KONTEXT, DEV, KLEIN, QWEN, QWEN_EDIT, Z_IMAGE, WAN_5B, WAN_14B, WAN_I2V = PIPELINES
EDITING = [KONTEXT, DEV, QWEN_EDIT]
SDXL = "diffusion", "tiny"
CAPTION = "invert it"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Flat colours in `before`, and their inverses in `after`."""
    home = tmp_path_factory.mktemp("pairs")
    for name in ("before", "after"):
        (home / name).mkdir()
    for number in range(4):
        picture = Image.fromarray(numpy.random.default_rng(number).integers(0, 256, (2, 2, 3), numpy.uint8)).resize(
            (64, 64)
        )
        picture.save(home / "before" / f"{number}.png")
        ImageOps.invert(picture).save(home / "after" / f"{number}.png")
        (home / "after" / f"{number}.txt").write_text(CAPTION)
    (home / "clips").mkdir()
    with av.open(home / "clips" / "0.mp4", "w") as clip:
        stream = clip.add_stream("h264", rate=24, width=64, height=64)
        for frame in [av.VideoFrame.from_image(picture.rotate(9 * turn)) for turn in range(12)] + [None]:
            clip.mux(stream.encode(frame))
    (home / "clips" / "0.txt").write_text(CAPTION)
    return home


def data_for(twin, pairs):
    if "wan" in twin[1]:
        return {"data": pairs / "clips"} | ({} if twin == WAN_14B else {"references": 1})
    return {"data": pairs / "after"} | ({"control_data": pairs / "before"} if twin in EDITING else {})


def save_pipeline(twin, folder):
    """The library's pipeline, with weights that all differ from their first values."""
    import torch

    from recipes.backend.data.encoders import Pipeline
    from recipes.backend.hf.base import published_model

    torch.manual_seed(0)
    model = published_model(plan := recipe_of(*twin))
    for weight in (network := model.make().requires_grad_(False)).parameters():
        weight.add_(torch.randn_like(weight) * 0.05)
    model.pipeline(network, Pipeline(plan)).save_pretrained(folder)


def both_predictions(recipe, folder, pairs):
    """The pipeline's in the second step of its own loop, and ours for the same latents at the same time."""
    from unittest import mock

    import torch
    from diffusers import DiffusionPipeline
    from lightning.pytorch.callbacks import LambdaCallback

    from recipes.backend.data.module import collate

    pipeline, steps, found = DiffusionPipeline.from_pretrained(folder), [], []
    usual = pipeline.scheduler.step
    pipeline.scheduler.step = lambda *given, **more: (steps.append(given), usual(*given, **more))[1]
    options = {"image": Image.open(pairs / "before" / "0.png")} if recipe.data.references else {}
    options |= {"max_area": 64**2, "_auto_resize": False} if "kontext" in recipe.model else {}
    options |= {} if "qwen" in recipe.model else {"guidance_scale": 0 if "z-" in recipe.model else 1}
    with mock.patch("diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE", 64**2):
        pipeline(
            prompt=CAPTION,
            height=64,
            width=64,
            num_inference_steps=2,
            max_sequence_length=recipe.data.text_length,
            **options,
        )
    theirs, time, latents = steps[1]

    def unpacked(tokens):
        if "flux2" in recipe.model:
            return tokens.mT.view(1, 128, 4, 4)
        return tokens if tokens.ndim == 4 else torch.pixel_shuffle(tokens.mT.reshape(1, 64, 4, 4), 2)

    def predict(trainer, model):
        sigma, batch = time.view(1) / 1000, model.with_features(collate([model.samples()[0]]))
        # With the noise equal to the latents, any mixture of them is those latents.
        batch |= {
            "latents": unpacked(latents),
            "noise": unpacked(latents),
            "sigma": sigma,
            "timestep": time,
            "level": sigma,
        }
        model.share, model.shifted = (lambda level: level), (lambda share: share)
        model.loss = lambda predicted, *rest: found.append(unpacked(predicted) if predicted.ndim == 3 else predicted)
        with torch.no_grad():
            model.forward_step(batch)
        raise StopIteration

    model, data, trainer, _ = recipe.build()
    trainer.callbacks.append(LambdaCallback(on_train_start=predict))
    with pytest.raises(StopIteration):
        trainer.fit(model, data)
    return found[0].numpy(), unpacked(theirs).numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    home = tmp_path_factory.mktemp("pipelines")

    def folder_of(twin):
        if not (home / str(PRESETS.index(twin))).exists():
            on_ranks(1, save_pipeline, twin, home / str(PRESETS.index(twin)))
        return home / str(PRESETS.index(twin))

    return folder_of


@pytest.mark.parametrize("twin", PIPELINES[:6], ids="-".join)
def test_the_prediction_is_the_one_that_the_pipeline_makes_in_its_own_loop(saved, pairs, twin):
    length = (
        {"text_length": 384} if twin in (DEV, QWEN, QWEN_EDIT) else {}
    )  # a token is a byte, and most of the template stays
    recipe = recipe_of(twin[0], None, init_from=saved(twin), num_gpus=1, save=False, **data_for(twin, pairs), **length)
    assert recipe.model == twin[1]
    ((ours, theirs),) = on_ranks(1, both_predictions, recipe, saved(twin), pairs)
    assert abs(theirs).mean() > 0.05 and abs(ours - theirs).max() < 1e-4


def both_of_wans_predictions(recipe, folder):
    """The pipeline's first and last step, and ours. The first is the first expert's, and the last the second's."""
    import torch
    from diffusers import WanImageToVideoPipeline, WanPipeline
    from lightning.pytorch.callbacks import LambdaCallback
    from torchvision.transforms.functional import to_pil_image

    from recipes.backend.data.module import collate

    pipeline, steps, found = (
        (WanImageToVideoPipeline if recipe.data.references else WanPipeline).from_pretrained(folder),
        [],
        [],
    )
    usual = pipeline.scheduler.step
    pipeline.scheduler.step = lambda *given, **more: (steps.append(given), usual(*given, **more))[1]

    def predict(trainer, model):
        sample = model.samples()[0]
        image = {"image": to_pil_image(sample["pixels"][:, 0])} if recipe.data.references else {}
        pipeline(
            prompt=CAPTION,
            height=64,
            width=64,
            num_frames=5,
            num_inference_steps=3,
            guidance_scale=1,
            max_sequence_length=32,
            **image,
        )
        batch, model.share, model.shifted = (
            model.with_features(collate([sample])),
            lambda level: level,
            lambda share: share,
        )
        for expert, (theirs, time, latents) in enumerate([steps[0], steps[-1]]):
            ours, sigma, is_5b = [], time.view(1) / 1000, "5b" in recipe.model
            latents = torch.cat([batch["latents"][:, :, :1], latents[:, :, 1:]], dim=2) if is_5b else latents
            model.times, model.loss = (
                (lambda level: [level, level]),
                (lambda predicted, *rest, ours=ours: ours.append(predicted) or 0),
            )
            with torch.no_grad():
                model.forward_step(batch | {"latents": latents, "noise": latents, "level": sigma})
            found.append(
                float(
                    (ours[0] - theirs[:, :, 1:] if is_5b else ours[expert] - theirs).abs().max() / theirs.abs().mean()
                )
            )
        raise StopIteration

    model, data, trainer, _ = recipe.build()
    times = getattr(model, "times", lambda level: [])(torch.linspace(-4, 4, 50))
    trainer.callbacks.append(LambdaCallback(on_train_start=predict))
    with pytest.raises(StopIteration):
        trainer.fit(model, data)
    return found, [float(end) for each in times for end in each.aminmax()]


@pytest.mark.parametrize(("twin", "boundary"), [(WAN_5B, None), (WAN_14B, 0.875), (WAN_I2V, 0.9)], ids=str)
def test_wans_predictions_are_its_pipelines_and_each_expert_has_its_own_times(saved, pairs, twin, boundary):
    recipe = recipe_of(twin[0], None, init_from=saved(twin), num_gpus=1, save=False, **data_for(twin, pairs))
    assert recipe.model == twin[1]
    ((apart, ranges),) = on_ranks(1, both_of_wans_predictions, recipe, saved(twin))
    assert max(apart) < 1e-4
    assert ranges == (pytest.approx([boundary, 1, 0, boundary], abs=0.06) if boundary else [])
    assert not boundary or ranges[3] <= boundary <= ranges[0]


def both_experts_as_exported(run, source):
    from diffusers import WanImageToVideoPipeline, WanTransformer3DModel

    assert (
        call("export", run, "--output", run / "out").status
        == call("export", run, "--kohya", "--output", run / "k").status
        == 0
    )
    pipeline, found = WanImageToVideoPipeline.from_pretrained(source), []
    for name in ("transformer", "transformer_2"):
        pipeline.load_lora_weights(run / "out" / "adapter" / name, name, load_into_transformer_2=name != "transformer")
        layer = getattr(pipeline, name).blocks[1].ffn.net[2]
        merged = WanTransformer3DModel.from_pretrained(run / "out" / name).blocks[1].ffn.net[2].weight
        change = layer.get_delta_weight(name)
        found.append((float((merged - layer.weight - change).abs().max()), float(change.abs().max())))
    return found, len(list(run.glob("k/*/kohya.safetensors")))


def test_both_experts_train_sample_and_export_in_one_run(saved, pairs, tmp_path):
    sampling = {"sample_prompt": "a", "sample_steps": 3, "sample_image": pairs / "before" / "0.png", "sample_every": 1}
    options = {"init_from": saved(WAN_I2V), "finetune": "lora", "max_steps": 2, "lr": 0.01, "fsdp_double_buffer": True}
    trained_in(tmp_path, recipe_of(*WAN_I2V, **options, **sampling, **data_for(WAN_I2V, pairs)))
    ((experts, files),) = on_ranks(1, both_experts_as_exported, tmp_path, saved(WAN_I2V))
    assert all(apart < 1e-5 < 1e-3 < change for apart, change in experts) and files == 2
    assert len(list(tmp_path.glob("samples/*.mp4"))) == 3

    again = {"finetune": "lora", "max_steps": 1, "num_gpus": 1, "save": False, "flow_shift": 3}
    adapted, merged = (
        trained(recipe_of(*WAN_I2V, **again, **start)).losses
        for start in (
            {"init_from": saved(WAN_I2V), "init_adapter": tmp_path / "out" / "adapter"},
            {"init_from": tmp_path / "out"},
        )
    )
    assert adapted == pytest.approx(merged, rel=1e-5)
    flags = "--init-from", saved(WAN_I2V), "--init-adapter", tmp_path / "k" / "transformer" / "kohya.safetensors"
    assert "each expert needs an adapter" in refused("diffusion", *flags)


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    cases(
        [
            ([KONTEXT, DEV, QWEN_EDIT, WAN_5B, WAN_14B], {"cp": 2, "fsdp_double_buffer": True}),
            ([QWEN], {"micro_batch_size": 2, "encode_once": True}),
            ([Z_IMAGE], {"micro_batch_size": 2, "cp": 2}),
            (
                [KLEIN, Z_IMAGE],
                {
                    "finetune": "lora",
                    "quantize": "nf4",
                    "fsdp_double_buffer": True,
                    "swap_blocks": 3,
                    "recompute": "full",
                },
            ),
        ]
    ),
)
def test_a_layout_trains_as_one_rank_does(pairs, family, model, layout):
    shared = (
        data_for((family, model), pairs)
        | {"max_steps": 3}
        | {name: layout[name] for name in ("finetune", "quantize") if name in layout}
    )
    assert_same_training(
        trained(recipe_of(family, model, **shared | layout)), trained(recipe_of(family, model, **shared, num_gpus=1))
    )


@pytest.mark.parametrize("twin", PIPELINES[1:], ids="-".join)
def test_a_model_learns_a_few_pictures(pairs, twin):
    small = {"height": 32, "width": 32, "num_gpus": 1, "global_batch_size": 4, "micro_batch_size": 4}
    losses = trained(recipe_of(*twin, **small, **data_for(twin, pairs), encode_once=True, max_steps=40, lr=2e-3)).losses
    assert numpy.mean(losses[-5:]) < 0.8 * numpy.mean(losses[:2])


def beside_diffusers_formula(model, trainer):
    """That of its training examples for flow matching, with their default weights of 1."""
    calls, steps = record_calls(model.adapter, "velocity"), record_calls(model, "forward_step")

    def apart():
        ((_, noised, sigma, batch), _, predicted), loss = calls[0], steps[0][-1]
        latents = batch["latents"]
        expected = (predicted - (batch["noise"] - latents)).square().flatten(1).mean(1).mean()
        return float((noised - ((1 - sigma) * latents + sigma * batch["noise"])).abs().max()), float(loss / expected)

    return apart


def test_the_loss_is_that_of_diffusers_examples():
    (found,) = on_ranks(1, fit_with, recipe_of(*KLEIN, num_gpus=1, max_steps=1), beside_diffusers_formula)
    assert found == pytest.approx((0, 1), abs=1e-5)


def decoded_from_our_latents(recipe):
    """The photograph as training sees it, and as diffusers' pipeline would decode our latents."""
    import torch
    from diffusers import AutoencoderKL

    from recipes.backend.data.module import collate
    from recipes.backend.models.base import make_model

    model, vae = make_model(recipe), AutoencoderKL.from_pretrained("stabilityai/sdxl-vae")
    batch = model.with_features(collate([model.samples()[0]]))
    with torch.no_grad():
        decoded = vae.decode(batch["latents"] / vae.config.scaling_factor).sample
    return float((decoded - (batch["pixels"] / 127.5 - 1)).square().mean()), float(batch["latents"].std())


def test_a_photograph_survives_the_published_vae(saved, photos, tmp_path):
    encoders = shutil.copytree(saved(SDXL), tmp_path / "encoders", ignore=shutil.ignore_patterns("vae"))
    files = ["config.json", "diffusion_pytorch_model.safetensors"]
    (encoders / "vae").symlink_to(snapshot_download("stabilityai/sdxl-vae", allow_patterns=files))
    recipe = recipe_of(*SDXL, data=photos, encoders=encoders, height=128, width=128, num_gpus=1)
    ((error, spread),) = on_ranks(1, decoded_from_our_latents, recipe)
    assert 10 * numpy.log10(2**2 / error) > 20 and 0.5 < spread < 1.5  # decibels; and the scale that the UNet takes


def test_an_edit_is_learned_from_its_reference(pairs, tmp_path):
    """All captions are the same, so near pure noise only the reference tells which picture is meant."""
    for number in range(4):
        for name, after in (("right", number), ("wrong", (number + 1) % 4)):
            (tmp_path / name).mkdir(exist_ok=True)
            shutil.copy(pairs / "after" / f"{after}.png", tmp_path / name / f"{number}.png")
            (tmp_path / name / f"{number}.txt").write_text(CAPTION)
    shared = {"control_data": pairs / "before", "num_gpus": 1, "flow_shift": 100, "height": 32, "width": 32}
    shared |= {"encode_once": True, "micro_batch_size": 4, "text_length": 10, "arch": "joint_blocks=1,single_blocks=1"}
    trained_in(tmp_path / "run", recipe_of(*KONTEXT, **shared, data=tmp_path / "right", max_steps=200, lr=1e-3))
    again = shared | {"resume": tmp_path / "run", "max_steps": 204, "lr": 0, "save": False}
    right, wrong = (
        numpy.mean(trained(recipe_of(*KONTEXT, **again, data=tmp_path / name)).losses) for name in ("right", "wrong")
    )
    assert right < 0.5 * wrong


def exported_and_loaded(run, folder, source, form):
    """The change that diffusers makes of the exported adapter, and that of the merged export."""
    from diffusers import DiffusionPipeline

    outcome = call("export", run, "--output", folder / "merged", "--json")
    assert outcome.status == 0 and call("export", run, "--output", folder / "alone", form).status == 0, outcome.stderr
    pipeline = DiffusionPipeline.from_pretrained(source)
    merged = type(pipeline.transformer).from_pretrained(folder / "merged").state_dict()
    before = {name: weight.clone() for name, weight in pipeline.transformer.state_dict().items()}
    pipeline.load_lora_weights(folder / "alone", weight_name=next((folder / "alone").glob("*.safetensors")).name)
    rank = next(iter(pipeline.transformer.peft_config.values())).r
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    fused = pipeline.transformer.state_dict()
    return rank, *(max(float((merged[name] - other[name]).abs().max()) for name in merged) for other in (fused, before))


@pytest.mark.parametrize(
    ("twin", "form"), [(DEV, "--adapter-only"), (QWEN_EDIT, "--kohya"), (Z_IMAGE, "--adapter-only")], ids=str
)
def test_an_adapter_is_sampled_and_exported_for_diffusers_at_its_rank(saved, pairs, tmp_path, twin, form):
    sampling = {
        "sample_prompt": "a",
        "sample_steps": 2,
        "sample_image": pairs / "before" / "0.png" if twin in EDITING else None,
    }
    options = {
        "init_from": saved(twin),
        "finetune": "lora",
        "max_steps": 2,
        "lr": 0.01,
        "num_gpus": 1,
        "text_length": 384,
    }
    trained_in(tmp_path, recipe_of(*twin, **options, **sampling, **data_for(twin, pairs)))
    first, last = (numpy.asarray(Image.open(file)) for file in sorted(tmp_path.glob("samples/*")))
    assert first.shape == (64, 64, 3) and (first != last).any()
    ((rank, apart, change),) = on_ranks(1, exported_and_loaded, tmp_path, tmp_path, saved(twin), form)
    assert rank == 16 and apart < 1e-5 < 1e-3 < change


def test_pairs_come_from_columns_and_from_a_cache_too(pairs, tmp_path):
    pairs = shutil.copytree(pairs, tmp_path / "pairs", ignore=shutil.ignore_patterns("clips"))
    rows = [{"file_name": f"after/{n}.png", "control": f"before/{n}.png", "text": CAPTION} for n in range(4)]
    (pairs / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = {"max_steps": 3, "num_gpus": 1}
    expected = trained(recipe_of(*DEV, **shared, **data_for(DEV, pairs)))
    assert_same_training(trained(recipe_of(*DEV, **shared, data=pairs)), expected)
    on_ranks(1, prepare_cache, recipe_of(*DEV, **shared, data=pairs), tmp_path / "cache")
    assert_same_training(trained(recipe_of(*DEV, **shared, data=tmp_path / "cache")), expected)


def prepare_cache(recipe, folder):
    from recipes.backend.prepare import prepare

    prepare(recipe, lambda step: None, str(folder), "safetensors", 4)


def convert_here(file, loader):
    """Fills the cache from a forked rank, which spares an import of diffusers."""
    from unittest import mock

    from recipes.backend.hf.convert_adapter import convert
    from recipes.stored.foreign_adapters import converted

    def run(command, **options):
        convert(command[3], *map(Path, command[4:]))
        return mock.Mock(returncode=0)

    with mock.patch("subprocess.run", run):
        converted(file, loader)


def with_half_the_alpha(run):
    """The run's adapter under kohya's keys, with second matrices that are twice as large and half the alpha."""
    from safetensors.torch import load_file, save_file

    assert call("export", run, "--kohya", "--output", run / "k").status == 0
    tensors = load_file(run / "k" / "kohya.safetensors")
    scaled = {key: each * (0.5 if "alpha" in key else 2 if "lora_up" in key else 1) for key, each in tensors.items()}
    save_file(scaled, run / "theirs.safetensors")


@pytest.mark.parametrize("twin", [("diffusion", "tiny"), ("diffusion", "tiny-wan"), KLEIN, QWEN, Z_IMAGE], ids="-".join)
def test_an_adapter_with_kohyas_keys_goes_on_where_it_stopped(saved, tmp_path, twin):
    shared = {"init_from": saved(twin), "finetune": "lora", "num_gpus": 1, "global_batch_size": 1}
    trained_in(tmp_path, recipe_of(*twin, **shared, max_steps=2, lr=0.02))
    on_ranks(1, with_half_the_alpha, tmp_path)
    if twin != QWEN:  # which shows that the process of its own works
        on_ranks(1, convert_here, tmp_path / "theirs.safetensors", recipe_of(*twin).architecture.adapter_loader)
    assert on_ranks(1, call, "export", tmp_path, "--output", tmp_path / "merged")[0].status == 0
    theirs, merged, base = (
        trained(
            recipe_of(
                *twin, **shared | more, max_steps=1, save=False, flow_shift=1 if twin != ("diffusion", "tiny") else None
            )
        ).losses
        for more in ({"init_adapter": tmp_path / "theirs.safetensors"}, {"init_from": tmp_path / "merged"}, {})
    )
    assert theirs == pytest.approx(merged, rel=1e-5) and base != pytest.approx(merged, rel=1e-4)
