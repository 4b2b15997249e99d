"""DPO against TRL's trainer."""

import pytest

from tests.helpers import recipe_of
from tests.inputs import say, write_lines
from tests.ranks import on_ranks, trained_in
from tests.training.published import LLAMA

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
PAIRS = [
    {"prompt": [say("user", question)], "chosen": [say("assistant", good)], "rejected": [say("assistant", bad)]}
    for question, good, bad in [
        ("Sky?", "Blue.", "Green, I think."),
        ("2+2", "4", "5"),
        ("Hello there", "Hi!", "No"),
        ("?", "ab", "ba"),
    ]
]
STEPS = {"max_steps": 3, "lr": 1e-4, "weight_decay": 0, "dpo_beta": 0.3, "global_batch_size": 4, "seq_length": 64}
STEPS |= {"gpu": "cpu", "precision": "fp32", "lr_schedule": "constant", "warmup_steps": 0, "adam_eps": 1e-6}


def by_trl(home):
    """Saves a model and an adapter that changes nothing yet. Returns the log of tuning each."""
    import os

    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer

    from recipes.backend.data.tokenizers import byte_tokenizer

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, initializer_range=0.1)).save_pretrained(
        home / "base"
    )
    tokenizer, logs = byte_tokenizer(["<|user|>", "<|assistant|>"]), {}
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(home / "base")
    settings = {
        "max_steps": 3,
        "learning_rate": 1e-4,
        "beta": 0.3,
        "adam_epsilon": 1e-6,
        "lr_scheduler_type": "constant",
    }
    settings |= {"per_device_train_batch_size": 4, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}
    for finetune in ("full", "lora"):
        model = transformers.AutoModelForCausalLM.from_pretrained(home / "base")
        if finetune == "lora":
            model = get_peft_model(model, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
            model.save_pretrained(home / "adapter")
        trainer = DPOTrainer(
            model, args=DPOConfig("out", **settings), train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer
        )
        trainer.train()
        logs[finetune] = trainer.state.log_history[:3]
    return logs


@pytest.fixture(scope="module")
def trl(tmp_path_factory):
    write_lines((home := tmp_path_factory.mktemp("dpo")) / "pairs.jsonl", PAIRS)
    return home, on_ranks(1, by_trl, home)[0]


@pytest.mark.parametrize(
    ("finetune", "model", "layout"),
    [
        ("full", "tiny", {"fsdp_double_buffer": True, "micro_batch_size": 2}),
        ("lora", "tiny", {"tp": 2}),
        ("lora", "hf", {"fsdp_double_buffer": True, "num_gpus": 2}),
    ],
)
def test_losses_margins_and_accuracy_are_trls(tmp_path, trl, finetune, model, layout):
    home, logs = trl
    options = {"init_from": home / "base", "data": home / "pairs.jsonl", "finetune": finetune, **STEPS, **layout}
    options |= {"init_adapter": home / "adapter"} if finetune == "lora" else {}
    steps = trained_in(tmp_path / "first", recipe_of("llm", model, **options, stop_after=2)).steps
    steps += trained_in(tmp_path / "rest", recipe_of("llm", model, **options, resume=tmp_path / "first")).steps
    for ours, theirs in {
        "loss": "loss",
        "reward_margin": "rewards/margins",
        "reward_accuracy": "rewards/accuracies",
    }.items():
        first = int(ours == "reward_accuracy")  # at the first step, each margin is a rounding error
        expected = [each[theirs] for each in logs[finetune][first:]]
        assert [step[ours] for step in steps[first:]] == pytest.approx(expected, abs=1e-4)
    assert steps[2]["loss"] < steps[0]["loss"] - 0.02


def test_validation_and_replies(tmp_path, trl):
    """At the start the model is its reference, so the loss is ln 2."""
    options = {"data": trl[0] / "pairs.jsonl", "val_fraction": 0.25, "sample_prompt": "Sky?", "sample_steps": 2}
    steps = trained_in(tmp_path, recipe_of("llm", **options, max_steps=2)).steps
    assert steps[0]["initial_val_loss"] == pytest.approx(0.693147, abs=1e-5) != steps[1]["val_loss"]
