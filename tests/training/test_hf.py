"""Any causal language model trains in transformers' own class, as it does in a plain loop."""

import json
import shutil

import pytest

from recipes.resolving.defaults import revised
from recipes.resolving.rehearsal import rehearsal_of
from tests.helpers import put_in_cache, recipe_of
from tests.inputs import chat, planned, refused, write_lines
from tests.ranks import on_ranks, trained, trained_in
from tests.training.hf_models import CONFIGS, remember_facts, save_models
from tests.training.test_adapters import exported
from tests.training.test_layouts import assert_same_training

CHATS = [chat("When?", "At six, or a bit later."), chat("Who is it?", "Me."), chat("Why?", "Just so."), chat("a", "b")]
STEPS = {"max_steps": 3, "lr": 1e-3, "lr_schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "adam_eps": 1e-6}
STEPS |= {"gpu": "cpu", "precision": "fp32", "num_gpus": 2, "global_batch_size": 4, "seq_length": 128}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (found,) = on_ranks(1, save_models, home := tmp_path_factory.mktemp("hf"), CONFIGS)
    remember_facts(found)
    write_lines(home / "chats.jsonl", CHATS)
    return home


def recipe_for(home, kind, **options):
    return recipe_of("llm", None, **{"init_from": home / kind, "data": home / "chats.jsonl", **STEPS, **options})


def loss_of(model):
    """Each chat by itself, written out as the manual says; a byte is a token."""
    import torch
    from transformers import AutoTokenizer

    tokenizer, total, count = AutoTokenizer.from_pretrained(model.name_or_path), 0, 0
    for question, answer in (each["messages"] for each in CHATS):
        asked, said = (
            tokenizer(text).input_ids
            for text in (f"### user\n{question['content']}\n\n### assistant\n", f"{answer['content']}<|end|>")
        )
        labels = torch.tensor([[-100] * len(asked) + said])
        total += model(input_ids=torch.tensor([asked + said]), labels=labels, use_cache=False).loss * len(said)
        count += len(said)
    return total / count


def plain_loop(folder, run):
    """The loss of each step and after the last; and that of the run's export."""
    import torch
    from transformers import AutoModelForCausalLM

    model, losses = AutoModelForCausalLM.from_pretrained(folder).train(), []
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6, weight_decay=0)
    for _ in range(4):
        adam.zero_grad()
        (loss := loss_of(model)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        losses.append(loss.item())
    export, report = AutoModelForCausalLM.from_pretrained(exported(run), output_loading_info=True)
    assert not any(report.values()), report
    return losses, loss_of(export).item()


def stored_names(folder):
    from recipes.stored.weights import tensors_in

    return {name: entry.shape for name, entry in tensors_in(folder / "model.safetensors").items()}


PACKED = {"pack": True, "global_batch_size": 2, "seq_length": 96, "recompute": "full"}
CASES = [(kind, PACKED if number % 2 == 0 else {}) for number, kind in enumerate(CONFIGS)]
CASES += [("qwen3_moe", PACKED), ("gemma3", PACKED)]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=[kind + "-packed" * bool(how) for kind, how in CASES])
def test_three_steps_and_the_export_are_a_plain_loops(tmp_path, home, kind, options):
    recipe = recipe_for(home, kind, fsdp_double_buffer=True, **options)
    run = trained_in(tmp_path / "run", recipe)
    ((losses, of_export),) = on_ranks(1, plain_loop, home / kind, tmp_path / "run")
    assert [*run.losses, of_export] == pytest.approx(losses, abs=1e-4)
    is_maskless = bool(options) and kind in ("qwen3", "qwen3_moe", "phi", "gpt2")
    assert recipe.architecture.packs_without_a_mask(recipe.data) == is_maskless
    assert (recipe.model, run.effective["pooled_fraction"]) == ("hf", 1)
    assert run.effective["towers"]["language"]["trained_parameters"] == recipe.estimate().trained_parameters
    assert stored_names(next((tmp_path / "run").rglob("model.safetensors")).parent) == stored_names(home / kind)


def test_ddp_trains_as_one_rank_does_while_it_gathers_the_weights(home):
    """Qwen3.5 reads the weight of its convolution without calling that layer."""
    runs = (trained(recipe_for(home, "qwen3_5_text", num_gpus=count, save=False)) for count in (2, 1))
    assert_same_training(*runs)


def types_after_training(recipe):
    model, data, trainer, _ = recipe.build()
    trainer.fit(model, data)
    inner = model.towers[0].root.model.model
    return str(inner.rotary_emb.inv_freq.dtype), str(inner.norm.weight.dtype)


def test_the_rotary_frequencies_stay_in_fp32_beside_bf16_weights(home):
    recipe = recipe_for(home, "qwen3", precision="bf16", num_gpus=1, max_steps=1, save=False)
    assert on_ranks(1, types_after_training, recipe) == [("torch.float32", "torch.bfloat16")]


def losses_of_the_adapter(run):
    from peft import AutoPeftModel
    from transformers import AutoModelForCausalLM

    merged = exported(run)
    models = AutoModelForCausalLM.from_pretrained(merged), AutoPeftModel.from_pretrained(merged / "adapter")
    return [loss_of(each).item() for each in models], merged


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {"fsdp": True}), ("glm4_moe", {"recompute": "selective"}), ("gemma3", {"lora_tokens": "65,257"})],
)
def test_an_adapter_loads_in_peft_resumes_and_is_trained_on(tmp_path, home, kind, options):
    options |= {"finetune": "lora", "lr": 1e-2, "max_steps": 4}
    whole = trained_in(tmp_path / "whole", recipe := recipe_for(home, kind, **options))
    assert whole.effective["towers"]["language"]["trained_parameters"] == pytest.approx(
        recipe.estimate().trained_parameters, abs=128
    )
    trained_in(tmp_path / "first", recipe_for(home, kind, **options, stop_after=3))
    ((losses, export),) = on_ranks(1, losses_of_the_adapter, tmp_path / "first")
    resumed = trained_in(tmp_path / "rest", recipe_for(home, kind, **options, resume=tmp_path / "first"))
    again = trained_in(tmp_path / "again", recipe_for(home, kind, **options, init_adapter=export / "adapter"))
    assert [*losses, *resumed.losses, again.losses[0]] == pytest.approx([whole.losses[3]] * 4, abs=1e-4)
    assert whole.losses[3] < whole.losses[0] - 0.1


def changed(home, folder, **keys):
    shutil.copytree(home / "qwen3", folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return folder


def test_what_would_fail_is_refused(tmp_path, home):
    line = "llm --data", home / "chats.jsonl", "--init-from"
    assert "sharded by FSDP alone" in refused(*line, home / "mistral", "--tp", 2)
    assert "past the model's context; --seq-length 128" in refused(*line, home / "qwen3", "--seq-length", 256)
    assert "follow its config.json" in refused(*line, home / "qwen3", "--num-layers", 2)
    assert "--pack cannot keep the samples" in refused(*line, home / "qwen3_5_text", "--pack")
    remote = changed(home, tmp_path / "remote", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (remote / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "is never run" in refused(*line, remote) and not (tmp_path / "ran").exists()
    assert "not a causal language model" in refused(*line, changed(home, tmp_path / "bert", model_type="bert"))
    assert planned(*line, home / "qwen3")["plan"]["data"]["seq_length"] == 128


def test_a_large_model_is_counted_and_rehearsed_from_its_config_alone(tmp_path, monkeypatch):
    """Qwen3 8B, whose model card gives 8.2 billion parameters; its safetensors index has this many."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", "vocab_size": 151_936, **sizes}))
    put_in_cache(folder, hub := tmp_path / "hub", "configs/qwen3")
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    recipe = recipe_of("llm", None, init_from="configs/qwen3", finetune="lora", gpu="h100", fsdp_double_buffer=True)
    assert recipe.architecture.parameters == 8_190_735_360 and recipe.kernels.compile
    twin = rehearsal_of(revised(recipe, {"max_steps": 1, "global_batch_size": 2, "precision": "fp32"}))
    assert twin.architecture.parameters < 10**7
    assert trained_in(tmp_path / "run", twin).effective["fsdp_double_buffer"]
