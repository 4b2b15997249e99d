"""Under LoRA, the chat marks that a base model never learned are trained too."""

import pytest

from tests.helpers import call, recipe_of
from tests.inputs import chat, planned, refused, write_lines
from tests.ranks import on_ranks, trained, trained_in
from tests.training.published import LLAMA
from tests.training.test_adapters import exported, farthest
from tests.training.test_layouts import assert_same_training

MARKS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]  # 258 to 261
END_OF_TURN = 261


def save_base(folder, tied):
    """No text ever held its last 61 tokens, so nothing tells them apart."""
    import torch
    import transformers

    from recipes.backend.data.tokenizers import byte_tokenizer

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**LLAMA, initializer_range=0.2, tie_word_embeddings=tied)
    )
    for layer in (model.get_input_embeddings(), model.lm_head):
        layer.weight.data[259:] = 0
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(MARKS)
    tokenizer.bos_token = MARKS[0]
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("base")
    for tied in (False, True):
        on_ranks(1, save_base, home / str(tied), tied)
    chats = write_lines(home / "chats.jsonl", [chat("When?", "At six.")] * 4)
    return lambda tied=False: {"init_from": home / str(tied), "finetune": "lora", "data": chats, "seq_length": 64}


def chances_of_stopping(base, run):
    """After the answer: in the merged export, and in peft's model with the adapter alone."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    merged, adapter = exported(run), exported(run, "--adapter-only")
    assert f"the adapter's trained tokens; serve {merged}" in call("export", run).stdout
    text = AutoTokenizer.from_pretrained(merged).apply_chat_template(
        chat("When?", "At six.")["messages"], return_dict=True, return_tensors="pt"
    )
    models = (
        AutoModelForCausalLM.from_pretrained(merged),
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter),
    )
    return [each(text["input_ids"]).logits[0, -2].softmax(0)[END_OF_TURN].item() for each in models], merged


@pytest.mark.parametrize("tied", [False, True])
def test_the_model_learns_to_stop_and_peft_agrees(tmp_path, shared, tied):
    options = shared(tied) | {"num_gpus": 1, "global_batch_size": 1, "arch": {"tied": tied}}
    recipe = recipe_of("llm", **options, lr=5e-3, max_steps=60)
    assert recipe.tuning.token_ids == [259, 260, 261]
    trained_in(tmp_path / "a", recipe)
    (((merged, adapted), first),) = on_ranks(1, chances_of_stopping, options["init_from"], tmp_path / "a")
    assert merged > 0.9 and adapted == pytest.approx(merged, abs=1e-4)  # without those rows, at most 1 in 61
    trained_in(tmp_path / "b", recipe_of("llm", **options, init_adapter=first / "adapter", lr=0, max_steps=1))
    assert farthest(first, on_ranks(1, exported, tmp_path / "b")[0]) < 1e-5


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"tp": 2, "sequence_parallel": False}, {"pp": 2}, {"fsdp": True}, {"fsdp_double_buffer": True}],
    ids=str,
)
def test_every_layout_trains_them_alike(shared, layout):
    options = shared() | {"lora_tokens": "65,259,261", "max_steps": 3, "lr": 1e-2, "save": False}
    assert_same_training(*(trained(recipe_of("llm", **options, **each)) for each in (layout, {"num_gpus": 1})))


def test_a_model_with_a_template_of_its_own_needs_none(shared):
    line = "llm -f lora --data", shared()["data"], "--init-from"
    assert planned(*line, "HuggingFaceTB/SmolLM2-135M-Instruct")["plan"]["tuning"]["lora_tokens"] == []
    assert planned(*line, "HuggingFaceTB/SmolLM2-135M")["plan"]["tuning"]["lora_tokens"] == ["1", "2"]
    borrowed = "HuggingFaceTB/SmolLM2-135M", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert planned(*line, *borrowed)["plan"]["tuning"]["lora_tokens"] == ["1", "2"]


def add_tokens(base, folder):
    """The model has 320 rows, and its tokenizer 262 tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<hour {number}>" for number in range(262, 322)])
    tokenizer.save_pretrained(folder)


def likeliest_answers(run, is_lora):
    from peft import AutoPeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    merged = exported(run)
    asked = AutoTokenizer.from_pretrained(merged).apply_chat_template(
        chat("When?")["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    models = [AutoModelForCausalLM.from_pretrained(merged)]
    models += [AutoPeftModel.from_pretrained(merged / "adapter")] if is_lora else []
    return {tuple(each.generate(**asked, max_new_tokens=2, do_sample=False)[0, -2:].tolist()) for each in models}


@pytest.mark.parametrize(("finetune", "tied", "layout"), [("lora", False, {"tp": 2}), ("full", True, {"num_gpus": 1})])
def test_added_tokens_grow_the_embeddings_and_are_learned(tmp_path, shared, finetune, tied, layout):
    on_ranks(1, add_tokens, shared(tied)["init_from"], tmp_path / "words")
    chats = write_lines(tmp_path / "chats.jsonl", [chat("When?", "<hour 321><hour 300>")] * 4)
    options = shared(tied) | {"finetune": finetune, "data": chats, "tokenizer": tmp_path / "words", **layout}
    recipe = recipe_of("llm", **options, arch={"tied": tied}, global_batch_size=1, lr=5e-3, max_steps=30)
    assert (recipe.architecture.vocabulary, recipe.replace(gpu="h100").architecture.vocabulary) == (322, 384)
    assert recipe.tuning.token_ids == (list(range(259, 322)) if finetune == "lora" else [])
    trained_in(tmp_path / "run", recipe)
    assert on_ranks(1, likeliest_answers, tmp_path / "run", finetune == "lora") == [{(321, 300)}]


def test_another_models_tokenizer_grows_nothing(shared):
    said = refused(
        "llm --tokenizer HuggingFaceTB/SmolLM2-135M --data", shared()["data"], "--init-from", shared()["init_from"]
    )
    assert "has 49,152 tokens, and the model 320; name this model's tokenizer" in said
