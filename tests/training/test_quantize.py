"""--quantize and --swap-blocks: frozen weights that are stored small, or on the host."""

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained, trained_in
from tests.training.hf_models import remember_facts, save_models
from tests.training.published import seeded_model
from tests.training.test_layouts import FLUX, LANGUAGE, WAN, assert_same_training, cases

FORMATS = ["nf4", "int8", "fp8"]
# A high rate, so that a wrong gradient shows in the next loss.
LORA = {"finetune": "lora", "max_steps": 4, "lr": 1e-2, "gpu": "cpu", "global_batch_size": 4, "lr_schedule": "constant"}
MOE, SDXL = ("llm", "tiny-qwen3-moe"), ("diffusion", "tiny")


def rounded(weight, format):
    """NF4 by bitsandbytes' own functions, and the other two by hand."""
    import torch
    from bitsandbytes import functional

    if format == "nf4":
        return functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    scales = weight.abs().amax(dim=1, keepdim=True) / {"int8": 127, "fp8": 448}[format]
    scaled = weight / scales
    return (scaled.round() if format == "int8" else scaled.to(torch.float8_e4m3fn).float()) * scales


def save_sources(home):
    """A Llama; the same with its blocks' matrices rounded to each format; and two models that we do not name."""
    seeded_model("llm", "tiny").save_pretrained(home / "exact")
    for format in FORMATS:
        model = seeded_model("llm", "tiny")
        for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
            weight.copy_(rounded(weight.data, format))
        model.save_pretrained(home / format)
    return save_models(home, ["gpt_oss", "gpt2"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (facts,) = on_ranks(1, save_sources, home := tmp_path_factory.mktemp("sources"))
    remember_facts(facts)
    return home


@pytest.mark.parametrize("format", FORMATS)
def test_double_buffered_ranks_train_as_one_does_on_weights_rounded_by_hand(home, format):
    run = trained(recipe_of("llm", **LORA, init_from=home / "exact", quantize=format, fsdp_double_buffer=True))
    assert run.effective["towers"]["language"]["quantized_matrices"] == 16
    assert_same_training(run, trained(recipe_of("llm", **LORA, init_from=home / format, num_gpus=1)))
    assert run.losses != pytest.approx(trained(recipe_of("llm", **LORA, init_from=home / "exact", num_gpus=1)).losses)


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases(
        [
            ([FLUX, SDXL, MOE, LANGUAGE[3]], {"fsdp_double_buffer": True}),
            ([WAN], {"fsdp_double_buffer": True, "recompute": "full", "swap_blocks": 2}),
            ([LANGUAGE[1]], {"fsdp": True, "swap_blocks": 4, "offload_layers": 2}),
            ([MOE], {"ep": 2, "swap_blocks": 3}),
            ([LANGUAGE[0]], {"pp": 2}),
            ([LANGUAGE[0]], {"fsdp_double_buffer": True, "compile": True}),
        ]
    ),
)
def test_a_quantized_model_trains_in_any_layout_as_on_one_rank(family, model, options):
    run = trained(recipe_of(family, model, **LORA, quantize="nf4", **options))
    assert all(
        each["quantized_matrices"]
        for name, each in run.effective["towers"].items()
        if each["blocks"] and name != "vision"
    )
    assert_same_training(run, trained(recipe_of(family, model, **LORA, quantize="nf4", num_gpus=1)))


@pytest.mark.parametrize(
    ("family", "model", "options"),
    cases(
        [
            ([FLUX], {"swap_blocks": 5}),
            ([SDXL], {"swap_blocks": 11, "recompute": "selective"}),
            ([LANGUAGE[3]], {"swap_blocks": 4, "recompute": "full", "offload_layers": 3, "offload_optimizer": True}),
        ]
    ),
)
def test_swapping_changes_no_loss(family, model, options):
    run = trained(recipe_of(family, model, **LORA, num_gpus=1, **options))
    assert max(each["swapped_blocks"] for each in run.effective["towers"].values()) == options["swap_blocks"]
    assert_same_training(run, trained(recipe_of(family, model, **LORA, num_gpus=1)), rel=1e-6)


@pytest.mark.parametrize("kind", ["gpt_oss", "gpt2"])
def test_a_model_in_its_own_class_is_quantized_and_swapped(home, kind):
    shared = LORA | {"init_from": home / kind, "seq_length": 64}
    exact = trained(recipe_of("llm", None, **shared, num_gpus=1))
    small = trained(recipe_of("llm", None, **shared, num_gpus=1, quantize="int8", swap_blocks=3))
    sharded = trained(recipe_of("llm", None, **shared, num_gpus=2, quantize="int8", fsdp_double_buffer=True))
    assert small.effective["towers"]["language"]["quantized_matrices"] == {"gpt_oss": 18, "gpt2": 12}[kind]
    assert small.losses != exact.losses and small.losses == pytest.approx(exact.losses, rel=0.01)
    assert_same_training(sharded, small)


def merged_less_adapter(run, folder):
    """The export's weights, with peft's reading of its adapter taken off again."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from recipes.backend.hf.export import export
    from recipes.stored.checkpoints import last_checkpoint
    from recipes.stored.exports import Form

    export(last_checkpoint(run), folder, Form())
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), folder / "adapter")
    layer = model.base_model.model.model.layers[1].mlp.up_proj
    change = layer.get_delta_weight("default")
    assert change.abs().max() > 1e-3
    base = (layer.weight - change).detach()
    return float((base - seeded_model("llm", "tiny").model.layers[1].mlp.up_proj.weight).abs().max()), len(
        base[0].round(decimals=5).unique()
    )


@pytest.mark.parametrize("source", ["exact", None])
def test_a_quantized_run_resumes_in_another_layout_and_merges_into_the_original_weights(home, tmp_path, source):
    shared = LORA | {"init_from": source and home / source, "quantize": "nf4"}
    first = trained_in(tmp_path / "a", recipe_of("llm", **shared, fsdp_double_buffer=True, stop_after=2))
    rest = trained_in(tmp_path / "b", recipe_of("llm", **shared, num_gpus=1, swap_blocks=3, resume=tmp_path / "a"))
    assert first.losses + rest.losses == pytest.approx(trained(recipe_of("llm", **shared, num_gpus=1)).losses, rel=1e-4)
    ((distance, levels),) = on_ranks(1, merged_less_adapter, tmp_path / "b", tmp_path / "export")
    assert distance < 1e-6 if source else 4 < levels <= 17  # random weights have no original but NF4's 16 levels


def test_swapped_encoders_change_no_loss_and_quantized_ones_little(photos):
    shared = LORA | {"data": photos, "num_gpus": 1, "max_steps": 2, "quantize": "int8"}
    usual = trained(recipe_of("flux", **shared)).losses
    assert trained(recipe_of("flux", **shared, swap_blocks=2)).losses == pytest.approx(usual, rel=1e-6)
    small = trained(
        recipe_of("flux", **shared, swap_blocks=2, quantize_encoders=True, sample_prompt="a", sample_steps=1)
    ).losses
    assert small != usual and small == pytest.approx(usual, rel=0.01)
