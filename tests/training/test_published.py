"""Our models are the published ones: the same output from the same weights, in both directions."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from recipes.datasets.videos import first_frames
from tests.helpers import ALL_TWINS, call, dry_run, recipe_of, run
from tests.ranks import on_ranks, trained_in
from tests.training.probes import record_calls
from tests.training.published import outputs, seeded_model
from tests.training.test_layouts import DIT, FLUX, LANGUAGE, WAN, assert_same_training, cases

LLM, NEVA, LLAMA4, QWEN = LANGUAGE
PUBLISHED = [twin for twin in ALL_TWINS if twin != DIT]
ONE_BATCH = {"num_gpus": 1, "micro_batch_size": 4}


def save_models(folder):
    for twin in PUBLISHED:
        seeded_model(*twin).save_pretrained(folder.joinpath(*twin), max_shard_size="300kB" if twin == NEVA else "1GB")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    on_ranks(1, save_models, folder)
    return folder


def tensors_of(folder):
    from safetensors.numpy import load_file

    files = Path(folder).glob("*.safetensors")
    tensors = {name: (array.shape, array.tobytes()) for file in files for name, array in load_file(file).items()}
    # An export has the names of published LLaVAs, which transformers 5 shortens.
    return {name.replace("vision_tower.vision_model.", "vision_tower."): each for name, each in tensors.items()}


def fit_and_compare(recipe, folder, source):
    """Trains and exports. Then, for one more microbatch, how far each of the library's models is from ours."""
    import torch
    from peft import PeftModel

    from recipes.backend.data.module import collate

    model, data, trainer, _ = recipe.build(folder)
    trainer.fit(model, data)
    export = Path(call("export", folder, "--json").json["output"])
    library, passes = type(seeded_model(recipe.family, recipe.model)), record_calls(model, "forward")
    networks = {"export": library.from_pretrained(export)}
    if source:
        networks["source"] = library.from_pretrained(source)
    is_adapted = source and recipe.tuning.finetune == "lora"
    if is_adapted and recipe.family in ("flux", "diffusion"):
        networks["adapter"] = library.from_pretrained(source)
        name, prefix = "pytorch_lora_weights.safetensors", recipe.architecture.published().subfolder
        networks["adapter"].load_lora_adapter(export / "adapter", weight_name=name, prefix=prefix)
    elif is_adapted:
        networks["adapter"] = PeftModel.from_pretrained(library.from_pretrained(source), export / "adapter")
    samples, found = model.samples(), {}
    with torch.no_grad():
        batch = model.data_step(iter([(collate([samples[index] | model.noise(index) for index in range(2)]),)]))
        model.forward_step(batch)
        for name, network in networks.items():
            ours, theirs = outputs(recipe.family, network.eval(), batch, *passes[-1][1:])
            assert ours.numel() > 20 and ours.std() > 0.01
            found[name] = float((ours - theirs).abs().max())
    return found, export


@pytest.mark.parametrize("twin", PUBLISHED, ids="-".join)
def test_imported_weights_give_the_librarys_output_and_export_to_the_bit(tmp_path, models, real_data, twin):
    source = models.joinpath(*twin)
    recipe = recipe_of(*twin, data=real_data(*twin), init_from=source, lr=0, max_steps=1, **ONE_BATCH)
    ((distances, export),) = on_ranks(1, fit_and_compare, recipe, tmp_path, source)
    assert max(distances.values()) < 1e-4, distances
    assert tensors_of(export) == tensors_of(source)


@pytest.mark.parametrize("twin", PUBLISHED, ids="-".join)
def test_lora_exports_merged_and_as_an_adapter(tmp_path, models, real_data, twin):
    source = models.joinpath(*twin)
    options = {"finetune": "lora", "lora_rank": 4, "lora_alpha": 12, "max_steps": 2, **ONE_BATCH}
    recipe = recipe_of(*twin, data=real_data(*twin), init_from=source, **options)
    ((distances, export),) = on_ranks(1, fit_and_compare, recipe, tmp_path, source)
    assert max(distances["export"], distances["adapter"]) < 1e-4 < 1e-2 < distances["source"], distances
    ranks = {shape[0] for name, (shape, _) in tensors_of(export / "adapter").items() if "lora_A" in name}
    assert ranks == {4}


@pytest.mark.parametrize(("family", "model", "options"), cases([([*LANGUAGE, FLUX], {})]))
def test_a_model_trained_from_its_seed_exports_with_its_own_config(tmp_path, real_data, family, model, options):
    recipe = recipe_of(family, model, data=real_data(family, model), max_steps=3, lr=0.01, **ONE_BATCH)
    ((distances, _),) = on_ranks(1, fit_and_compare, recipe, tmp_path, None)
    assert distances["export"] < 1e-4


def export_in_shards(run):
    from recipes.backend.hf import export

    export.SHARD_BYTES = 400_000
    return call("export", run, "--dtype", "fp32", "--json").json["output"]


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    cases(
        [
            ([FLUX, QWEN], {"tp": 2}),
            ([NEVA], {"pp": 2}),
            ([LLAMA4], {"ep": 2, "text_only": True}),
            ([LLM, WAN, ("diffusion", "tiny")], {"fsdp_double_buffer": True, "precision": "bf16"}),
        ]
    ),
)
def test_any_layout_imports_and_exports_to_the_bit(tmp_path, models, family, model, layout):
    source = models / family / model
    trained_in(tmp_path, recipe_of(family, model, init_from=source, lr=0, max_steps=1, **layout))
    (export,) = on_ranks(1, export_in_shards, tmp_path)
    assert tensors_of(export) == tensors_of(source) and len(list(Path(export).glob("*.safetensors"))) > 1


def test_a_resumed_run_keeps_what_it_imported_without_the_source(tmp_path, models, conversations):
    source = shutil.copytree(models.joinpath(*LLAMA4), tmp_path / "source")
    shared = {"init_from": source, "data": conversations, "max_steps": 3, "finetune": "full"}
    unbroken = trained_in(tmp_path / "whole", recipe_of(*LLAMA4, **shared, num_gpus=1))
    first = trained_in(tmp_path / "a", recipe_of(*LLAMA4, **shared, fsdp_double_buffer=True, stop_after=1))
    shutil.rmtree(source)
    first.steps += trained_in(tmp_path / "b", recipe_of(*LLAMA4, **shared, resume=tmp_path / "a", fsdp=True)).steps
    assert_same_training(first, unbroken)


def changed(models, tmp_path, change):
    from safetensors.numpy import load_file, save_file

    source = shutil.copytree(models.joinpath(*LLM), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, source / "model.safetensors")
    return source


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks tensors"),
        (lambda tensors: tensors.update(extra=tensors["model.norm.weight"].copy()), "has unexpected tensors"),
    ],
)
def test_a_missing_or_unexpected_tensor_is_refused_before_launch(tmp_path, models, change, said):
    outcome = dry_run("llm --model tiny --init-from", changed(models, tmp_path, change))
    assert outcome.rules == ["init-from"] and said in outcome.stderr


def test_a_renamed_tensor_stops_the_workers_with_both_names(tmp_path, models):
    source = changed(models, tmp_path, lambda tensors: tensors.update(other=tensors.pop("model.norm.weight")))
    with pytest.raises(AssertionError, match=r"lacks model\.norm\.weight; has the unexpected other"):
        trained_in(tmp_path, recipe_of(*LLM, init_from=source, num_gpus=1))


def test_another_model_is_refused_by_its_fields(models):
    outcome = dry_run("llm --model llama3-8b --init-from", models.joinpath(*LLM))
    assert outcome.rules == ["init-from"] and "hidden_size is 64, not 4096" in outcome.stderr


def samples_of(run, *variants):
    return [call("sample", run, "--json", *flags).json for flags in variants]


@pytest.mark.parametrize("twin", [FLUX, ("diffusion", "tiny"), WAN], ids="-".join)
def test_a_sample_has_the_recipes_size_and_text_length(tmp_path, models, twin):
    options = {"text_length": 12, "height": 32, "width": 64, "max_steps": 1, "num_gpus": 1}
    trained_in(tmp_path, recipe_of(*twin, init_from=models.joinpath(*twin), **options))
    # The twins' tokenizer takes a byte for a token, and ends each text with one more.
    prompts = ["a red cat, sitting", "a red cat, sitting", "a red dog, sitting", "a red cat, standing"]
    (reports,) = on_ranks(1, samples_of, tmp_path, *(["--prompt", prompt, "--steps", 2] for prompt in prompts))
    frames = [first_frames(r["output"], 5, rate=16) if twin == WAN else [Image.open(r["output"])] for r in reports]
    assert (len(frames[0]), frames[0][0].size) == (5 if twin == WAN else 1, (64, 32))
    first, again, other, longer = (each[-1].tobytes() for each in frames)
    # FLUX's CLIP reads 77 tokens, whatever the length of T5's text.
    assert first == again != other and (first == longer) == (twin != FLUX)


@pytest.mark.parametrize("twin", [NEVA, LLAMA4, QWEN], ids="-".join)
def test_a_model_answers_what_it_has_learnt(tmp_path, photos, twin):
    record = {"image": str(photos / "chelsea.png"), "input": "What?", "output": "my cat"}
    (tmp_path / "one.json").write_text(json.dumps([record]))
    options = {"global_batch_size": 1, "max_steps": 40, "lr": 0.005, "num_gpus": 1}
    trained_in(tmp_path, recipe_of(*twin, data=tmp_path / "one.json", **options))
    ((report,),) = on_ranks(1, samples_of, tmp_path, ["--prompt", "What?", "--image", record["image"]])
    assert report["text"] == "my cat"


def bytes_as_built(recipe):
    import torch
    from megatron.core import parallel_state

    from recipes.backend.models.base import make_model

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    model = make_model(recipe)
    model.configure_model()
    storages = (weight.untyped_storage() for weight in model.module.parameters())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("twin", [FLUX, WAN], ids="-".join)
def test_no_rank_builds_the_whole_model_to_import_it_under_fsdp(models, twin):
    recipe = recipe_of(*twin, init_from=models.joinpath(*twin), fsdp=True, finetune="lora", lora_rank=1)
    assert on_ranks(1, bytes_as_built, recipe)[0] < 0.35 * 4 * recipe.estimate().parameters


def test_an_export_imports_neither_nemo_nor_megatron():
    models = ["llama3.weights", "neva.weights", "flux.weights", "sdxl.weights", "z_image.adapter"]
    modules = ", ".join(["recipes.backend.hf.export", *(f"recipes.models.{name}" for name in models)])
    outcome = run(sys.executable, "-c", f"import sys, {modules}; print({{'nemo', 'megatron'}} & set(sys.modules))")
    assert outcome.stdout == "set()\n", outcome.stderr[-2000:]


def test_a_lora_checkpoint_holds_the_adapters_and_knows_its_base(tmp_path, models, conversations):
    from safetensors.numpy import load_file, save_file

    source = shutil.copytree(models.joinpath(*QWEN), tmp_path / "source")
    shared = {"init_from": source, "data": conversations, "max_steps": 3, "finetune": "lora", "global_batch_size": 2}
    recipe = recipe_of(*QWEN, **shared, fsdp_double_buffer=True, stop_after=1)
    first = trained_in(tmp_path / "a", recipe)
    stored = [
        array
        for file in tmp_path.glob("a/checkpoints/*/rank-*")
        for key, array in load_file(file).items()
        if not key.startswith("random")
    ]
    assert sum(array.size for array in stored) == 3 * recipe.estimate().trained_parameters
    first.steps += trained_in(tmp_path / "b", recipe_of(*QWEN, **shared, resume=tmp_path / "a", pp=2)).steps
    assert_same_training(first, trained_in(tmp_path / "whole", recipe_of(*QWEN, **shared, num_gpus=1)))
    weights = load_file(file := source / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] + 1}, file)
    assert "no longer holds the weights" in dry_run("vlm --resume", tmp_path / "a").stderr
    ((whole, alone),) = on_ranks(1, both_exports, tmp_path / "b")
    assert "no longer holds the weights" in whole.stderr
    assert sorted(path.name for path in Path(alone.json["output"]).iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]


def both_exports(run):
    return call("export", run), call("export", run, "--adapter-only", "--json")


def add_processor(folder):
    import transformers as hf

    from recipes.backend.data.tokenizers import byte_tokenizer

    marks = [f"<|{mark}|>" for mark in ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")]
    tokenizer = hf.Qwen2TokenizerFast(tokenizer_object=byte_tokenizer(marks).backend_tokenizer, eos_token="<|end|>")
    hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(max_pixels=9999), tokenizer, hf.Qwen2VLVideoProcessor()
    ).save_pretrained(folder)
    hf.GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=7).save_pretrained(folder)


def as_others_load_it(run):
    from transformers import AutoProcessor, GenerationConfig

    export = call("export", run, "--json").json["output"]
    processor, generation = AutoProcessor.from_pretrained(export), GenerationConfig.from_pretrained(export)
    asked = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], tokenize=False, add_generation_prompt=True
    )
    return processor.image_processor.size["longest_edge"], generation.temperature, generation.eos_token_id, asked


def test_an_export_has_its_processor_and_stops_where_an_answer_ends(tmp_path, models, conversations):
    on_ranks(1, add_processor, source := shutil.copytree(models.joinpath(*QWEN), tmp_path / "source"))
    trained_in(tmp_path, recipe_of(*QWEN, init_from=source, data=conversations, max_steps=1, **ONE_BATCH))
    # An image has the run's 36 tokens at most. After the 256 bytes come <|pad|>, <|end|>, <|im_start|>, <|im_end|>.
    assert on_ranks(1, as_others_load_it, tmp_path) == [
        (36 * 28**2, 0.3, [7, 257, 259], "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n")
    ]
