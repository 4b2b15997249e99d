"""Any image-text model trains in transformers' own class, on what its own processor makes."""

import json
import random

import pytest
from PIL import Image

from tests.helpers import call, recipe_of
from tests.inputs import chat, refused, write_lines
from tests.ranks import on_ranks, trained_in
from tests.training.hf_models import SIZES, VISION, WINDOWED, remember_facts
from tests.training.test_adapters import exported
from tests.training.test_hf import STEPS

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{% for part in m.content %}{{ part.text | default('MARK') }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
TEXT = SIZES | {"max_position_embeddings": 256}
KINDS = ("qwen3_vl", "idefics3", "gemma3")
PICTURES = [[(70, 50)], [], [(40, 130), (64, 64)], [(200, 90)]]  # of each chat


def made(kind):
    """A config, and a processor whose special tokens are numbered from 258."""
    import transformers as hf

    from recipes.backend.data.tokenizers import byte_tokenizer

    if kind == "qwen3_vl":
        marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
        images = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 1024, "longest_edge": 10**6})
        processor = hf.Qwen3VLProcessor(images, byte_tokenizer(marks), hf.Qwen3VLVideoProcessor())
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
        ids = dict(zip(("vision_start", "image", "vision_end", "video"), range(258, 262), strict=True))
        config = hf.Qwen3VLConfig(
            text_config=TEXT | {"rope_parameters": rope},
            vision_config=vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            **{f"{name}_token_id": number for name, number in ids.items()},
        )
        return config, processor, "".join(marks[:3])
    vision = VISION | {"image_size": 32, "patch_size": 8}
    if kind == "idefics3":  # SmolVLM's
        images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        rows = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        tokenizer = byte_tokenizer(
            ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *rows]
        )
        config = hf.Idefics3Config(text_config=TEXT, vision_config=vision, image_token_id=258, scale_factor=2)
        return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=4), "<image>"
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(list(marks.values())).backend_tokenizer,
        eos_token="<|end|>",
        pad_token="<|pad|>",
        **marks,
    )
    ids = {f"{name}_index": number for number, name in enumerate(marks, start=258)}
    config = hf.Gemma3Config(text_config=WINDOWED | TEXT, vision_config=vision, mm_tokens_per_image=4, **ids)
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, hf.Gemma3Processor(images, tokenizer, image_seq_length=4), marks["boi_token"]


def save_models(home, kinds):
    import torch
    from transformers import AutoModelForImageTextToText

    from recipes.models.hf_vision.facts import examined_with_images

    found = {}
    for kind in kinds:
        torch.manual_seed(0)
        config, processor, mark = made(kind)
        model = AutoModelForImageTextToText.from_config(config)
        for tensor in model.state_dict().values():
            tensor.add_(torch.randn_like(tensor) * 0.1)
        model.save_pretrained(home / kind)
        processor.chat_template = TEMPLATE.replace("MARK", mark)
        processor.save_pretrained(home / kind)
        stored = json.loads((home / kind / "config.json").read_text())
        found[json.dumps(stored), home / kind] = examined_with_images(stored, home / kind)
    return found


def write_talks(home):
    draw, talks = random.Random(0), []
    for number, sizes in enumerate(PICTURES):
        parts = []
        for size in sizes:
            Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])).save(path := home / f"{size}.png")
            parts.append({"type": "image", "path": str(path)})
        talks.append(chat([*parts, {"type": "text", "text": "What?"}], [{"type": "text", "text": f"It is {number}."}]))
    return write_lines(home / "talks.jsonl", talks)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    remember_facts(on_ranks(1, save_models, home := tmp_path_factory.mktemp("hf-vision"), KINDS)[0])
    write_talks(home)
    return home


def loss_of(model, processor, home):
    total = count = 0
    for line in (home / "talks.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        labels, said = inputs["input_ids"].clone(), len(messages[1]["content"][0]["text"]) + 1
        labels[:, :-said] = -100
        total, count = total + model(**inputs, labels=labels, use_cache=False).loss * said, count + said
    return total / count


def plain_loop(home, kind, run):
    """The loss of each step and after the last; and that of the run's export, through its own processor."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, losses = AutoModelForImageTextToText.from_pretrained(home / kind).train(), []
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6, weight_decay=0)
    for _ in range(4):
        adam.zero_grad()
        (loss := loss_of(model, AutoProcessor.from_pretrained(home / kind), home)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        losses.append(loss.item())
    export = exported(run)
    return losses, loss_of(
        *(each.from_pretrained(export) for each in (AutoModelForImageTextToText, AutoProcessor)), home
    ).item()


def recipe_for(home, kind, **options):
    return recipe_of(
        "vlm", None, init_from=home / kind, data=home / "talks.jsonl", **STEPS | {"seq_length": 256} | options
    )


@pytest.mark.parametrize("kind", KINDS)
def test_three_steps_and_the_export_are_a_plain_loops(tmp_path, home, kind):
    recipe = recipe_for(home, kind, fsdp_double_buffer=True, freeze="none")
    run = trained_in(tmp_path / "run", recipe)
    ((losses, of_export),) = on_ranks(1, plain_loop, home, kind, tmp_path / "run")
    assert [*run.losses, of_export] == pytest.approx(losses, abs=1e-4)
    trained = sum(each["trained_parameters"] for each in run.effective["towers"].values())
    unreached = 8512 if kind == "gemma3" else 0  # SigLIP's pooling head, which the estimate takes for trained
    assert trained == recipe.estimate().trained_parameters - unreached


def loss_of_the_adapter(home, run):
    from peft import AutoPeftModel
    from transformers import AutoProcessor

    export = exported(run)
    model = AutoPeftModel.from_pretrained(export / "adapter")
    said = call("sample", run, "--prompt", "What?", "--image", home / "(70, 50).png", "--steps", 3, "--json")
    assert said.status == 0, said.stderr
    return loss_of(model, AutoProcessor.from_pretrained(export), home).item(), model.peft_config[
        "default"
    ].modules_to_save


@pytest.mark.parametrize(("kind", "options"), [("qwen3_vl", {"max_image_tokens": 6}), ("idefics3", {})])
def test_the_default_adapter_is_plain_lora_and_loads_in_peft(tmp_path, home, kind, options):
    options |= {"finetune": "lora", "lr": 1e-2, "sample_prompt": "What?", "sample_image": home / "(70, 50).png"}
    trained_in(tmp_path / "run", recipe_for(home, kind, **options, sample_steps=2, stop_after=2))
    last = trained_in(
        tmp_path / "rest", recipe_for(home, kind, **options, sample_steps=2, resume=tmp_path / "run")
    ).losses
    assert on_ranks(1, loss_of_the_adapter, home, tmp_path / "run") == [(pytest.approx(last[0], abs=1e-4), None)]


def test_what_would_fail_is_refused(home):
    line = "vlm --data", home / "talks.jsonl", "--init-from", home / "idefics3"
    assert "are not joined" in refused(*line, "--micro-batch-size", 2)
    assert "no effect on this model's processor" in refused(*line, "--max-image-tokens", 16)
    assert "--pack cannot" in refused(*line, "--pack")
