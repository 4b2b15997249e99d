"""What the models are fed."""

import json

import pytest

from tests.helpers import recipe_of
from tests.ranks import on_ranks, trained
from tests.real_data import CAPTIONS, exchange
from tests.training.probes import probed, record_calls

ENDS = {"llm": "<|eot_id|>", "neva": "<|eot_id|>", "llama4": "<|eot|>", "vlm": "<|im_end|>\n"}


def trained_text(model, trainer):
    """The labels that the decoder's loss covers, for each sample of the first step."""
    network = model.towers[-1].root
    steps, losses = record_calls(model, "forward_step"), record_calls(network.output_layer, "forward")

    def finish():
        texts = []
        for ((batch,), _, _), (_, given, _) in zip(steps, losses, strict=True):
            texts.append(model.vocabulary.tokenizer.decode(given["labels"][batch["loss_mask"].bool()]))
        return sorted(texts)

    return finish


@pytest.mark.parametrize("family", ENDS)
def test_the_loss_covers_only_the_answers(tmp_path, photos, family):
    image = {} if family == "llm" else {"image": str(photos / "rocket.png")}
    records = [
        image | {"conversations": exchange("One?", "A") + exchange("Two?", "B")},
        image | {"conversations": exchange("A very long question. " * 50, "C")},
        {"conversations": exchange("Is <|patch|> or <|eot_id|> special?", "D")},
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    recipe = recipe_of(family, data=tmp_path, finetune="full", num_gpus=1, max_steps=1, global_batch_size=3)
    end = ENDS[family]
    assert probed(recipe, trained_text) == [f"A{end}B{end}", f"C{end}", f"D{end}"]


def write_with_megatron(prefix, text):
    import numpy
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    from recipes.backend.data.tokenizers import byte_tokenizer

    tokenizer, builder = byte_tokenizer(), IndexedDatasetBuilder(f"{prefix}.bin", numpy.uint16)
    for line in text.read_text().splitlines():
        builder.add_item(torch.tensor([*tokenizer.encode(json.loads(line)["text"]), tokenizer.eos_token_id]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    tokenizer.save_pretrained(prefix.parent / "tokenizer")


@pytest.mark.parametrize("family", ["llm", "llama4"])
def test_megatrons_token_files_and_a_saved_tokenizer_train_as_the_text_does(tmp_path, text, family):
    on_ranks(1, write_with_megatron, tmp_path / "corpus", text)
    sources = [{"data": text}, {"data": tmp_path / "corpus"}, {"data": text, "tokenizer": tmp_path / "tokenizer"}]
    first, *others = (trained(recipe_of(family, num_gpus=1, max_steps=4, **source)).losses for source in sources)
    assert others == [first, first]


def save_pipeline(recipe, folder):
    """The twin's encoders, laid out as a published pipeline is."""

    from recipes.backend.data.encoders import Pipeline
    from recipes.backend.models.base import make_model

    class Saving(Pipeline):
        def model(self, subfolder, *args):
            model = super().model(subfolder, *args)
            model.save_pretrained(folder / subfolder)
            return model

        def tokenizer(self, subfolder):
            super().tokenizer(subfolder).save_pretrained(folder / subfolder)

    make_model(recipe).encoders(Saving(recipe))


@pytest.mark.parametrize(("family", "model"), [("flux", "tiny"), ("diffusion", "tiny"), ("diffusion", "tiny-wan")])
def test_encoders_load_from_a_pipelines_folder(tmp_path, real_data, family, model):
    shared = {"data": real_data(family, model), "num_gpus": 1, "max_steps": 4}
    seeded = recipe_of(family, model, **shared)
    on_ranks(1, save_pipeline, seeded, tmp_path / "same")
    for file in (tmp_path / "same").glob("*/*.safetensors") if family == "flux" else ():
        file.rename(file.with_suffix(".fp16.safetensors"))  # some pipelines are kept only in that variant
    assert trained(recipe_of(family, model, **shared, encoders=tmp_path / "same")).losses == trained(seeded).losses
    # The folder is really what is read: another scale for the latents gives another loss.
    config = (tmp_path / "same").rename(tmp_path / "other") / "vae" / "config.json"
    config.write_text(config.read_text().replace("4.0", "8.0").replace("0.25", "0.5"))
    assert trained(recipe_of(family, model, **shared, encoders=tmp_path / "other")).losses != trained(seeded).losses


def captions_seen(model, trainer):
    calls = record_calls(model, "data_step")
    return lambda: [caption for *_, batch in calls for caption in batch["caption"]]


def test_each_epoch_has_every_sample_once_in_a_new_order(photos):
    seen = probed(recipe_of("flux", data=photos, num_gpus=1, max_steps=4, global_batch_size=3), captions_seen)
    epochs = [tuple(seen[start : start + 4]) for start in (0, 4, 8)]
    assert all(sorted(epoch) == sorted(CAPTIONS.values()) for epoch in epochs) and len(set(epochs)) > 1


def image_grids(model, trainer):
    calls = record_calls(model, "data_step")
    return lambda: sorted(list(grid[:2]) for *_, batch in calls for grid in batch.get("grids", ()))


def test_qwen_keeps_each_images_shape(conversations):
    recipe = recipe_of("vlm", data=conversations, num_gpus=1, max_steps=1, global_batch_size=5, max_image_tokens=16)
    # 171 x 171 is cut to 16 tokens. 75 x 113, 80 x 120 and 72 x 107 round to tokens of 28 pixels.
    assert probed(recipe, image_grids) == [[3, 4], [3, 4], [3, 4], [4, 4]]
