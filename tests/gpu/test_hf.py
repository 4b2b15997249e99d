"""transformers' own classes, and DPO, with the flags that a GPU gets by default."""

import pytest

from tests.checking.test_pairs import PAIR
from tests.inputs import chat, write_lines
from tests.ranks import on_ranks
from tests.training import test_hf_vision
from tests.training.hf_models import remember_facts, save_models

LORA = {"finetune": "lora", "recompute": "full"}
CASES = {
    "qwen3": LORA | {"fsdp_double_buffer": True},
    "qwen3_moe": {"pack": True, "num_gpus": 2, "fsdp_double_buffer": True, "nccl_ub": True},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    remember_facts(on_ranks(1, save_models, home := tmp_path_factory.mktemp("hf"), CASES)[0])
    write_lines(home / "chats.jsonl", [chat("q" * count, "a" * count) for count in (1, 9, 20, 30)])
    write_lines(home / "pairs.jsonl", [PAIR, PAIR | {"prompt": "What colour is the sky today?"}])
    return home


@pytest.mark.parametrize("kind", CASES)
def test_it_trains_compiled_and_never_waits(runs, home, kind):
    data = home / ("pairs.jsonl" if kind == "qwen3" else "chats.jsonl")
    run = runs.train("llm", "hf", init_from=home / kind, data=data, save=False, **CASES[kind])
    assert run.effective["compiled_fraction"] == 1
    run.assert_steady()


def test_an_image_text_model_trains_with_its_language_blocks_compiled(runs, tmp_path):
    remember_facts(on_ranks(1, test_hf_vision.save_models, tmp_path, ["qwen3_vl"])[0])
    options = {"init_from": tmp_path / "qwen3_vl", "data": test_hf_vision.write_talks(tmp_path), "save": False}
    run = runs.train("vlm", "hf", **options, finetune="lora", max_steps=2)
    assert 0.5 < run.effective["compiled_fraction"] < 1
