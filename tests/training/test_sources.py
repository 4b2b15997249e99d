"""Weights that are not one model's folder: a denoiser's single file, and a language model with a vision tower."""

import json
import re

import numpy
import pytest
from safetensors.numpy import load_file, save_file

from recipes.checks import faults_of
from tests.helpers import dry_run, recipe_of
from tests.ranks import on_ranks, trained_in
from tests.training.published import LLAMA, seeded_model
from tests.training.test_adapters import SDXL, exported
from tests.training.test_published import fit_and_compare, tensors_of

# From diffusers' names in a UNet of three levels to Stability's.
RENAMES = [
    (r"^time_embedding.linear_(\d)", lambda found: f"time_embed.{2 * int(found[1]) - 2}"),
    (r"^add_embedding.linear_(\d)", lambda found: f"label_emb.0.{2 * int(found[1]) - 2}"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"(resnets.\d).norm1", r"\1.in_layers.0"),
    (r"(resnets.\d).conv1", r"\1.in_layers.2"),
    (r"(resnets.\d).norm2", r"\1.out_layers.0"),
    (r"(resnets.\d).conv2", r"\1.out_layers.3"),
    (r"time_emb_proj", "emb_layers.1"),
    (r"conv_shortcut", "skip_connection"),
    (r"^down_blocks.(\d).downsamplers.0.conv", lambda found: f"input_blocks.{3 * int(found[1]) + 3}.0.op"),
    (r"^up_blocks.(\d).upsamplers.0", lambda found: f"output_blocks.{3 * int(found[1]) + 2}.2"),
    (
        r"^down_blocks.(\d).(\w+).(\d)",
        lambda f: f"input_blocks.{3 * int(f[1]) + int(f[3]) + 1}.{int(f[2] != 'resnets')}",
    ),
    (r"^up_blocks.(\d).(\w+).(\d)", lambda f: f"output_blocks.{3 * int(f[1]) + int(f[3])}.{int(f[2] != 'resnets')}"),
    (r"^mid_block.resnets.(\d)", lambda found: f"middle_block.{2 * int(found[1])}"),
    (r"^mid_block.attentions.0", "middle_block.1"),
]


def save_unet(folder):
    seeded_model(*SDXL).save_pretrained(folder)


def test_a_single_file_trains_as_its_folder_and_says_what_it_predicts(tmp_path):
    on_ranks(1, save_unet, tmp_path / "unet")
    tensors = load_file(tmp_path / "unet" / "diffusion_pytorch_model.safetensors")
    for old, new in RENAMES:
        tensors = {re.sub(old, new, name): value for name, value in tensors.items()}
    tensors = {f"model.diffusion_model.{name}": value for name, value in tensors.items()}
    others = {"v_pred": numpy.zeros(0), "first_stage_model.weight": numpy.ones(3)}
    save_file(tensors | others, file := tmp_path / "Mix.SafeTensors")
    outcome = dry_run("diffusion --init-from", file)
    assert outcome.status == 0 and "--objective v, by the scheduler" in outcome.stderr
    assert [each["message"].split(": ")[-1] for each in outcome.json["warnings"]] == ["first_stage_model"]
    trained_in(tmp_path, recipe_of(*SDXL, init_from=file, finetune="lora", lr=0, max_steps=1, fsdp=True))
    assert tensors_of(*on_ranks(1, exported, tmp_path)) == tensors_of(tmp_path / "unet")


@pytest.mark.parametrize(
    ("family", "name", "said"),
    [
        ("flux", "mix.safetensors", "have 12 parameters, and this model"),
        ("flux", "mix.ckpt", "pickled weights are never read"),
        ("llm", "model.safetensors", "only a denoiser is read from one"),
    ],
)
def test_another_file_is_refused_for_what_it_is(tmp_path, family, name, said):
    save_file({"double_blocks.0.img_attn.qkv.weight": numpy.zeros((6, 2), "float16")}, tmp_path / name)
    outcome = dry_run(f"{family} --init-from", tmp_path / name)
    assert outcome.rules == ["init-from"] and said in outcome.stderr


def test_a_pipelines_other_parts_are_named(tmp_path):
    on_ranks(1, save_unet, tmp_path / "unet")
    parts = {name: ["diffusers", "Any"] for name in ("unet", "vae", "text_encoder_2", "tokenizer_2", "controlnet")}
    index = parts | {"_class_name": "Any", "image_encoder": [None, None], "force_zeros_for_empty_prompt": True}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    (warning,) = dry_run("diffusion --init-from", tmp_path).json["warnings"]
    assert warning["message"].endswith("are not used: controlnet")


def save_towers(folder):
    import transformers as hf

    from recipes.backend.data.tokenizers import byte_tokenizer

    marks = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    byte_tokenizer([*marks, *(f"<|reserved_{n}|>" for n in range(58))]).save_pretrained(folder / "llama")
    hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, initializer_range=0.2)).save_pretrained(folder / "llama")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    hf.CLIPModel(
        hf.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 42, "patch_size": 14})
    ).save_pretrained(folder / "clip")


def image_tokens_of(export):
    from PIL import Image
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(export)
    return processor(Image.new("RGB", (90, 30)), processor.image_token + "What?")["input_ids"][0].count(319)


@pytest.mark.parametrize("tuning", [{"freeze": "vision,language"}, {"finetune": "lora"}], ids=["projector", "lora"])
def test_neva_starts_from_a_llama_and_a_clip(tmp_path, conversations, tuning):
    on_ranks(1, save_towers, tmp_path)
    sources = {"init_from": tmp_path / "llama", "init_vision": tmp_path / "clip"}
    recipe = recipe_of("neva", None, **sources, **tuning, data=conversations, gpu="cpu", num_gpus=1, max_steps=1, lr=0)
    assert (recipe.architecture.vision.layers, recipe.architecture.image_size) == (3, 42)
    ((distances, export),) = on_ranks(1, fit_and_compare, recipe, tmp_path / "run", None)
    found, llama, clip = map(tensors_of, (export, *sources.values()))
    tower = {
        f"vision_tower.{name.removeprefix('vision_model.')}": each
        for name, each in clip.items()
        if name.startswith("vision_model.")
    }
    published = tower | {f"language_model.{name}": each for name, each in llama.items()}
    assert distances["export"] < 1e-4 and {name: found[name] for name in published} == published
    assert any(found["multi_modal_projector.linear_2.weight"][1]) and on_ranks(1, image_tokens_of, export) == [9]
    swapped = dry_run("neva --model tiny --init-from", tmp_path / "clip", "--init-vision", tmp_path / "llama")
    assert "clip is clip, not llama" in swapped.stderr


def test_a_llava_with_added_tokens_takes_its_vocabulary(tmp_path):
    """The config has the form of xtuner's LLaVA on Llama 3 8B, which leaves out what transformers has as defaults."""
    text = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_320}
    clip = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096, "image_size": 336}
    clip |= {"num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 14, "projection_dim": 768}
    text |= {"rms_norm_eps": 1e-5, "rope_theta": 500_000.0}
    config = {"model_type": "llava", "image_token_index": 128_257, "text_config": text, "vision_config": clip}
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe = recipe_of("neva", None, init_from=tmp_path)
    assert (recipe.model, recipe.custom.arch) == ("neva-llama3-8b", ("vocabulary=128320",))
    assert [each.message for each in faults_of(recipe)] == [
        f"{tmp_path} has no model.safetensors; pickled weights (.bin, .pt, .ckpt) are never read"
    ]
