"""A sample's tokens and pixels in training are those that the export's own processor makes of it."""

import json
import random
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from recipes.datasets.text.vocabulary import tokenizer_of_bytes, twin_tokens
from tests.checking.test_templates import LAST_END, NO_END, TYPED, write_tokenizer
from tests.helpers import call, recipe_of
from tests.inputs import chat, write_lines, write_pair
from tests.ranks import on_ranks, trained_in
from tests.training.test_adapters import exported

SHAPES = [(56, 56), (200, 60), (45, 130), (301, 217), (30, 33)]
ONE_STEP = {"num_gpus": 1, "max_steps": 1, "global_batch_size": 1, "seq_length": 256}


def write_talks(folder, with_images):
    """Returns them with typed parts, as a processor takes them."""
    draw, talks = random.Random(0), []
    for number, size in enumerate(SHAPES):
        question, answer = ("".join(draw.choices("abé水", k=draw.randint(1, 9))) for _ in "qa")
        Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])).save(path := folder / f"{number}.png")
        parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": question}]
        talks.append(chat(parts, [{"type": "text", "text": answer}]) if with_images else chat(question, answer))
    write_lines(folder / "talks.jsonl", talks)
    return [each["messages"] for each in talks]


def write_family_tokenizer(folder, family):
    """It has no template. Its last token is the one that NeVA's export takes for an image."""
    marks = [*twin_tokens(recipe_of(family).architecture.chat), "<|image_pad|>", "<|video_pad|>"]
    (folder := folder / "words").mkdir()
    tokenizer_of_bytes([*marks, *(f"<|spare_{n}|>" for n in range(62 - len(marks)))]).save(
        str(folder / "tokenizer.json")
    )
    config = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def compare(recipe, run, talks):
    import torch
    from transformers import AutoConfig, AutoProcessor, GenerationConfig

    from recipes.backend.models.base import make_model

    export, samples = exported(run), make_model(recipe).samples()
    processor, image_token = (
        AutoProcessor.from_pretrained(export),
        getattr(AutoConfig.from_pretrained(export), "image_token_id", 0),
    )
    for index, messages in enumerate(talks):
        ours = samples[index]
        theirs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        tokens = torch.cat([ours["tokens"], ours["labels"][-1:]])
        assert torch.where(tokens < 0, image_token, tokens).tolist() == theirs["input_ids"][0].tolist()
        assert set(GenerationConfig.from_pretrained(export).eos_token_id) & set(
            ours["labels"][ours["loss_mask"] > 0].tolist()
        )
        if recipe.architecture.vision:
            torch.testing.assert_close(torch.cat(ours["images"]), theirs["pixel_values"].float())


@pytest.mark.parametrize(
    ("family", "template"),
    [("llm", NO_END), ("llm", LAST_END), ("neva", None), ("neva", TYPED), ("llama4", None), ("vlm", None)],
    ids=["no-end", "last-end", "neva", "neva-typed", "llama4", "vlm"],
)
def test_tokens_and_pixels(tmp_path, family, template):
    talks = write_talks(tmp_path, with_images=family != "llm")
    tokenizer = write_tokenizer(tmp_path / "words", template) if template else write_family_tokenizer(tmp_path, family)
    sizes = {"arch": {"vocabulary": 264}} if template == TYPED else {}  # which makes <image> its last token
    recipe = recipe_of(family, data=tmp_path / "talks.jsonl", tokenizer=tokenizer, **ONE_STEP, **sizes)
    assert family != "llama4" or recipe.data.max_tiles == (256 - 64) // 16 - 1
    trained_in(tmp_path / "run", recipe)
    on_ranks(1, compare, recipe, tmp_path / "run", talks)


def tiles_of_the_library(shapes):
    import torch
    from transformers import Llama4ImageProcessor
    from transformers.models.llama4 import image_processing_llama4 as library

    side = Llama4ImageProcessor().size
    canvases = {most: torch.tensor(library.find_supported_resolutions(most, side)) for most in (1, 5, 16)}
    return [tuple((library.get_best_fit(size, canvases[most]) // 336).tolist()) for most, *size in shapes]


def test_llama_4_has_its_processors_tiles_for_any_shape():
    draw, recipe = random.Random(0), recipe_of("llama4", "llama4-scout")
    sides = [1, 335, 336, 337, 672, 1008, 1344, 1345, 5376, 20_000, *(draw.randint(1, 4000) for _ in range(30))]
    shapes = [(most, height, width) for most in (1, 5, 16) for height in sides for width in sides]
    ours = [recipe.architecture.image_grid(replace(recipe.data, max_tiles=most), *size).tiles for most, *size in shapes]
    assert [ours] == on_ranks(1, tiles_of_the_library, shapes)


CAPTIONS = ["a flag", "“Café” &amp; 水", "a very long caption " * 40]


def compare_with_the_pipeline(recipe, run):
    """Pictures of the training size, since a pipeline stretches others where training crops them."""
    import torch

    from recipes.backend.data.encoders import Pipeline
    from recipes.backend.data.module import collate
    from recipes.backend.hf.base import published_model
    from recipes.backend.models.base import make_model

    model, published = make_model(recipe), published_model(recipe)
    pipeline = published.pipeline(published.network.from_pretrained(exported(run)), Pipeline(published.plan))
    limit = {name: value for name, value in published.sampling().items() if name == "max_sequence_length"}
    vae_inputs, encode = [], type(pipeline.vae).encode
    type(pipeline.vae).encode = lambda vae, pixels: vae_inputs.append(pixels) or encode(vae, pixels)
    for index, caption in enumerate(CAPTIONS):
        ours = model.with_features(collate([model.samples()[index]]))
        theirs = pipeline.encode_prompt(caption, **limit)
        torch.testing.assert_close(ours["prompt_embeds"], theirs[0])
        if "pooled_prompt_embeds" in ours:
            torch.testing.assert_close(ours["pooled_prompt_embeds"], theirs[1 if recipe.family == "flux" else 2])
        processor = getattr(pipeline, "image_processor", None) or pipeline.video_processor
        pixels = processor.preprocess(Image.open(f"{recipe.data.path}/{index}.png"))
        torch.testing.assert_close(vae_inputs.pop().reshape(pixels.shape), pixels)


@pytest.mark.parametrize(("family", "model"), [("flux", "tiny"), ("diffusion", "tiny"), ("diffusion", "tiny-wan")])
def test_embeddings_and_pixels_are_those_of_the_pipeline(tmp_path, family, model):
    options = {"data": tmp_path / "pictures", "height": 64, "width": 96, "num_gpus": 1, "max_steps": 1}
    for index, caption in enumerate(CAPTIONS):
        picture = Image.frombytes("RGB", (96, 64), random.Random(index).randbytes(3 * 96 * 64))
        write_pair(options["data"] / f"{index}.png", caption, picture)
    recipe = recipe_of(family, model, **options, **({"frames": 1} if model == "tiny-wan" else {}))
    trained_in(tmp_path / "run", recipe)
    on_ranks(1, compare_with_the_pipeline, recipe, tmp_path / "run")


def test_an_export_without_its_tokenizer_fails(tmp_path, text):
    trained_in(tmp_path / "run", recipe_of("llm", data=text, tokenizer=write_tokenizer(tmp_path / "words"), **ONE_STEP))
    shutil.rmtree(tmp_path / "words")
    (outcome,) = on_ranks(1, call, "export", tmp_path / "run", "--output", tmp_path / "model")
    assert outcome.status == 2 and "cannot use --tokenizer" in outcome.stderr and not (tmp_path / "model").exists()


@pytest.mark.parametrize(("family", "model"), [("flux", "tiny"), ("diffusion", "tiny"), ("diffusion", "tiny-dit")])
def test_masks_weight_the_loss(tmp_path, family, model):
    """The losses of a mask and of its opposite add up to that of none."""

    def loss(name, left, right, **options):
        mask = Image.new("L", (64, 64), right)
        mask.paste(left, (0, 0, 16, 64))
        write_pair(tmp_path / name / "a.png")
        mask.save(tmp_path / name / "a-masklabel.png")
        sizes = {"frames": 1} if model == "tiny-dit" else {}
        recipe = recipe_of(family, model, data=tmp_path / name, num_gpus=1, max_steps=1, save=False, **sizes, **options)
        return trained_in(tmp_path, recipe).losses[0]

    quarter, rest = loss("quarter", 255, 0), loss("rest", 0, 255, encode_once=True)
    assert quarter + rest == pytest.approx(loss("all", 255, 255), rel=1e-4) and 0.15 < quarter / (quarter + rest) < 0.35
