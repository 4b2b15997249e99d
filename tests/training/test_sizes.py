"""Architectures of other sizes than a preset's, against the libraries' own classes."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

from recipes import RecipeError
from recipes.resolving.dimensions import dimensions
from tests.helpers import TWINS, dry_run, recipe_of
from tests.ranks import on_ranks, train_in
from tests.training.probes import record_calls
from tests.training.published import PLACEHOLDER, SCALED, outputs


def decoder(pick, head_sizes=(8, 12, 24)):
    groups, size = pick([1, 2, 3]), pick(head_sizes)
    heads = groups * pick([1, 2])
    sizes = {
        "hidden_size": pick([48, 96]),
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": size,
    }
    sizes |= {"num_hidden_layers": pick([1, 2, 3]), "intermediate_size": pick([40, 88]), "vocab_size": pick([321, 389])}
    return sizes | {
        "tie_word_embeddings": pick([False, True]),
        "rms_norm_eps": pick([1e-6, 1e-2]),
        "rope_theta": pick([50, 1e6]),
    }


def random_model(kind, pick):
    import diffusers
    import transformers as hf

    heads = pick([1, 3])
    vision = {"hidden_size": 8 * heads, "intermediate_size": pick([24, 40]), "num_attention_heads": heads}
    vision |= {"num_hidden_layers": pick([2, 3]), "patch_size": 14, "image_size": pick([28, 84])}
    if kind in ("llm", "neva"):
        biases = dict.fromkeys(("attention_bias", "mlp_bias"), pick([False, True]))
        llama = hf.LlamaConfig(**decoder(pick), **biases, rope_scaling=pick([None, dict(SCALED)]))
        if kind == "llm":
            return hf.LlamaForCausalLM(llama)
        return hf.LlavaForConditionalGeneration(
            hf.LlavaConfig(vision_config=vision, text_config=llama, image_token_index=PLACEHOLDER)
        )
    if kind == "llama4":
        text = decoder(pick) | {"num_hidden_layers": pick([2, 4]), "interleave_moe_layer_step": pick([1, 2])}
        text |= {"intermediate_size_mlp": 56, "num_local_experts": pick([2, 3]), "use_qk_norm": pick([False, True])}
        vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), pick([16, 40]))
        vision["intermediate_size"] = 4 * vision["hidden_size"]  # which the library's adapter takes for granted
        return hf.Llama4ForConditionalGeneration(
            hf.Llama4Config(vision_config=vision, text_config=text, image_token_index=264)
        )
    if kind == "vlm":
        text = decoder(pick, head_sizes=(16, 32))
        size = text.pop("head_dim")
        text["hidden_size"] = size * text["num_attention_heads"]
        text["rope_scaling"] = {"type": "mrope", "mrope_section": [size // 8, 3 * size // 16, 3 * size // 16]}
        tower = {"depth": 3, "hidden_size": 8 * heads, "intermediate_size": 24, "num_heads": heads}
        tower |= {"out_hidden_size": text["hidden_size"], "fullatt_block_indexes": pick([[1], [2], [0, 1, 2]])}
        config = hf.Qwen2_5_VLConfig(
            text_config=text, vision_config=tower, image_token_id=PLACEHOLDER, vision_start_token_id=260
        )
        return hf.Qwen2_5_VLForConditionalGeneration(config)
    if kind == "flux":
        sizes = {"num_layers": pick([1, 2]), "num_single_layers": pick([1, 3]), "num_attention_heads": pick([1, 2])}
        sizes |= {"joint_attention_dim": pick([24, 40]), "pooled_projection_dim": pick([8, 24])}
        return diffusers.FluxTransformer2DModel(**sizes, guidance_embeds=pick([False, True]))
    if kind == "wan":
        sizes = {"num_attention_heads": heads, "attention_head_dim": pick([12, 20]), "text_dim": pick([8, 24])}
        return diffusers.WanTransformer3DModel(**sizes, num_layers=pick([1, 2]), ffn_dim=pick([24, 56]))
    top, channels = pick([0, 1]), (32, 64, pick([96, 128]))
    return diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D" if top else "DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D" if top else "UpBlock2D"),
        block_out_channels=channels,
        transformer_layers_per_block=(1, 1, pick([1, 2])),
        attention_head_dim=[width // 8 for width in channels],
        cross_attention_dim=40,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=48,
    )


def as_transformers_4_wrote_it(file):
    config = json.loads(file.read_text())
    rotary = config.pop("rope_parameters")
    base = rotary.pop("rope_theta")
    scaling = None if rotary["rope_type"] == "default" else rotary
    file.write_text(json.dumps(config | {"rope_theta": base, "rope_scaling": scaling}))


def distance_to_the_library(kind, seed):
    """The largest difference between our outputs and the library's, and both counts of parameters."""
    import torch

    from recipes.backend.data.module import collate

    torch.manual_seed(seed)
    network = random_model(kind, random.Random(seed).choice).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.7 * weight[0].numel() ** -0.5))
    network.save_pretrained("source")
    if kind == "llm" and seed % 2:
        as_transformers_4_wrote_it(Path("source/config.json"))
    family = "diffusion" if kind in ("wan", "sdxl") else kind
    recipe = recipe_of(family, None, init_from="source", save=False, lr=0, max_steps=1, num_gpus=1, global_batch_size=1)
    model, data, trainer, _ = recipe.build()
    trainer.fit(model, data)
    passes, samples = record_calls(model, "forward"), model.samples()
    with torch.no_grad():
        batch = model.data_step(iter([(collate([samples[0] | model.noise(0)]),)]))
        model.forward_step(batch)
        ours, theirs = outputs(family, network, batch, *passes[-1][1:])
        if kind == "llm":
            ours, theirs = model(batch["tokens"], None, None), network(batch["tokens"]).logits
    assert ours.std() > 0.01 and recipe.custom.arch
    counted = recipe.estimate().parameters + recipe.architecture.published().spare
    return float((ours - theirs).abs().max()), counted, sum(weight.numel() for weight in network.parameters())


SEEDS = {"llm": 6, "neva": 2, "llama4": 2, "vlm": 2, "flux": 1, "wan": 1, "sdxl": 1}


@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind, count in SEEDS.items() for seed in range(count)])
def test_a_random_config_gives_the_librarys_output_and_count(kind, seed):
    ((distance, counted, count),) = on_ranks(1, distance_to_the_library, kind, seed)
    assert distance < 1e-4 and counted == count


def other_values(family, model):
    """For each field that can change alone, a recipe in which it has."""
    for path, value in dimensions(recipe_of(family, model).architecture).items():
        other = not value if isinstance(value, bool) else 8 if value is None else 2 * value
        if isinstance(value, tuple):
            other = (*value[:-1], 2 * value[-1])
        with suppress(RecipeError):
            yield path, recipe_of(family, model, arch={path: other}, num_gpus=1)


def without_effect(usual, recipes):
    import torch
    from megatron.core import parallel_state

    from recipes.backend.models.base import make_model

    def built(recipe):
        with torch.device("meta"):
            model = make_model(recipe)
            model.initialize = lambda *args: None
            model.configure_model()
        shapes = [weight.shape for weight in model.module.parameters()]
        assert sum(shape.numel() for shape in shapes) == recipe.estimate().parameters, recipe.custom.arch
        configs = [vars(tower.root.config) for tower in model.towers]
        shapes += [module.heads for module in model.module.modules() if hasattr(module, "heads")]
        return shapes, [{k: v for k, v in each.items() if isinstance(v, int | float | str | list)} for each in configs]

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    before = built(usual)
    return [path for path, recipe in recipes if built(recipe) == before]


@pytest.mark.parametrize(("family", "model"), TWINS)
def test_each_field_changes_what_is_built_or_is_refused(family, model):
    recipes = list(other_values(family, model))
    assert len(recipes) >= 4 and on_ranks(1, without_effect, recipe_of(family, model, num_gpus=1), recipes) == [[]]


def first_loss_and_the_librarys(name):
    import torch
    from transformers import AutoModelForCausalLM

    from recipes.backend.data.module import Stream
    from recipes.backend.models.base import make_model

    sizes = {"num_gpus": 1, "global_batch_size": 1, "max_steps": 1, "seq_length": 64, "precision": "fp32"}
    recipe = recipe_of("llm", None, init_from=name, gpu="cpu", finetune="lora", save=False, **sizes)
    sample = Stream(make_model(recipe).samples(), recipe.training.seed)[0]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(sample["tokens"][None]).logits[0]
    # Past the rule that keeps such a size off CPU ranks.
    return train_in(Path(), recipe).losses[0], float(torch.nn.functional.cross_entropy(logits, sample["labels"]))


def test_a_published_model_that_is_no_preset():
    name = "HuggingFaceTB/SmolLM2-360M"
    report = dry_run("llm --rehearse --init-from", name).json
    assert (report["faults"], report["plan"]["model"]) == ([], "tiny-tied")
    assert dry_run("llm --init-from", name).json["estimate"]["parameters"] == 361_821_120  # as transformers counts
    ((ours, theirs),) = on_ranks(1, first_loss_and_the_librarys, name)
    assert ours == pytest.approx(theirs, abs=1e-4)
