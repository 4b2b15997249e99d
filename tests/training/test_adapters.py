"""LoRA as others have it: their adapters in, a choice of layers, dropout, and kohya's keys out."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import call, dry_run, recipe_of
from tests.ranks import on_ranks, trained, trained_in
from tests.training.published import seeded_model
from tests.training.test_layouts import FLUX, LANGUAGE, WAN, assert_same_training, cases
from tests.training.test_published import fit_and_compare, tensors_of

LLM, NEVA, LLAMA4, QWEN = LANGUAGE
SDXL = "diffusion", "tiny"
# What peft adapts in each model.
THEIRS = {
    LLM: {"target_modules": "all-linear", "alpha_pattern": {"down_proj": 5}},
    QWEN: {"target_modules": ["q_proj", "v_proj", "qkv"], "use_rslora": True, "modules_to_save": ["merger.mlp.0"]},
    FLUX: {"target_modules": r".*blocks.*(to_[qkv]|add_k_proj|proj_out|norm.linear|net.2)"},
}


def save_with_adapter(twin, folder):
    """Writes a model, an adapter of rank 2 for it, and what peft merges the two into."""
    import peft
    import torch

    (network := seeded_model(*twin)).save_pretrained(folder / "model")
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **THEIRS[twin])
    if twin == FLUX:
        network.add_adapter(config)
        network.save_lora_adapter(folder / "adapter")
        network.fuse_lora()
        network.unload_lora()
    else:
        network = peft.get_peft_model(network, config)
        with torch.no_grad():
            for weight in (weight for name, weight in network.named_parameters() if "modules_to_save" in name):
                weight.add_(0.1)
        network.save_pretrained(folder / "adapter")
        network = network.merge_and_unload()
    network.save_pretrained(folder / "merged")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folders = {twin: tmp_path_factory.mktemp("adapted") for twin in THEIRS}
    for twin, folder in folders.items():
        on_ranks(1, save_with_adapter, twin, folder)
    return folders


def exported(run, *flags):
    return Path(call("export", run, *flags, "--json").json["output"])


def farthest(first, second):
    from safetensors.numpy import load_file

    ours, theirs = (load_file(next(folder.glob("*.safetensors"))) for folder in (first, second))
    assert ours.keys() == theirs.keys()
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    cases([([LLM], {"tp": 2}), ([QWEN], {"freeze": "none", "pp": 2}), ([FLUX], {"fsdp_double_buffer": True})])
    + cases([([LLM], {"lora_separate": False, "num_gpus": 1})]),
)
def test_a_run_starts_from_what_peft_would_merge(tmp_path, theirs, family, model, layout):
    folder = theirs[family, model]
    shared = {"finetune": "lora", "init_from": folder / "model", "lr": 0, "max_steps": 1, **layout}
    recipe = recipe_of(family, model, init_adapter=folder / "adapter", **shared)
    assert recipe.tuning.lora_rank == (6 if "lora_separate" in layout else 2)  # joined, q, k and v take two each
    trained_in(tmp_path, recipe)
    (export,) = on_ranks(1, exported, tmp_path)
    assert farthest(export, folder / "merged") < 1e-6 and farthest(export, folder / "model") > 1e-2
    # Our own export goes on at its rank, whatever it was padded to.
    assert (
        recipe_of(family, model, init_adapter=export / "adapter", **shared).tuning.lora_rank == recipe.tuning.lora_rank
    )


def test_a_run_that_started_from_an_adapter_resumes_without_it(tmp_path, theirs):
    adapter = shutil.copytree(theirs[LLM] / "adapter", tmp_path / "adapter")
    shared = {"finetune": "lora", "init_from": theirs[LLM] / "model", "init_adapter": adapter, "max_steps": 2}
    trained_in(tmp_path / "a", recipe_of(*LLM, **shared, stop_after=1, num_gpus=1))
    shutil.rmtree(adapter)
    outcome = dry_run("llm --resume", tmp_path / "a")
    assert outcome.status == 0 and "LoRA of rank 2, alpha 3, with joined" in outcome.stderr
    assert recipe_of(*LLM, **shared, resume=tmp_path / "a").tuning.lora_rank == 2


def with_config(**changes):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text("\ufeff" + json.dumps(json.loads(file.read_text()) | changes))

    return change


def with_keys(old, new):
    def change(folder):
        from safetensors.numpy import load_file, save_file

        file = folder / "adapter_model.safetensors"
        save_file({key.replace(old, new): value for key, value in load_file(file).items()}, file)

    return change


@pytest.mark.parametrize(
    ("change", "flags", "said"),
    [
        (with_config(), "--lora-rank 4 --no-lora-separate", "needs rank 6"),
        (with_config(), "--lora-rank 1", "needs rank 2"),
        (with_config(), "--lora-targets attention", "leaves out the adapter's mlp"),
        (with_config(use_dora=True), "", "not plain LoRA: it has use_dora"),
        (with_config(init_lora_weights="pissa_niter_4"), "", "it has pissa"),
        (with_config(lora_alpha="big"), "", "no usable lora_alpha"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "", "adapter_config.json"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("x"), "", "not a safetensors file"),
        (with_keys("model.layers.0.mlp.up_proj", "lm_head"), "", "no place for the adapter's lm_head"),
        (with_keys("layers.3", "layers.4"), "", "no place for the adapter's model.layers.4"),
        (with_keys("0.mlp.up_proj.lora_B", "0.mlp.up_proj.other"), "", "no pair of matrices"),
        (with_keys("base_model.model.", "lora_unet_"), "", "an image model's adapter"),
        (with_keys("base_model.model.", "diffusion_model."), "", "an image model's adapter"),
    ],
)
def test_an_adapter_that_would_not_load_whole_is_refused_before_launch(tmp_path, theirs, change, flags, said):
    change(adapter := shutil.copytree(theirs[LLM] / "adapter", tmp_path / "adapter"))
    outcome = dry_run(f"llm --finetune lora {flags} --init-from", theirs[LLM] / "model", "--init-adapter", adapter)
    assert outcome.rules == ["init-adapter"] and said in outcome.stderr


def test_an_adapter_of_a_frozen_tower_is_refused(theirs):
    outcome = dry_run(
        "vlm --finetune lora --init-from", theirs[QWEN] / "model", "--init-adapter", theirs[QWEN] / "adapter"
    )
    assert [each["fix"] for each in outcome.json["faults"]] == ["--freeze none"]


@pytest.mark.parametrize(
    ("twin", "target", "layers"),
    [
        (LLM, "mlp", {"gate_proj", "up_proj", "down_proj"}),
        (
            FLUX,
            "attention",
            {"to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "0", "to_add_out", "proj_out"},
        ),
    ],
    ids=["llm", "flux"],
)
def test_only_the_targets_are_adapted_and_at_the_rank_that_was_asked_for(tmp_path, theirs, twin, target, layers):
    source = theirs[twin] / "model"
    options = {"finetune": "lora", "lora_rank": 4, "lora_targets": target, "max_steps": 2, "num_gpus": 1}
    recipe = recipe_of(*twin, init_from=source, **options)
    ((distances, export),) = on_ranks(1, fit_and_compare, recipe, tmp_path, source)
    assert max(distances["export"], distances["adapter"]) < 1e-4 < 1e-2 < distances["source"], distances
    downs = {name: shape for name, (shape, _) in tensors_of(export / "adapter").items() if "lora_A" in name}
    assert {name.split(".")[-3] for name in downs} == layers and {shape[0] for shape in downs.values()} == {4}
    assert weights_in(tmp_path, "weight") == recipe.estimate().trained_parameters


def against_peft(recipe, folder, source):
    """The distances of an export, and the parameters that peft trains in the same layers at the same rank."""
    import peft

    distances, export = fit_and_compare(recipe, folder, source)
    layers = {
        name.split(".lora_A")[0].removeprefix("base_model.model.")
        for name in tensors_of(export / "adapter")
        if "lora_A" in name
    }
    network = seeded_model(recipe.family, recipe.model)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=sorted(layers)), network)
    return distances, sum(weight.numel() for name, weight in network.named_parameters() if "lora_" in name)


@pytest.mark.parametrize("twin", LANGUAGE, ids="-".join)
def test_separate_adapters_have_pefts_parameters_and_export_as_they_train(tmp_path, twin):
    on_ranks(1, save_seeded, twin, source := tmp_path / "model")
    options = {"finetune": "lora", "lora_rank": 4, "lora_separate": True, "max_steps": 2, "num_gpus": 1}
    recipe = recipe_of(
        *twin, init_from=source, global_batch_size=1, **options, **{} if twin == LLM else {"freeze": "projector"}
    )
    ((distances, count),) = on_ranks(1, against_peft, recipe, tmp_path, source)
    assert max(distances["export"], distances["adapter"]) < 1e-4 < 1e-2 < distances["source"], distances
    assert weights_in(tmp_path, "weight") == recipe.estimate().trained_parameters == count


def save_seeded(twin, folder):
    seeded_model(*twin).save_pretrained(folder)


def weights_in(run, kind):
    from safetensors.numpy import load_file

    stored = (each for file in run.glob("checkpoints/*/rank-*") for each in load_file(file).items())
    return sum(array.size for key, array in stored if key.startswith(f"{kind}/"))


@pytest.mark.parametrize("twin", [LLM, WAN], ids="-".join)
def test_dropout_changes_the_gradients_and_a_resumed_run_drops_the_same(tmp_path, twin):
    shared = {"finetune": "lora", "max_steps": 3, "num_gpus": 1, "global_batch_size": 1}
    plain, dropped = (trained(recipe_of(*twin, **shared, lora_dropout=share)) for share in (0.0, 0.5))
    # An adapter adds nothing at first, whatever it drops.
    assert plain.losses[0] == dropped.losses[0] and plain.grad_norms[0] != pytest.approx(dropped.grad_norms[0])
    first = trained_in(tmp_path / "a", recipe_of(*twin, **shared, lora_dropout=0.5, stop_after=1))
    first.steps += trained_in(tmp_path / "b", recipe_of(*twin, **shared, lora_dropout=0.5, resume=tmp_path / "a")).steps
    assert_same_training(first, dropped)


def through_kohyas_keys(recipe):
    """How far from each layer's own product the one is that diffusers reads from kohya's keys."""
    import diffusers
    import torch
    from diffusers.utils import convert_unet_state_dict_to_peft

    from recipes.backend.hf.adapters import Factors, in_kohyas_keys
    from recipes.backend.hf.base import published_model

    model = published_model(recipe)
    names = (name.removesuffix(".weight") for name in model.shapes if name.endswith(".weight"))
    sizes = {name: model.shapes[f"{name}.weight"] for name in names if recipe.architecture.parts_of(name)}
    layers = {name: Factors(torch.randn(2, width), torch.randn(height, 2)) for name, (height, width) in sizes.items()}
    tensors = in_kohyas_keys(model, "", layers, torch.float32)
    if recipe.model == "sdxl":
        read, alphas = diffusers.StableDiffusionXLPipeline.lora_state_dict(tensors, unet_config=model.skeleton.config)
        assert set(alphas.values()) == {2}
        read = convert_unet_state_dict_to_peft(read)
    else:
        read = (diffusers.FluxPipeline if recipe.family == "flux" else diffusers.WanPipeline).lora_state_dict(tensors)
    read, probe = {key.partition(".")[2]: value for key, value in read.items()}, torch.randn(20_000)
    assert len(read) == 2 * len(layers)
    products = (
        (
            read[f"{name}.lora_B.weight"] @ (read[f"{name}.lora_A.weight"] @ probe[: down.shape[1]]),
            up @ (down @ probe[: down.shape[1]]),
        )
        for name, (down, up) in layers.items()
    )
    return len(layers), max(float((found - wanted).norm() / wanted.norm()) for found, wanted in products)


@pytest.mark.parametrize(
    ("family", "model", "count"),
    [("flux", "flux-dev", 19 * 14 + 38 * 6), ("diffusion", "sdxl", 70 * 10), ("diffusion", "wan-1.3b", 30 * 10)],
)
def test_diffusers_reads_kohyas_keys_of_a_full_model_as_the_same_adapter(family, model, count):
    assert on_ranks(1, through_kohyas_keys, recipe_of(family, model)) == [(count, pytest.approx(0, abs=1e-3))]


def test_an_export_with_kohyas_keys_keeps_a_joined_layer_at_its_rank(tmp_path):
    trained_in(
        tmp_path, recipe_of(*FLUX, finetune="lora", lora_rank=4, lora_targets="attention", max_steps=1, save=True)
    )
    (export,) = on_ranks(1, exported, tmp_path, "--kohya")
    shapes = {name: shape for name, (shape, _) in tensors_of(export).items()}
    assert shapes["lora_unet_single_blocks_3_linear1.lora_up.weight"] == (7 * 256, 4)
    assert "no effect on a run without --ema" in call("export", tmp_path, "--no-ema").stderr
